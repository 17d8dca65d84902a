"""Keeping small work off the few nodes that large requests could have soonest.

A node's worth depends on that node alone, so it cannot tell the last empty node from one of
hundreds. The premium is the part of the cost that depends on the rest of the fleet.
"""

from typing import Final

import numpy as np
from numpy.typing import NDArray

from instance_manager.scheduler.placement.pack.cost_model import PER_GPU
from instance_manager.scheduler.resources.node import FreeResources
from instance_manager.scheduler.resources.node_table import NO_GPU, Floats, Ints, NodeTable
from instance_manager.scheduler.resources.request import Request

# Each premium is so many GPUs at most. It is multiplied by the share of the fleet's GPUs that are
# on lesser nodes, raised to a power, so that only the first few nodes have much of it.
_EMPTIEST: Final = 0.9
_EMPTIEST_POWER: Final = 20
_LARGEST: Final = 0.5
_LARGEST_POWER: Final = 4
# In GPUs. It is coarse, so that one placement seldom changes the premium of other nodes.
_STEP: Final = 0.01
_COST_OF_STEP: Final = round(_STEP * PER_GPU)
# What other work pays of the premium, and what a share does. In full, it would keep shares out of
# the gaps that they fit best.
_RATES: Final = np.array([1, 0.5], np.float32)


class Premiums:
    """What it costs to start work on each node, beyond the worth that the node loses."""

    def __init__(self) -> None:
        self._as_of = -1  # the table's `record_changes`
        # By column. A node that takes no work counts as having no GPUs, as it relieves no other.
        self._sizes = self._gpus = self._idle = np.zeros(0, np.int64)
        self._for_size: Floats = np.zeros(0)
        # By a node's count of idle GPUs: the GPUs of all such nodes, and the premium.
        self._supply: list[int] = []
        self._for_idle: list[int] = []
        self._is_priced = False
        self._by_node: list[NDArray[np.float32]] = []  # for each of the rates

    def follow_records(self, table: NodeTable) -> None:
        """Catch up with nodes that have come, gone or changed. Call it before `move`."""
        if self._as_of == table.record_changes:
            return
        arrays = table.arrays
        installed = (arrays.gpu_kind != NO_GPU).sum(axis=0)
        sizes = installed * (arrays.cpu_milli.max(initial=0) + 1) + arrays.cpu_milli
        if not np.array_equal(sizes, self._sizes):
            self._sizes, self._for_size = sizes, _for_size(sizes, installed)
        self._gpus, self._idle = installed * arrays.is_open, arrays.gpu_idle.sum(axis=0)
        supply = np.bincount(self._idle, self._gpus, len(arrays.gpu_idle) + 1)
        self._supply, self._for_idle = supply.astype(np.int64).tolist(), []
        self._is_priced, self._as_of = False, table.record_changes

    def move(self, column: int, free: FreeResources) -> None:
        if (idle := free.gpu_idle.count(True)) == (before := self._idle.item(column)):
            return
        gpus = self._gpus.item(column)
        self._supply[before] -= gpus
        self._supply[idle] += gpus
        self._idle[column], self._is_priced = idle, False
        if self._for_idle and self._for_idle[idle] != self._for_idle[before]:
            premium = self._for_idle[idle] + self._for_size.item(column)
            for rate, by_node in zip(_RATES, self._by_node, strict=True):
                by_node[column] = rate * premium

    def of(self, request: Request) -> NDArray[np.float32]:
        """By column, in PER_GPU units."""
        if not self._is_priced:
            if (for_idle := _for_idle(self._supply)) != self._for_idle:
                premiums = (np.take(for_idle, self._idle) + self._for_size).astype(np.float32)
                self._for_idle, self._by_node = for_idle, [rate * premiums for rate in _RATES]
            self._is_priced = True
        return self._by_node[not request.whole]


def _for_idle(supply: list[int]) -> list[int]:
    """The premium for each count of idle GPUs, given the GPUs on the nodes with each count."""
    premiums, total = [0] * len(supply), sum(supply)
    on_fuller = total
    for idle in range(len(supply) - 1, 0, -1) if total else ():
        on_fuller -= supply[idle]
        if not (steps := round(_EMPTIEST / _STEP * (on_fuller / total) ** _EMPTIEST_POWER)):
            break
        premiums[idle] = steps * _COST_OF_STEP
    return premiums


def _for_size(sizes: Ints, gpus: Ints) -> Floats:
    """Each node's premium for being larger than others."""
    order = sizes.argsort()
    on_smaller = np.append(0, gpus[order].cumsum())[sizes[order].searchsorted(sizes)]
    steps = np.rint(_LARGEST / _STEP * (on_smaller / max(gpus.sum(), 1)) ** _LARGEST_POWER)
    premiums: Floats = steps * _COST_OF_STEP
    return premiums
