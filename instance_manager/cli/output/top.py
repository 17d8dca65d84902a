"""The table of `gim top`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Final

from instance_manager.cli.output import formatting
from instance_manager.cli.output.render import table_lines
from instance_manager.common.units import GIB, MIB, format_duration
from instance_manager.v1.fleet_service_pb2 import PartReadings
from instance_manager.v1.readings_pb2 import Reading

_HEADER: Final = (
    *("ID", "PART", "NAME", "OWNER", "GPUS", "GPU USE", "GPU MEMORY"),
    *("CPUS", "MEMORY", "IDLE", "NODE"),
)


def _current(part: PartReadings) -> Reading:
    return part.readings[-1] if part.readings else Reading()


def _most(field: str) -> Callable[[PartReadings], float]:
    """The greatest comes first, and what is unknown last."""

    def key(part: PartReadings) -> float:
        reading = _current(part)
        return -getattr(reading, field) if formatting.has_figure(reading, field) else 1

    return key


# By the value of --sort. Ties keep the server's order, which is by id.
ORDERS: Final[Mapping[str, Callable[[PartReadings], float | str]]] = {
    "gpu": _most("gpu_percent"),
    "gpu-memory": _most("gpu_memory_bytes"),
    "cpu": _most("cpu_milli"),
    "memory": _most("memory_bytes"),
    "idle": lambda part: -part.gpu_idle_seconds,
    "user": lambda part: part.owner,
    "id": lambda part: 0,
}


def top_lines(parts: Iterable[PartReadings]) -> list[str]:
    return table_lines(_HEADER, map(_row, parts))


def top_totals(parts: Sequence[PartReadings]) -> str:
    gpus = {gpu.uuid for part in parts for gpu in part.claim.gpus}
    flagged = {part.workload_id for part in parts if part.gpus_idle_since}
    workloads = {part.workload_id for part in parts}
    return f"workloads: {len(workloads):,}, flagged idle: {len(flagged):,}, GPUs: {len(gpus):,}"


def _row(part: PartReadings) -> tuple[object, ...]:
    now, claim = _current(part), part.claim

    def against(field: str, held: int, show: Callable[[int], str]) -> str:
        return formatting.figure(now, field, show) + f"/{show(held)}" * bool(held)

    gpu_cells = (
        len(claim.gpus),
        formatting.figure(now, "gpu_percent", formatting.percent),
        against("gpu_memory_bytes", part.held_gpu_memory_bytes, _short_size),
    )
    return (
        part.workload_id,
        f"{part.index}.{part.rank}",
        formatting.shortened(part.name, 20) or "-",
        formatting.shortened(part.owner, 20),
        *(gpu_cells if claim.gpus else "---"),
        against("cpu_milli", claim.cpu_milli, formatting.cpus),
        against("memory_bytes", claim.memory_bytes, _short_size),
        _idle(part),
        part.node,
    )


def _idle(part: PartReadings) -> str:
    if part.gpu_idle_seconds:
        return format_duration(part.gpu_idle_seconds) + "!" * bool(part.gpus_idle_since)
    return "?" if part.claim.gpus and not _current(part).HasField("gpu_percent") else "-"


def _short_size(size: int) -> str:
    return f"{size / MIB:.0f}M" if size < GIB else f"{round(size / GIB, 1):g}G"
