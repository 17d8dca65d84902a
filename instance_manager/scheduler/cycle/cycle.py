"""One scheduling cycle: going down the queue once and deciding about each workload."""

import math
from collections.abc import Collection, Hashable, Sequence

from instance_manager.scheduler.cycle.admission import Admission, Admitter
from instance_manager.scheduler.cycle.backfill import Backfill
from instance_manager.scheduler.cycle.budget import Budget
from instance_manager.scheduler.cycle.cache import SchedulerCache
from instance_manager.scheduler.cycle.node_sizes import FewestGpus
from instance_manager.scheduler.cycle.preemption import Preemptor
from instance_manager.scheduler.cycle.screening import Screen
from instance_manager.scheduler.cycle.start_estimate import ReservedCapacity
from instance_manager.scheduler.plan import Decision
from instance_manager.scheduler.queue.pending import PendingWorkload, Verdict
from instance_manager.scheduler.queue.policy import QueuePolicy
from instance_manager.scheduler.queue.quota import QuotaChecker
from instance_manager.scheduler.queue.usage import CycleUsage
from instance_manager.state.snapshot import Snapshot


class Cycle:
    """Offers each waiting workload its chance, in queue order, and collects the decisions.

    It holds the helpers whose state lasts for one cycle: quotas, backfill, admission and
    preemption.
    """

    def __init__(
        self, cache: SchedulerCache, snapshot: Snapshot, policy: QueuePolicy, now: float
    ) -> None:
        self.cache, self.snapshot, self._policy = cache, snapshot, policy
        self.usage = CycleUsage(cache.usage_index, snapshot, policy, now)
        self.usage_of = self.usage.recent_gpu_seconds
        fewest_gpus = FewestGpus(cache, snapshot)
        self.quotas = QuotaChecker(self.usage, self.usage_of, fewest_gpus)
        # By id: the workloads that were passed over because deciding about them raised.
        self.failures: dict[str, Exception] = {}
        self.backfill = Backfill(cache, snapshot, now, self.failures)
        self.admitter = Admitter(cache, self.backfill, self.quotas, self.usage_of)
        self.preemptor = Preemptor(
            cache, snapshot, self.usage, self.quotas, self.backfill, self.admitter
        )
        self.decisions: list[Decision] = []
        self._budget: Budget | None = None

    def run(self, most_parts: int | None = None) -> None:
        """Go down the queue, adding to `decisions`, until about `most_parts` have been placed."""
        cache, queue = self.cache, self.cache.queue
        self._budget = Budget(most_parts, queue.arrivals) if most_parts else None
        queue.arrivals.clear()
        if cache.fast_paths:
            queue.start_newcomers(self.usage_of, self._start_newcomer)
        else:
            queue.group_newcomers()
        fit_keys = self._screened() if len(queue.groups) > cache.screens_above else queue.groups
        if cache.fast_paths:
            self._skip_unschedulable(fit_keys)
        queue.serve(set(fit_keys).difference(self.admitter.skipped), self.usage_of, self._offer)
        if self._budget:
            self.decisions = self._budget.kept(self.decisions)

    def _screened(self) -> list[Hashable]:
        self.admitter.screen = Screen(self.cache.table) if self.cache.fast_paths else None
        return self.cache.parking.unparked(self.snapshot, self.cache.queue)

    def _skip_unschedulable(self, fit_keys: Collection[Hashable]) -> None:
        """Work that found no room is not tried again until something has been freed."""
        cache, freed_count = self.cache, self.cache.table.freed_count
        for known in (cache.unschedulable_at, cache.preemption_futile_at):
            for fit_key in known.keys() - fit_keys if known else ():
                del known[fit_key]
        # Preemption and quotas need to see the blocked work too.
        if cache.unschedulable_at and not cache.preemptible and not self._policy.quotas:
            refused = cache.unschedulable_at.items()
            self.admitter.skipped = [fit_key for fit_key, at in refused if at == freed_count]

    def _start_newcomer(self, pending: PendingWorkload) -> bool:
        """The fast path for a workload with nobody ahead of it. False leaves it to `_offer`."""
        diff, budget, shown = pending.diff, self._budget, self.cache.table.shown
        if (budget and budget.is_spent) or pending.revision is not None:
            return False
        if self.backfill.has_user_reservations or self.usage.limited(pending.scopes):
            return False
        try:
            placed = self.admitter.fit(pending, diff.missing, diff.at_least).placed
        except Exception as error:
            self.failures[pending.id] = error
            return True
        if placed:
            self.backfill.record_placed(pending, placed, ())
            self.decisions.append(Decision(pending.id, placed))
            if budget:
                budget.charge(pending, len(placed), self.cache.table.shown - shown)
        return bool(placed)

    def _offer(self, pending: PendingWorkload) -> Verdict:
        if self._budget and self._budget.is_spent:
            return Verdict.END_CYCLE
        try:
            return self._serve(pending)
        except Exception as error:
            self.failures[pending.id] = error
            return Verdict.NEXT

    def _serve(self, pending: PendingWorkload) -> Verdict:
        refusal = self._start(pending)
        if not refusal or (pending.otherwise and not self._start(pending.otherwise)):
            return Verdict.NEXT
        if self._preempt(pending) or (pending.otherwise and self._preempt(pending.otherwise)):
            return Verdict.END_CYCLE
        return self._refuse(pending, *refusal)

    def _start(self, pending: PendingWorkload) -> tuple[Admission, float] | None:
        """Place what the workload's quotas allow, or replace one of its old replicas.

        If it can do neither, it returns the failed admission and how many replicas were allowed.
        """
        workload, diff, shown = pending.workload, pending.diff, self.cache.table.shown
        limited = self.usage.limited(pending.scopes)
        allowed = self.quotas.allowed_replicas(pending) if limited else math.inf
        missing = diff.missing if allowed >= len(diff.missing) else diff.missing[: int(allowed)]
        admission = self.admitter.fit(pending, missing, diff.at_least)
        if diff.replace and not admission.placed:
            old = next(r for r in workload.replicas if r.attempt_id == diff.replace)
            if not diff.only_beside and (decision := self.preemptor.replace_in_place(pending, old)):
                self.decisions.append(decision)
                return None
            if allowed:
                admission = self.admitter.fit(pending, [old.index], 1)
        if self._budget:
            self._budget.charge(pending, len(admission.placed), self.cache.table.shown - shown)
        if not admission.placed:
            return admission, allowed
        if limited:
            self.quotas.charge(pending, len(admission.placed), admission.placed)
        self.backfill.record_placed(pending, admission.placed, admission.reserved)
        quotas = tuple(map(str, limited))
        self.decisions.append(
            Decision(workload.id, admission.placed, quotas=quotas, revision=pending.revision)
        )
        return None

    def _preempt(self, pending: PendingWorkload) -> bool:
        """Returns whether there is work to preempt for it."""
        is_settled, may_preempt = (
            not self.decisions,
            self.cache.preemptible and pending.diff.missing,
        )
        if not may_preempt or not (victims := self.preemptor.victims_for(pending, is_settled)):
            return False
        # A preemption gets a plan to itself, so it never rests on uncommitted decisions.
        if is_settled:
            self.decisions.append(self.preemptor.preemption(pending, victims))
        return True

    def _refuse(self, pending: PendingWorkload, admission: Admission, allowed: float) -> Verdict:
        """For a workload that cannot start: have backfill reserve nodes for it.

        The verdict says which of the workloads behind it need not be tried.
        """
        cache, diff = self.cache, pending.diff
        if pending.workload.promised_nodes:
            self.quotas.charge(pending, diff.at_least)
        elif allowed < diff.at_least:
            self.quotas.save_up(pending, self.backfill.could_ever_fit)
            return Verdict.LINE_BLOCKED
        fitted = (
            pending
            if pending.workload.promised_nodes
            else self.quotas.fitted(pending, diff.at_least)
        )
        self.backfill.add_blocked(pending.queue_key(self.usage_of), fitted)
        if fitted is not pending:  # Another owner's quota may allow larger nodes.
            return Verdict.LINE_BLOCKED
        if admission.reserved:
            blocks_all = self._blocks_whole_group(pending, admission.reserved)
            return Verdict.NO_ROOM if blocks_all else Verdict.LINE_BLOCKED
        if not admission.no_room:
            return Verdict.NEXT
        # A fit key that is an id means that more than free room matters, so nothing is kept.
        if cache.remembers_refusals and not isinstance(pending.fit_key, str):
            cache.unschedulable_at[pending.fit_key] = cache.table.freed_count
        # A reservation may let another owner preempt where this one cannot.
        may_differ = cache.preemptible and self.backfill.has_user_reservations
        return Verdict.LINE_BLOCKED if may_differ else Verdict.NO_ROOM

    def _blocks_whole_group(
        self, pending: PendingWorkload, reserved: Sequence[ReservedCapacity]
    ) -> bool:
        """Whether the same reservations block all later work with its fit key, however short."""
        briefest = min(self.cache.queue.groups[pending.fit_key].seconds)
        return self.backfill.planned_against(pending.queue_key(self.usage_of), briefest) == reserved
