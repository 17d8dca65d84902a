"""Changing an autoscaled service's count, which is stored as its spec's `replicas`."""

from instance_manager.common.errors import InvalidInput
from instance_manager.state.specs import bounded_replicas
from instance_manager.state.tables import copy_of
from instance_manager.state.workload_lifecycle import is_active
from instance_manager.v1.workload_pb2 import CountChange, Workload, WorkloadSpec


def set_count(draft: Workload, count: int, reason: str, now: float) -> None:
    if count == draft.spec.replicas:
        return
    change = CountChange(at=now, previous_replicas=draft.spec.replicas, reason=reason)
    draft.last_scaling.CopyFrom(change)
    draft.spec.replicas = count
    # The room that it preempted for a replica is no longer wanted.
    if count <= len({replica.index for replica in draft.replicas if is_active(replica)}):
        draft.ClearField("promised_nodes")
        draft.ClearField("victims")


def set_count_by_hand(draft: Workload, count: int, caller: str, now: float) -> None:
    if count != bounded_replicas(draft.spec, count):
        policy = draft.spec.autoscale
        raise InvalidInput(
            f"the service autoscales from {policy.min} to {policy.max} replicas; choose a count in "
            "that range, or change `autoscale` in its file and `gim apply` it"
        )
    set_count(draft, count, f"set by {caller}", now)


def replace_spec(draft: Workload, spec: WorkloadSpec, now: float) -> None:
    """Give a live service a new spec. If that autoscales, the count only moves into its bounds."""
    if not spec.HasField("autoscale"):
        draft.spec.CopyFrom(spec)
        draft.ClearField("last_scaling")
        return
    (spec := copy_of(spec)).replicas = draft.spec.replicas
    draft.spec.CopyFrom(spec)
    set_count(draft, bounded_replicas(spec, spec.replicas), "its limits changed", now)
