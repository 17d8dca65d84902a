"""What agents and servers can do beyond the first release, by name.

Protobuf skips the fields that a program does not know, so an older agent or server would drop a
newer option in silence. Each therefore states its capabilities, and is given only what it can
honour. The first release states none. A feature that either side must take part in adds a row to
one of the tables here.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Final

from google.protobuf.message import Message

from instance_manager.v1.workload_pb2 import WorkloadSpec

# The agent can cut short the grace period of an attempt that is running or stopping.
MAX_GRACE: Final = "max-grace"
# The agent passes a changed time limit on to supervisors of this version or later.
CHANGE_TIME_LIMIT: Final = "change-time-limit"
TIME_LIMIT_SUPERVISOR: Final = 1
# The server counts the named resources that agents declare and work claims.
NAMED_RESOURCES: Final = "named-resources"
# The server stores images and mounts. An agent states this only if its container runtime works.
CONTAINERS: Final = "containers"
# The server stores uploads, and the agent runs work in a private copy of one.
UPLOAD: Final = "upload"
# The agent stores a job's kept files and puts them back, and the server keeps track of them.
KEEP: Final = "keep"
# The server takes logs from agents, and reads a chosen attempt's log or the last lines of one.
STORED_LOGS: Final = "stored-logs"
# The server stores a spec's `output`, and the agent writes that file.
OUTPUT_FILE: Final = "output-file"
# The same for `error` and `truncate`.
ERROR_FILE: Final = "error-file"
# Both pass signals on to attempts, and the agent sends one before a time limit.
SIGNALS: Final = "signals"
SIGNALS_SUPERVISOR: Final = 3
# Both pass streams into attempts, and the agent gives a job its input or a terminal.
STREAMS: Final = "streams"
# The server routes gateways to services, and scales those by their requests.
SERVING: Final = "serving"
# The server derives a job's own token, and the agent hands it over. Both know durable tasks.
JOB_TOKEN: Final = "job-token"

# Each capability of this release's agent, with a test of whether a workload needs it. The
# scheduler places such work only on the nodes whose inventory lists the capability.
AGENT_CAPABILITIES: Final[Mapping[str, Callable[[WorkloadSpec], object]]] = {
    MAX_GRACE: lambda spec: False,
    CHANGE_TIME_LIMIT: lambda spec: False,
    CONTAINERS: lambda spec: spec.image,
    UPLOAD: lambda spec: spec.upload,
    KEEP: lambda spec: spec.keep,
    JOB_TOKEN: lambda spec: spec.job_token,
    OUTPUT_FILE: lambda spec: spec.output,
    ERROR_FILE: lambda spec: spec.error or spec.truncate,
    SIGNALS: lambda spec: spec.HasField("warn_signal"),
    STREAMS: lambda spec: spec.HasField("interactive"),
}

# Each field of a request that the first release does not know, by its full name, with the
# capability of the servers that do. A client sends the field only to a server that states it.
NEWER_REQUEST_FIELDS: Final[Mapping[str, str]] = {
    "gim.v1.CancelWorkloadRequest.force": "force-cancel",
    "gim.v1.DeleteInstancesRequest.expected_instance_versions": "instance-versions",
    "gim.v1.InstanceUpdateEvent.expected_instance_version": "instance-versions",
    "gim.v1.WaitWorkloadRequest.rolled_out": "wait-for-rollout",
    "gim.v1.WorkloadSpec.rendezvous_port": "site-defaults",
    "gim.v1.WorkloadSpec.site": "site-defaults",
    "gim.v1.Resources.min_gpu_memory_bytes": "min-gpu-memory",
    "gim.v1.WorkloadSpec.node_names": "node-names",
    "gim.v1.WorkloadSpec.excluded_nodes": "node-names",
    "gim.v1.Resources.named_resources": NAMED_RESOURCES,
    "gim.v1.WorkloadSpec.labels": "workload-labels",
    "gim.v1.ListWorkloadsRequest.labels": "workload-labels",
    "gim.v1.WatchWorkloadsRequest.labels": "workload-labels",
    "gim.v1.ListHistoryRequest.labels": "workload-labels",
    "gim.v1.ListWorkloadsRequest.name": "list-filters",
    "gim.v1.ListWorkloadsRequest.array_id": "list-filters",
    "gim.v1.ListHistoryRequest.name": "list-filters",
    "gim.v1.ListHistoryRequest.array_id": "list-filters",
    "gim.v1.ListHistoryRequest.since": "list-filters",
    "gim.v1.ListHistoryRequest.page_token": "list-filters",
    "gim.v1.ListHistoryRequest.states": "history-states",
    "gim.v1.WorkloadSpec.output": OUTPUT_FILE,
    "gim.v1.WorkloadSpec.error": ERROR_FILE,
    "gim.v1.WorkloadSpec.truncate": ERROR_FILE,
    "gim.v1.WorkloadSpec.warn_signal": SIGNALS,
    "gim.v1.ReadLogRequest.attempt": STORED_LOGS,
    "gim.v1.ReadLogRequest.tail_lines": STORED_LOGS,
    "gim.v1.WorkloadSpec.image": CONTAINERS,
    "gim.v1.WorkloadSpec.mounts": CONTAINERS,
    "gim.v1.WorkloadSpec.upload": UPLOAD,
    "gim.v1.WorkloadSpec.keep": KEEP,
    "gim.v1.WorkloadSpec.job_token": JOB_TOKEN,
    "gim.v1.Dependency.failure": "after-failure",
    "gim.v1.WorkloadSpec.singleton": "singleton",
    "gim.v1.WorkloadSpec.exclusive": "exclusive",
    "gim.v1.WorkloadSpec.lead_only": "lead-only",
    "gim.v1.WorkloadSpec.interactive": STREAMS,
    "gim.v1.WorkloadSpec.serves": SERVING,
    "gim.v1.WorkloadSpec.callers": SERVING,
    "gim.v1.WorkloadSpec.public": SERVING,
    "gim.v1.WorkloadSpec.drain_seconds": SERVING,
    "gim.v1.WorkloadSpec.autoscale": SERVING,
}

# The newer fields that gim fills in by itself. Nobody asked for them, so they are sent to any
# server, and an older one may ignore them.
BEST_EFFORT_FIELDS: Final = frozenset(
    {
        "gim.v1.Environment.umask",
        "gim.v1.Environment.umask_uid",
        # A server that would ignore this has no defaults to decline.
        "gim.v1.Submission.declined_defaults",
    }
)


def agent_capabilities_for(spec: WorkloadSpec) -> tuple[str, ...]:
    """What an agent must state to run this workload."""
    needed: tuple[str, ...] = ()
    for name, is_needed in AGENT_CAPABILITIES.items():
        if is_needed(spec):
            needed += (name,)
    return needed


def server_capabilities() -> list[str]:
    """What this release's server states."""
    return sorted(set(NEWER_REQUEST_FIELDS.values()))


def server_capabilities_for(request: Message) -> set[str]:
    """What a server must state to honour all of this request."""
    needed, messages = set(), [request]
    for message in messages:
        if not (telling := _telling_fields(message.DESCRIPTOR)):
            continue
        for field, value in message.ListFields():
            if field not in telling:
                continue
            if capability := telling[field]:
                needed.add(capability)
            elif isinstance(value, Message):
                messages.append(value)
            else:
                messages += value.values() if isinstance(value, Mapping) else value[:]
    return needed


@functools.cache
def _telling_fields(kind: Any) -> dict[Any, str]:
    """The newer fields of this descriptor with their capabilities, and with "" those that can hold
    one. No others are entered, as a submit may be very large."""
    return {
        field: NEWER_REQUEST_FIELDS.get(field.full_name, "")
        for field in kind.fields
        if field.full_name in NEWER_REQUEST_FIELDS
        or (field.message_type and _telling_fields(field.message_type))
    }
