"""A real fleet's nodes and GPUs, in a trace's terms."""

from collections import Counter
from collections.abc import Iterator, Sequence

from instance_manager.common.amounts import amounts_of
from instance_manager.common.fake_gpus import fake_parent
from instance_manager.common.nodes import gpu_trouble, is_open
from instance_manager.common.units import GIB
from instance_manager.scheduler.resources.gpu_names import (
    GpuKind,
    accepts,
    kind_of,
    nominal_size,
    without_whole_cards,
)
from instance_manager.simulation.export.losses import Loss
from instance_manager.simulation.trace import TraceNode
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.workload_pb2 import Resources


def model_of(kind: GpuKind) -> str:
    """A trace's GPUs are all of one size, so the model's name has to tell the real sizes apart."""
    model = kind.model.replace("|", " ").strip() or "unnamed"
    if kind.sliced:
        return model if fake_parent(model) else f"{model} MIG"
    size = _size_name(nominal_size(kind.size))
    return f"{model} {size}" if kind.size and size not in model.upper() else model


def _size_name(size: int) -> str:
    return f"{round(size / GIB)}GB"


def trace_nodes(nodes: Sequence[Node], losses: Counter[Loss]) -> Iterator[TraceNode]:
    """A trace's node has one model, so a node with several is divided among them."""
    for node in nodes:
        gpus, (cpu, memory, named) = node.inventory.gpus, amounts_of(node.inventory)
        counts = Counter(model_of(kind_of(gpu)) for gpu in gpus)
        losses[Loss.CLOSED] += not is_open(node) or any(gpu_trouble(node, gpu) for gpu in gpus)
        if len(counts) < 2:
            yield TraceNode(node.name, cpu, memory, len(gpus), next(iter(counts), ""), named)
            continue
        losses[Loss.MIXED] += 1
        before = 0
        for model, count in counts.items():
            span = before, count, len(gpus)
            own = tuple((name, part) for name, n in named if (part := _portion(n, *span)))
            host = _portion(cpu, *span), _portion(memory, *span)
            yield TraceNode(f"{node.name} ({model})", *host, count, model, own)
            before += count


def _portion(amount: int, before: int, count: int, total: int) -> int:
    """The share of `count` GPUs that follow `before` others. All the shares add up exactly."""
    return amount * (before + count) // total - amount * before // total


class FleetGpus:
    """The GPUs of today's fleet, by which a request's names and sizes are turned into models."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.by_uuid = {gpu.uuid: kind_of(gpu) for node in nodes for gpu in node.inventory.gpus}
        self._kinds = set(self.by_uuid.values())

    def suited_to(self, need: Resources, gpu_bytes: int) -> set[GpuKind]:
        models = tuple(need.gpu_models)
        as_slices = without_whole_cards(models, self._kinds)
        return {
            kind
            for kind in self._kinds
            if kind.size >= gpu_bytes
            and accepts(kind, models, need.min_gpu_memory_bytes, as_slices)
        }

    def models_for(self, need: Resources, gpu_bytes: int) -> tuple[str, ...]:
        """Nothing means any. If no GPU suits, the request's own words stay, for a node that the
        operator may add."""
        if not (suited := self.suited_to(need, gpu_bytes)):
            size = _size_name(nominal_size(max(gpu_bytes, need.min_gpu_memory_bytes)))
            return tuple(name.replace("|", " ") for name in need.gpu_models) or (size,)
        is_any = suited == self._kinds and not need.gpu_models
        return () if is_any else tuple(sorted(set(map(model_of, suited))))
