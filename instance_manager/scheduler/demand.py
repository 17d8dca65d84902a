"""Tells the reconciler which work waits, and where it would go if there were more machines."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from rpds import HashTrieMap

from instance_manager.common.nodes import pool_of
from instance_manager.scheduler.cycle.cycle import Cycle
from instance_manager.scheduler.cycle.start_estimate import ReservedCapacity, capped, excluding
from instance_manager.scheduler.placement.candidates import CandidateSet
from instance_manager.scheduler.placement.filters import NodeFit
from instance_manager.scheduler.placement.offload import smallest_request
from instance_manager.scheduler.placement.placer import Placer, assume_all
from instance_manager.scheduler.placement.scorer import ChainedScorer
from instance_manager.scheduler.placement.scoring import Maxima, Scoring
from instance_manager.scheduler.placement.user_filters import FilterChain
from instance_manager.scheduler.queue.pending import PendingWorkload, Verdict
from instance_manager.scheduler.queue.replicas import overtakable
from instance_manager.scheduler.resources.node import FreeResources, taken_whole
from instance_manager.scheduler.resources.node_table import Floats, NodeTable, table_of
from instance_manager.scheduler.resources.request import Request, request_of
from instance_manager.scheduler.scheduler import Scheduler, cycle_of, filters_of
from instance_manager.state.follower import Follower
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.tables import Record
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.workload_pb2 import Workload


class Demand(NamedTuple):
    """A waiting workload that needs room for `replicas`, and can start with `at_least`."""

    workload: Workload
    request: Request
    replicas: int
    at_least: int
    # By node: the most that users' and backfill's reservations leave it there.
    caps: Callable[[], Mapping[str, FreeResources]]


class PendingDemand:
    """The reconciler's view of the work that waits for room.

    It shares the scheduler's caches, so it belongs on the scheduler's thread. Its answers are
    about the snapshot that was last given to `update`.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self.filters = scheduler, filters_of(scheduler)
        self._snapshot, self._now = Snapshot(""), 0.0

    def update(self, snapshot: Snapshot, now: float) -> Collection[str]:
        """Returns the ids of the workloads that wait, which hold until the scheduler next runs."""
        self._snapshot, self._now = snapshot, now
        return cycle_of(self._scheduler, snapshot, now).cache.queue.by_id.keys()

    def offer(self, take: Callable[[Demand], bool]) -> None:
        """Call `take` with each waiting workload in queue order, except those that a quota holds
        back. Once it refuses one, the others that ask for the same are passed over."""
        _offer_each(cycle_of(self._scheduler, self._snapshot, self._now), take)


def _offer_each(cycle: Cycle, take: Callable[[Demand], bool]) -> None:
    def caps(pending: PendingWorkload) -> dict[str, FreeResources]:
        table, reserved = cycle.cache.table, cycle.admitter.reserved_against(pending)
        empty = {column: table.infos[column].empty for one in reserved for column in one.caps}
        return {table.names[column]: cap for column, cap in capped(empty, reserved).items()}

    def offer(pending: PendingWorkload) -> Verdict:
        verdict = offer_one(pending)
        is_refused = verdict is not Verdict.NEXT
        return offer_one(pending.otherwise) if is_refused and pending.otherwise else verdict

    def offer_one(pending: PendingWorkload) -> Verdict:
        workload, diff = pending.workload, pending.diff
        # With nothing missing, it is the successor of a replica that needs room.
        at_least = diff.at_least if diff.missing else 1
        # A replica that is stopping frees its room sooner than a machine would start.
        wanted = len(diff.missing) or 1
        wanted -= sum(index in diff.missing for index in overtakable(workload))
        count = int(min(wanted, cycle.quotas.allowed_replicas(pending)))
        if count < at_least or cycle.preemptor.victims_remain(workload):
            return Verdict.LINE_BLOCKED
        fitted = cycle.quotas.fitted(pending, count)
        if not take(Demand(workload, fitted.request, count, at_least, lambda: caps(pending))):
            # No machine will come for it, so backfill goes on reserving nodes for it.
            if not pending.otherwise:
                cycle.backfill.add_blocked(pending.queue_key(cycle.usage_of), fitted)
            is_its_own = cycle.backfill.has_user_reservations or fitted is not pending
            return Verdict.LINE_BLOCKED if is_its_own else Verdict.NO_ROOM
        cycle.quotas.charge(pending, count)
        return Verdict.NEXT

    cycle.cache.queue.serve(cycle.cache.queue.groups, cycle.usage_of, offer)


class WhatIf:
    """Simulates placement on the real fleet plus virtual nodes, by the scheduler's own rules."""

    def __init__(self, filters: FilterChain) -> None:
        self._table = NodeTable()
        self._table.names_holders = bool(filters)
        self._follower = Follower()
        self._virtual: Mapping[str, Node] = {}
        self._ranks: Floats = np.zeros(0)
        # One step in rank outweighs the strategy's whole score, which only breaks ties.
        self._scoring = Scoring(
            Maxima(locality=0), (ChainedScorer("rank", 10_000, self._preference),)
        )
        tightest = self._scoring.strategies["binpack"]
        self._scoring.strategies = dict.fromkeys(self._scoring.strategies, tightest)

    def begin(
        self,
        snapshot: Snapshot,
        virtual: Mapping[str, Node],
        ranks: Mapping[str, int],
        launchable: Iterable[Node],
    ) -> None:
        """Start a simulation afresh. Nodes that run something are used first, then idle ones, then
        those in `ranks`, lowest rank first. `launchable` is as the scheduler has it."""
        added = {name: Record(node, 0) for name, node in virtual.items()}
        nodes = HashTrieMap.convert(snapshot.nodes).update(added)
        with self._follower.advance(snapshot) as changes:
            names = virtual.keys() | self._virtual.keys()
            if changes.is_reset:
                differing = names.union(self._table.names)
            else:
                differing = {n for n in names if virtual.get(n) != self._virtual.get(n)}
            with_added = dataclasses.replace(snapshot, nodes=nodes)
            self._table.sync(
                with_added, changes.nodes | differing, changes.claimed, changes.workloads
            )
        self._table.set_elsewhere(launchable)
        self._virtual = virtual
        self._ranks = np.ones(len(self._table.names))
        for name, rank in ranks.items():
            self._ranks[self._table.columns[name]] += rank

    def place(self, demand: Demand, accept: Callable[[set[str]], bool]) -> int:
        """Place as many replicas as fit on a set of nodes that `accept` takes; returns how many."""
        table, count = self._table, demand.replicas
        reserved = ReservedCapacity(
            {table.columns[name]: cap for name, cap in demand.caps().items()}, 0, ""
        )
        while count >= demand.at_least:
            with excluding(table, [reserved]):
                placer = Placer(table, demand.workload, demand.request, self._scoring)
                placed = placer.place(range(count), demand.at_least)
                placer.undo()
            if not placed or accept({part.node for one in placed for part in one.parts}):
                assume_all(table, placed, demand.workload.id)
                return len(placed)
            if len(placed) == demand.at_least:
                break
            count = max(demand.at_least, len(placed) // 2)
        return 0

    def idle_but_refused(self, demand: Demand) -> list[str]:
        """The nodes that hold nothing and have room for the work, but that a filter refuses."""
        table, request = self._table, smallest_request(demand.request, demand.workload.spec)
        idle = np.array([not free.holders for free in table.free], bool)
        roomy = NodeFit(table, request._replace(filtering=None)).nodes
        return [table.names[c] for c in NodeFit(table, request).refused_by_users(idle & roomy)]

    def close(self, names: Iterable[str]) -> None:
        """Place nothing more on these nodes until the next `begin`."""
        for column in map(self._table.columns.__getitem__, names):
            self._table.set_free(column, taken_whole(self._table.free[column]))
            self._ranks[column] = self._ranks.max() + 1

    def _preference(self, candidates: CandidateSet) -> Floats:
        columns = candidates.columns[:, 0]
        return np.where(self._table.arrays.uses[columns], 0, -self._ranks[columns])


def pools_that_fit(
    snapshot: Snapshot,
    templates: Sequence[Node],
    workloads: Iterable[Workload],
    filters: FilterChain,
) -> list[list[str]]:
    """For each workload, the pools whose new machine could take one of its parts."""
    table = table_of(templates)
    table.set_elsewhere(record.value for record in snapshot.nodes.values())
    pools = [pool_of(info.node.inventory) for info in table.infos]
    requests = [_smallest(workload, filters) for workload in workloads]
    fitting = {
        request: [pools[column] for column in np.flatnonzero(NodeFit(table, request).nodes)]
        for request in set(requests)
    }
    return [fitting[request] for request in requests]


def pools_refused(
    snapshot: Snapshot,
    templates: Sequence[Node],
    workloads: Iterable[Workload],
    filters: FilterChain,
) -> list[dict[str, str]]:
    """For each workload, why a filter refuses it the new machine of each pool that has room."""
    table = table_of(templates)
    table.set_elsewhere(record.value for record in snapshot.nodes.values())

    @functools.cache
    def refused(request: Request) -> dict[str, str]:
        roomy = NodeFit(table, request._replace(filtering=None)).nodes
        reasons = NodeFit(table, request).refused_by_users(roomy)
        return {pool_of(table.infos[c].node.inventory): reason for c, reason in reasons.items()}

    return [refused(_smallest(workload, filters)) for workload in workloads]


def _smallest(workload: Workload, filters: FilterChain) -> Request:
    request = filters.applied(request_of(workload.spec, workload.owner_is_admin), workload)
    return smallest_request(request, workload.spec)
