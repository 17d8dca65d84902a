"""Published policies to compare with. They run in the production scheduler, in `pack`'s place.

Both follow Weng et al., "Beware of Fragmentation" (USENIX ATC 2023), down to rounding scores to
whole points, on which their results depend. They suit only the simulator's fleets, where all GPUs
are of one size and each node has one model.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Final

import numpy as np

from instance_manager.common.amounts import CPU
from instance_manager.common.fake_gpus import fake_parent
from instance_manager.scheduler.placement.candidates import (
    NONE,
    CandidateSet,
    Choice,
    Footprint,
    NoChoice,
)
from instance_manager.scheduler.placement.filters import NodeFit
from instance_manager.scheduler.placement.strategies import Strategy
from instance_manager.scheduler.resources.gpu_names import GpuKind, accepts, without_whole_cards
from instance_manager.scheduler.resources.node_table import Arrays, Bools, Floats, Ints, NodeTable
from instance_manager.scheduler.resources.request import Request
from instance_manager.simulation.trace import GPU_BYTES, WHOLE, Arrival, TraceNode

_COVERED: Final = 0.95  # FGD's classes are the commonest ones that cover this much of the trace
_MAX_CLASSES: Final = 1_000  # bounds the tables; the published traces need far fewer


def best_fit(nodes: Sequence[TraceNode], _: Sequence[Arrival]) -> Strategy:
    """The node with the least CPU and GPU left, each as a share of the largest node's."""
    most_cpu = max(1, *(node.cpu_milli for node in nodes))
    most_gpu = max(node.gpus for node in nodes) * GPU_BYTES

    def score(candidates: CandidateSet) -> Floats:
        arrays, columns = candidates.table.arrays, candidates.columns[:, 0]
        cpu = arrays.free[CPU][columns] - candidates.spec.resources.cpu_milli
        gpu = arrays.gpu_free.sum(axis=0)[columns] - candidates.gpu_bytes[:, 0].sum(axis=1)
        scores: Floats = np.floor(100 - 50 * (cpu / most_cpu + gpu / most_gpu)) / 100
        return scores

    return Strategy(score, lambda fit, _, columns: fit.arrays.gpu_free[:, columns].astype(float))


def fgd(nodes: Sequence[TraceNode], arrivals: Sequence[Arrival]) -> Strategy:
    """Fragmentation gradient descent. Unlike `pack`, it is told the whole trace beforehand."""
    descent = _Descent(nodes, arrivals)
    return Strategy(descent.score, descent.gpu_order, fast_path=descent.fast_path)


class _Descent:
    """A node's fragmentation is its free GPU less the part that the average class could use."""

    def __init__(self, nodes: Sequence[TraceNode], arrivals: Sequence[Arrival]) -> None:
        counts = Counter(arrival._replace(name="", memory_bytes=0) for arrival in arrivals)
        classes: dict[Arrival, int] = {}
        for kind, count in counts.most_common(_MAX_CLASSES):
            if sum(classes.values()) < _COVERED * len(arrivals):
                classes[kind] = count
        self._models = sorted({node.model for node in nodes})
        gpus = [GpuKind(model, GPU_BYTES, bool(fake_parent(model))) for model in self._models]
        self._cpus = np.unique([kind.cpu_milli for kind in classes])
        # By model and by how many of those CPU needs are met: the share of the classes that can
        # use one GPU with so much free, and of those that can use so many idle GPUs.
        size = (len(self._models), len(self._cpus) + 1)
        single = np.zeros((*size, WHOLE + 1))
        several = np.zeros((*size, max(node.gpus for node in nodes) + 1))
        for kind, count in classes.items():
            table, least = (single, kind.gpu_milli) if kind.gpus == 1 else (several, kind.gpus)
            enough_cpu = self._cpus.searchsorted(kind.cpu_milli, "right")
            as_slices = without_whole_cards(kind.models, gpus)
            for code, gpu in enumerate(gpus if kind.gpus else ()):
                if accepts(gpu, kind.models, as_slices=as_slices):
                    table[code, enough_cpu:, least:] += count / sum(classes.values())
        self._single = (single * np.arange(WHOLE + 1)).reshape(-1, WHOLE + 1)
        self._several = (several * np.arange(several.shape[2]) * WHOLE).reshape(
            size[0] * size[1], -1
        )

    def score(self, candidates: CandidateSet) -> Floats:
        assert candidates.request, "the simulator never scales down"
        arrays, slots = candidates.table.arrays, candidates.slots[:, 0, :1].T
        return (
            self._points(arrays, candidates.request, candidates.columns[:, 0], slots).ravel() / 100
        )

    def gpu_order(self, fit: NodeFit, _: Footprint, columns: Ints) -> Floats:
        slots = np.arange(len(fit.gpus))[:, None]
        if fit.request.whole:
            return np.zeros((len(slots), len(columns)))
        return -self._points(fit.arrays, fit.request, columns, slots)

    def fast_path(
        self, table: NodeTable, request: Request, allowed: Bools | None
    ) -> Choice | NoChoice:
        """What `gpu_order` and then `score` would choose, with the points worked out once."""
        fit = NodeFit(table, request)
        columns = np.flatnonzero(fit.nodes if allowed is None else fit.nodes & allowed)
        if not len(columns):
            return NoChoice.NO_ROOM
        if not request.gpus:
            points = self._points(fit.arrays, request, columns, np.full((1, 1), NONE))
            return int(columns[points.argmax()]), ()
        slots = np.arange(len(fit.gpus))[:, None]
        points = self._points(fit.arrays, request, columns, slots)
        points = np.where(fit.gpus.take(columns, 1), points, -np.inf)
        # A node's score is that of its best GPU. Idle GPUs all have the same points.
        best = points.max(axis=0).argmax()
        chosen = (-points[:, best]).argsort(kind="stable")[: request.gpus]
        return int(columns[best]), sorted(chosen.tolist())

    def _points(self, arrays: Arrays, request: Request, columns: Ints, slots: Ints) -> Floats:
        """0 to 100, by node, for placing the request on GPUs like that in each row of slots."""
        free = arrays.gpu_free.take(columns, 1) // (GPU_BYTES // WHOLE)
        # A node with no GPU has the code -1, and nothing free for any table to weigh.
        codes = np.array([*(self._models.index(kind.model) for kind in arrays.kinds), 0])
        first = codes[arrays.gpu_kind[0, columns]] * (len(self._cpus) + 1)
        cpu, idle = arrays.free[CPU][columns], (free == WHOLE).sum(axis=0)
        now = first + self._cpus.searchsorted(cpu, "right")
        then = first + self._cpus.searchsorted(cpu - request.amounts.cpu_milli, "right")
        milli = request.share or WHOLE
        chosen = free[slots, np.arange(len(columns))]
        idle_after = np.maximum(idle - request.gpus * (chosen == WHOLE), 0)
        taken = self._single[then, chosen] - self._single[then, np.maximum(chosen - milli, 0)]
        before = self._single[now, free].sum(axis=0) + self._several[now, idle]
        after = self._single[then, free].sum(axis=0) + self._several[then, idle_after]
        growth = before - after + request.gpus * (taken - milli)
        points: Floats = np.floor(100 / (1 + np.exp(growth.round(6) / WHOLE)))
        return points
