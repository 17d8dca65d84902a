"""Marking the replicas that must finish their requests before they are told to stop."""

from typing import Final

from instance_manager.state.specs import spec_at
from instance_manager.v1.workload_pb2 import Part, Replica, Workload

# Long enough for a load balancer that lists the endpoints each second to have dropped one.
LINGER_SECONDS: Final = 2.0
DEFAULT_DRAIN_SECONDS: Final = 60.0
_DRAINING_CAUSES: Final = frozenset(
    {Replica.CANCELLED, Replica.SCALED_DOWN, Replica.REPLACED, Replica.EVICTED, Replica.PREEMPTED}
)


def update_draining(before: Workload, draft: Workload, now: float) -> None:
    """Begin the drain of each replica that this change to a service stops, and end that of each
    which can no longer answer or was cancelled by force."""
    if not (leaving := [replica for replica in draft.replicas if replica.stop_cause]):
        return
    was_active = {replica.attempt_id for replica in before.replicas if not replica.stop_cause}
    spec = draft.spec
    seconds = spec.drain_seconds if spec.HasField("drain_seconds") else DEFAULT_DRAIN_SECONDS
    for replica in leaving:
        may_answer = not replica.killed and all(p.state == Part.RUNNING for p in replica.parts)
        if not may_answer or replica.stop_cause not in _DRAINING_CAUSES:
            replica.drain_deadline = 0
        elif replica.attempt_id in was_active and spec_at(draft, replica.revision).port:
            replica.draining_since = now
            replica.drain_deadline = now + max(seconds, LINGER_SECONDS)
