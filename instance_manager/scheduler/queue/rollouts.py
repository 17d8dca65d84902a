"""Whether a service's roll-out has finished, for those who wait for it."""

from instance_manager.state.revisions import SETTLE_SECONDS
from instance_manager.state.specs import minimum_replicas
from instance_manager.state.workload_lifecycle import (
    describe_exit,
    is_active,
    latest_attempts_at,
)
from instance_manager.v1.workload_pb2 import Replica, Workload


def is_rolled_out(service: Workload) -> bool:
    """Whether only the latest revision runs, with all of its replicas ready, and enough of them."""
    replicas = [r for r in service.replicas if r.stop_cause != Replica.NODE_LOST]
    return (
        not service.HasField("outcome")
        and all(r.revision == service.revision for r in replicas)
        and all(r.ready_at for r in replicas if is_active(r))
        and service.ready_replicas >= min(minimum_replicas(service.spec), service.spec.replicas)
    )


def settled_at(service: Workload) -> float:
    """When each replica that is ready now will have been so for long enough to be trusted."""
    return max((r.ready_at + SETTLE_SECONDS for r in service.replicas if is_active(r)), default=0)


def rollout_failure(service: Workload) -> str:
    """How a replica of the latest revision has failed, or "" if none is waiting to be restarted."""
    for replica in latest_attempts_at(service, service.revision).values():
        if replica.stop_cause == Replica.FAILURE:
            return f"replica {replica.index} failed ({describe_exit(replica.exit)})"
    return ""
