"""Short texts for the fields of records, as listings show them."""

import datetime
import shlex
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from instance_manager.cli.output.render import enum_name
from instance_manager.common.nodes import has_closed_itself
from instance_manager.common.units import format_duration, format_exit_code, format_size
from instance_manager.v1.node_pb2 import Gpu, Node
from instance_manager.v1.workload_pb2 import Claim, Part, Replica, Resources, Workload, WorkloadSpec


def enum_field(message: object, field: str) -> str:
    """Return the name of an enum field's value, in lower case."""
    enum = message.DESCRIPTOR.fields_by_name[field].enum_type  # type: ignore[attr-defined]
    return enum_name(enum, getattr(message, field)).lower()


def age(since: float) -> str:
    return format_duration(time.time() - since)


def timestamp(seconds: float) -> str:
    return f"{datetime.datetime.fromtimestamp(seconds).astimezone():%Y-%m-%d %H:%M:%S %Z}"


def title(workload: Workload) -> str:
    spec = workload.spec
    return shortened(spec.name or shlex.join(spec.command) or spec.image)


def shortened(text: str, length: int = 32) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def ready_count(workload: Workload) -> str:
    return f"{workload.ready_replicas}/{workload.spec.replicas}"


def outcome(workload: Workload) -> str:
    kind = WorkloadSpec.Kind.Name(workload.spec.kind).lower()
    state, reason = enum_field(workload, "state"), workload.reason
    if reason.startswith(f"{state} "):  # Such as "cancelled by ada".
        return f"{kind} {workload.id} {reason}"
    return f"{kind} {workload.id} {state}" + f": {reason}" * bool(reason)


def gpus_asked(need: Resources) -> str:
    amount = f"{need.gpu_share_milli / 1000:g}" if need.gpu_share_milli else str(need.gpus)
    if need.gpu_memory_bytes:
        amount = f"{need.gpus}x{format_size(need.gpu_memory_bytes).replace(' ', '')}"
    if need.min_gpu_memory_bytes:
        amount += f" of {format_size(need.min_gpu_memory_bytes).replace(' ', '')}+"
    return f"{'|'.join(need.gpu_models)}:{amount}" if need.gpu_models else amount


def defaults_taken(spec: WorkloadSpec) -> str:
    """The options that the server's config filled in, as the flags that would do the same."""
    values = {
        "cpus": f" {spec.resources.cpu_milli / 1000:g}",
        "memory": f" {format_size(spec.resources.memory_bytes).replace(' ', '')}",
        "time": f" {format_duration(spec.time_limit_seconds)}",
    }
    return " ".join(
        f"--{key.replace('_', '-')}{values.get(key, '')}" for key in spec.site.defaulted
    )


def gpus_offered(gpus: Iterable[Gpu]) -> str:
    counts = Counter(gpu.model + " (fake)" * gpu.fake for gpu in gpus)
    return ", ".join(f"{count}x {model}" for model, count in counts.items()) or "none"


def gpus_held(claim: Claim) -> str:
    sizes = (f" ({format_size(g.memory_bytes)})" if g.memory_bytes else "" for g in claim.gpus)
    return ", ".join(gpu.uuid + size for gpu, size in zip(claim.gpus, sizes, strict=True)) or "-"


def nodes_used(workload: Workload) -> str:
    names = dict.fromkeys(part.node for replica in workload.replicas for part in replica.parts)
    return shortened(",".join(names), 40) or "-"


def part_state(replica: Replica, part: Part) -> str:
    if part.state == Part.ENDED:
        return f"exit {format_exit_code(part.exit.code)}" if part.exit.HasField("code") else "ended"
    if replica.stop_cause:
        doing = "finishing requests" if replica.drain_deadline else "stopping"
        return f"{doing} ({enum_field(replica, 'stop_cause').replace('_', ' ')})"
    if part.state == Part.ASSIGNED:
        return "starting"
    return "running" if part.ready else "not ready"


def node_state(node: Node) -> str:
    closed = ",draining" if node.HasField("drain") else ",cordoned" * node.cordoned
    return ("closed" if has_closed_itself(node) else enum_field(node, "state")) + closed


def has_figure(readings: Any, field: str) -> bool:
    return bool(readings.HasField(field))


def figure(readings: Any, field: str, show: Callable[[Any], str]) -> str:
    """A field of a Reading or a UsageSummary, or `?` if it was not measured."""
    return show(getattr(readings, field)) if has_figure(readings, field) else "?"


def percent(value: float) -> str:
    return f"{value:.0f}%"


def cpus(milli: int) -> str:
    return f"{round(milli / 1000, 2):g}"


def pairs(mapping: Mapping[str, object]) -> str:
    return ",".join(f"{key}={value}" for key, value in sorted(mapping.items()))
