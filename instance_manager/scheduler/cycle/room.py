"""Refusing blocked work cheaply, by remembering between cycles which nodes have room for it.

On a busy fleet most of the queue fits only on nodes that backfill holds. Each cycle would otherwise
choose a place for every such request, and then choose again without those nodes.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Final

import numpy as np

from instance_manager.scheduler.cycle.start_estimate import ReservedCapacity
from instance_manager.scheduler.placement.filters import NodeFit
from instance_manager.scheduler.resources.node import TAKEN, FreeResources
from instance_manager.scheduler.resources.node_table import Bools, NodeTable
from instance_manager.scheduler.resources.request import Request

_MAX_REQUESTS: Final = 256


@dataclass(slots=True)
class Room:
    """The nodes that have room for one part of a request, by the same rules as `NodeFit`."""

    table: NodeTable
    request: Request
    # By column, and by column and slot: the nodes and GPUs that would do if they were free.
    suitable: Bools
    wanted: Bools
    # Every node that has room, with what it had free when that was last checked. Some may have
    # lost their room since.
    columns: dict[int, FreeResources | None]
    freed_count: int  # the table's, when `columns` last had the freed nodes added
    # By column: what was free there, and the caps, when those last left too little.
    shut: dict[int, list[FreeResources]] = field(default_factory=dict)

    def exists(self) -> bool:
        return any(map(self._still_fits, list(self.columns)))

    def exists_outside(self, reserved: Collection[ReservedCapacity]) -> bool:
        for column in filter(self._still_fits, list(self.columns)):
            limits = [self.table.free[column]]
            for one in reserved:
                if cap := one.caps.get(column):
                    limits.append(cap)
            if limits != self.shut.get(column):
                if len(limits) == 1 or self._fits(column, *limits):
                    return True
                self.shut[column] = limits
        return False

    def _still_fits(self, column: int) -> bool:
        if (free := self.table.free[column]) is not self.columns[column]:
            if not self._fits(column, free):
                del self.columns[column]
                return False
            self.columns[column] = free
        return True

    def _fits(self, column: int, *limits: FreeResources) -> bool:
        """Whether the part fits within each of the limits, on the same GPUs."""
        request = self.request
        for free in limits:
            if free.occupancy == TAKEN or not free.amounts.covers(request.amounts):
                return False
        if not request.gpus:
            return bool(self.suitable[column])
        sizes = self.table.infos[column].sizes
        if request.whole:
            slots = [slot for slot, is_idle in enumerate(limits[0].gpu_idle) if is_idle]
            for free in limits[1:]:
                slots = [slot for slot in slots if free.gpu_idle[slot]]
        else:
            slots = [slot for slot, size in enumerate(limits[0].gpu_free) if size]
            for free in limits:
                slots = [s for s in slots if free.gpu_free[s] >= request.bytes_on(sizes[s])]
        if len(slots) < request.gpus or not self.suitable[column]:
            return False
        return sum(map(self.wanted[column].item, slots)) >= request.gpus


class RoomIndex:
    """Keeps a `Room` for each request that has had to wait, until a node's record changes."""

    def __init__(self, table: NodeTable) -> None:
        self._table = table
        self._rooms: dict[Request, Room] = {}
        self._as_of = -1  # the table's `record_changes`

    def get(self, request: Request) -> Room | None:
        table = self._table
        if self._as_of != table.record_changes:
            self._rooms, self._as_of = {}, table.record_changes
        if (room := self._rooms.get(request)) and (behind := table.freed_count - room.freed_count):
            if behind > len(table.freed):
                del self._rooms[request]
                return None
            for back in range(1, behind + 1):
                room.columns[table.freed[-back]] = None
            room.freed_count = table.freed_count
        return room

    def watch(self, request: Request) -> None:
        """For a request that has just been refused. One that needs rarer rules is left out."""
        table = self._table
        if request.constraints.exclusive or self.get(request):
            return
        arrays = table.arrays
        if arrays.gpu_unified.any() or (request.gpus > 1 and arrays.mixed_models.any()):
            return
        if len(self._rooms) >= _MAX_REQUESTS:
            self._rooms.clear()
        fit = NodeFit(table, request)
        suitable, columns = fit.eligible & arrays.is_open, np.flatnonzero(fit.nodes).tolist()
        self._rooms[request] = Room(
            table, request, suitable, fit.wanted_gpus.T, dict.fromkeys(columns), table.freed_count
        )
