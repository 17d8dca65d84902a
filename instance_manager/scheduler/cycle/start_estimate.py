"""When, and where, room for a waiting workload will appear as running work ends."""

import bisect
import contextlib
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from instance_manager.scheduler.cycle.unknown_ends import (
    free_once_cleared,
    jobs_in_the_way,
    only_nearest_gpus,
)
from instance_manager.scheduler.placement.filters import NodeFit
from instance_manager.scheduler.placement.offload import smallest_request
from instance_manager.scheduler.placement.placer import Placer, subtract_part
from instance_manager.scheduler.placement.scoring import Scoring
from instance_manager.scheduler.plan import Placement
from instance_manager.scheduler.queue.pending import PendingWorkload
from instance_manager.scheduler.resources.node import (
    SHARED,
    TAKEN,
    FreeResources,
    free_after,
    held_by,
    smaller_of,
)
from instance_manager.scheduler.resources.node_table import Bools, Floats, Ints, NodeTable
from instance_manager.scheduler.resources.request import Request
from instance_manager.state.claims import ClaimEntry
from instance_manager.state.follower import Follower
from instance_manager.state.snapshot import Snapshot, claims_on
from instance_manager.v1.workload_pb2 import Replica

# Later than any time limit, and sooner than never.
_SOME_DAY: Final = 1e300
_MAX_REMEMBERED: Final = 512


@dataclass(eq=False)
class ReservedCapacity:
    """Capacity that other work may not use. `caps` holds, by column, the most that it still may."""

    caps: dict[int, FreeResources]
    # Work that is sure to have ended by then may use it all.
    needed_at: float
    # What `gim why` says to the work that this blocks.
    reason: str
    # For a backfill reservation: the parts that it is for.
    placed: tuple[Placement, ...] = ()
    workload_id: str = ""

    @property
    def is_nomination(self) -> bool:
        """Others were preempted to make this room, so no work may borrow it, however short."""
        return self.needed_at == -math.inf


@contextlib.contextmanager
def assuming_free(table: NodeTable, free_by_column: Mapping[int, FreeResources]) -> Iterator[None]:
    """Pretend that these nodes have so much free. Leaving the block undoes any change to them."""
    before = {column: table.free[column] for column in free_by_column}
    try:
        for column, free in free_by_column.items():
            table.set_free(column, free)
        yield
    finally:
        for column, free in before.items():
            table.set_free(column, free)


def capped(
    free_by_column: Mapping[int, FreeResources], reserved: Collection[ReservedCapacity]
) -> dict[int, FreeResources]:
    """What each node has free outside the reservations."""
    result = dict(free_by_column)
    for one in reserved:
        for column in result.keys() & one.caps.keys():
            result[column] = smaller_of(result[column], one.caps[column])
    return result


def excluding(
    table: NodeTable, reserved: Collection[ReservedCapacity]
) -> contextlib.AbstractContextManager[None]:
    """Hide the reserved capacity from the node table within a `with` block."""
    free_by_column = {column: table.free[column] for one in reserved for column in one.caps}
    return assuming_free(table, capped(free_by_column, reserved))


def free_without(
    table: NodeTable, claims_on: Callable[[int], Iterable[ClaimEntry]], gone: Collection[Replica]
) -> dict[int, FreeResources]:
    """What the nodes of these attempts would have free without them.

    This is for trials only, as a claim is released only when its agent reports the end.
    """
    attempts = {replica.attempt_id for replica in gone}
    names = {part.node for replica in gone for part in replica.parts} & table.columns.keys()
    return {
        column: free_after(
            table.infos[column], (c for c in claims_on(column) if c.attempt_id not in attempts)
        )
        for column in map(table.columns.__getitem__, names)
    }


def free_after_placing(
    table: NodeTable,
    free_by_column: Mapping[int, FreeResources] | Sequence[FreeResources],
    reserved: Iterable[ReservedCapacity],
) -> dict[int, FreeResources]:
    """What the parts of these backfill reservations leave on the nodes that they use."""
    left: dict[int, FreeResources] = {}
    for one in reserved:
        for part in (part for placement in one.placed for part in placement.parts):
            info = table.infos[column := table.columns[part.node]]
            free = subtract_part(info, left.get(column, free_by_column[column]), part)
            left[column] = held_by(info, free, one.workload_id)
    return left


class StartEstimator:
    """Works out where and when a blocked workload could start, from running work's time limits.

    It catches up with snapshots only when it is asked something.
    """

    def __init__(self, table: NodeTable, scoring: Scoring) -> None:
        self._table, self._scoring = table, scoring
        # The fleet once everything but the services has ended.
        self._drained = NodeTable(counts=lambda claim: claim.is_service, source=table)
        self._follower = Follower()
        # When the last job on each GPU, and on each node, will have ended.
        self._gpu_ends: Floats = np.zeros((1, 0))
        self._node_ends: Floats = np.zeros(0)
        # By column: the claims on GPUs, less one for each part that has any.
        self._further_gpus: Ints = np.zeros(0, np.int64)
        # Users' scorers and filters may go by more than what is free.
        self._remembers = table.fast_paths and not table.names_holders
        self._trials: dict[Hashable, tuple[Placement, ...]] = {}
        self._drained_fits: dict[Request, tuple[Bools, Bools]] = {}
        # The table's, when those two were last emptied.
        self._record_changes, self._mix = -1, table.mix

    def best_columns(
        self,
        snapshot: Snapshot,
        pending: PendingWorkload,
        user_reserved: Collection[ReservedCapacity],
        taken: Collection[int],
        preempted: Mapping[int, Sequence[ClaimEntry]],
    ) -> list[int]:
        """Enough nodes for the workload: those that time limits free soonest, and then those on
        which the least work is in its way.

        `preempted` has the claims on the nodes where it may stop services, with those ended.
        """
        self._follow(snapshot)
        self._forget_outdated()
        spec = pending.workload.spec
        request = smallest_request(pending.request, spec)
        affected = {
            column: self._drained.free[column] for one in user_reserved for column in one.caps
        }
        for column, claims in preempted.items():
            lasting = (claim for claim in claims if claim.is_service)
            affected[column] = free_after(self._drained.infos[column], lasting)
        nodes, gpus = self._once_drained(request, capped(affected, user_reserved))
        possible = nodes.copy()
        for column in taken:
            possible[column] = False
        if not len(columns := possible.nonzero()[0]):
            return []
        now = NodeFit(self._table, request)
        short = now.arrays.occupancy >= (SHARED if spec.exclusive else TAKEN)
        # The largest share that is missing of any amount that it needs.
        missing = np.zeros(len(short))
        needs = [(now.arrays.free[kind], need) for kind, need in request.amounts.items() if need]
        needs += [(self._table.named.free(name), need) for name, need in request.amounts.named]
        for free_amount, need in needs:
            np.maximum(missing, (need - free_amount) / need, out=missing)
        ready = ((short | (missing > 0)) * self._node_ends)[columns]
        in_the_way = lacking = np.zeros(len(columns))
        if request.gpus:
            gpus = gpus.take(columns, 1)
            free = gpus & (now.arrays.gpu_idle if request.whole else now.free_gpus).take(columns, 1)
            ends = np.where(gpus, self._gpu_ends.take(columns, 1), math.inf)
            ends[free] = 0
            ends.sort(axis=0)
            ready = np.maximum(ready, ends[request.gpus - 1])
            lacking = np.maximum(request.gpus - free.sum(axis=0), 0)
            counts = np.where(gpus, now.arrays.gpu_claims.take(columns, 1), math.inf)
            counts[free] = 0
            in_the_way = jobs_in_the_way(request.gpus, counts, self._further_gpus[columns])
        if spec.exclusive:
            in_the_way = (now.arrays.uses - self._further_gpus)[columns].astype(float)
        # The jobs on the GPUs that it waits for may free the rest too.
        order = np.lexsort((missing[columns] * (lacking == 0), lacking, in_the_way, ready))
        chosen: list[int] = columns[order[: pending.diff.at_least * spec.nodes]].tolist()
        return chosen

    def reserve_for(
        self,
        snapshot: Snapshot,
        pending: PendingWorkload,
        claims: Mapping[int, Sequence[ClaimEntry]],
        user_reserved: Collection[ReservedCapacity],
        now: float,
    ) -> ReservedCapacity | None:
        """A reservation for the workload on these nodes, at the earliest time that it fits."""
        self._follow(snapshot)
        self._forget_outdated()
        table = self._table
        tried: dict[float, tuple[dict[int, FreeResources], tuple[Placement, ...]]] = {}

        def fits_at(time: float) -> bool:
            free = {
                column: free_after(
                    table.infos[column], [c for c in held if c.is_service or c.ends_by > time]
                )
                for column, held in claims.items()
            }
            tried[time] = free, self._trial(pending, capped(free, user_reserved))
            return bool(tried[time][1])

        ends = {max(now, c.ends_by) for held in claims.values() for c in held if not c.is_service}
        times = sorted(ends)
        first = bisect.bisect_left(times, True, key=fits_at)
        if first == len(times):
            return None
        free, placed = tried[times[first]]
        if times[first] == math.inf:
            request = smallest_request(pending.request, pending.workload.spec)
            if 0 < request.gpus < max(len(each.gpu_idle) for each in free.values()):
                wanted = self._once_drained(request, {})[1]
                nearest = only_nearest_gpus(table, request, wanted, capped(free, user_reserved))
                placed = self._trial(pending, nearest) or placed
            free = free_once_cleared(table, claims, placed)
        reason = f"room is held for workload {pending.workload.id}"
        planned = ReservedCapacity({}, times[first], reason, placed, pending.id)
        planned.caps = free_after_placing(table, free, [planned])
        return planned

    def _trial(
        self, pending: PendingWorkload, free: Mapping[int, FreeResources]
    ) -> tuple[Placement, ...]:
        """Where it would go, if these nodes had so much free and it could use no others.

        Cycle after cycle asks the same of a blocked workload, so a single part's answer is kept.
        That holds while a strategy picks a node's GPUs by their room and the request mix alone.
        """
        table, count = self._table, pending.diff.at_least
        key = pending.request, pending.simple_strategy, *free.items()
        if (placed := self._trials.get(key) if pending.simple_strategy else None) is None:
            with assuming_free(table, free):
                placer = Placer(table, pending.workload, pending.request, self._scoring, free)
                placed = placer.place(range(count), count)
            if self._remembers and pending.simple_strategy and len(free) == 1:
                self._trials[key] = placed
        return placed

    def _once_drained(
        self, request: Request, affected: Mapping[int, FreeResources]
    ) -> tuple[Bools, Bools]:
        """The nodes and GPUs that would fit it with only services left, and so much free on the
        affected nodes."""
        if self._drained.moved:
            self._drained.moved.clear()
            self._drained_fits.clear()
        if affected or not (found := self._drained_fits.get(request)):
            with assuming_free(self._drained, affected):
                then = NodeFit(self._drained, request)
                found = then.nodes, then.gpus
            if self._remembers and not affected:
                self._drained_fits[request] = found
        return found

    def _forget_outdated(self) -> None:
        table, count = self._table, len(self._trials) + len(self._drained_fits)
        is_current = table.record_changes == self._record_changes and table.mix is self._mix
        if not is_current or count > _MAX_REMEMBERED:
            self._trials.clear()
            self._drained_fits.clear()
            self._record_changes, self._mix = table.record_changes, table.mix

    def _follow(self, snapshot: Snapshot) -> None:
        if snapshot is self._follower.snapshot:
            return
        drained = self._drained
        with self._follower.advance(snapshot) as changes:
            generation = drained.generation
            drained.sync(snapshot, changes.nodes, changes.claimed, changes.workloads)
            names: Collection[str] = changes.claimed
            if changes.is_reset or drained.generation != generation:
                self._gpu_ends = np.zeros(drained.arrays.gpu_free.shape)
                self._node_ends, names = np.zeros(len(drained.names)), drained.names
                self._further_gpus = np.zeros(len(names), np.int64)
            for name in names:
                if (column := drained.columns.get(name)) is not None:
                    self._note_ends(column, claims_on(snapshot, name))

    def _note_ends(self, column: int, claims: Sequence[ClaimEntry]) -> None:
        slots = self._drained.infos[column].slots
        gpu_ends, node_end = [-math.inf] * len(self._gpu_ends), -math.inf
        for claim in claims:
            if not claim.is_service:
                end = min(claim.ends_by, _SOME_DAY)
                node_end = max(node_end, end)
                for slot in (slots[uuid] for uuid, _ in claim.gpus if uuid in slots):
                    gpu_ends[slot] = max(gpu_ends[slot], end)
        # A claim that is in the way, but has no recorded end, was placed in this very cycle.
        *gpu_ends, node_end = [_SOME_DAY if e == -math.inf else e for e in (*gpu_ends, node_end)]
        self._gpu_ends[:, column], self._node_ends[column] = gpu_ends, node_end
        self._further_gpus[column] = sum([len(claim.gpus) - 1 for claim in claims if claim.gpus])
