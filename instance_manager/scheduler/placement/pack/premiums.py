"""Keeping small work off the few nodes that large requests could have soonest.

A node's worth depends on that node alone, so it cannot tell the last empty node from one of
hundreds. The premium is the part of the cost that depends on the rest of the fleet.
"""

from typing import Final

import numpy as np
from numpy.typing import NDArray

from instance_manager.scheduler.placement.pack.cost_model import PER_GPU
from instance_manager.scheduler.resources.node import FreeResources
from instance_manager.scheduler.resources.node_table import NO_GPU, Ints, NodeTable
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
# What a share pays. The full premium would keep shares out of the gaps that they fit best.
_SHARE_RATE: Final = 0.5


class Premiums:
    """What it costs to start work on each node, beyond the worth that the node loses."""

    def __init__(self) -> None:
        self._as_of = -1  # the table's `record_changes`
        # By column. A node that takes no work counts as having no GPUs, as it relieves no other.
        self._gpus: list[int] = []
        self._sizes = self._idle = np.zeros(0, np.int64)
        self._for_size = self._in_full = self._for_shares = np.zeros(0, np.float32)
        self._is_priced = False
        # By a node's count of idle GPUs: the GPUs on the nodes with fewer, and the premium.
        self._on_fuller: list[int] = []
        self._for_idle: list[int] = []
        self._total = 1

    def follow_records(self, table: NodeTable) -> None:
        """Catch up with nodes that have come, gone or changed. Call it before `move`."""
        if self._as_of == table.record_changes:
            return
        arrays = table.arrays
        installed = (arrays.gpu_kind != NO_GPU).sum(axis=0)
        sizes = installed * (arrays.cpu_milli.max(initial=0) + 1) + arrays.cpu_milli
        if not np.array_equal(sizes, self._sizes):
            self._sizes, self._for_size = sizes, _for_size(sizes, installed)
        gpus, self._idle = installed * arrays.is_open, arrays.gpu_idle.sum(axis=0)
        supply = np.bincount(self._idle, gpus, len(arrays.gpu_idle) + 1).astype(np.int64)
        self._gpus, self._total = gpus.tolist(), max(int(supply.sum()), 1)
        self._on_fuller = (supply.cumsum() - supply).tolist()
        self._for_idle = [_for_idle(fuller / self._total) for fuller in self._on_fuller]
        self._in_full, self._for_shares = np.zeros((2, len(sizes)), np.float32)
        self._is_priced, self._as_of = False, table.record_changes

    def move(self, column: int, free: FreeResources) -> None:
        """This runs for each placement, so it reprices only the counts that the node passes."""
        if (idle := free.gpu_idle.count(True)) == (before := self._idle.item(column)):
            return
        self._idle[column] = idle
        gpus, on_fuller, for_idle = self._gpus[column], self._on_fuller, self._for_idle
        low, high, change = (idle, before, gpus) if idle < before else (before, idle, -gpus)
        for count in range(low + 1, high + 1):
            on_fuller[count] += change
            if (premium := _for_idle(on_fuller[count] / self._total)) != for_idle[count]:
                for_idle[count], self._is_priced = premium, False
        if for_idle[idle] != for_idle[before]:
            cost = for_idle[idle] + self._for_size.item(column)
            self._in_full[column], self._for_shares[column] = cost, _SHARE_RATE * cost

    def of(self, request: Request) -> NDArray[np.float32]:
        """By column, in PER_GPU units."""
        if not self._is_priced:
            for_idle = np.array(self._for_idle, np.float32).take(self._idle)
            np.add(for_idle, self._for_size, self._in_full)
            np.multiply(self._in_full, _SHARE_RATE, self._for_shares)
            self._is_priced = True
        return self._in_full if request.whole else self._for_shares


def _for_idle(on_fuller: float) -> int:
    """A node's premium, given the share of the GPUs that are on nodes with fewer idle."""
    return round(_EMPTIEST / _STEP * on_fuller**_EMPTIEST_POWER) * _COST_OF_STEP


def _for_size(sizes: Ints, gpus: Ints) -> NDArray[np.float32]:
    """Each node's premium for being larger than others."""
    order = sizes.argsort()
    on_smaller = np.append(0, gpus[order].cumsum())[sizes[order].searchsorted(sizes)]
    steps = np.rint(_LARGEST / _STEP * (on_smaller / max(gpus.sum(), 1)) ** _LARGEST_POWER)
    premiums: NDArray[np.float32] = (steps * _COST_OF_STEP).astype(np.float32)
    return premiums
