"""The real in-memory store, with outages, failovers, and a link to it for each server."""

from collections import defaultdict
from functools import partial

from gim_storage import (
    InMemoryStorage,
    LimitExceeded,
    OutcomeUnknown,
    StoreUnavailable,
    VersionedValue,
)
from gim_storage.wrapped import WrappedStorage
from instance_manager.state.tables import GUARDS, LEADER, WORKLOADS

# The words of an error that a fault has caused on purpose.
PLANTED = "the record is too large for a while"


class Store:
    def __init__(self, world):
        self._world = world
        self.storage = InMemoryStorage()
        # A copy for the checks, which trust no snapshot.
        self.tables = defaultdict(dict)
        self.failovers = 0
        self.version = 0  # of the last commit
        self.down_until = 0
        # By workload: until when its record is refused, as one over the store's limit would be.
        self.refused_until = {}
        self._undo = []  # since the last failover: each commit's time, version, and old entries

    def commit(self, server, writes, size, conditions):
        result = self.storage._commit(writes, size, conditions)
        if not result.success:
            self._world.timeline.note("conflict", server.name)
            return result
        self._world.promises.check_writer(server, writes)
        before = [(table, key, self.tables[table].get(key)) for table, key, _ in writes]
        self._undo.append((self._world.timeline.now, result.version, before))
        self.version = result.version
        for table, key, value in writes:
            self._set(table, key, None if value is None else VersionedValue(value, result.version))
        self._world.promises.committed(server, [write[:2] for write in writes])
        return result

    def fail_over(self, lag):
        """To a replica that is this many seconds behind. As on Redis, the version jumps."""
        timeline, lost, versions = self._world.timeline, [], []
        while self._undo and self._undo[-1][0] > timeline.now - lag:
            _, version, entries = self._undo.pop()
            versions.append(version)
            for table, key, entry in entries:
                lost.append((table, key, self.tables[table].get(key)))
                self._set(table, key, entry)
        self._undo, self.failovers = [], self.failovers + 1
        tables = {name: dict(entries) for name, entries in self.tables.items()}
        version, self.storage = self.storage.get_version(), InMemoryStorage()
        self.storage._restore(tables, version, ())
        timeline.note("store failover", f"{lag:.1f}s behind")
        self._world.promises.lost(lost)
        self._world.parts.lost()
        self._world.usage.lost(versions)

    def _set(self, table, key, entry):
        if entry is None:
            self.tables[table].pop(key, None)
        else:
            self.tables[table][key] = entry


class Link(WrappedStorage):
    """Each call is a point at which a fault can strike the server."""

    def __init__(self, world, server):
        self._world, self._store, self._server = world, world.store, server
        self.down_until = 0

    @property
    def inner(self):
        return self._store.storage

    def around_call(self, operation, method, *arguments):
        self._check_up()
        result = method(*arguments)
        self._server.reach("after a read")
        return result

    def _commit(self, writes, size, conditions):
        world, server = self._world, self._server
        what = "beat" if writes and writes[0][0] == LEADER.name else "commit"
        if {GUARDS.name, WORKLOADS.name} <= {table for table, _, _ in writes}:
            server.reach("before a placement")
        server.reach(f"before a {what}")
        self._check_up()
        refused = (self._store.refused_until.get(k, 0) for t, k, _ in writes if t == WORKLOADS.name)
        if world.timeline.now < max(refused, default=0):
            raise LimitExceeded(PLANTED)
        commit = partial(self._store.commit, server, writes, size, conditions)
        if world.faults.spring(f"reply to a {what}", server):
            fate = world.dice.choice(["applied", "dropped", "applied late"])
            world.timeline.note(f"outcome unknown, {fate}", server.name)
            if fate == "applied":
                commit()
            elif fate == "applied late":
                world.timeline.within(0, 3, commit)
            raise OutcomeUnknown("the store did not answer")
        result = commit()
        server.reach(f"after a {what}")
        return result

    def _check_up(self):
        if self._world.timeline.now < max(self.down_until, self._store.down_until):
            raise StoreUnavailable("the store is down")
