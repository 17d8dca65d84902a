"""When a replica may start again, and how long one may take to become ready."""

import math
from typing import Final

from instance_manager.state.revisions import SETTLE_SECONDS
from instance_manager.state.specs import needs_preparing, prepared_at
from instance_manager.state.workload_lifecycle import is_active
from instance_manager.v1.workload_pb2 import Part, Replica, WorkloadSpec

MAX_BACK_OFF_SECONDS: Final = 60.0
# A new replica that is not ready after this long stalls the roll-out.
_STALL_SECONDS: Final = 600.0


def next_start(last: Replica | None, revision: int) -> float:
    """When an index may start a replica of this revision, given its last attempt."""
    if last is None or is_active(last) or last.stop_cause == Replica.NODE_LOST:
        return -math.inf
    if any(part.state != Part.ENDED for part in last.parts):
        return math.inf
    if last.stop_cause == Replica.FAILURE and last.revision == revision:
        return last.exit.at + min(2.0 ** min(last.failures - 1, 16), MAX_BACK_OFF_SECONDS)
    return -math.inf


def settles_at(replica: Replica) -> float:
    return replica.ready_at + SETTLE_SECONDS if replica.ready_at else math.inf


def stalls_at(spec: WorkloadSpec, replica: Replica) -> float:
    """A pull takes as long as its image needs, and has a deadline of its own."""
    if replica.ready_at or (
        needs_preparing(spec) and not all(part.prepared_at for part in replica.parts)
    ):
        return math.inf
    return prepared_at(spec, replica) + _STALL_SECONDS
