"""A strategy scores the nodes that fit, and orders the GPUs within each."""

from collections.abc import Callable, Mapping
from typing import Final, NamedTuple

from instance_manager.scheduler import scorers
from instance_manager.scheduler.candidates import Candidates, Footprint
from instance_manager.scheduler.filters import Fit
from instance_manager.scheduler.ledger import Floats
from instance_manager.v1.workload_pb2 import WorkloadSpec


class Strategy(NamedTuple):
    score: Callable[[Candidates], Floats]
    # By slot and node; the lowest are taken, which are those that `score` likes best.
    gpu_order: Callable[[Fit, Footprint], Floats]
    # Scores alone can favour a node that already runs the workload over one that does not.
    new_nodes_first: bool = False


STRATEGIES: Final[Mapping[str, Strategy]] = {
    "binpack": Strategy(
        scorers.binpack, lambda fit, own: fit.arrays.gpu_free / (fit.gpu_bytes + 1e-9)
    ),
    "spread": Strategy(
        scorers.spread,
        lambda fit, own: scorers.crowding(own.gpu_claims, fit.arrays.gpu_claims),
        new_nodes_first=True,
    ),
}


def strategy_name(spec: WorkloadSpec) -> str:
    return spec.strategy or ("spread" if spec.kind == WorkloadSpec.SERVICE else "binpack")
