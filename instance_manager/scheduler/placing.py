"""Finding room for a workload's replicas: filter the nodes, score those left, book the best."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from instance_manager.scheduler.candidates import NONE, Candidates, Footprint
from instance_manager.scheduler.chain import Scorer, first_highest, total_scores
from instance_manager.scheduler.filters import Fit
from instance_manager.scheduler.ledger import Ledger
from instance_manager.scheduler.plan import PlacedPart, Placement
from instance_manager.scheduler.room import Room, after_claim
from instance_manager.scheduler.shape import Shape
from instance_manager.scheduler.strategies import STRATEGIES, strategy_name
from instance_manager.v1.workload_pb2 import Workload


def most_replicas(fit: Fit, nodes: int, wanted: int) -> int:
    """A count of replicas that the fleet cannot exceed, found without placing any."""
    parts = fit.most_parts()
    # A node gives each replica at most one part, so the bound tightens as the count falls.
    while wanted and (bound := int(np.minimum(parts, wanted).sum()) // nodes) < wanted:
        wanted = bound
    return wanted


class Placer:
    """Places replicas of one workload within one pass, booking each in the ledger."""

    def __init__(self, ledger: Ledger, workload: Workload, shape: Shape, problems: set[str]):
        self._ledger, self._workload, self._shape = ledger, workload, shape
        self._problems = problems
        self._booked: list[tuple[int, Room]] = []

    def place(self, indexes: Sequence[int], at_least: int) -> tuple[Placement, ...]:
        """As many as fit; or none, with nothing booked, if that is fewer than `at_least`."""
        nodes = self._workload.spec.nodes
        if at_least * nodes > 1:
            indexes = indexes[: most_replicas(Fit(self._ledger, self._shape), nodes, len(indexes))]
        placements = []
        for index in indexes if len(indexes) >= at_least else ():
            if not (parts := self._place_replica(nodes)):
                break
            placements.append(Placement(index, parts))
        if len(placements) < at_least:
            self.undo()
            return ()
        return tuple(placements)

    def undo(self, keep: int = 0) -> None:
        while len(self._booked) > keep:
            self._ledger.set_room(*self._booked.pop())

    @cached_property
    def _own(self) -> Footprint:
        return Footprint(self._ledger, self._workload)

    def _place_replica(self, nodes: int) -> tuple[PlacedPart, ...]:
        start, parts = len(self._booked), []
        for _ in range(nodes):
            choice = self._choose(taken=[column for column, _ in self._booked[start:]])
            if choice is None:
                self.undo(keep=start)
                return ()
            parts.append(self._book(*choice))
        return tuple(parts)

    def _choose(self, taken: list[int]) -> tuple[int, Sequence[int]] | None:
        """The best node's column, and the slots of the GPUs to take there."""
        fit, shape, own = Fit(self._ledger, self._shape), self._shape, self._own
        fit.nodes[taken] = False
        columns = np.flatnonzero(fit.nodes)
        if not len(columns):
            return None
        strategy = STRATEGIES[strategy_name(self._workload.spec)]
        if shape.gpus:
            order = np.where(fit.gpus, strategy.gpu_order(fit, own), np.inf).T[columns]
            slots = np.argsort(order, axis=1, kind="stable")[:, : shape.gpus]
            gpu_bytes = fit.gpu_bytes[slots, columns[:, None]]
        else:
            slots = np.full((len(columns), 1), NONE)
            gpu_bytes = np.zeros_like(slots)
        candidates = Candidates(
            self._workload.spec,
            self._ledger,
            own,
            columns[:, None],
            np.full((len(columns), 1), shape.memory),
            slots[:, None],
            gpu_bytes[:, None],
        )
        totals = total_scores(
            [Scorer("placement", 100, strategy.score)], candidates, self._problems
        )
        if strategy.new_nodes_first and not own.uses[columns].all():
            totals[own.uses[columns] > 0] = -np.inf
        best = first_highest(totals)
        return int(columns[best]), sorted(slots[best, : shape.gpus].tolist())

    def _book(self, column: int, slots: Sequence[int]) -> PlacedPart:
        ledger, shape = self._ledger, self._shape
        machine, room = ledger.machines[column], ledger.rooms[column]
        gpus = [(slot, shape.bytes_on(machine.sizes[slot])) for slot in slots]
        self._own.add(column, slots)
        self._booked.append((column, room))
        ledger.set_room(column, after_claim(machine, room, shape.cpu, shape.memory, gpus))
        claimed = tuple((machine.uuids[slot], size) for slot, size in gpus)
        return PlacedPart(ledger.names[column], shape.cpu, shape.memory, claimed)
