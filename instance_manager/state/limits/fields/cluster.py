"""Limits on the requests about the queue, the fleet, tokens and outside autoscalers' records."""

from typing import Final

from gim_storage import MAX_KEY_BYTES, MAX_WRITES
from instance_manager.state.limits.fields.shared import (
    AGES,
    ANY_NUMBER,
    MODELS,
    ON_SUBMIT,
    PAGE,
    PAGE_SIZE,
    REFERENCE,
    REMARK,
    STATES,
    TOO_MANY_WORKLOADS,
    VERSION,
    WORKLOAD_LABELS,
    Limits,
)
from instance_manager.state.limits.maxima import MAX_NAME_LENGTH, MAX_SUBMISSIONS
from instance_manager.state.limits.rules import (
    FLAG,
    NESTED,
    Many,
    cut,
    number,
    one_of,
    text,
    unchecked,
)
from instance_manager.v1 import cluster_service_pb2 as cluster
from instance_manager.v1 import election_service_pb2 as election
from instance_manager.v1 import fleet_service_pb2 as fleet
from instance_manager.v1 import instance_pb2 as instance
from instance_manager.v1 import instance_service_pb2 as autoscaler
from instance_manager.v1 import queue_service_pb2 as queue

_KEY: Final = text(MAX_KEY_BYTES)
_HOLDER: Final = text(MAX_NAME_LENGTH).saying(
    f"a user or project has at most {MAX_NAME_LENGTH} characters"
)
_INSTANCE_VERSION: Final = number(-1, 2**63 - 1)
_NOT_READ: Final = unchecked("anything, as it is neither read nor stored")

QUEUE: Final[Limits] = {
    queue.ExplainRequest: {
        "workload": REFERENCE,
        "dry_run": ON_SUBMIT,
        "earlier": Many(MAX_SUBMISSIONS, ON_SUBMIT, message=TOO_MANY_WORKLOADS),
    },
    queue.ListHistoryRequest: {
        "limit": PAGE_SIZE,
        "page_token": REFERENCE,
        "name": REFERENCE,
        "array_id": REFERENCE,
        "since": number(0, AGES),
        "states": STATES,
        "owner": REFERENCE,
        "project": REFERENCE,
        "labels": WORKLOAD_LABELS,
    },
    queue.GetUsageReportRequest: {
        "since": number(0, AGES),
        "until": number(0, AGES),
        "by_day": FLAG,
        "time_zone": text(MAX_NAME_LENGTH),
    },
    queue.CreateReservationRequest: {
        "user": _HOLDER,
        "project": _HOLDER,
        "start": number(0, AGES),
        "duration_seconds": number(0, AGES),
        "gpus": ANY_NUMBER,
        "gpu_models": MODELS,
        "node": REFERENCE,
    },
    queue.CancelReservationRequest: {"id": REFERENCE},
}

FLEET: Final[Limits] = {
    fleet.ListNodesRequest: PAGE,
    fleet.ListInstancesRequest: {**PAGE, "cluster_id": _KEY},
    fleet.ListReadingsRequest: {
        **PAGE,
        **dict.fromkeys(("workload", "owner", "project", "first_by"), REFERENCE),
        "history": FLAG,
    },
    fleet.RequestCapacityRequest: {
        "pool": REFERENCE,
        "machines": unchecked("at most the pool's maximum"),
    },
    fleet.WatchNodesRequest: {"since_version": VERSION},
    fleet.WatchInstancesRequest: {"since_version": VERSION, "cluster_id": _KEY},
    fleet.CordonNodeRequest: {"node": REFERENCE, "cordoned": FLAG, "reason": REMARK},
    fleet.DrainNodeRequest: {
        "node": REFERENCE,
        "deadline_seconds": number(0, AGES).saying(
            "the deadline is negative or not a number, or is over 3,000 years away"
        ),
        "reason": REMARK,
    },
    fleet.RemoveNodeRequest: {"node": REFERENCE, "reason": REMARK},
    fleet.ClearGpuRequest: {"uuid": REFERENCE},
}

CLUSTER: Final[Limits] = {
    cluster.CreateTokenRequest: {
        "name": REFERENCE,
        "role": unchecked("a known role, which is checked as the token is made"),
    },
    election.WaitForTakeoverRequest: {"within_seconds": number(0, AGES)},
    cluster.CreateApiKeyRequest: {"name": REFERENCE},
    cluster.RevokeApiKeyRequest: {"key_id": REFERENCE},
    cluster.RevokeTokenRequest: {"token": REFERENCE},
    cluster.ListEventsRequest: {
        "limit": PAGE_SIZE,
        "name": REFERENCE,
        "actor": REFERENCE,
        "kind": REFERENCE,
    },
}

AUTOSCALERS: Final[Limits] = {
    autoscaler.GetInstanceManagerStateRequest: {"cluster_id": _KEY},
    autoscaler.UpdateInstanceManagerStateRequest: {
        "expected_version": VERSION,
        "updates": Many(MAX_WRITES, NESTED),
        "cluster_id": _KEY,
    },
    autoscaler.DeleteInstancesRequest: {
        "expected_version": VERSION,
        "instance_ids": Many(MAX_WRITES, _KEY),
        "expected_instance_versions": Many(MAX_WRITES, _INSTANCE_VERSION, keys=_KEY),
        "cluster_id": _KEY,
    },
    instance.InstanceUpdateEvent: {
        "instance_id": _KEY,
        "new_instance_status": unchecked("one that the lifecycle allows next"),
        # A record keeps 200 of these, and must still fit a reply.
        "details": cut(4_096),
        "upsert": FLAG,
        "instance_type": REFERENCE,
        "cloud_instance_id": REFERENCE,
        "node_kind": one_of(instance.NodeKind),
        "ray_node_id": REFERENCE,
        "launch_request_id": REFERENCE,
        "termination_request": _NOT_READ,
        "expected_instance_version": _INSTANCE_VERSION,
    },
    instance.TerminationRequest: {
        "id": _NOT_READ,
        "ray_node_id": _NOT_READ,
        "instance_id": _NOT_READ,
        "cause": _NOT_READ,
        "instance_type": _NOT_READ,
        "idle_duration_ms": _NOT_READ,
        "max_num_nodes_per_type": _NOT_READ,
        "max_num_nodes": _NOT_READ,
        "details": _NOT_READ,
        "instance_status": _NOT_READ,
    },
}
