"""Ruling out requests cheaply, for a queue that holds very many different ones.

Trying a request in full takes about 0.1 ms, and one submit may bring 10,000 different ones.
"""

from collections.abc import Collection, Hashable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from instance_manager.common.amounts import NOTHING, Amounts
from instance_manager.scheduler.placement.filters import NodeFit
from instance_manager.scheduler.placement.offload import smallest_request
from instance_manager.scheduler.queue.pending import PendingQueue, PendingWorkload
from instance_manager.scheduler.resources.node_table import NodeTable
from instance_manager.scheduler.resources.request import Request
from instance_manager.state.follower import Follower
from instance_manager.state.snapshot import Snapshot


class _Room(NamedTuple):
    """The most that is free on the nodes which suit a request, whatever its size."""

    nodes: int = 0
    parts: int = 0
    gpu_bytes: int = 0
    # Each of those nodes has no more free than one of these.
    amounts: tuple[Amounts, ...] = ()


class Screen:
    """Tells that a request cannot fit, with one look at the nodes for all requests that differ only
    in size. It holds for as long as nothing is freed."""

    def __init__(self, table: NodeTable) -> None:
        self._table = table
        self._rooms: dict[Hashable, _Room] = {}

    def may_fit(self, pending: PendingWorkload, replicas: int) -> bool:
        spec = pending.workload.spec
        request = smallest_request(pending.request, spec)
        if not (room := self._rooms.get(sizeless := _sizeless(request))):
            room = self._rooms[sizeless] = self._room_for(sizeless)
        return (
            room.nodes >= spec.nodes
            and room.parts >= replicas * spec.nodes
            and room.gpu_bytes >= request.gpu_bytes
            and any(free.covers(request.amounts) for free in room.amounts)
        )

    def look_again(self, pending: PendingWorkload) -> None:
        """For a request that passed and then found no room, which may have been taken since."""
        self._rooms.pop(_sizeless(smallest_request(pending.request, pending.workload.spec)), None)

    @cached_property
    def _labels(self) -> set[tuple[str, str]]:
        return {label for info in self._table.infos for label in info.node.inventory.labels.items()}

    def _room_for(self, sizeless: Request) -> _Room:
        # The filter would go through every node's record for each different set of labels.
        if (labels := sizeless.constraints.labels) and not self._labels.issuperset(labels):
            return _Room()
        fit = NodeFit(self._table, sizeless)
        if not len(columns := np.flatnonzero(fit.nodes)):
            return _Room()
        largest = _largest({self._table.free[c].amounts for c in columns.tolist()})
        gpu_bytes = int(fit.arrays.gpu_free[:, columns].max())
        return _Room(len(columns), int(fit.most_parts().sum()), gpu_bytes, largest)


def _largest(amounts: Collection[Amounts]) -> tuple[Amounts, ...]:
    """A few amounts, one of which covers each of these. To keep them few, each has the most of
    every named resource that any of these has."""
    most = tuple(dict(sorted({pair for each in amounts for pair in each.named})).items())
    largest: list[Amounts] = []
    for cpu, memory, _ in sorted(amounts, reverse=True):
        if not largest or largest[-1].memory_bytes < memory:
            largest.append(Amounts(cpu, memory, most))
    return tuple(largest)


def _sizeless(request: Request) -> Request:
    return request._replace(amounts=NOTHING, gpu_bytes=min(request.gpu_bytes, 1), filtering=None)


class Parking:
    """Leaves out of cycles the requests that would not fit even if the fleet were empty.

    Such work can neither start, preempt nor have nodes reserved. It is looked at again when a
    node's record changes.
    """

    def __init__(self, table: NodeTable) -> None:
        self._table = table
        self._empty = NodeTable(counts=lambda _: False, source=table)
        self._follower = Follower()

    def empty_fleet(self, snapshot: Snapshot) -> NodeTable:
        with self._follower.advance(snapshot) as changes:
            self._empty.sync(snapshot, changes.nodes)
        return self._empty

    def unparked(self, snapshot: Snapshot, queue: PendingQueue) -> list[Hashable]:
        """The fit keys that are worth a cycle's time."""
        screen, fleet = Screen(self.empty_fleet(snapshot)), self._table.record_changes
        for fit_key, group in queue.groups.items():
            # A fit key that is an id means that more than free room matters.
            if group.screened_at != fleet and not isinstance(fit_key, str):
                first = group.any_member()
                group.is_parked = not screen.may_fit(first, first.diff.at_least)
                group.screened_at = fleet
        return [fit_key for fit_key, group in queue.groups.items() if not group.is_parked]
