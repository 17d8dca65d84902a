"""The measure: what free room is worth, in GPUs, to requests like those that have arrived.

docs/packing.md explains the terms. All of them depend on one node alone.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, Final, NamedTuple, TypeVar

import numpy as np

from instance_manager.common.units import GIB
from instance_manager.scheduler.placement.pack.fragmentation import (
    WHOLE,
    expected_waste,
    market_value,
)
from instance_manager.scheduler.resources.gpu_names import GpuKind, accepts, without_whole_cards
from instance_manager.scheduler.resources.node_table import Floats, Ints
from instance_manager.scheduler.resources.request import Request, request_of
from instance_manager.state.request_mix import leading_bits
from instance_manager.v1.request_mix_pb2 import RequestMix
from instance_manager.v1.workload_pb2 import WorkloadSpec

_Amount = TypeVar("_Amount", int, Ints)

# Costs are whole numbers of these parts of a GPU, so that rounding noise breaks no tie.
PER_GPU: Final = 10**6

# Opening: all else equal, a share goes to a GPU that is already shared.
_OPENING: Final = 0.02
_UNSOLD: Final = 2
# Tightness: of two gaps, a share takes the smaller, so that the emptier GPU may become idle.
_TIGHTNESS: Final = 0.125
# Scarcity: per GPU of a model, for each time over that requests bound to it could fill it.
_SCARCITY: Final = 0.5
_MAX_PRESSURE: Final = 1.5
_PRESSURE_STEP: Final = 0.05  # coarse, so that one node more or less seldom changes a price
# Stranding: hungry requests share nodes with frugal ones, so less than their own appetite will do.
_APPETITE: Final = 0.8
# Room for large requests, per GPU that they could take.
_LARGE_ROOM: Final = 0.02
# The unseen: a faint belief in hungrier and larger requests than have come. It only breaks ties.
_UNSEEN_LARGE: Final = 2e-4
_UNSEEN_HUNGRY: Final = 1e-5
_UNSEEN_APPETITES: Final = 2.0 ** np.arange(1, 11)
# The CPU and RAM that a GPU is taken to need if requests state less, or none.
_LEAST_HOST: Final = (100, GIB // 4)


class Grade(NamedTuple):
    """All that the price of a GPU depends on, besides how much of it is free."""

    size: int
    pressure: float


Mix = tuple[tuple[Request, float], ...]


def gpu_requests(mix: RequestMix | None) -> Mix:
    """The requests in the mix that ask for GPUs, with their weights."""
    return tuple(
        (request_of(WorkloadSpec(resources=entry.resources), False), entry.weight)
        for entry in (mix.entries if mix else ())
        if entry.resources.gpus and entry.weight > 0
    )


def gap_of(free: _Amount, size: _Amount) -> _Amount:
    """The hundredths that are free of a GPU that is not idle: 99 at most."""
    return (WHOLE * free + WHOLE - 1) // (size + 1)


def hundredths(request: Request, size: int) -> int:
    """What the request takes of a GPU, rounded down so that three thirds still seem to fit."""
    if request.gpu_bytes:
        return max(1, WHOLE * request.gpu_bytes // max(size, 1))
    return max(1, request.share * WHOLE // 1000) if request.share else WHOLE


class MixStats:
    """What the request mix asks of this fleet. Prices follow from `mix`, `typical_size` and
    `grades`."""

    def __init__(self, mix: Mix, supply: Mapping[GpuKind, int]) -> None:
        self.mix = mix
        # Sizes matter only to requests for bytes, and cards of one type differ by a few MiB.
        by_bytes = any(request.gpu_bytes for request, _ in mix)
        sizes = {kind: by_bytes * leading_bits(kind.size, 8) for kind in supply}
        by_size: Counter[int] = Counter()
        by_model: Counter[str] = Counter()
        for kind, count in supply.items():
            by_size[sizes[kind]] += count * bool(kind.size)
            by_model[kind.model] += count
        self.typical_size = max(sorted(by_size), key=by_size.__getitem__, default=0)
        taken = [min(WHOLE, hundredths(request, self.typical_size)) for request, _ in mix]
        # For each request in the mix: the GPUs that it takes, and its share of all GPU demand.
        self.gpus: Floats = np.array([request.gpus for request, _ in mix]) * np.array(taken) / WHOLE
        asked = self.gpus * np.array([weight for _, weight in mix])
        self.shares: Floats = asked / asked.sum() if mix else asked
        pressure = self._pressure(by_model, supply)
        self.grades = {kind: Grade(sizes[kind], pressure[kind.model]) for kind in sorted(supply)}

    def _pressure(self, supply: Counter[str], kinds: Collection[GpuKind]) -> dict[str, float]:
        """How many times over the requests that are bound to each model would fill it."""
        pressure = dict.fromkeys(supply, 0.0)
        for (request, _), share in zip(self.mix, self.shares.tolist(), strict=True):
            models, size = request.constraints.models, request.constraints.min_gpu_size
            if not (models or size):
                continue
            as_slices = without_whole_cards(models, kinds)
            allowed = {kind.model for kind in kinds if accepts(kind, models, size, as_slices)}
            for model in allowed:
                pressure[model] += share * supply.total() / sum(supply[m] for m in allowed)
        return {
            model: round(min(load, _MAX_PRESSURE) / _PRESSURE_STEP) * _PRESSURE_STEP
            for model, load in pressure.items()
        }


def gap_worth(mix: Mix, grade: Grade) -> tuple[Floats, Floats]:
    """Two curves over the gaps from 0 to WHOLE, in GPUs.

    The first is what such a gap is worth beyond its mere size, which is negative if requests cannot
    fill it. The second is how much of the gap requests can be expected to use.
    """
    weights: dict[int, float] = {}
    for request, weight in mix:
        if (size := hundredths(request, grade.size)) <= WHOLE:
            weights[size] = weights.get(size, 0) + weight
    total = sum(weights.values())
    sizes = tuple((size, weights[size] / total) for size in sorted(weights)) or ((WHOLE, 1.0),)
    gap = np.arange(WHOLE + 1)
    waste = expected_waste(sizes) / WHOLE
    unsold = (gap - market_value(sizes)) / WHOLE
    usable = gap / WHOLE - waste
    scarcity = _SCARCITY * grade.pressure * usable
    opening, split = _OPENING * (gap == WHOLE), gap * (WHOLE - gap) / WHOLE**2
    return scarcity + opening - waste - _UNSOLD * unsold - _TIGHTNESS * split, usable


class NodePrices:
    """The terms of the cost that concern a node as a whole.

    CPU and RAM are measured in **hosts**. One host is the CPU, or the RAM, that the average request
    takes for each GPU. A node's free hosts are those of whichever of the two is scarcer.
    """

    def __init__(self, stats: MixStats, most_gpus: int) -> None:
        amounts = [request.amounts for request, _ in stats.mix]
        asked = np.array([(a.cpu_milli, a.memory_bytes) for a in amounts], float).reshape(-1, 2)
        average = (asked * (stats.shares / stats.gpus)[:, None]).sum(axis=0)
        self._host_cpu, self._host_memory = np.maximum(average, _LEAST_HOST).tolist()
        hosts = np.column_stack(self.hosts(*asked.T))
        # By CPU, which runs out first nearly everywhere, unless requests state only their RAM.
        appetite = hosts[:, 0 if average[0] >= _LEAST_HOST[0] else 1] / stats.gpus
        self._feeding, self._stranded = _stranding(_APPETITE * appetite, stats.shares)
        counts = np.array([request.gpus * request.whole for request, _ in stats.mix], np.int64)
        large = counts > 1
        self._large_hosts, self._large_room = _large_room(
            counts[large], hosts[large].min(axis=1), stats.shares[large], most_gpus
        )

    def hosts(self, cpu: Any, memory: Any) -> tuple[Any, Any]:
        """Convert CPU and RAM to hosts. Both may be numbers or arrays."""
        return cpu / self._host_cpu, memory / self._host_memory

    def worth(self, host: Floats, usable: Floats, idle: Floats) -> Floats:
        """What a node's free resources are worth, in PER_GPU units.

        The arguments are its free hosts, the usable part of all its gaps, and its count of idle
        GPUs. The result is minus infinity where the free hosts are negative, so that a request does
        not fit.
        """
        stranded = np.interp(host / usable, self._feeding, self._stranded)
        stranded *= usable
        needs_met = self._large_hosts.searchsorted(host, "right")
        worth: Floats = self._large_room[idle.astype(np.intp), needs_met]
        worth -= stranded
        return worth


def _stranding(appetite: Floats, shares: Floats) -> tuple[Floats, Floats]:
    """The points of a curve that says how many GPUs a lack of CPU or RAM leaves unusable.

    The x values are free hosts for each usable GPU, and the y values are the share of those GPUs
    that is stranded.
    """
    hungry = appetite > 0
    appetite = np.append(appetite[hungry], _UNSEEN_APPETITES)
    shares = np.append(shares[hungry], np.full(len(_UNSEEN_APPETITES), _UNSEEN_HUNGRY))
    # np.unique would import numpy.ma, which holds up a server's first placement.
    feeding = np.array(sorted({0, *appetite.tolist()}))
    return feeding, PER_GPU * (shares * np.maximum(0, 1 - feeding[:, None] / appetite)).sum(axis=1)


def _large_room(counts: Ints, hosts: Floats, shares: Floats, most: int) -> tuple[Floats, Floats]:
    """The hosts that large requests need, in order; and a node's worth to them, by its count of
    idle GPUs and by how many of those needs it meets."""
    order = np.argsort(hosts, kind="stable")
    idle = np.arange(most + 1)[:, None]
    # The root gives rare requests more than their share: no room is left for them by chance.
    weights = _LARGE_ROOM * shares[order] / np.sqrt(shares.sum())
    worth = idle // counts[order] * counts[order] * weights
    table = PER_GPU * np.hstack([_UNSEEN_LARGE * idle**1.5, worth]).cumsum(axis=1)
    # A need of 0 comes first, which only an overdrawn host fails to meet.
    return np.append(0, hosts[order]), np.hstack([np.full(idle.shape, -np.inf), table])
