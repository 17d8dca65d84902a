"""A strategy scores the nodes that fit, and orders the GPUs within each."""

from collections.abc import Callable, Mapping
from typing import Final, NamedTuple

from instance_manager.scheduler import scorers
from instance_manager.scheduler.candidates import Candidates, Choice, Footprint
from instance_manager.scheduler.filters import Fit
from instance_manager.scheduler.ledger import Bools, Floats, Ledger
from instance_manager.scheduler.pack.packer import Packer
from instance_manager.scheduler.shape import Shape
from instance_manager.v1.workload_pb2 import WorkloadSpec


class Strategy(NamedTuple):
    score: Callable[[Candidates], Floats]
    # By slot and node; the lowest are taken, which are those that `score` likes best.
    gpu_order: Callable[[Fit, Footprint], Floats]
    # Scores alone can favour a node that already runs the workload over one that does not.
    new_nodes_first: bool = False
    # A quicker way to the same choice among the allowed nodes, for when no other scorer counts.
    # Where it has no choice to give, it says whether there may be one.
    shortcut: Callable[[Ledger, Shape, Bools | None], Choice | bool] | None = None


def _pack() -> Strategy:
    packer = Packer()
    return Strategy(packer.score, packer.gpu_order, shortcut=packer.shortcut)


def _binpack() -> Strategy:
    return Strategy(scorers.binpack, lambda fit, own: fit.arrays.gpu_free / (fit.gpu_bytes + 1e-9))


def _spread() -> Strategy:
    return Strategy(
        scorers.spread,
        lambda fit, own: scorers.crowding(own.gpu_claims, fit.arrays.gpu_claims),
        new_nodes_first=True,
    )


# Each scheduler makes its own, as a strategy may keep caches.
STRATEGIES: Final[Mapping[str, Callable[[], Strategy]]] = {
    "pack": _pack,
    "binpack": _binpack,
    "spread": _spread,
}


def strategy_name(spec: WorkloadSpec) -> str:
    return spec.strategy or ("spread" if spec.kind == WorkloadSpec.SERVICE else "pack")
