"""Deciding which connected agents need a new set of assignments."""

import itertools
import operator
import threading
from typing import Final

from instance_manager.common.isolate import Isolate
from instance_manager.controller.agents.assignments import assignments_for
from instance_manager.controller.agents.outputs_and_warnings import awaits_lead_timer
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.set_aside import SetAside
from instance_manager.reconciler.config import FleetConfig
from instance_manager.state.follower import Follower, Update
from instance_manager.state.snapshot import Snapshot, claims_on, guard_of, owed_by
from instance_manager.state.tables import version_of
from instance_manager.v1.agent_pb2 import Assignment, Assignments

STARTING_ATTEMPTS: Final = "starting attempts"
# Every set lists all that its node runs. With more attempts than this, it pays to remember them.
_CROWDED: Final = 100
_ENDING: Final = operator.attrgetter("attempt_id", "ends_by")


class Delivery:
    """Works out the sets to send: to each agent that has just connected, and to each whose claims
    have changed. The caller sends them.

    `next_sets` belongs to one thread at a time. The other methods are safe from any thread.
    """

    def __init__(self, cluster: Cluster, set_aside: SetAside) -> None:
        self._cluster, self._set_aside = cluster, set_aside
        self._config: FleetConfig | None = None
        self._follower = Follower()
        self._lock = threading.Lock()
        self._connected: set[str] = set()
        # The connected nodes that have had no set on their present stream.
        self._new: set[str] = set()
        # The nodes whose last set told an attempt to wait, to resolve a tag or to stop. Any change
        # to their replicas may end that wait, bring the digest, or make that stop a forced one.
        # A part that has yet to learn when its lead started counts as waiting.
        self._unsettled: set[str] = set()
        # By crowded node and then by workload: encoded sets with its assignments, if those keep or
        # stop attempts. They hold until the workload, the node or the config changes.
        self._remembered: dict[str, dict[str, bytes]] = {}

    @property
    def has_new_agents(self) -> bool:
        return bool(self._new)

    def connect(self, node: str) -> None:
        with self._lock:
            self._connected.add(node)
            self._new.add(node)

    def disconnect(self, node: str) -> None:
        with self._lock:
            self._connected.discard(node)
            self._new.discard(node)

    def next_sets(self, config: FleetConfig) -> tuple[Snapshot, dict[str, Assignments]]:
        """The sets by node, and the snapshot that they are of. If this raises, the next call
        returns a set for every connected node."""
        if config is not self._config:
            self._config = config
            self._follower.reset()
        with self._lock:
            new, self._new = self._new, set()
        if any(item.activity == STARTING_ATTEMPTS for item in self._set_aside.reasons()):
            new |= self._unsettled
        try:
            # Read after `_new`, so that the snapshot holds the record of each node that joined.
            snapshot, before = self._cluster.snapshots.get(), self._follower.snapshot
        except BaseException:
            self._follower.reset()
            raise
        with self._follower.advance(snapshot) as changes:
            due = new.union(
                node
                for node in changes.claimed
                if changes.is_reset
                or node in self._unsettled
                or not before
                or _needs_new_set(before, snapshot, node)
            )
            nodes = sorted(n for n in due if n in self._connected and n in snapshot.nodes)
            isolate = self._set_aside.during(STARTING_ATTEMPTS)
            self._forget(snapshot, changes)
            crowded = {node for node in nodes if len(claims_on(snapshot, node)) > _CROWDED}
            others = (node for node in nodes if node not in crowded)
            sets = assignments_for(self._cluster.storage, snapshot, others, config, isolate)
            for node in sorted(crowded):
                sets |= self._crowded_set(snapshot, node, config, isolate)
        self._unsettled.difference_update(sets)
        self._unsettled.update(node for node, wanted in sets.items() if _is_unsettled(wanted))
        return snapshot, sets

    def _forget(self, snapshot: Snapshot, changes: Update) -> None:
        for node, known in list(self._remembered.items()):
            if node in changes.nodes or len(claims_on(snapshot, node)) <= _CROWDED:
                del self._remembered[node]
            for workload_id in known.keys() & changes.workloads:
                del known[workload_id]

    def _crowded_set(
        self, snapshot: Snapshot, node: str, config: FleetConfig, isolate: Isolate
    ) -> dict[str, Assignments]:
        """Like `assignments_for`, but it works out only what has changed since the last set."""
        known, storage = self._remembered.setdefault(node, {}), self._cluster.storage
        sets = assignments_for(storage, snapshot, [node], config, isolate, known.keys())
        for wanted in sets.values():
            fresh = [each for each in wanted.assignments if each.action != Assignment.COLLECT]
            wanted.MergeFromString(b"".join(known.values()))
            for workload_id, group in itertools.groupby(fresh, lambda each: each.workload_id):
                own = list(group)
                if all(each.action in (Assignment.KEEP, Assignment.STOP) for each in own):
                    known[workload_id] = Assignments(assignments=own).SerializeToString()
        return sets


def _needs_new_set(before: Snapshot, now: Snapshot, node: str) -> bool:
    """That an attempt has started is no cause for one, as its agent knows that."""
    return (
        version_of(guard_of(before, node)) != version_of(guard_of(now, node))
        or list(map(_ENDING, claims_on(before, node))) != list(map(_ENDING, claims_on(now, node)))
        or owed_by(before, node) != owed_by(now, node)
    )


def _is_unsettled(wanted: Assignments) -> bool:
    return any(
        each.action in (Assignment.WAIT, Assignment.STOP)
        or (each.image and not each.image_digest)
        or awaits_lead_timer(each)
        for each in wanted.assignments[:]
    )
