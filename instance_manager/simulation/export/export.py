"""The whole of an export, from the records that a client can list."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from instance_manager.common.amounts import Amounts
from instance_manager.common.fake_gpus import fake_parent
from instance_manager.scheduler.resources.gpu_names import GpuKind, accepts
from instance_manager.simulation.export.losses import Loss
from instance_manager.simulation.export.nodes import trace_nodes
from instance_manager.simulation.export.workloads import Period, TraceRow, trace_rows
from instance_manager.simulation.trace import GPU_BYTES, Arrival, TraceNode
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.workload_pb2 import Workload


class ExportedTrace(NamedTuple):
    """A fleet and its finished work as a trace, with a count of what the trace does not hold."""

    nodes: list[TraceNode]
    rows: list[TraceRow]
    losses: Counter[Loss]


def trace_of(nodes: Sequence[Node], workloads: Sequence[Workload], period: Period) -> ExportedTrace:
    """`workloads` may hold unfinished ones, which are only counted."""
    losses = Counter[Loss]()
    fleet, rows = list(trace_nodes(nodes, losses)), trace_rows(nodes, workloads, period, losses)
    sizes = {node._replace(name="") for node in fleet}
    for request, count in Counter(row.arrival._replace(name="") for row in rows).items():
        losses[Loss.NO_NODE] += count * (not any(_could_hold(node, request) for node in sizes))
    return ExportedTrace(fleet, rows, +losses)


def _could_hold(node: TraceNode, request: Arrival) -> bool:
    offered, asked = (Amounts(x.cpu_milli, x.memory_bytes, x.named) for x in (node, request))
    kind = GpuKind(node.model, GPU_BYTES, bool(fake_parent(node.model)))
    most_gpus = min(node.gpus, 1) if kind.sliced else node.gpus
    return offered.covers(asked) and request.gpus <= most_gpus and accepts(kind, request.models)
