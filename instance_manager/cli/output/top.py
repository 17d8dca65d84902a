"""The table of `gim top`."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Final

from instance_manager.cli.output import formatting
from instance_manager.cli.output.render import table_lines
from instance_manager.common.units import GIB, MIB, format_duration
from instance_manager.v1.fleet_service_pb2 import ListReadingsReply, PartReadings
from instance_manager.v1.readings_pb2 import Reading

_HEADER: Final = (
    *("ID", "PART", "NAME", "OWNER", "GPUS", "GPU USE", "GPU MEMORY"),
    *("CPUS", "MEMORY", "IDLE", "NODE"),
)
_NAMES: Final = ("NAME", "OWNER")
_LONG_NAME, _SHORT_NAME = 20, 12
_DROPPED_FIRST: Final = ("NODE", "PART", "CPUS", "MEMORY", "GPU MEMORY", "GPUS", "OWNER")


def _current(part: PartReadings) -> Reading:
    return part.readings[-1] if part.readings else Reading()


# By the value of --sort: the field that `ListReadingsRequest.first_by` names.
ORDERS: Final = {
    "gpu": "gpu_percent",
    "gpu-memory": "gpu_memory_bytes",
    "cpu": "cpu_milli",
    "memory": "memory_bytes",
    "idle": "gpu_idle_seconds",
    "user": "owner",
    "id": "workload_id",
}


def in_order(parts: Iterable[PartReadings], field: str) -> list[PartReadings]:
    """As `first_by` orders them. They must come in the order of their ids, which settles ties."""

    def standing(part: PartReadings) -> float | str:
        if field in Reading.DESCRIPTOR.fields_by_name:
            now = _current(part)
            return -getattr(now, field) if formatting.has_figure(now, field) else 1
        if field == "gpu_idle_seconds":
            return -part.gpu_idle_seconds
        return part.owner if field == "owner" else 0

    return sorted(parts, key=standing)


def top_lines(parts: Iterable[PartReadings], width: float = math.inf) -> list[str]:
    """To fit the width, names are shortened and then whole columns are left out."""
    rows = [dict(zip(_HEADER, _row(part), strict=True)) for part in parts]

    def lines(name_length: int, dropped: Sequence[str]) -> list[str]:
        header = [name for name in _HEADER if name not in dropped]
        for row in rows:
            row |= {key: formatting.shortened(str(row[key]), name_length) for key in _NAMES}
        return table_lines(header, ([row[name] for name in header] for row in rows))

    table = lines(_LONG_NAME, ())
    for count in range(len(_DROPPED_FIRST) + 1):
        if max(map(len, table)) <= width:
            break
        table = lines(_SHORT_NAME, _DROPPED_FIRST[:count])
    return table


def top_title(totals: ListReadingsReply.Totals) -> str:
    return (
        f"workloads: {totals.workloads:,}, flagged idle: {totals.idle_workloads:,}, "
        f"GPUs: {totals.gpus:,}"
    )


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
        part.name or "-",
        part.owner,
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
    """Only nothing at all reads as 0."""
    if size >= GIB:
        return f"{round(size / GIB, 1):g}G"
    if size >= MIB:
        return f"{size / MIB:.0f}M"
    return f"{math.ceil(size / 1024)}K" if size else "0"
