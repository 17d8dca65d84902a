"""Choosing among the empty nodes for exclusive work, which takes all of whichever it gets."""

from typing import Final

from instance_manager.common.amounts import CPU
from instance_manager.scheduler.placement.candidates import CandidateSet
from instance_manager.scheduler.resources.node_table import NO_GPU, Floats

# So many thousandths of a CPU weigh as much as one GPU, so CPUs only break ties.
_CPU_MILLI_PER_GPU: Final = 2_000_000


def score(candidates: CandidateSet) -> Floats:
    arrays, columns = candidates.table.arrays, candidates.columns[:, 0]
    gpus = (arrays.gpu_kind[:, columns] != NO_GPU).sum(axis=0)
    size = gpus + arrays.free[CPU][columns] / _CPU_MILLI_PER_GPU
    scores: Floats = 1 / (1 + size - size.min())
    return scores
