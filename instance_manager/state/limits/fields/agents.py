"""Limits on what agents send. What they say of attempts and faults is cut, and never refused."""

from typing import Final

from instance_manager.common import amounts
from instance_manager.state.limits.fields.shared import (
    AGES,
    ANY_NUMBER,
    LABELS,
    LAST_TIME,
    LOG_OFFSET,
    PATH,
    REFERENCE,
    REMARK,
    REPORTED_ID,
    RESOURCE_COUNT,
    RESOURCE_NAME,
    VERSION,
    WORD,
    Limits,
)
from instance_manager.state.limits.maxima import (
    MAX_AMOUNT,
    MAX_GPUS_PER_NODE,
    MAX_NAME_LENGTH,
    MAX_REPORTED_ATTEMPTS,
)
from instance_manager.state.limits.rules import (
    FLAG,
    NESTED,
    Many,
    clamped,
    cut,
    known_or_default,
    number,
    text,
    unchecked,
)
from instance_manager.v1 import agent_pb2 as agent
from instance_manager.v1 import node_pb2 as node
from instance_manager.v1 import readings_pb2 as readings
from instance_manager.v1 import workload_pb2 as workload

_OFFERED: Final = number(0, MAX_AMOUNT).saying("an amount is negative or absurdly large")
_REPORTED_TIME: Final = clamped(0, LAST_TIME)
_REPORTED_BYTES: Final = clamped(0, MAX_AMOUNT)
# These can be large, so they are checked once, in the thread that goes on to use them.
_ON_JOIN: Final = unchecked("within its own limits, which are checked as the node joins")
_ON_USE: Final = unchecked("within its own limits, to which it is cut before it is used")

AGENTS: Final[Limits] = {
    agent.AgentMessage: {
        "hello": NESTED,
        "report": _ON_USE,
        "inventory": _ON_JOIN,
        "heartbeat": _ON_USE,
    },
    agent.Hello: {
        "node_name": REFERENCE,
        "node_key": REFERENCE,
        "inventory": _ON_JOIN,
        "cluster_id": text(MAX_NAME_LENGTH),
        "run_id": REFERENCE,
        "seen_cluster_id": text(MAX_NAME_LENGTH),
        "seen_version": VERSION,
    },
    node.Inventory: {
        "cpu_milli": _OFFERED,
        "memory_bytes": _OFFERED,
        "gpus": Many(
            MAX_GPUS_PER_NODE, NESTED, message=f"it has more than {MAX_GPUS_PER_NODE} GPUs"
        ),
        "labels": LABELS,
        "artifacts": unchecked("within the size of the whole inventory"),
        "image_keys": unchecked("within the size of the whole inventory"),
        # It is repeated in the endpoints of each replica. A name in the DNS has at most 253.
        "address": text(256),
        "no_gpu_reason": REMARK,
        "probe_error": REMARK,
        "admins_only": FLAG,
        "pool": WORD,
        "capabilities": Many(1_000, text(MAX_NAME_LENGTH)),
        "trouble": REMARK,
        "isolation": Many(16, text(MAX_NAME_LENGTH)),
        "container_runtime": cut(256),
        "allowed_mounts": Many(1_000, PATH),
        "named_resources": Many(amounts.MAX_RESOURCES_PER_NODE, RESOURCE_COUNT, keys=RESOURCE_NAME),
    },
    node.Gpu: {
        "uuid": unchecked("1 to 128 bytes and its own, which is checked as the node joins"),
        "index": ANY_NUMBER,
        "model": cut(256),
        "memory_bytes": _OFFERED,
        "fake": FLAG,
        "unified_memory": FLAG,
        "mig_parent": REPORTED_ID,
        "links": Many(
            MAX_GPUS_PER_NODE,
            known_or_default(node.Gpu.Link),
            message="a GPU's links must list every GPU",
        ),
        "foreign_pids": Many(1_000, ANY_NUMBER, is_cut=True),
        "foreign_bytes": _OFFERED,
        "unavailable": REMARK,
        "fault": NESTED,
        "exclusive": FLAG,
    },
    node.GpuFault: {"id": REPORTED_ID, "reason": REMARK},
    agent.Heartbeat: {
        "gpus": Many(MAX_GPUS_PER_NODE, NESTED, is_cut=True),
        "attempts": Many(MAX_REPORTED_ATTEMPTS, NESTED, is_cut=True),
    },
    readings.AttemptReadings: {
        "attempt_id": REPORTED_ID,
        "latest": NESTED,
        "summary": NESTED,
        "gpu_idle_seconds": clamped(0, AGES),
    },
    readings.Reading: {
        "at": clamped(0, AGES),
        "gpu_percent": clamped(0, 100),
        "gpu_memory_bytes": _REPORTED_BYTES,
        "cpu_milli": clamped(0, 10**9),
        "memory_bytes": _REPORTED_BYTES,
    },
    readings.UsageSummary: {
        "sampled_seconds": clamped(0, AGES),
        "gpu_sampled_seconds": clamped(0, AGES),
        "mean_gpu_percent": clamped(0, 100),
        "peak_gpu_memory_bytes": _REPORTED_BYTES,
        "mean_cpu_milli": clamped(0, 10**9),
        "peak_cpu_milli": clamped(0, 10**9),
        "peak_memory_bytes": _REPORTED_BYTES,
    },
    node.GpuUsage: {
        "uuid": REPORTED_ID,
        "utilization_percent": clamped(0, 100),
        "temperature_celsius": ANY_NUMBER,
        "power_watts": clamped(0, 10**6),
        "memory_used_bytes": _REPORTED_BYTES,
    },
    agent.Report: {
        "applied_version": VERSION,
        "attempts": Many(MAX_REPORTED_ATTEMPTS, NESTED, is_cut=True),
        "owes_logs": FLAG,
    },
    agent.CollectStatus: {
        "state": known_or_default(agent.CollectStatus.State),
        "tree_id": REPORTED_ID,
        "file_bytes": _REPORTED_BYTES,
        "sent_bytes": _REPORTED_BYTES,
        "detail": REMARK,
        "folder": REMARK,
    },
    agent.AttemptStatus: {
        "usage": NESTED,
        "attempt_id": REPORTED_ID,
        "state": known_or_default(workload.Part.State),
        "ready": FLAG,
        "ports": Many(2, clamped(0, 65_535), is_cut=True),
        "started_at": _REPORTED_TIME,
        "exit": NESTED,
        "detail": REMARK,
        "log_tail": unchecked("of any length, as only its last 16 KiB are kept"),
        "log_tail_offset": LOG_OFFSET,
        "over_claim": FLAG,
        "supervisor_version": ANY_NUMBER,
        "image_digest": REPORTED_ID,
        "prepared": FLAG,
        "scratch_dir": REMARK,
        "collect": NESTED,
        "gpus": Many(MAX_GPUS_PER_NODE, NESTED, is_cut=True),
    },
    workload.Exit: {
        "code": ANY_NUMBER,
        "reason": REMARK,
        "timed_out": FLAG,
        "at": _REPORTED_TIME,
        "unprompted": FLAG,
        "node_fault": FLAG,
        "permanent": FLAG,
    },
    workload.GpuClaim: {"uuid": REPORTED_ID, "memory_bytes": _REPORTED_BYTES},
    agent.SendLogRequest: {
        "request_id": unchecked("one that the server gave out, which is looked up"),
        "missing": FLAG,
        "data": cut(2**20),
        "offset": LOG_OFFSET,
        "end": FLAG,
        "tail_offset": LOG_OFFSET,
    },
    agent.StoreLogsRequest: {
        "node_name": REFERENCE,
        "node_key": REFERENCE,
        "pieces": Many(256, NESTED),
    },
    agent.StoreLogsRequest.Piece: {
        "workload_id": REPORTED_ID,
        "attempt_id": REPORTED_ID,
        "stored": LOG_OFFSET,
        "data": text(2**20),
        "offset": LOG_OFFSET,
        "last": FLAG,
    },
}
