"""Placing one waiting workload, around the capacity that is reserved for others."""

import contextlib
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from instance_manager.scheduler.cycle.backfill import Backfill
from instance_manager.scheduler.cycle.cache import SchedulerCache
from instance_manager.scheduler.cycle.screening import Screen
from instance_manager.scheduler.cycle.start_estimate import ReservedCapacity, excluding
from instance_manager.scheduler.placement.candidates import NoChoice
from instance_manager.scheduler.placement.placer import Placer, assume, assume_all
from instance_manager.scheduler.plan import Placement
from instance_manager.scheduler.queue.pending import PendingWorkload, UsageOf
from instance_manager.scheduler.queue.quota import QuotaChecker


@dataclass(slots=True)
class Admission:
    """The outcome of trying to place a workload."""

    placed: tuple[Placement, ...] = ()
    # With nothing placed: whether the fleet surely has no room, even counting what is reserved.
    no_room: bool = False
    reserved: Sequence[ReservedCapacity] = ()


class Admitter:
    """Places waiting workloads during one cycle, avoiding the capacity that backfill and users'
    reservations hold for others."""

    def __init__(
        self, cache: SchedulerCache, backfill: Backfill, quotas: QuotaChecker, usage_of: UsageOf
    ) -> None:
        self._cache, self._table, self._backfill = cache, cache.table, backfill
        self._quotas, self._usage_of = quotas, usage_of
        # The fit keys that this cycle does not try. Backfill may still reserve nodes for them.
        self.skipped: list[Hashable] = []
        # Each fit key that was refused, together with the reservations that were in its way.
        self._refused: set[Hashable] = set()
        self.screen: Screen | None = None

    def fit(self, pending: PendingWorkload, indexes: Sequence[int], at_least: int) -> Admission:
        """Place as many of these replicas as fit, and subtract them from the node table."""
        if len(indexes) < at_least:
            return Admission()
        if self._quotas.fitted(pending, 1) is not pending:
            return self._fit_afresh(pending, indexes, at_least)
        unschedulable_at = self._cache.unschedulable_at
        if unschedulable_at and unschedulable_at.get(pending.fit_key) == self._table.freed_count:
            return Admission(no_room=True)
        if not self.screen:
            if pending.simple_strategy and self._cache.remembers_refusals:
                return self._fit_watched(pending, indexes, at_least)
            return self._fit(pending, indexes, at_least)
        if not self.screen.may_fit(pending, at_least):
            return Admission(no_room=True)
        if (admission := self._fit(pending, indexes, at_least)).no_room:
            self.screen.look_again(pending)
        return admission

    def _fit_watched(
        self, pending: PendingWorkload, indexes: Sequence[int], at_least: int
    ) -> Admission:
        """The fast path for a single part: if its request has had to wait before, it is refused
        without a place being chosen."""
        if room := self._cache.rooms.get(pending.request):
            if not room.exists():
                return Admission(no_room=True)
            if (reserved := self.reserved_against(pending)) and not room.exists_outside(reserved):
                return Admission(reserved=reserved)
        admission = self._fit(pending, indexes, at_least)
        if not admission.placed:
            self._cache.rooms.watch(pending.request)
        return admission

    def _fit(self, pending: PendingWorkload, indexes: Sequence[int], at_least: int) -> Admission:
        is_all_open = not self.skipped and self._backfill.reserves_nothing
        if is_all_open and pending.simple_strategy and (admission := self._fit_simple(pending)):
            return admission
        if (
            self._refused
            and (pending.fit_key, *(reserved := self.reserved_against(pending))) in self._refused
        ):
            return Admission(reserved=reserved)
        placer = self._placer(pending)
        if not (placed := placer.place(indexes, at_least)):
            return Admission(no_room=not placer.gave_up)
        if is_all_open:
            return Admission(placed)
        placer.undo()
        reserved = self.reserved_against(pending)
        placed = self.around(reserved, pending, placed, indexes, at_least)
        if not placed and self._cache.remembers_refusals:
            self._refused.add((pending.fit_key, *reserved))
        assume_all(self._table, placed, pending.id)
        return Admission(placed, reserved=reserved)

    def _fit_afresh(
        self, pending: PendingWorkload, indexes: Sequence[int], at_least: int
    ) -> Admission:
        """For work whose quota decides which nodes will do, so that no refusal holds for others."""
        if not (placed := self.trial(pending, indexes, at_least)):
            return Admission()
        reserved = self.reserved_against(pending)
        placed = self.around(reserved, pending, placed, indexes, at_least)
        assume_all(self._table, placed, pending.id)
        return Admission(placed, reserved=reserved)

    def _fit_simple(self, pending: PendingWorkload) -> Admission | None:
        """The fast path for a single part, which needs no `Placer`. None if it cannot tell."""
        scoring, request = self._cache.scoring, pending.request
        fast_path = scoring.fast_path(pending.simple_strategy)
        choice = fast_path(self._table, request, None) if fast_path else NoChoice.UNDECIDED
        if not isinstance(choice, tuple):
            return Admission(no_room=True) if choice is NoChoice.NO_ROOM else None
        part, _ = assume(self._table, request, *choice, True)
        return Admission((Placement(pending.diff.missing[0], (part,), None, scoring.full_score),))

    def around(
        self,
        reserved: Sequence[ReservedCapacity],
        pending: PendingWorkload,
        placed: tuple[Placement, ...],
        indexes: Sequence[int],
        at_least: int,
    ) -> tuple[Placement, ...]:
        """Redo placements that were found with no regard to reservations, where that matters."""
        used = {self._table.columns[part.node] for one in placed for part in one.parts}
        if any(used & one.caps.keys() for one in reserved):
            with self.excluding(reserved):
                placed = self.trial(pending, indexes, at_least)
        # Nobody else can use its reserved GPUs, so it takes those before any others.
        if placed and (own := self._backfill.own_reservations(pending)):
            with self.excluding([*reserved, own]):
                return self.trial(pending, indexes, len(placed), own.caps.keys()) or placed
        return placed

    def reserved_against(self, pending: PendingWorkload) -> list[ReservedCapacity]:
        """The capacity that the workload may not use, because it is reserved for others."""
        queue_key = pending.queue_key(self._usage_of)
        while self.skipped:
            heads = self._cache.queue.heads_of(self.skipped.pop(), self._usage_of)
            if first := next((head for head in heads if self._may_reserve(head[1])), None):
                self._backfill.add_blocked(*first)
        self._backfill.reserve_ahead_of(queue_key, self._may_reserve)
        return self._backfill.reserved_against(queue_key, pending)

    def excluding(
        self, reserved: Sequence[ReservedCapacity]
    ) -> contextlib.AbstractContextManager[None]:
        return excluding(self._table, reserved)

    def trial(
        self,
        pending: PendingWorkload,
        indexes: Sequence[int],
        at_least: int,
        only: Collection[int] = (),
    ) -> tuple[Placement, ...]:
        """Where the replicas would go, leaving the node table as it was.

        `only` holds the columns to choose from; the default is all.
        """
        placer = self._placer(self._quotas.fitted(pending, len(indexes)), only)
        placed = placer.place(indexes, at_least)
        placer.undo()
        return placed

    def _placer(self, pending: PendingWorkload, only: Collection[int] = ()) -> Placer:
        return Placer(self._table, pending.workload, pending.request, self._cache.scoring, only)

    def _may_reserve(self, pending: PendingWorkload) -> bool:
        """Backfill reserves nothing for a service that is up already, or for work over quota."""
        workload = pending.workload
        if workload.promised_nodes:
            return True
        return not (workload.replicas or self._quotas.exceeded(pending))
