"""Seeded uploads and the sweep, under crashes, freezes, failovers, restores and bad clocks.

It has no nodes, and so can span many times `keep_unused` cheaply. The election, the control loop,
submits, `Trees` and `Sweeper` are real, and the file store is a dict.
"""

import contextlib
import functools
import math
from unittest import mock

from gim_storage import InMemoryStorage, StorageError
from gim_storage.wrapped import WrappedStorage
from instance_manager.common.errors import GimError
from instance_manager.common.yaml_files.models import validated
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.election import LeaderElection
from instance_manager.controller.loop import ControlLoop
from instance_manager.server.config.schema import Config
from instance_manager.server.files import trees
from instance_manager.server.files.keys import chunk_key, owner_named, tree_key
from instance_manager.server.files.references import ReferenceReader
from instance_manager.server.files.sharing import Sharing
from instance_manager.server.files.store import StoredObject
from instance_manager.server.files.submits import check_files
from instance_manager.server.files.sweeper import Sweeper
from instance_manager.state.purge import purge_finished
from instance_manager.state.restore_pause import is_paused, restoring_writes, resume
from instance_manager.state.tables import FINISHED, LEADER, TERM_KEY, WORKLOADS
from instance_manager.state.transactions import merged
from tests.chaos.timeline import Broken, Clock, Thread, Timeline
from tests.support.trees import tree_of
from tests.support.world import ADMIN, submission

WAIT, _STORM_SECONDS, _WEEK = 40, 500, 7 * 86_400
_CONFIG = validated(
    Config, {"files": {"keep_unused": f"{WAIT}s"}, "queue": {"keep_finished": "1m"}}
)
_OWNER = owner_named(ADMIN.name, is_admin=True)
# So few that uploads often share chunks, or bring back a tree that is about to go.
_CONTENTS = [b"%d" % number for number in range(5)]
COVERAGE = (
    *("upload abandoned", "upload acknowledged", "resubmit acknowledged", "file deleted"),
    *("submit raced the sweep", "server crash", "frozen before deleting", "clock jumped"),
    *("failover lost commits", "store restored", "file store emptied"),
)


class _Crash(BaseException):
    pass


class _Link(WrappedStorage):
    def __init__(self, world):
        self._world = world

    @property
    def inner(self):
        return self._world.storage


class _Bucket:
    """One server's way to the objects. It dates them by that server's clock, which may be wrong."""

    location = "the bucket"

    def __init__(self, world, server):
        self._world, self._server, self._objects = world, server, world.objects

    def put(self, key, data):
        self._objects[key] = data, self._server.clock.time()
        self._world.needed_at[key] = self._world.timeline.now

    def put_many(self, objects):
        for key, data in objects.items():
            self.put(key, data)

    def get(self, key):
        return self._objects[key][0] if key in self._objects else None

    def get_many(self, keys):
        self._server.reach("reading")
        return [self.get(key) for key in keys]

    def size(self, key):
        return len(self.get(key)) if key in self._objects else None

    def sizes(self, keys):
        return [self.size(key) for key in keys]

    def list(self, prefix):
        found = sorted(item for item in self._objects.items() if item[0].startswith(f"{prefix}/"))
        return [StoredObject(key, len(data), at) for key, (data, at) in found]

    def folders(self, prefix):
        return [one.key.split("/")[1] for one in self.list(prefix)]

    def delete(self, keys, guard):
        for key in list(keys):
            self._server.reach("deleting")
            guard()
            self._world.judge_deletion(self._server, key)
            self._objects.pop(key, None)

    def _nothing(self, *_):
        pass

    sync = check_room = remove_drafts = remove_prefix = _nothing


class _Server:
    def __init__(self, world, name):
        self._world, self._timeline, self.name = world, world.timeline, name
        self.clock, self.term = Clock(world.timeline), None
        self.threads = self.calls, self._sweeps = Thread(), Thread()
        self._election = LeaderElection(Cluster(_Link(world), self.clock), name)
        self._timeline.within(0, 1, self._tick, on=self.calls)
        self._timeline.within(0, 5, self._sweep, on=self._sweeps)

    def reach(self, point):
        """A fault may strike in the middle of a sweep."""
        world, timeline = self._world, self._timeline
        if timeline.running is not self._sweeps or world.is_calm or timeline.depth:
            return
        if point == "reading" and timeline.chance(0.15):
            before = timeline.counts["upload acknowledged"]
            world.submit_a_stored_tree()
            timeline.hold([self._sweeps], 0.1)
            if timeline.counts["upload acknowledged"] > before:
                timeline.note("submit raced the sweep")
        elif timeline.chance(0.1 if point == "deleting" else 0.02):
            timeline.note(f"frozen before {point}", self.name)
            timeline.hold(self.threads, world.dice.uniform(1, 15))
        elif timeline.chance(0.01):
            world.crash(self)
        if self.calls.is_gone:
            raise _Crash

    def _tick(self):
        self._timeline.within(1, 2, self._tick, on=self.calls)
        with contextlib.suppress(GimError, StorageError):
            self._election.tick()
            if (term := self._election.term) and term is not self.term:
                self._lead(term)
            self.term = term
            if term:
                self.loop.run_once()

    def _lead(self, term):
        self.loop, bucket = ControlLoop(term, clock=self.clock), _Bucket(self._world, self)
        self.loop.configure(_CONFIG.fleet())
        self.trees = trees.Trees(bucket, Sharing(term, bucket, self.name), _CONFIG.files)
        self.loop.workloads.check_files = functools.partial(check_files, self.trees)
        self._sweeper = Sweeper(self.loop.cluster, self.trees, ReferenceReader(term))

    def _sweep(self):
        if self.term:
            with contextlib.suppress(GimError, StorageError, _Crash):
                self._sweeper.sweep()
        self._timeline.after(WAIT / 8, self._sweep, on=self._sweeps)


class _World:
    def __init__(self, seed):
        self.timeline = Timeline(seed)
        self.dice, self.is_calm = self.timeline.dice, False
        self.storage, self.objects = InMemoryStorage(), {}
        # By key: the true time at which it was last written, or named by a record.
        self.needed_at = {}
        self._keys_of = {}  # by a tree's id: its key, and those of its chunks
        self._servers = {name: _Server(self, name) for name in "ab"}

    def run(self):
        timeline = self.timeline
        faults = (self.crash, self._jump, self._fail_over, self._back_up)
        for act in (*[self._upload] * 14, *[self._resubmit] * 4, *self.dice.choices(faults, k=8)):
            timeline.within(0, _STORM_SECONDS, act)
        self._watch()
        timeline.run_for(_STORM_SECONDS + 200)
        self.is_calm = True
        for _ in range(200):
            for workload in self._workloads(WORKLOADS):
                self._call(self._cancel, workload.id)
            timeline.run_for(WAIT / 4)
            if not (left := [key for key in self.objects if key.startswith(("trees", "chunks"))]):
                return timeline.note("file store emptied")
            # Work that finished while a clock was a week ahead would be kept for that long.
            if purge := merged(purge_finished(self.storage, timeline.now + _WEEK, 0)).writes:
                self.storage.commit(purge)
            resume(self.storage, "root", timeline.now)  # A failover may have lost the first.
        raise Broken(f"nothing owns {left[0]}, and it was never deleted")

    def judge_deletion(self, server, key):
        self._note_needs()
        timeline = self.timeline
        timeline.note("file deleted", key.partition("/")[0])
        if is_paused(self.storage):
            timeline.fail(f"{key} was deleted before `gim resume`")
        if server.name != LEADER.get(self.storage, TERM_KEY).value.partition(" ")[2]:
            timeline.fail(f"{key} was deleted by a server that had been replaced")
        if (age := timeline.now - self.needed_at.get(key, -math.inf)) < WAIT:
            timeline.fail(f"{key} was deleted {age:.0f} s after it was last needed")

    def _watch(self):
        self.timeline.after(2, self._watch)
        self._note_needs()

    def _note_needs(self):
        for key in self._needed():
            self.needed_at[key] = self.timeline.now
            if key not in self.objects:
                self.timeline.fail(f"a workload needs {key}, which is gone")

    def _needed(self):
        return [
            k for w in self._workloads(WORKLOADS, FINISHED) for k in self._keys_of[w.spec.upload]
        ]

    def _workloads(self, *tables):
        entries = (entry for t in tables for entry in self.storage.get_all(t.name)[0].values())
        return sorted((WORKLOADS.decode(*entry).value for entry in entries), key=lambda w: w.id)

    def _call(self, work, *arguments, delay=0):
        """A call that fails is given up, as by a client that was killed."""

        def serve(server):
            with contextlib.suppress(GimError, StorageError):
                work(server, *arguments)

        def send():
            if leaders := [server for server in self._servers.values() if server and server.term]:
                server = self.dice.choice(leaders)
                self.timeline.after(0, serve, server, on=server.calls)

        self.timeline.within(0, delay, send)

    def _upload(self):
        tree, chunks = tree_of(*self.dice.choices(_CONTENTS, k=2))

        def send(server):
            missing = server.trees.find_missing(_OWNER, tree, is_kept=False)
            server.trees.put_chunks(_OWNER, {tree.chunks[n].sha256: chunks[n] for n in missing})
            if self.timeline.chance(0.2):
                self.timeline.note("upload abandoned")
            else:
                self._call(finish, delay=15)

        def finish(server):
            tree_id = server.trees.put_tree(_OWNER, tree, is_kept=False)
            keys = (chunk_key(_OWNER, ref.sha256) for ref in tree.chunks)
            self._keys_of[tree_id] = [tree_key(_OWNER, tree_id), *keys]
            self._call(self._submit, tree_id, delay=self.dice.choice([1, 1, 2 * WAIT]))

        self._call(send)

    def submit_a_stored_tree(self):
        unnamed = self.objects.keys() - set(self._needed())
        stored = [(self.needed_at[k[0]], i) for i, k in self._keys_of.items() if k[0] in unnamed]
        if stored and self.timeline.now - min(stored)[0] > WAIT:
            self._call(self._submit, min(stored)[1])

    def _submit(self, server, tree_id):
        spec, environment = submission()
        spec.upload, environment.working_dir = tree_id, ""
        (workload,) = server.loop.workloads.submit([(spec, environment)], ADMIN, True)
        self.timeline.note("upload acknowledged", workload.id)
        self._note_needs()
        self._call(self._cancel, workload.id, delay=20)

    def _cancel(self, server, workload_id):
        server.loop.workloads.cancel(workload_id, ADMIN)

    def _resubmit(self):
        def resubmit(server, workload_id):
            server.loop.workloads.resubmit(workload_id, ADMIN, "")
            self.timeline.note("resubmit acknowledged", workload_id)

        if finished := self._workloads(FINISHED):
            self._call(resubmit, self.dice.choice(finished).id)

    def crash(self, server=None):
        if server := server or self.dice.choice(list(self._servers.values())):
            self.timeline.note("server crash", server.name)
            for thread in server.threads:
                thread.is_gone = True
            self._servers[server.name] = None
            self.timeline.within(1, 20, self._start, server.name)

    def _start(self, name):
        self._servers[name] = _Server(self, name)

    def _jump(self):
        """Nothing steadies this clock, so the server believes it."""
        if server := self.dice.choice(list(self._servers.values())):
            self.timeline.note("clock jumped", server.name)
            server.clock.jump = self.dice.choice([3_600, -3_600, _WEEK])
            server.clock.jumped_until = self.timeline.now + self.dice.uniform(10, 100)

    def _fail_over(self):
        def promote(primary, tables):
            if primary is self.storage:  # A store that was replaced has no replica to go back to.
                self.timeline.note("failover lost commits")
                self._replace(tables, ())

        self.timeline.within(1, 10, promote, self.storage, self.storage._read(None)[0])

    def _back_up(self):
        def restore(tables, files):
            self.timeline.note("store restored")
            for key, data in files.items():
                self.objects.setdefault(key, (data, self.timeline.now))
            self._replace(tables, restoring_writes())
            self.timeline.within(0, 3 * WAIT, lambda: resume(self.storage, "root", 0))

        files = {key: self.objects[key][0] for key in self._needed()}
        self.timeline.within(10, 2 * WAIT, restore, self.storage._read(None)[0], files)

    def _replace(self, tables, extra):
        self._note_needs()
        version, self.storage = self.storage.get_version(), InMemoryStorage()
        self.storage._restore(tables, version, extra)


def simulate_files(seed):
    """Returns how often each thing happened. Raises Broken if a check fails."""
    world = _World(seed)
    clock = Clock(world.timeline)
    with mock.patch.object(trees, "time", clock), mock.patch("gim_storage._history.time", clock):
        try:
            world.run()
        except Broken as broken:
            raise Broken(f"seed {seed}: {broken}") from None
    return world.timeline.counts
