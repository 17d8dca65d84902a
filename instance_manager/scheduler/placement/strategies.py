"""A strategy scores the nodes that fit, and orders the GPUs within each."""

from collections.abc import Callable, Mapping
from typing import Final, NamedTuple

import numpy as np

from instance_manager.common.amounts import amounts_of
from instance_manager.scheduler.placement import builtin_scorers, even, smallest
from instance_manager.scheduler.placement.candidates import (
    CandidateSet,
    Choice,
    Footprint,
    NoChoice,
)
from instance_manager.scheduler.placement.filters import NodeFit
from instance_manager.scheduler.placement.pack.strategy import PackStrategy
from instance_manager.scheduler.resources.node_table import Bools, Floats, Ints, NodeTable
from instance_manager.scheduler.resources.request import Request
from instance_manager.v1.workload_pb2 import WorkloadSpec

# A quicker way to a strategy's choice among the allowed nodes, for when no other scorer counts.
FastPath = Callable[[NodeTable, Request, Bools | None], Choice | NoChoice]


class Strategy(NamedTuple):
    """A way to choose among the places that fit, such as `pack` or `spread`."""

    score: Callable[[CandidateSet], Floats]
    # By slot and given column; the lowest are taken, which are those that `score` likes best.
    gpu_order: Callable[[NodeFit, Footprint, Ints], Floats]
    # Scores alone can favour a node that already runs the workload over one that does not.
    new_nodes_first: bool = False
    fast_path: FastPath | None = None
    # Of the columns that fit, those that could win when no other scorer counts.
    contenders: Callable[[NodeFit, Ints], Ints] = lambda fit, columns: columns


def _pack() -> Strategy:
    packer = PackStrategy()
    return Strategy(packer.score, packer.gpu_order, fast_path=packer.fast_path)


def _binpack() -> Strategy:
    def unlike_the_last(fit: NodeFit, columns: Ints) -> Ints:
        """A node just like the one before it would tie with that one, and lose."""
        equivalence_class, differs = (
            fit.arrays.equivalence_class[columns],
            np.ones(len(columns), bool),
        )
        np.not_equal(equivalence_class[1:], equivalence_class[:-1], out=differs[1:])
        return columns if fit.request.constraints.uuids else columns[differs]

    def tightest(fit: NodeFit, _: Footprint, columns: Ints) -> Floats:
        return fit.arrays.gpu_free.take(columns, 1) / (fit.gpu_bytes.take(columns, 1) + 1e-9)

    return Strategy(builtin_scorers.binpack, tightest, contenders=unlike_the_last)


def _spread() -> Strategy:
    def first_unused(fit: NodeFit, columns: Ints) -> Ints:
        """A node that runs nothing has the full score."""
        unused = columns[fit.arrays.uses[columns] == 0]
        return unused[:1] if len(unused) else columns

    def quietest(fit: NodeFit, own: Footprint, columns: Ints) -> Floats:
        claims = own.gpu_claims, fit.arrays.gpu_claims
        return builtin_scorers.crowding(*(each.take(columns, 1) for each in claims))

    return Strategy(builtin_scorers.spread, quietest, new_nodes_first=True, contenders=first_unused)


def even_strategy() -> Strategy:
    # What it places has no GPUs to put in order.
    return Strategy(even.score, _spread().gpu_order, fast_path=even.fast_path)


def smallest_strategy() -> Strategy:
    return Strategy(smallest.score, _spread().gpu_order)


# The strategy of exclusive work. Users cannot name it.
SMALLEST: Final = "smallest"
# The default for a job that claims nothing. Users cannot name it.
EVEN: Final = "even"
# Each scheduler makes its own, as a strategy may keep caches.
STRATEGIES: Final[Mapping[str, Callable[[], Strategy]]] = {
    "pack": _pack,
    "binpack": _binpack,
    "spread": _spread,
}


def strategy_name(spec: WorkloadSpec) -> str:
    if spec.exclusive:
        return SMALLEST
    if spec.strategy or spec.kind == WorkloadSpec.SERVICE:
        return spec.strategy or "spread"
    need = spec.resources
    return "pack" if need.gpus or any(amounts_of(need)) else EVEN
