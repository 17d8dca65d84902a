"""All that waits, with its place and cause, as `why` would give them for each workload."""

from collections.abc import Iterator
from typing import NamedTuple

from instance_manager.scheduler.cycle.cycle import Cycle
from instance_manager.scheduler.queue.pending import PendingWorkload
from instance_manager.scheduler.queue.waits import Wait


class QueueLine(NamedTuple):
    """Workloads of one owner that stand in the queue by age, and wait for the same thing."""

    # The start of their queue key, which their age completes.
    standing: tuple[bool, int, float]
    owner: str
    cause: Wait
    members: list[PendingWorkload]


def is_at_array_limit(cycle: Cycle, pending: PendingWorkload) -> bool:
    """Whether its array runs as many members as it may, so that room would not help it."""
    scope = pending.scopes[-1]
    return bool(scope.limit) and scope in cycle.quotas.exceeded(pending)


def queue_lines(cycle: Cycle) -> Iterator[QueueLine]:
    for line in cycle.cache.queue.lines():
        head = line[0]
        cause = Wait.ROOM
        if cycle.usage.limited(head.scopes) and cycle.quotas.exceeded(head):
            cause = Wait.ARRAY_LIMIT if is_at_array_limit(cycle, head) else Wait.QUOTA
        yield QueueLine(head.queue_key(cycle.usage_of)[:3], head.scopes[0].name, cause, line[:])
