"""Limits on specs, and on the requests about workloads."""

from typing import Final

from instance_manager.common import amounts
from instance_manager.state.limits.fields.shared import (
    AGES,
    ANY_NUMBER,
    IDEMPOTENCY_KEY,
    LABELS,
    LAST_TIME,
    LOG_OFFSET,
    MODELS,
    ON_SUBMIT,
    PAGE,
    PATH,
    REFERENCE,
    REMARK,
    RESOURCE_COUNT,
    RESOURCE_NAME,
    STATES,
    TOO_MANY_WORKLOADS,
    VERSION,
    WORD,
    WORKLOAD_LABELS,
    Limits,
)
from instance_manager.state.limits.maxima import (
    MAX_AMOUNT,
    MAX_DEPENDENCIES,
    MAX_GPUS_PER_NODE,
    MAX_GPUS_PER_WORKLOAD,
    MAX_LAYERS,
    MAX_NAME_LENGTH,
    MAX_PARTS,
    MAX_REQUESTS,
    MAX_SECONDS,
    MAX_SUBMISSIONS,
    TOO_MANY_PARTS,
)
from instance_manager.state.limits.rules import (
    FLAG,
    NESTED,
    Many,
    number,
    one_of,
    text,
    unchecked,
)
from instance_manager.v1 import workload_pb2 as workload
from instance_manager.v1 import workload_service_pb2 as work

_NODES: Final = Many(10_000, WORD)
_NAME: Final = text(MAX_NAME_LENGTH).saying(
    f"a name or project may have at most {MAX_NAME_LENGTH} characters"
)
_PARTS: Final = number(0, MAX_PARTS).saying(TOO_MANY_PARTS)
_DURATION: Final = number(0, MAX_SECONDS).saying(
    "a time limit or grace period must be from 0 to 100 years"
)
_ASKED: Final = number(0, MAX_AMOUNT).saying(
    "an amount of CPU or memory is negative or absurdly large"
)
_REPLACED: Final = unchecked("within the size of the whole spec, as the server replaces it")
_IN_ENVIRONMENT: Final = unchecked("within the size of the whole environment")

WORKLOADS: Final[Limits] = {
    workload.WorkloadSpec: {
        "kind": one_of(workload.WorkloadSpec.Kind).saying("the kind is unknown"),
        "name": _NAME,
        "command": unchecked("within the size of the whole spec"),
        "resources": NESTED,
        "replicas": _PARTS,
        "min_replicas": _PARTS,
        "nodes": _PARTS,
        "priority": ANY_NUMBER,
        "project": _NAME,
        "time_limit_seconds": _DURATION,
        "grace_seconds": _DURATION,
        "strategy": text(MAX_NAME_LENGTH),
        "retries": ANY_NUMBER,
        "node_labels": LABELS,
        "pool": WORD,
        "max_replicas_per_node": ANY_NUMBER,
        "artifact": REFERENCE,
        "draft_artifact": REFERENCE,
        "layers": number(0, MAX_LAYERS).saying(f"a model may have at most {MAX_LAYERS:,} layers"),
        "min_gpu_layers": unchecked("at most `layers`"),
        "port": FLAG,
        "readiness": NESTED,
        "gpu_indexes": FLAG,
        "lease_seconds": number(0, AGES).saying(
            "a lease must need renewing after 1 second to 1 day"
        ),
        "preemptible": FLAG,
        "hold": FLAG,
        "start_at": number(0, LAST_TIME).saying("the start time is out of range"),
        "dependencies": Many(
            MAX_DEPENDENCIES,
            NESTED,
            message=f"there are over {MAX_DEPENDENCIES:,} dependencies; depend on an array instead",
        ),
        "array": Many(MAX_SUBMISSIONS, ANY_NUMBER, message=TOO_MANY_WORKLOADS),
        "array_limit": ANY_NUMBER,
        "wait_for_nodes": FLAG,
        "singleton": FLAG,
        "exclusive": FLAG,
        "lead_only": FLAG,
        "job_token": FLAG,
        "node_names": _NODES,
        "excluded_nodes": _NODES,
        "rendezvous_port": FLAG,
        "site": NESTED,
        "labels": WORKLOAD_LABELS,
        "image": WORD,
        "mounts": Many(64, NESTED),
        "upload": PATH,
        "keep": Many(64, WORD),
        "output": PATH,
        "error": PATH,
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
        "target": number(0, MAX_REQUESTS),
        "idle_after_seconds": number(0, MAX_SECONDS),
    },
    workload.Signal: {"name": WORD, "to": one_of(workload.Signal.Target)},
    workload.WarnSignal: {"signal": NESTED, "lead_seconds": number(0, MAX_SECONDS)},
    workload.Mount: {"source": PATH, "target": PATH, "read_only": FLAG},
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
        "gpu_models": MODELS,
        "gpu_uuids": Many(MAX_GPUS_PER_WORKLOAD, text(MAX_NAME_LENGTH)),
        "mix_gpu_models": FLAG,
        "min_gpu_memory_bytes": _ASKED,
        "named_resources": Many(amounts.MAX_RESOURCES_PER_PART, RESOURCE_COUNT, keys=RESOURCE_NAME),
    },
    workload.Readiness: {"http_path": text(65_536)},
    workload.Dependency: {"workload": REFERENCE, "any_end": FLAG, "failure": FLAG},
    workload.Environment: {
        "working_dir": text(65_536),
        "variables": _IN_ENVIRONMENT,
        "inherited": _IN_ENVIRONMENT,
        "working_dir_required": FLAG,
        "umask": number(0, 0o777),
        "umask_uid": ANY_NUMBER,
    },
    work.Submission: {
        "spec": ON_SUBMIT,
        "environment": ON_SUBMIT,
        "declined_defaults": unchecked("any words, as they are only compared"),
    },
    work.SubmitRequest: {
        "submissions": Many(MAX_SUBMISSIONS, ON_SUBMIT, message=TOO_MANY_WORKLOADS),
        "update_services": FLAG,
        "idempotency_key": IDEMPOTENCY_KEY,
    },
    work.GetWorkloadRequest: {"workload": REFERENCE},
    work.WaitWorkloadRequest: {
        "workload": REFERENCE,
        "until": one_of(work.WaitWorkloadRequest.Until).saying(
            "`until` has a value that this server does not know"
        ),
        "rolled_out": FLAG,
    },
    work.ListWorkloadsRequest: {
        **PAGE,
        "owner": REFERENCE,
        "project": REFERENCE,
        "states": STATES,
        "labels": WORKLOAD_LABELS,
        "name": REFERENCE,
        "array_id": REFERENCE,
    },
    work.WatchWorkloadsRequest: {"since_version": VERSION, "labels": WORKLOAD_LABELS},
    work.CancelWorkloadRequest: {"workload": REFERENCE, "reason": REMARK, "force": FLAG},
    work.CancelWorkloadsRequest: {
        "owner": REFERENCE,
        "all_owners": FLAG,
        "name": REFERENCE,
        "project": REFERENCE,
        "states": STATES,
        "reason": REMARK,
        "force": FLAG,
    },
    work.UpdateWorkloadRequest: {
        "workload": REFERENCE,
        "held": FLAG,
        "priority": ANY_NUMBER,
        "time_limit_seconds": _DURATION,
    },
    work.ResubmitRequest: {"workload": REFERENCE, "idempotency_key": IDEMPOTENCY_KEY},
    work.RequeueWorkloadRequest: {
        "workload": REFERENCE,
        "hold": FLAG,
        "idempotency_key": IDEMPOTENCY_KEY,
    },
    work.ScaleWorkloadRequest: {"workload": REFERENCE, "replicas": _PARTS},
    work.RestartWorkloadRequest: {"workload": REFERENCE},
    work.RollBackWorkloadRequest: {"workload": REFERENCE, "idempotency_key": IDEMPOTENCY_KEY},
    work.LeaseRequest: {"workload": REFERENCE},
    work.ReadLogRequest: {
        "workload": REFERENCE,
        "replica": ANY_NUMBER,
        "part": ANY_NUMBER,
        "follow": FLAG,
        "attempt_id": REFERENCE,
        "offset": LOG_OFFSET,
        "attempt": ANY_NUMBER,
        "tail_lines": ANY_NUMBER,
    },
}
