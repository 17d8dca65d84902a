"""Writing a trace's two files, in the columns that `trace.py` reads."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from instance_manager.common.amounts import Named
from instance_manager.common.spreadsheets import text_cell
from instance_manager.common.units import MIB
from instance_manager.simulation.export.workloads import TraceRow
from instance_manager.simulation.outputs import writing
from instance_manager.simulation.trace import TraceNode

_Cells = Mapping[str, str | int]


def write_nodes(path: Path, nodes: Iterable[TraceNode]) -> None:
    _write(path, list(map(_node_cells, nodes)))


def write_workloads(path: Path, rows: Iterable[TraceRow]) -> None:
    _write(path, list(map(_workload_cells, rows)))


def _node_cells(node: TraceNode) -> _Cells:
    return {
        "sn": text_cell(node.name),
        "cpu_milli": node.cpu_milli,
        "memory_mib": node.memory_bytes // MIB,
        "gpu": node.gpus,
        "model": text_cell(node.model),
        "named_resources": _named_cell(node.named),
    }


def _workload_cells(row: TraceRow) -> _Cells:
    arrival = row.arrival
    return {
        "name": text_cell(arrival.name),
        "cpu_milli": arrival.cpu_milli,
        "memory_mib": arrival.memory_bytes // MIB,
        "num_gpu": arrival.gpus,
        "gpu_milli": arrival.gpu_milli,
        "gpu_spec": text_cell("|".join(arrival.models)),
        "named_resources": _named_cell(arrival.named),
        "creation_time": row.created_at,
        "scheduled_time": row.scheduled_at,
        "deletion_time": row.deleted_at,
        "time_limit_seconds": row.time_limit or "",
    }


def _named_cell(named: Named) -> str:
    return "|".join(f"{name}={count}" for name, count in named)


def _write(path: Path, rows: Sequence[_Cells]) -> None:
    with writing(path), path.open("w", encoding="utf-8", newline="") as file:
        # Every text is quoted, as some spreadsheets also split cells at semicolons and spaces.
        writer = csv.DictWriter(file, rows[0], lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        writer.writerows(rows)
