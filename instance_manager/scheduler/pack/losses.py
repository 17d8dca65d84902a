"""How much worth a node loses by taking a shape, for many shapes and node states at once."""

from collections.abc import Iterable
from typing import Final

import numpy as np
from numpy.typing import NDArray

from instance_manager.scheduler.ledger import Floats, Ints
from instance_manager.scheduler.pack.gaps import WHOLE
from instance_manager.scheduler.pack.prices import (
    Demand,
    GpuKind,
    Grade,
    NodePrices,
    allows,
    gap_of,
    gap_worth,
    hundredths,
)
from instance_manager.scheduler.shape import Shape, Where

# Losses are whole numbers of these parts of a GPU, so that rounding noise breaks no tie.
PER_GPU: Final = 10**6
NO_FIT: Final = 2**31 - 1
MAX_SHAPES: Final = 512

_GAPS: Final = WHOLE + 1
_NEVER: Final = 2**62
_NOTHING: Final = Shape(0, 0, 0, 0, 0, Where())


Gpu = tuple[int, int, bool]  # its kind, its free bytes, and whether it is idle
# All that the measure sees of a node: its free CPU and RAM, then the GPUs with room, sorted.
State = tuple[int, int, *tuple[Gpu, ...]]


class Losses:
    """A table by shape and state, in which each cell is worked out once.

    A **move** is taking so many hundredths from a GPU of some grade and gap. A shape makes the
    cheapest move that a node offers, once for each of its GPUs. That is exact on most nodes. On
    the rest (mixed models, several shares, unified memory) a shape may seem to fit and not do so,
    but one that fits never seems not to.
    """

    def __init__(self, demand: Demand, most_gpus: int, most_states: int) -> None:
        self.kinds = list(demand.grades)
        self._nodes = NodePrices(demand, most_gpus)
        self._price_moves(demand)
        self._rows: dict[Shape, int] = {}
        # By kind, with one more for where there is no GPU, and by shape.
        self._needs = np.zeros((len(self.kinds) + 1, MAX_SHAPES), np.int64)
        self._steps = np.zeros_like(self._needs)
        self._asks = np.zeros((3, MAX_SHAPES, 1))  # CPU, RAM and the count of GPUs

        self.states: dict[State, int] = {}
        self._unscored: list[State] = []
        self._widest = 1
        self._totals = np.zeros((4, 1, most_states))  # CPU, RAM, usable GPU and idle GPUs
        # The kind, room and first move of each distinct GPU.
        self._gpus = np.zeros((3, max(most_gpus, 1), most_states), np.int64)
        self._worth = np.zeros(most_states)
        self._table = np.zeros((MAX_SHAPES, most_states), np.int32)
        self.row_of(_NOTHING)

    def _price_moves(self, demand: Demand) -> None:
        grades = sorted(set(demand.grades.values()))
        curves = np.array([gap_worth(demand.mix, grade) for grade in grades or [Grade(0, 0)]])
        gap, step = np.arange(_GAPS)[:, None], np.arange(_GAPS)
        worth, usable = (curves[..., None] - curves[..., np.maximum(gap - step, 0)]).swapaxes(0, 1)
        opened = np.broadcast_to((gap == WHOLE) & (step > 0), worth.shape)
        # By move: the usable GPU, idle GPUs and worth that it takes. The last move is none.
        taken = np.reshape([usable, opened, worth], (3, -1))
        self._taken: Floats = np.hstack([taken, [[0], [0], [np.inf]]])
        # The least rank is the cheapest move, and its remainder says which move that is.
        self._moves = self._taken.shape[1]
        self._ranks: Ints = np.rint(taken[2] * PER_GPU).astype(np.int64) * self._moves
        self._ranks += np.arange(self._moves - 1)
        self._no_move = _NEVER // self._moves * self._moves - 1
        places = [grades.index(demand.grades[kind]) for kind in self.kinds]
        self._first_moves = [place * _GAPS**2 for place in places]
        self._usable: list[list[float]] = [curves[place, 1].tolist() for place in places]

    def number(self, state: State) -> int:
        if (number := self.states.get(state)) is None:
            number = self.states[state] = len(self.states)
            self._unscored.append(state)
        return number

    def row_of(self, shape: Shape) -> int:
        if (row := self._rows.get(shape)) is None:
            if len(self._rows) == MAX_SHAPES:
                self._rows = {_NOTHING: 0}
            row = self._rows[shape] = len(self._rows)
            self._asks[:, row, 0] = shape.cpu, shape.memory, shape.gpus
            self._needs[:, row] = [
                *(_need(shape, k) for k in self.kinds),
                _NEVER * bool(shape.gpus),
            ]
            steps = [min(WHOLE, hundredths(shape, kind.size)) for kind in self.kinds]
            self._steps[:-1, row] = steps if shape.gpus else 0
            if scored := len(self.states) - len(self._unscored):
                self._score(slice(row, row + 1), slice(0, scored), self._widest)
        return row

    def by_state(self, row: int) -> NDArray[np.int32]:
        if self._unscored:
            new = slice(len(self.states) - len(self._unscored), len(self.states))
            width = max(map(self._describe, self._unscored, range(new.start, new.stop)))
            self._widest = max(self._widest, width)
            self._unscored.clear()
            self._score(slice(0, len(self._rows)), new, width)
        losses: NDArray[np.int32] = self._table[row]
        return losses

    def cheapest(self, row: int, gpus: Iterable[Gpu]) -> list[int]:
        """The positions of the GPUs that the row's shape fits, cheapest first."""
        needs, steps = self._needs[:, row].tolist(), self._steps[:, row].tolist()
        ranks = {
            position: self._ranks.item(self._first_move(kind, free, idle) + steps[kind])
            for position, (kind, free, idle) in enumerate(gpus)
            if needs[kind] <= free + idle
        }
        return sorted(ranks, key=ranks.__getitem__)

    def ranks(self, row: int, kinds: Ints, gaps: Ints) -> Ints:
        """The same order, as numbers, for arrays of GPUs."""
        first_moves = np.array([*self._first_moves, 0])[kinds] + gaps * _GAPS
        ranks: Ints = self._ranks[first_moves + self._steps[kinds, row]]
        return ranks

    def _first_move(self, kind: int, free: int, idle: bool) -> int:
        return self._first_moves[kind] + (gap_of(free, self.kinds[kind].size) + idle) * _GAPS

    def _describe(self, state: State, number: int) -> int:
        """Write a state into the arrays. Returns how many rows of GPUs that took."""
        usable, idle_gpus, distinct, last = 0.0, 0, [], None
        for gpu in state[2:]:
            kind, free, idle = gpu
            if gpu != last:
                last, move = gpu, self._first_move(kind, free, idle)
                distinct.append((kind, free + idle, move))
            usable += self._usable[kind][move // _GAPS % _GAPS]
            idle_gpus += idle
        self._totals[:, 0, number] = state[0], state[1], usable, idle_gpus
        # Rows that are left as zeros have no room, so only shapes with no GPU can use them.
        for position, figures in enumerate(distinct):
            self._gpus[:, position, number] = figures
        return len(distinct) or 1

    def _score(self, rows: slice, states: slice, width: int) -> None:
        kinds, room, first_moves = self._gpus[:, :width, states]
        # By GPU, state and shape.
        fits = self._needs[:, rows].take(kinds, 0) <= room[..., None]
        ranks = self._ranks.take(self._steps[:, rows].take(kinds, 0) + first_moves[..., None])
        moves = np.minimum.reduce(ranks, 0, where=fits, initial=self._no_move) % self._moves
        # By shape and state.
        asks, totals = self._asks[:, rows], self._totals[..., states]
        taken = self._taken.take(moves.T, 1) * asks[2]
        left = (totals[:2] - asks[:2]) * self._nodes.per_host[:, None, None]
        host, gpus = np.minimum(left[0], left[1]), totals[2:] - taken[:2]
        worth = self._nodes.worth(host, gpus[0], gpus[1])
        if not rows.start:
            # The first shape takes nothing, so what it leaves is what the node is worth now.
            self._worth[states] = worth[0]
        loss = (self._worth[states] - worth + taken[2]) * PER_GPU
        loss[np.minimum(host, gpus[1]) < 0] = NO_FIT
        self._table[rows, states] = np.minimum(np.rint(loss), NO_FIT)


def _need(shape: Shape, kind: GpuKind) -> int:
    """The room that the shape needs of such a GPU. An idle one has one more than its bytes."""
    if not shape.gpus:
        return 0
    claim = shape.bytes_on(kind.size)
    if claim > kind.size or (kind.sliced and shape.gpus > 1) or not allows(shape, kind.model):
        return _NEVER
    return claim or kind.size + 1
