"""The limit on every field of every request and agent message.

The limits are generous: they are there to keep one caller from harming the rest, not to judge what
is sensible. A request that is past one is refused. What an agent says about its attempts and its
faults is cut or clamped instead, because refusing it would leave its jobs running for ever.

Rules that involve several fields, or the state of the cluster, are with the commands.
"""

from collections.abc import Mapping
from typing import Final

from google.protobuf.message import Message

from gim_storage import MAX_KEY_BYTES, MAX_WRITES
from instance_manager.common import amounts
from instance_manager.state.limits.rules import (
    FLAG,
    NESTED,
    Many,
    Rule,
    clamped,
    cut,
    known_or_default,
    number,
    one_of,
    text,
    unchecked,
)
from instance_manager.state.tables import MAX_TEXT
from instance_manager.v1 import agent_pb2 as agent
from instance_manager.v1 import cluster_service_pb2 as cluster
from instance_manager.v1 import election_service_pb2 as election
from instance_manager.v1 import file_service_pb2 as files
from instance_manager.v1 import files_pb2 as trees
from instance_manager.v1 import fleet_service_pb2 as fleet
from instance_manager.v1 import gateway_service_pb2 as gateway
from instance_manager.v1 import instance_pb2 as instance
from instance_manager.v1 import instance_service_pb2 as autoscaler
from instance_manager.v1 import node_pb2 as node
from instance_manager.v1 import queue_service_pb2 as queue
from instance_manager.v1 import readings_pb2 as readings
from instance_manager.v1 import stream_service_pb2 as stream
from instance_manager.v1 import workload_pb2 as workload
from instance_manager.v1 import workload_service_pb2 as work

MAX_PARTS: Final = 2_000  # replicas times nodes; they all live in one record
MAX_GPUS_PER_NODE: Final = 128
MAX_GPUS_PER_WORKLOAD: Final = 32_000  # the record names each one
MAX_SUBMISSIONS: Final = 10_000  # an array's members count one each
MAX_DEPENDENCIES: Final = 1_000
MAX_SECONDS: Final = 100 * 365 * 86_400
MAX_LAYERS: Final = 4_000
MAX_NAME_LENGTH: Final = 128
MAX_REPORTED_ATTEMPTS: Final = 100_000
MAX_REPORTED_SERVICES: Final = 10_000
# Far above any machine, and far enough below 2**63 that sums and products of amounts are exact.
MAX_AMOUNT: Final = 2**50
# Of a whole message, with the fields that this release does not know: those are stored too.
MAX_SPEC_BYTES: Final = 256 * 2**10
MAX_ENVIRONMENT_BYTES: Final = 2**20
MAX_INVENTORY_BYTES: Final = 2**20

TOO_MANY_PARTS: Final = f"replicas times nodes may be at most {MAX_PARTS:,}"
_TOO_MANY_WORKLOADS: Final = f"submit from 1 to {MAX_SUBMISSIONS:,} workloads at a time"
_LAST_TIME: Final = 2**33 - 1  # in the year 2242
# About 3,000 years. People write such a time to mean "never", and it still makes a valid date.
_AGES: Final = 10**11

# Something to look up or filter by. No stored name comes near this.
_REFERENCE: Final = text(4_096)
_WORD: Final = text(1_024)
_PATH: Final = text(4_096)
_KEY: Final = text(MAX_KEY_BYTES)
_REMARK: Final = cut(MAX_TEXT)
_STATES: Final = Many(256, one_of(workload.Workload.State))
_MODELS: Final = Many(256, text(256))
_NODES: Final = Many(10_000, _WORD)
_LABELS: Final = Many(10_000, text(65_536), keys=_WORD)
_WORKLOAD_LABELS: Final = Many(64, text(256), keys=text(MAX_NAME_LENGTH))
_RESOURCE_COUNT: Final = number(0, amounts.MAX_RESOURCE_COUNT)
_RESOURCE_NAME: Final = text(amounts.MAX_RESOURCE_NAME)
_NAME: Final = text(MAX_NAME_LENGTH).saying(
    f"a name or project may have at most {MAX_NAME_LENGTH} characters"
)
_HOLDER: Final = text(MAX_NAME_LENGTH).saying(
    f"a user or project has at most {MAX_NAME_LENGTH} characters"
)
_IDEMPOTENCY_KEY: Final = text(MAX_NAME_LENGTH).saying(
    f"an idempotency key may have at most {MAX_NAME_LENGTH} characters"
)
_PARTS: Final = number(0, MAX_PARTS).saying(TOO_MANY_PARTS)
_DURATION: Final = number(0, MAX_SECONDS).saying(
    "a time limit or grace period must be from 0 to 100 years"
)
_ASKED: Final = number(0, MAX_AMOUNT).saying(
    "an amount of CPU or memory is negative or absurdly large"
)
_OFFERED: Final = number(0, MAX_AMOUNT).saying("an amount is negative or absurdly large")
_REPORTED_ID: Final = cut(MAX_NAME_LENGTH)
_REPORTED_TIME: Final = clamped(0, _LAST_TIME)
_REPORTED_BYTES: Final = clamped(0, MAX_AMOUNT)
_LOG_OFFSET: Final = clamped(0, 2**62)

_ANY_NUMBER: Final = unchecked("any whole number of its type, as it is only compared or shown")
_VERSION: Final = unchecked("any version; one that the store never issued matches nothing")
_INSTANCE_VERSION: Final = number(-1, 2**63 - 1)
_PAGE_SIZE: Final = unchecked("any count; more than a page holds means a full page")
_NOT_READ: Final = unchecked("anything, as it is neither read nor stored")
_REPLACED: Final = unchecked("within the size of the whole spec, as the server replaces it")
_IN_FRAME: Final = unchecked("within the size of the whole frame")
_IN_ENVIRONMENT: Final = unchecked("within the size of the whole environment")
# These can be large, so they are checked once, in the thread that goes on to use them.
_ON_SUBMIT: Final = unchecked("within its own limits, which are checked as it is submitted")
_ON_JOIN: Final = unchecked("within its own limits, which are checked as the node joins")
_ON_USE: Final = unchecked("within its own limits, to which it is cut before it is used")
_ON_STORE: Final = unchecked("as the format of trees allows, which is checked as it is stored")
_ASKED_FILES: Final = number(0, MAX_AMOUNT)
_MAX_CHUNKS: Final = 1_000_000
_MAX_REQUESTS: Final = 1_000_000

_PAGE: Final = {"page_size": _PAGE_SIZE, "page_token": _REFERENCE}

_Limits = Mapping[type[Message], Mapping[str, Rule | Many]]

_WORKLOADS: Final[_Limits] = {
    workload.WorkloadSpec: {
        "kind": one_of(workload.WorkloadSpec.Kind).saying("the kind is unknown"),
        "name": _NAME,
        "command": unchecked("within the size of the whole spec"),
        "resources": NESTED,
        "replicas": _PARTS,
        "min_replicas": _PARTS,
        "nodes": _PARTS,
        "priority": _ANY_NUMBER,
        "project": _NAME,
        "time_limit_seconds": _DURATION,
        "grace_seconds": _DURATION,
        "strategy": text(MAX_NAME_LENGTH),
        "retries": _ANY_NUMBER,
        "node_labels": _LABELS,
        "pool": _WORD,
        "max_replicas_per_node": _ANY_NUMBER,
        "artifact": _REFERENCE,
        "draft_artifact": _REFERENCE,
        "layers": number(0, MAX_LAYERS).saying(f"a model may have at most {MAX_LAYERS:,} layers"),
        "min_gpu_layers": unchecked("at most `layers`"),
        "port": FLAG,
        "readiness": NESTED,
        "gpu_indexes": FLAG,
        "lease_seconds": number(0, _AGES).saying(
            "a lease must need renewing after 1 second to 1 day"
        ),
        "preemptible": FLAG,
        "hold": FLAG,
        "start_at": number(0, _LAST_TIME).saying("the start time is out of range"),
        "dependencies": Many(
            MAX_DEPENDENCIES,
            NESTED,
            message=f"there are over {MAX_DEPENDENCIES:,} dependencies; depend on an array instead",
        ),
        "array": Many(MAX_SUBMISSIONS, _ANY_NUMBER, message=_TOO_MANY_WORKLOADS),
        "array_limit": _ANY_NUMBER,
        "wait_for_nodes": FLAG,
        "singleton": FLAG,
        "exclusive": FLAG,
        "lead_only": FLAG,
        "job_token": FLAG,
        "node_names": _NODES,
        "excluded_nodes": _NODES,
        "rendezvous_port": FLAG,
        "site": NESTED,
        "labels": _WORKLOAD_LABELS,
        "image": _WORD,
        "mounts": Many(64, NESTED),
        "upload": _PATH,
        "keep": Many(64, _WORD),
        "output": _PATH,
        "error": _PATH,
        "truncate": FLAG,
        "warn_signal": NESTED,
        "interactive": NESTED,
        "serves": Many(64, text(256)),
        "callers": Many(256, text(MAX_NAME_LENGTH)),
        "public": FLAG,
        "drain_seconds": number(0, MAX_SECONDS).saying(
            "`drain_timeout` must be from 0 to 100 years"
        ),
        "autoscale": NESTED,
    },
    workload.Autoscale: {
        "min": _PARTS,
        "max": _PARTS,
        "target": number(0, _MAX_REQUESTS),
        "idle_after_seconds": number(0, MAX_SECONDS),
    },
    workload.Signal: {"name": _WORD, "to": one_of(workload.Signal.Target)},
    workload.WarnSignal: {"signal": NESTED, "lead_seconds": number(0, MAX_SECONDS)},
    workload.Mount: {"source": _PATH, "target": _PATH, "read_only": FLAG},
    workload.SiteSettings: {
        "defaulted": _REPLACED,
        "excluded_pools": _REPLACED,
        "defaults": NESTED,
    },
    workload.SiteSettings.Defaults: {
        "cpu_milli_per_gpu": _ASKED,
        "memory_bytes_per_gpu": _ASKED,
        "time_limit_seconds": _DURATION,
        "gpu_indexes": FLAG,
        "rendezvous_port": FLAG,
    },
    workload.Resources: {
        "cpu_milli": _ASKED,
        "memory_bytes": _ASKED,
        "gpus": number(0, MAX_GPUS_PER_NODE).saying(
            f"at most {MAX_GPUS_PER_NODE} GPUs can be asked of one node; span nodes with `nodes`"
        ),
        "gpu_share_milli": number(0, 999).saying("a share of a GPU must be below 1"),
        "gpu_memory_bytes": _ASKED,
        "gpu_models": _MODELS,
        "gpu_uuids": Many(MAX_GPUS_PER_WORKLOAD, text(MAX_NAME_LENGTH)),
        "mix_gpu_models": FLAG,
        "min_gpu_memory_bytes": _ASKED,
        "named_resources": Many(
            amounts.MAX_RESOURCES_PER_PART, _RESOURCE_COUNT, keys=_RESOURCE_NAME
        ),
    },
    workload.Readiness: {"http_path": text(65_536)},
    workload.Dependency: {"workload": _REFERENCE, "any_end": FLAG, "failure": FLAG},
    workload.Environment: {
        "working_dir": text(65_536),
        "variables": _IN_ENVIRONMENT,
        "inherited": _IN_ENVIRONMENT,
        "working_dir_required": FLAG,
        "umask": number(0, 0o777),
        "umask_uid": _ANY_NUMBER,
    },
    work.Submission: {
        "spec": _ON_SUBMIT,
        "environment": _ON_SUBMIT,
        "declined_defaults": unchecked("any words, as they are only compared"),
    },
    work.SubmitRequest: {
        "submissions": Many(MAX_SUBMISSIONS, _ON_SUBMIT, message=_TOO_MANY_WORKLOADS),
        "update_services": FLAG,
        "idempotency_key": _IDEMPOTENCY_KEY,
    },
    work.GetWorkloadRequest: {"workload": _REFERENCE},
    work.WaitWorkloadRequest: {
        "workload": _REFERENCE,
        "until": one_of(work.WaitWorkloadRequest.Until).saying(
            "`until` has a value that this server does not know"
        ),
        "rolled_out": FLAG,
    },
    work.ListWorkloadsRequest: {
        **_PAGE,
        "owner": _REFERENCE,
        "project": _REFERENCE,
        "states": _STATES,
        "labels": _WORKLOAD_LABELS,
        "name": _REFERENCE,
        "array_id": _REFERENCE,
    },
    work.WatchWorkloadsRequest: {"since_version": _VERSION, "labels": _WORKLOAD_LABELS},
    work.CancelWorkloadRequest: {"workload": _REFERENCE, "reason": _REMARK, "force": FLAG},
    work.CancelWorkloadsRequest: {
        "owner": _REFERENCE,
        "all_owners": FLAG,
        "name": _REFERENCE,
        "project": _REFERENCE,
        "states": _STATES,
        "reason": _REMARK,
        "force": FLAG,
    },
    work.UpdateWorkloadRequest: {
        "workload": _REFERENCE,
        "held": FLAG,
        "priority": _ANY_NUMBER,
        "time_limit_seconds": _DURATION,
    },
    work.ResubmitRequest: {"workload": _REFERENCE, "idempotency_key": _IDEMPOTENCY_KEY},
    work.RequeueWorkloadRequest: {
        "workload": _REFERENCE,
        "hold": FLAG,
        "idempotency_key": _IDEMPOTENCY_KEY,
    },
    work.ScaleWorkloadRequest: {"workload": _REFERENCE, "replicas": _PARTS},
    work.RestartWorkloadRequest: {"workload": _REFERENCE},
    work.RollBackWorkloadRequest: {"workload": _REFERENCE, "idempotency_key": _IDEMPOTENCY_KEY},
    work.LeaseRequest: {"workload": _REFERENCE},
    work.ReadLogRequest: {
        "workload": _REFERENCE,
        "replica": _ANY_NUMBER,
        "part": _ANY_NUMBER,
        "follow": FLAG,
        "attempt_id": _REFERENCE,
        "offset": _LOG_OFFSET,
        "attempt": _ANY_NUMBER,
        "tail_lines": _ANY_NUMBER,
    },
}

_STREAMS: Final[_Limits] = {
    workload.Interactive: {
        "stdin": FLAG,
        "tty": FLAG,
        "size": NESTED,
        "detach_seconds": number(0, MAX_SECONDS).saying(
            "the time that a detached job is kept must be from 0 to 100 years"
        ),
    },
    workload.TerminalSize: {"rows": number(0, 65_535), "columns": number(0, 65_535)},
    stream.Frame: {
        "open": NESTED,
        "request_id": _REFERENCE,
        "opened": NESTED,
        "refusal": NESTED,
        "data": NESTED,
        "error_data": NESTED,
        "end": FLAG,
        "ack": NESTED,
        "resize": NESTED,
        "signal": number(0, 64),
        "exit": NESTED,
        "kill": FLAG,
        "signalled": _ANY_NUMBER,
    },
    stream.SendSignalRequest: {
        "workload": _REFERENCE,
        "signal": NESTED,
        "replica": _ANY_NUMBER,
        "part": _ANY_NUMBER,
        "idempotency_key": _IDEMPOTENCY_KEY,
    },
    stream.OpenStream: {
        "workload": _REFERENCE,
        "replica": _ANY_NUMBER,
        "part": _ANY_NUMBER,
        "attempt_id": _REFERENCE,
        "task": NESTED,
        "port": NESTED,
    },
    stream.TaskTarget: {
        "task_id": text(64),
        "command": _IN_FRAME,
        "interactive": NESTED,
        "variables": _IN_FRAME,
        "resume": NESTED,
        "durable": NESTED,
    },
    stream.Durable: {
        "working_dir": _IN_FRAME,
        "hidden_gpus": _IN_FRAME,
        "gpu_variables": _IN_FRAME,
        "input": _IN_FRAME,
        "output": _IN_FRAME,
        "error": _IN_FRAME,
        "truncate": FLAG,
    },
    stream.PortTarget: {"port": number(0, 65_535), "hold": FLAG},
    stream.Opened: {
        "workload_id": _REPORTED_ID,
        "attempt_id": _REPORTED_ID,
        "interactive": NESTED,
        "input_offset": _LOG_OFFSET,
    },
    stream.Refusal: {"message": _REMARK, "temporary": FLAG},
    stream.Data: {"data": _IN_FRAME, "offset": _LOG_OFFSET},
    stream.Offsets: {"input": _LOG_OFFSET, "output": _LOG_OFFSET, "error": _LOG_OFFSET},
}

_QUEUE: Final[_Limits] = {
    queue.ExplainRequest: {
        "workload": _REFERENCE,
        "dry_run": _ON_SUBMIT,
        "earlier": Many(MAX_SUBMISSIONS, _ON_SUBMIT, message=_TOO_MANY_WORKLOADS),
    },
    queue.ListHistoryRequest: {
        "limit": _PAGE_SIZE,
        "page_token": _REFERENCE,
        "name": _REFERENCE,
        "array_id": _REFERENCE,
        "since": number(0, _AGES),
        "states": _STATES,
        "owner": _REFERENCE,
        "project": _REFERENCE,
        "labels": _WORKLOAD_LABELS,
    },
    queue.GetUsageReportRequest: {
        "since": number(0, _AGES),
        "until": number(0, _AGES),
        "by_day": FLAG,
        "time_zone": text(MAX_NAME_LENGTH),
    },
    queue.CreateReservationRequest: {
        "user": _HOLDER,
        "project": _HOLDER,
        "start": number(0, _AGES),
        "duration_seconds": number(0, _AGES),
        "gpus": _ANY_NUMBER,
        "gpu_models": _MODELS,
        "node": _REFERENCE,
    },
    queue.CancelReservationRequest: {"id": _REFERENCE},
}

_FLEET: Final[_Limits] = {
    fleet.ListNodesRequest: _PAGE,
    fleet.ListInstancesRequest: {**_PAGE, "cluster_id": _KEY},
    fleet.ListReadingsRequest: {
        **_PAGE,
        **dict.fromkeys(("workload", "owner", "project", "first_by"), _REFERENCE),
        "history": FLAG,
    },
    fleet.RequestCapacityRequest: {
        "pool": _REFERENCE,
        "machines": unchecked("at most the pool's maximum"),
    },
    fleet.WatchNodesRequest: {"since_version": _VERSION},
    fleet.WatchInstancesRequest: {"since_version": _VERSION, "cluster_id": _KEY},
    fleet.CordonNodeRequest: {"node": _REFERENCE, "cordoned": FLAG, "reason": _REMARK},
    fleet.DrainNodeRequest: {
        "node": _REFERENCE,
        "deadline_seconds": number(0, _AGES).saying(
            "the deadline is negative or not a number, or is over 3,000 years away"
        ),
        "reason": _REMARK,
    },
    fleet.RemoveNodeRequest: {"node": _REFERENCE, "reason": _REMARK},
    fleet.ClearGpuRequest: {"uuid": _REFERENCE},
}

_CLUSTER: Final[_Limits] = {
    cluster.CreateTokenRequest: {
        "name": _REFERENCE,
        "role": unchecked("a known role, which is checked as the token is made"),
    },
    election.WaitForTakeoverRequest: {"within_seconds": number(0, _AGES)},
    cluster.CreateApiKeyRequest: {"name": _REFERENCE},
    cluster.RevokeApiKeyRequest: {"key_id": _REFERENCE},
    cluster.RevokeTokenRequest: {"token": _REFERENCE},
    cluster.ListEventsRequest: {
        "limit": _PAGE_SIZE,
        "name": _REFERENCE,
        "actor": _REFERENCE,
        "kind": _REFERENCE,
    },
}

_AUTOSCALERS: Final[_Limits] = {
    autoscaler.GetInstanceManagerStateRequest: {"cluster_id": _KEY},
    autoscaler.UpdateInstanceManagerStateRequest: {
        "expected_version": _VERSION,
        "updates": Many(MAX_WRITES, NESTED),
        "cluster_id": _KEY,
    },
    autoscaler.DeleteInstancesRequest: {
        "expected_version": _VERSION,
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
        "instance_type": _REFERENCE,
        "cloud_instance_id": _REFERENCE,
        "node_kind": one_of(instance.NodeKind),
        "ray_node_id": _REFERENCE,
        "launch_request_id": _REFERENCE,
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

_AGENTS: Final[_Limits] = {
    agent.AgentMessage: {
        "hello": NESTED,
        "report": _ON_USE,
        "inventory": _ON_JOIN,
        "heartbeat": _ON_USE,
    },
    agent.Hello: {
        "node_name": _REFERENCE,
        "node_key": _REFERENCE,
        "inventory": _ON_JOIN,
        "cluster_id": text(MAX_NAME_LENGTH),
        "run_id": _REFERENCE,
        "seen_cluster_id": text(MAX_NAME_LENGTH),
        "seen_version": _VERSION,
    },
    node.Inventory: {
        "cpu_milli": _OFFERED,
        "memory_bytes": _OFFERED,
        "gpus": Many(
            MAX_GPUS_PER_NODE, NESTED, message=f"it has more than {MAX_GPUS_PER_NODE} GPUs"
        ),
        "labels": _LABELS,
        "artifacts": unchecked("within the size of the whole inventory"),
        "image_keys": unchecked("within the size of the whole inventory"),
        # It is repeated in the endpoints of each replica. A name in the DNS has at most 253.
        "address": text(256),
        "no_gpu_reason": _REMARK,
        "probe_error": _REMARK,
        "admins_only": FLAG,
        "pool": _WORD,
        "capabilities": Many(1_000, text(MAX_NAME_LENGTH)),
        "trouble": _REMARK,
        "isolation": Many(16, text(MAX_NAME_LENGTH)),
        "container_runtime": cut(256),
        "allowed_mounts": Many(1_000, _PATH),
        "named_resources": Many(
            amounts.MAX_RESOURCES_PER_NODE, _RESOURCE_COUNT, keys=_RESOURCE_NAME
        ),
    },
    node.Gpu: {
        "uuid": unchecked("1 to 128 bytes and its own, which is checked as the node joins"),
        "index": _ANY_NUMBER,
        "model": cut(256),
        "memory_bytes": _OFFERED,
        "fake": FLAG,
        "unified_memory": FLAG,
        "mig_parent": _REPORTED_ID,
        "links": Many(
            MAX_GPUS_PER_NODE,
            known_or_default(node.Gpu.Link),
            message="a GPU's links must list every GPU",
        ),
        "foreign_pids": Many(1_000, _ANY_NUMBER, is_cut=True),
        "foreign_bytes": _OFFERED,
        "unavailable": _REMARK,
        "fault": NESTED,
        "exclusive": FLAG,
    },
    node.GpuFault: {"id": _REPORTED_ID, "reason": _REMARK},
    agent.Heartbeat: {
        "gpus": Many(MAX_GPUS_PER_NODE, NESTED, is_cut=True),
        "attempts": Many(MAX_REPORTED_ATTEMPTS, NESTED, is_cut=True),
    },
    readings.AttemptReadings: {
        "attempt_id": _REPORTED_ID,
        "latest": NESTED,
        "summary": NESTED,
        "gpu_idle_seconds": clamped(0, _AGES),
    },
    readings.Reading: {
        "at": clamped(0, _AGES),
        "gpu_percent": clamped(0, 100),
        "gpu_memory_bytes": _REPORTED_BYTES,
        "cpu_milli": clamped(0, 10**9),
        "memory_bytes": _REPORTED_BYTES,
    },
    readings.UsageSummary: {
        "sampled_seconds": clamped(0, _AGES),
        "gpu_sampled_seconds": clamped(0, _AGES),
        "mean_gpu_percent": clamped(0, 100),
        "peak_gpu_memory_bytes": _REPORTED_BYTES,
        "mean_cpu_milli": clamped(0, 10**9),
        "peak_cpu_milli": clamped(0, 10**9),
        "peak_memory_bytes": _REPORTED_BYTES,
    },
    node.GpuUsage: {
        "uuid": _REPORTED_ID,
        "utilization_percent": clamped(0, 100),
        "temperature_celsius": _ANY_NUMBER,
        "power_watts": clamped(0, 10**6),
        "memory_used_bytes": _REPORTED_BYTES,
    },
    agent.Report: {
        "applied_version": _VERSION,
        "attempts": Many(MAX_REPORTED_ATTEMPTS, NESTED, is_cut=True),
        "owes_logs": FLAG,
    },
    agent.CollectStatus: {
        "state": known_or_default(agent.CollectStatus.State),
        "tree_id": _REPORTED_ID,
        "file_bytes": _REPORTED_BYTES,
        "sent_bytes": _REPORTED_BYTES,
        "detail": _REMARK,
        "folder": _REMARK,
    },
    agent.AttemptStatus: {
        "usage": NESTED,
        "attempt_id": _REPORTED_ID,
        "state": known_or_default(workload.Part.State),
        "ready": FLAG,
        "ports": Many(2, clamped(0, 65_535), is_cut=True),
        "started_at": _REPORTED_TIME,
        "exit": NESTED,
        "detail": _REMARK,
        "log_tail": unchecked("of any length, as only its last 16 KiB are kept"),
        "log_tail_offset": _LOG_OFFSET,
        "over_claim": FLAG,
        "supervisor_version": _ANY_NUMBER,
        "image_digest": _REPORTED_ID,
        "prepared": FLAG,
        "scratch_dir": _REMARK,
        "collect": NESTED,
        "gpus": Many(MAX_GPUS_PER_NODE, NESTED, is_cut=True),
    },
    workload.Exit: {
        "code": _ANY_NUMBER,
        "reason": _REMARK,
        "timed_out": FLAG,
        "at": _REPORTED_TIME,
        "unprompted": FLAG,
        "node_fault": FLAG,
        "permanent": FLAG,
    },
    workload.GpuClaim: {"uuid": _REPORTED_ID, "memory_bytes": _REPORTED_BYTES},
    agent.SendLogRequest: {
        "request_id": unchecked("one that the server gave out, which is looked up"),
        "missing": FLAG,
        "data": cut(2**20),
        "offset": _LOG_OFFSET,
        "end": FLAG,
        "tail_offset": _LOG_OFFSET,
    },
    agent.StoreLogsRequest: {
        "node_name": _REFERENCE,
        "node_key": _REFERENCE,
        "pieces": Many(256, NESTED),
    },
    agent.StoreLogsRequest.Piece: {
        "workload_id": _REPORTED_ID,
        "attempt_id": _REPORTED_ID,
        "stored": _LOG_OFFSET,
        "data": text(2**20),
        "offset": _LOG_OFFSET,
        "last": FLAG,
    },
}

_FILES: Final[_Limits] = {
    files.FileScope: {
        "workload_id": _REFERENCE,
        "attempt_id": _REFERENCE,
        "node_name": _REFERENCE,
        "node_key": _REFERENCE,
    },
    files.GetFileLimitsRequest: {"scope": NESTED},
    files.TreeRequest: {"scope": NESTED, "tree": NESTED},
    trees.FileTree: {
        "chunks": Many(_MAX_CHUNKS, _ON_STORE),
        "entries": _ASKED_FILES,
        "file_bytes": _ASKED_FILES,
    },
    trees.FileTree.ChunkRef: {"sha256": _ON_STORE, "size": _ON_STORE},
    files.PutChunksRequest: {"scope": NESTED, "chunk": _ON_STORE, "sha256": _ON_STORE},
    files.PruneFilesRequest: {"older_than_seconds": number(0, _AGES)},
    files.GetTreeRequest: {"scope": NESTED, "tree_id": _WORD},
    files.GetChunksRequest: {
        "scope": NESTED,
        "tree_id": _WORD,
        "indexes": Many(_MAX_CHUNKS, unchecked("a position in the tree")),
    },
}

_GATEWAYS: Final[_Limits] = {
    gateway.GatewayReport: {
        "gateway_id": text(MAX_NAME_LENGTH),
        "url": _WORD,
        "version": unchecked("any version; one that was not sent means the latest that was"),
        "services": Many(MAX_REPORTED_SERVICES, NESTED, keys=text(MAX_NAME_LENGTH)),
        "attempts": Many(MAX_REPORTED_ATTEMPTS, _ANY_NUMBER, keys=text(MAX_NAME_LENGTH)),
        "leaving": FLAG,
    },
    gateway.ServiceLoad: dict.fromkeys(
        ("in_flight", "waiting", "mean_in_flight", "mean_waiting"), clamped(0, _MAX_REQUESTS)
    ),
}

LIMITS: Final[_Limits] = {
    **_FILES,
    **_GATEWAYS,
    **_WORKLOADS,
    **_STREAMS,
    **_QUEUE,
    **_FLEET,
    **_CLUSTER,
    **_AUTOSCALERS,
    **_AGENTS,
}
