"""Backfill: later work may start early, but only if it delays no blocked workload ahead of it.

Three things reserve capacity. A user's reservation holds named GPUs for a span of time. A backfill
reservation, called `planned` here as in Slurm, holds the nodes on which a blocked workload will
start soonest. A nomination is a backfill reservation on the nodes where a workload has preempted
others; the workload's record lists those as `promised_nodes`.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Final

from instance_manager.common.amounts import NOTHING
from instance_manager.scheduler.cycle.cache import SchedulerCache
from instance_manager.scheduler.cycle.screening import Screen
from instance_manager.scheduler.cycle.start_estimate import ReservedCapacity, capped
from instance_manager.scheduler.cycle.victims import spare_replicas
from instance_manager.scheduler.placement.placer import subtract_part
from instance_manager.scheduler.plan import Placement
from instance_manager.scheduler.queue.pending import PendingWorkload, QueueKey
from instance_manager.scheduler.resources.node import subtract
from instance_manager.state.claims import ClaimEntry
from instance_manager.state.snapshot import Snapshot, claims_on, reservations_of
from instance_manager.state.workload_lifecycle import is_service
from instance_manager.v1.queue_pb2 import Reservation

# Backfill reserves nodes for this many of the first blocked workloads, and no node twice.
# One would do for a fleet that is all alike; more would leave more standing idle.
_MAX_BACKFILL_RESERVATIONS: Final = 4
# After finding no reservation for this many of one owner's, it tries no more of them in that cycle.
_MAX_FAILURES_PER_OWNER: Final = 50


def is_for(reservation: Reservation, pending: PendingWorkload) -> bool:
    workload = pending.workload
    if reservation.user:
        return reservation.user == workload.owner
    return reservation.project == workload.spec.project


def _after_preempting(
    claims: Mapping[int, Sequence[ClaimEntry]], spare: Mapping[str, int]
) -> dict[int, list[ClaimEntry]]:
    """The claims by column, as if each service's `spare` replicas were preempted at once."""
    stopped: defaultdict[str, set[str]] = defaultdict(set)

    def after(claim: ClaimEntry) -> ClaimEntry:
        attempts = stopped[claim.workload_id]
        if claim.is_service and len(attempts) < spare.get(claim.workload_id, 0):
            attempts.add(claim.attempt_id)
        is_stopped = claim.attempt_id in attempts
        return claim._replace(ends_by=0, is_service=False) if is_stopped else claim

    return {column: list(map(after, held)) for column, held in claims.items()}


class Backfill:
    """Knows, during one cycle, which capacity is reserved against which workload.

    A backfill reservation is costly to work out, so that is put off until some later workload could
    start.
    """

    def __init__(
        self, cache: SchedulerCache, snapshot: Snapshot, now: float, errors: dict[str, Exception]
    ) -> None:
        """`errors` gets, by id, the blocked workloads for which reserving raises."""
        self._errors = errors
        self._table, self._estimator = cache.table, cache.estimator
        self._preemptible = cache.preemptible
        self._parking = cache.parking
        self._snapshot, self._now = snapshot, now
        live = (r.value for _, r in sorted(reservations_of(snapshot).items()) if r.value.end > now)
        self._user_reservations = [
            (reservation, self._capacity_of(reservation)) for reservation in live
        ]
        self.has_user_reservations = bool(self._user_reservations)
        self._blocked: list[tuple[QueueKey, PendingWorkload]] = []
        self._planned: list[tuple[QueueKey, ReservedCapacity]] = []
        self._failures: Counter[str] = Counter()
        self._placed: list[tuple[PendingWorkload, Sequence[Placement]]] = []
        # This cycle's claims by column, filled in from `_placed` when they are needed.
        self._new_claims: defaultdict[int, list[ClaimEntry]] = defaultdict(list)

    @property
    def reserves_nothing(self) -> bool:
        return not (self._user_reservations or self._blocked or self._planned)

    def add_blocked(self, queue_key: QueueKey, pending: PendingWorkload) -> None:
        """Note that a workload found no room, and so may be due a backfill reservation."""
        heapq.heappush(self._blocked, (queue_key, pending))

    def _has_more_to_reserve(self, queue_key: QueueKey) -> bool:
        if not self._blocked or self._blocked[0][0] >= queue_key:
            return False
        is_nominated = bool(self._blocked[0][1].workload.promised_nodes)
        return is_nominated or len(self._planned) < _MAX_BACKFILL_RESERVATIONS

    def reserve_ahead_of(
        self, queue_key: QueueKey, may_reserve: Callable[[PendingWorkload], bool]
    ) -> None:
        """Make the backfill reservations of the blocked workloads ahead of this queue position."""
        while self._has_more_to_reserve(queue_key):
            its_key, pending = heapq.heappop(self._blocked)
            owner = pending.scopes[0].name
            is_given_up = self._failures[owner] >= _MAX_FAILURES_PER_OWNER
            if is_given_up and not pending.workload.promised_nodes:
                continue
            try:
                if not may_reserve(pending):
                    continue
                planned = self.estimate(pending)
            except Exception as error:  # It is no fault of the later workload that asked.
                self._errors[pending.id], planned = error, None
            if planned:
                self._planned.append((its_key, planned))
            else:
                self._failures[owner] += 1

    def estimate(
        self, pending: PendingWorkload, queue_key: QueueKey | None = None
    ) -> ReservedCapacity | None:
        """Where and when it could start, on nodes that are not reserved for work ahead of it."""
        user_reserved = self._user_reserved_against(pending)
        nominated = pending.workload.promised_nodes
        ahead = [one for key, one in self._planned if queue_key is None or key < queue_key]
        columns = [self._table.columns[name] for name in nominated if name in self._table.columns]
        services = [
            other
            for other in self._preemptible.values()
            if is_service(other) and other.spec.priority < pending.workload.spec.priority
        ]
        spare = {service.id: spare_replicas(service) for service in services}
        if not columns:
            taken = {column for planned in ahead for column in planned.caps}
            nodes = {part.node for one in services for r in one.replicas for part in r.parts}
            preempted = {
                column: _after_preempting({column: self.claims_on(column)}, spare)[column]
                for column in map(self._table.columns.get, nodes)
                if column is not None
            }
            columns = self._estimator.best_columns(
                self._snapshot, pending, user_reserved, taken, preempted
            )
        claims = _after_preempting({column: self.claims_on(column) for column in columns}, spare)
        # Several workloads may be nominated to one node, and each has its own part of it.
        for other in (one for one in ahead if one.is_nomination):
            for node, amounts, gpus, whole in (part for one in other.placed for part in one.parts):
                if (column := self._table.columns[node]) in claims:
                    claim = ClaimEntry(other.workload_id, "", amounts, gpus, True, math.inf, True)
                    claims[column].append(claim._replace(is_exclusive=whole))
        if not claims:
            return None
        planned = self._estimator.reserve_for(
            self._snapshot, pending, claims, user_reserved, self._now
        )
        if planned and nominated:
            planned.needed_at = -math.inf
        return planned

    def could_ever_fit(self, pending: PendingWorkload) -> bool:
        """Whether it would fit once everything but the services has ended."""
        if not Screen(self._parking.empty_fleet(self._snapshot)).may_fit(
            pending, pending.diff.at_least
        ):
            return False
        columns = self._estimator.best_columns(self._snapshot, pending, (), (), {})
        return len(columns) >= pending.workload.spec.nodes

    def reserved_against(
        self, queue_key: QueueKey, pending: PendingWorkload
    ) -> list[ReservedCapacity]:
        planned = self.planned_against(queue_key, pending.seconds)
        return self._user_reserved_against(pending) + planned

    def own_reservations(self, pending: PendingWorkload) -> ReservedCapacity | None:
        """Caps that leave it only the GPUs of its own user reservations; None if it has none."""
        own = [
            reserved
            for reservation, reserved in self._user_reservations
            if self._now + pending.seconds > reserved.needed_at and is_for(reservation, pending)
        ]
        if not own or not pending.request.may_take_gpus:
            return None
        empty = {column: self._table.infos[column].empty for one in own for column in one.caps}
        if pending.request.constraints.exclusive:
            return ReservedCapacity(empty, self._now, "")
        caps = {}
        for column, rest in capped(empty, own).items():
            others = [(s, 0) for s, free in enumerate(rest.gpu_free) if free or rest.gpu_idle[s]]
            caps[column] = subtract(self._table.infos[column], empty[column], NOTHING, others)
        return ReservedCapacity(caps, self._now, "")

    def planned_against(self, queue_key: QueueKey, seconds: float) -> list[ReservedCapacity]:
        """The backfill reservations that work at this position could delay by running so long."""
        ends_by = self._now + seconds
        return [
            planned
            for its_key, planned in self._planned
            # Where no time limit says when the room will be there, any work could delay it.
            if its_key < queue_key and not ends_by <= planned.needed_at < math.inf
        ]

    def record_placed(
        self,
        pending: PendingWorkload,
        placed: Sequence[Placement],
        reserved: Sequence[ReservedCapacity],
    ) -> None:
        """Note new placements. What they take beside a reservation is then gone for others."""
        self._placed.append((pending, placed))
        if not reserved:
            return
        for planned in (planned for _, planned in self._planned if planned in reserved):
            for part in (part for placement in placed for part in placement.parts):
                if (column := self._table.columns[part.node]) in planned.caps:
                    info, cap = self._table.infos[column], planned.caps[column]
                    planned.caps[column] = subtract_part(info, cap, part)

    def claims_on(self, column: int) -> list[ClaimEntry]:
        """The node's stored claims, and those that this cycle has added."""
        while self._placed:
            pending, placed = self._placed.pop()
            end = self._now + pending.seconds, is_service(pending.workload)
            for placement in placed:
                for rank, (node, amounts, gpus, whole) in enumerate(placement.parts):
                    claim = ClaimEntry(
                        pending.workload.id, "", amounts, gpus, not rank, *end, is_exclusive=whole
                    )
                    self._new_claims[self._table.columns[node]].append(claim)
        name = self._table.names[column]
        return [*claims_on(self._snapshot, name), *self._new_claims[column]]

    def _user_reserved_against(self, pending: PendingWorkload) -> list[ReservedCapacity]:
        ends_by = self._now + pending.seconds
        return [
            reserved
            for reservation, reserved in self._user_reservations
            if pending.request.may_take_gpus
            and ends_by > reserved.needed_at
            and not is_for(reservation, pending)
        ]

    def _capacity_of(self, reservation: Reservation) -> ReservedCapacity:
        caps = {}
        for gpus in reservation.gpus:
            if (column := self._table.columns.get(gpus.node)) is not None:
                info = self._table.infos[column]
                whole = [(info.slots[uuid], 0) for uuid in gpus.uuids if uuid in info.slots]
                caps[column] = subtract(info, info.empty, NOTHING, whole)
        whom = reservation.user or f"project {reservation.project}"
        return ReservedCapacity(
            caps, reservation.start, f"GPUs are reserved for {whom} ({reservation.id})"
        )
