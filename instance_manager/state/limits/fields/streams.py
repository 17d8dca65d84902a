"""Limits on what flows through the server: streams into jobs, files, and gateways' reports."""

from typing import Final

from instance_manager.state.limits.fields.shared import (
    AGES,
    ANY_NUMBER,
    IDEMPOTENCY_KEY,
    LOG_OFFSET,
    REFERENCE,
    REMARK,
    REPORTED_ID,
    WORD,
    Limits,
)
from instance_manager.state.limits.maxima import (
    MAX_AMOUNT,
    MAX_NAME_LENGTH,
    MAX_REPORTED_ATTEMPTS,
    MAX_REPORTED_SERVICES,
    MAX_REQUESTS,
    MAX_SECONDS,
)
from instance_manager.state.limits.rules import (
    FLAG,
    NESTED,
    Many,
    clamped,
    number,
    text,
    unchecked,
)
from instance_manager.v1 import file_service_pb2 as files
from instance_manager.v1 import files_pb2 as trees
from instance_manager.v1 import gateway_service_pb2 as gateway
from instance_manager.v1 import stream_service_pb2 as stream
from instance_manager.v1 import workload_pb2 as workload

_IN_FRAME: Final = unchecked("within the size of the whole frame")
_ON_STORE: Final = unchecked("as the format of trees allows, which is checked as it is stored")
_ASKED_FILES: Final = number(0, MAX_AMOUNT)
_MAX_CHUNKS: Final = 1_000_000

STREAMS: Final[Limits] = {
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
        "request_id": REFERENCE,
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
        "signalled": ANY_NUMBER,
    },
    stream.SendSignalRequest: {
        "workload": REFERENCE,
        "signal": NESTED,
        "replica": ANY_NUMBER,
        "part": ANY_NUMBER,
        "idempotency_key": IDEMPOTENCY_KEY,
    },
    stream.OpenStream: {
        "workload": REFERENCE,
        "replica": ANY_NUMBER,
        "part": ANY_NUMBER,
        "attempt_id": REFERENCE,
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
        "workload_id": REPORTED_ID,
        "attempt_id": REPORTED_ID,
        "interactive": NESTED,
        "input_offset": LOG_OFFSET,
    },
    stream.Refusal: {"message": REMARK, "temporary": FLAG},
    stream.Data: {"data": _IN_FRAME, "offset": LOG_OFFSET},
    stream.Offsets: {"input": LOG_OFFSET, "output": LOG_OFFSET, "error": LOG_OFFSET},
}

FILES: Final[Limits] = {
    files.FileScope: {
        "workload_id": REFERENCE,
        "attempt_id": REFERENCE,
        "node_name": REFERENCE,
        "node_key": REFERENCE,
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
    files.PruneFilesRequest: {"older_than_seconds": number(0, AGES)},
    files.GetTreeRequest: {"scope": NESTED, "tree_id": WORD},
    files.GetChunksRequest: {
        "scope": NESTED,
        "tree_id": WORD,
        "indexes": Many(_MAX_CHUNKS, unchecked("a position in the tree")),
    },
}

GATEWAYS: Final[Limits] = {
    gateway.GatewayReport: {
        "gateway_id": text(MAX_NAME_LENGTH),
        "url": WORD,
        "version": unchecked("any version; one that was not sent means the latest that was"),
        "services": Many(MAX_REPORTED_SERVICES, NESTED, keys=text(MAX_NAME_LENGTH)),
        "attempts": Many(MAX_REPORTED_ATTEMPTS, ANY_NUMBER, keys=text(MAX_NAME_LENGTH)),
        "leaving": FLAG,
    },
    gateway.ServiceLoad: dict.fromkeys(
        ("in_flight", "waiting", "mean_in_flight", "mean_waiting"), clamped(0, MAX_REQUESTS)
    ),
}
