"""The nodes and workloads of a trace, in the columns of Alibaba's GPU trace of 2023."""

from collections.abc import Iterable
from pathlib import Path
from typing import Final, NamedTuple

from instance_manager.common.amounts import (
    MAX_RESOURCES_PER_NODE,
    MAX_RESOURCES_PER_PART,
    Named,
    parse_resources,
)
from instance_manager.common.errors import InvalidInput
from instance_manager.common.units import MIB
from instance_manager.simulation.csv_input import CsvRow, read_table
from instance_manager.state.limits.maxima import MAX_AMOUNT, MAX_GPUS_PER_NODE, MAX_SECONDS

WHOLE: Final = 1000  # thousandths of a GPU
# The trace gives shares and no sizes. With a multiple of 1,000 bytes, no share is rounded.
GPU_BYTES: Final = 16 * 10**9
_ARRIVAL_COLUMNS: Final = ("name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli")
_LIMIT: Final = "time_limit_seconds"
_MAX_TIME: Final = 10**10  # room for Unix times, and none for milliseconds


class TraceNode(NamedTuple):
    """One node of a trace's fleet."""

    name: str
    cpu_milli: int
    memory_bytes: int
    gpus: int
    model: str
    named: Named = ()


class Arrival(NamedTuple):
    """What one of a trace's workloads asks for."""

    name: str
    cpu_milli: int
    memory_bytes: int
    gpus: int
    gpu_milli: int  # of each GPU
    models: tuple[str, ...]
    named: Named = ()

    @property
    def demand(self) -> int:
        return self.gpus * self.gpu_milli


class Stay(NamedTuple):
    """When one of a trace's workloads arrives, and how long it runs."""

    arrives_at: int
    seconds: int  # that it runs for, once placed
    time_limit: int = 0  # that the scheduler is told; 0 if it has none


def capacity_of(nodes: Iterable[TraceNode]) -> int:
    return WHOLE * sum(node.gpus for node in nodes)


def read_nodes(path: Path) -> list[TraceNode]:
    rows = read_table(path, ("sn", "cpu_milli", "memory_mib", "gpu", "model"))
    _check_unique(rows, "sn")
    nodes = []
    for row in rows:
        gpus = row.number("gpu", MAX_GPUS_PER_NODE)
        model, named = row.text("model") if gpus else "", _named(row, MAX_RESOURCES_PER_NODE)
        nodes.append(TraceNode(row.text("sn"), *_host(row), gpus, model, named))
    if not any(node.gpus for node in nodes):
        raise InvalidInput(f"{path} lists no GPU; add a node that has some")
    return nodes


def read_arrivals(path: Path) -> list[Arrival]:
    return list(map(_arrival, _workload_rows(path, _ARRIVAL_COLUMNS)))


def read_stays(path: Path) -> tuple[list[Arrival], list[Stay]]:
    rows = _workload_rows(path, (*_ARRIVAL_COLUMNS, "creation_time", "deletion_time"))
    return list(map(_arrival, rows)), list(map(_stay, rows))


def _workload_rows(path: Path, columns: tuple[str, ...]) -> list[CsvRow]:
    rows = read_table(path, columns)
    _check_unique(rows, "name")
    if not rows:
        raise InvalidInput(f"{path} has no row below its header; add a workload")
    return rows


def _stay(row: CsvRow) -> Stay:
    """The wait that a workload had in the traced cluster is not part of its running time."""
    start = "scheduled_time" if row.cells.get("scheduled_time") else "creation_time"
    seconds = row.number("deletion_time", _MAX_TIME) - row.number(start, _MAX_TIME)
    if seconds < 0:
        row.refuse("deletion_time", f"it is before {start}; correct one of them")
    limit = row.number(_LIMIT, MAX_SECONDS) if row.cells.get(_LIMIT) else 0
    return Stay(row.number("creation_time", _MAX_TIME), min(seconds, limit or seconds), limit)


def _arrival(row: CsvRow) -> Arrival:
    gpus = row.number("num_gpu", MAX_GPUS_PER_NODE)
    milli = row.number("gpu_milli", WHOLE) if gpus else 0
    if gpus and not milli:
        row.refuse("gpu_milli", "0 asks for nothing of the GPU; write 1 to 1000")
    models = filter(None, map(str.strip, row.cells.get("gpu_spec", "").split("|")))
    named = _named(row, MAX_RESOURCES_PER_PART)
    return Arrival(row.text("name"), *_host(row), gpus, milli, tuple(models) if gpus else (), named)


def _named(row: CsvRow, most: int) -> Named:
    cell = row.cells.get("named_resources", "")
    try:
        return tuple(sorted(parse_resources(cell.split("|"), most).items())) if cell else ()
    except InvalidInput as error:
        row.refuse("named_resources", str(error))


def _host(row: CsvRow) -> tuple[int, int]:
    return row.number("cpu_milli", MAX_AMOUNT), row.number("memory_mib", MAX_AMOUNT // MIB) * MIB


def _check_unique(rows: Iterable[CsvRow], column: str) -> None:
    first: dict[str, int] = {}
    for row in rows:
        if (earlier := first.setdefault(row.text(column), row.position)) != row.position:
            row.refuse(column, f"row {earlier} has the same name; rename one")
