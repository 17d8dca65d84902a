"""The order of all that waits, for a reader that keeps its own index of it."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Set

from instance_manager.scheduler.cycle.cycle import Cycle
from instance_manager.scheduler.queue.pending import PendingWorkload, length_without
from instance_manager.scheduler.queue.policy import QuotaScope
from instance_manager.scheduler.queue.waits import Wait


class ArrayLimits:
    """Tells which members wait for their array's limit, so that room would not help them.

    If the limit lets two more start, the first two wait for room, and the rest for the limit.
    """

    def __init__(self, finished: Cycle) -> None:
        self._cycle = finished

    def holds_back(self, pending: PendingWorkload) -> bool:
        scope = pending.scopes[-1]
        if not scope.limit:
            return False
        if scope in self._cycle.quotas.exceeded(pending):
            return True
        # A member that is partly running has had its turn, and one that is not stored has none.
        is_in_line = not pending.workload.replicas and pending.id in self._cycle.cache.queue.by_id
        return is_in_line and pending.id not in self.next_of(scope)

    def next_of(self, scope: QuotaScope) -> Set[str]:
        """The ids of the array's members that its limit would let start."""
        return self._next.get(scope, frozenset())

    @functools.cached_property
    def _next(self) -> dict[QuotaScope, set[str]]:
        usage, fronts = self._cycle.usage, defaultdict[QuotaScope, list[PendingWorkload]](list)
        for line in self._cycle.cache.queue.lines():
            if (scope := line[0].scopes[-1]).limit and not line[0].workload.replicas:
                fronts[scope] += line[: int(usage.jobs_left(scope))]
        return {
            scope: {one.id for one in sorted(front)[: int(usage.jobs_left(scope))]}
            for scope, front in fronts.items()
        }


class QueueOrder:
    """Places and causes as `why` would give them. It holds until the scheduler is next used."""

    def __init__(self, finished: Cycle, limits: ArrayLimits) -> None:
        self._cycle, self._cache, self._limits = finished, finished.cache, limits
        self.usage_of = finished.usage_of

    def take_changed(self) -> Set[str] | None:
        """The ids whose group may have changed since the last call, or None if any may have."""
        changed, self._cache.reread = self._cache.reread, set()
        return changed

    def group_of(self, workload_id: str) -> Hashable:
        """None if it does not wait. Those of one group have the same standing, but for those that
        `next_of_array` gives."""
        if not (pending := self._cache.queue.by_id.get(workload_id)):
            return self._cache.delayed.get(workload_id)
        # An array's limit does not hold back a member that is partly running.
        is_apart = pending.scopes[-1].limit and pending.workload.replicas
        return workload_id if is_apart else (pending.rank[:2], pending.scopes)

    def next_of_array(self, workload_id: str) -> Set[str]:
        """If it is a member of an array with a limit: those that the limit would let start."""
        pending = self._cache.queue.by_id.get(workload_id)
        is_limited = pending and pending.scopes[-1].limit and not pending.workload.replicas
        return self._limits.next_of(pending.scopes[-1]) if pending and is_limited else frozenset()

    def standing_of(self, workload_id: str) -> tuple[bool, int, float] | Wait:
        """The start of its queue key, which its age completes, or why it has no place."""
        if not (pending := self._cache.queue.by_id.get(workload_id)):
            return self._cache.delayed.get(workload_id, Wait.OTHER)
        if self._limits.holds_back(pending):
            return Wait.ARRAY_LIMIT
        return pending.queue_key(self.usage_of)[:3]

    def cause_in_queue(self, workload_id: str) -> Wait:
        """For a workload that has a place."""
        return (
            Wait.QUOTA if self._is_over_quota(self._cache.queue.by_id[workload_id]) else Wait.ROOM
        )

    def count_over_quota(self) -> int:
        over = (line for line in self._cache.queue.lines() if self._is_over_quota(line[0]))
        return sum(length_without(line, self._limits.holds_back) for line in over)

    def _is_over_quota(self, pending: PendingWorkload) -> bool:
        cycle = self._cycle
        scopes = cycle.quotas.exceeded(pending) if cycle.usage.limited(pending.scopes) else ()
        return bool(scopes) and not any(scope.limit for scope in scopes)
