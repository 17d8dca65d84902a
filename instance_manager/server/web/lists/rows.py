"""A row of a list, as the page gets it."""

import math
from typing import Final

from instance_manager.scheduler.queue.replicas import diff_replicas
from instance_manager.scheduler.queue.waits import Wait
from instance_manager.server.queries.titles import title
from instance_manager.server.web.formatting import Row, clipped
from instance_manager.server.web.lists.entries import KIND_NAMES, STATE_NAMES, held_gpus, parts_of
from instance_manager.server.web.lists.pages import Listed
from instance_manager.state.snapshot import Snapshot
from instance_manager.v1.workload_pb2 import Workload

_MAX_NODES: Final = 20


def row_of(snapshot: Snapshot, workload: Workload, listed: Listed, now: float) -> Row:
    """A time that does not apply is 0."""
    spec, need, parts = workload.spec, workload.spec.resources, parts_of(workload)
    held = {gpu.model for _, gpu, _ in held_gpus(snapshot, parts)}
    wakes_at = math.inf
    if listed.cause is Wait.RESTART_BACKOFF:
        wakes_at = diff_replicas(snapshot, workload, now).wake_at
    return {
        "id": workload.id,
        "arrayId": workload.array_id,
        "more": listed.more,
        "name": title(workload),
        "owner": workload.owner,
        "project": spec.project,
        "kind": KIND_NAMES[spec.kind],
        "state": STATE_NAMES[workload.state],
        "reason": clipped(workload.reason),
        "cause": listed.cause or "",
        # Without a reason, it is about to be placed.
        "position": listed.position if workload.reason else 0,
        "gpus": need.gpu_share_milli / 1000 or need.gpus,
        "gpuBytes": need.gpu_memory_bytes,
        "models": sorted(held) or list(need.gpu_models),
        "parts": spec.replicas * spec.nodes,
        "readyReplicas": workload.ready_replicas,
        "replicas": spec.replicas,
        "nodes": sorted({part.node for part in parts})[:_MAX_NODES],
        "priority": spec.priority,
        "submittedAt": workload.submitted_at,
        "startedAt": min(filter(None, (part.started_at for part in parts)), default=0),
        "finishedAt": workload.finished_at,
        "notBefore": wakes_at if wakes_at < math.inf else spec.start_at * (spec.start_at > now),
        "idleSince": workload.gpus_idle_since,
        "exitCode": workload.exit_code if workload.HasField("exit_code") else None,
    }
