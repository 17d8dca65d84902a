"""The order of all that waits, for a reader that keeps its own index of it."""

from collections.abc import Hashable, Set

from instance_manager.scheduler.cycle.cycle import Cycle
from instance_manager.scheduler.queue.pending import PendingWorkload
from instance_manager.scheduler.queue.waits import Wait


def is_at_array_limit(cycle: Cycle, pending: PendingWorkload) -> bool:
    """Whether its array runs as many members as it may, so that room would not help it."""
    scope = pending.scopes[-1]
    return bool(scope.limit) and scope in cycle.quotas.exceeded(pending)


class QueueOrder:
    """Places and causes as `why` would give them. It holds until the scheduler is next used."""

    def __init__(self, finished: Cycle) -> None:
        self._cycle, self._cache = finished, finished.cache
        self.usage_of = finished.usage_of

    def take_changed(self) -> Set[str] | None:
        """The ids whose group may have changed since the last call, or None if any may have."""
        changed, self._cache.reread = self._cache.reread, set()
        return changed

    def group_of(self, workload_id: str) -> Hashable:
        """None if it does not wait. Those of one group always have the same standing."""
        if not (pending := self._cache.queue.by_id.get(workload_id)):
            return self._cache.delayed.get(workload_id)
        # An array's limit does not hold back a member that is partly running.
        is_apart = pending.scopes[-1].limit and pending.workload.replicas
        return workload_id if is_apart else (pending.rank[:2], pending.scopes)

    def standing_of(self, workload_id: str) -> tuple[bool, int, float] | Wait:
        """The start of its queue key, which its age completes, or why it has no place."""
        if not (pending := self._cache.queue.by_id.get(workload_id)):
            return self._cache.delayed.get(workload_id, Wait.OTHER)
        if is_at_array_limit(self._cycle, pending):
            return Wait.ARRAY_LIMIT
        return pending.queue_key(self.usage_of)[:3]

    def cause_in_queue(self, workload_id: str) -> Wait:
        """For a workload that has a place."""
        return (
            Wait.QUOTA if self._is_over_quota(self._cache.queue.by_id[workload_id]) else Wait.ROOM
        )

    def count_over_quota(self) -> int:
        return sum(len(line) for line in self._cache.queue.lines() if self._is_over_quota(line[0]))

    def _is_over_quota(self, pending: PendingWorkload) -> bool:
        cycle = self._cycle
        scopes = cycle.quotas.exceeded(pending) if cycle.usage.limited(pending.scopes) else ()
        return bool(scopes) and not any(scope.limit for scope in scopes)
