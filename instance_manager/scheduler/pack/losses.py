"""How much worth a node loses by taking a shape."""

from typing import Final

import numpy as np
from numpy.typing import NDArray

from instance_manager.scheduler.ledger import Floats, Ints
from instance_manager.scheduler.pack.moves import MAX_SHAPES, Moves
from instance_manager.scheduler.pack.prices import Demand, NodePrices
from instance_manager.scheduler.room import Room
from instance_manager.scheduler.shape import Shape, Where

_NOTHING: Final = Shape(0, 0, 0, 0, 0, Where())
# Up to this many new states are quicker to score one by one than shape by shape.
_FEW: Final = 100


class Losses:
    """A table by shape and by **state**: a node's free CPU and RAM, and its set of GPUs.

    Each cell is worked out once, however many nodes pass through its state. It is infinite where
    the shape does not fit.
    """

    def __init__(self, demand: Demand, most_gpus: int, most_states: int) -> None:
        self.moves = Moves(demand, most_gpus, most_states)
        self.states: dict[tuple[int, int, int], int] = {}
        self._prices = NodePrices(demand, most_gpus)
        self._rows: dict[Shape, tuple[int, int]] = {}
        # By row, and then by state. CPU and RAM are in hosts.
        self._asks: Ints = np.zeros(MAX_SHAPES, np.int64)
        self._asked_cpu, self._asked_memory = np.zeros((2, MAX_SHAPES))
        self._sets: Ints = np.zeros(most_states, np.int64)
        self._cpu, self._memory, self._worth = np.zeros((3, most_states))
        self._scored = 0
        self._table = np.zeros((MAX_SHAPES, most_states), np.float32)
        self._add_row(_NOTHING)

    def state_of(self, kinds: tuple[int, ...], room: Room) -> int:
        gpu_set = self.moves.set_of((kinds, room.gpu_free, room.gpu_idle))
        count = len(self.states)
        if (state := self.states.setdefault((room.cpu, room.memory, gpu_set), count)) == count:
            self._sets[state] = gpu_set
            self._cpu[state], self._memory[state] = self._prices.hosts(room.cpu, room.memory)
        return state

    def of(self, shape: Shape) -> tuple[NDArray[np.float32], int]:
        """The shape's loss in each state, and its ask."""
        if self._scored < len(self.states):
            self._add_states(slice(self._scored, len(self.states)))
        row, ask = self._rows.get(shape) or self._add_row(shape)
        return self._table[row], ask

    def _add_row(self, shape: Shape) -> tuple[int, int]:
        if len(self._rows) == MAX_SHAPES:
            self._rows.clear()
            self.moves.forget_asks()
            self._add_row(_NOTHING)
        row, ask = len(self._rows), self.moves.ask_of(shape)
        self._asks[row] = ask
        self._asked_cpu[row], self._asked_memory[row] = self._prices.hosts(shape.cpu, shape.memory)
        self._score_row(row, slice(0, self._scored))
        self._rows[shape] = row, ask
        return row, ask

    def _add_states(self, states: slice) -> None:
        rows = slice(0, len(self._rows))
        if states.stop - states.start > _FEW:
            for row in range(rows.stop):
                self._score_row(row, states)
        else:
            by_ask = self.moves.after()[: len(self.moves.asks)]
            for state in range(states.start, states.stop):
                gpus = by_ask[..., self._sets.item(state)].T.take(self._asks[rows], 1)
                left = self._worth_left(rows, state, gpus)
                self._worth[state] = worth = left[0]
                self._table[rows, state] = np.rint(worth - left)
        self._scored = states.stop

    def _score_row(self, row: int, states: slice) -> None:
        gpus = self.moves.after()[self._asks[row]].take(self._sets[states], 1)
        left = self._worth_left(row, states, gpus)
        if not row:
            # The first shape takes nothing, so what it leaves is what the node is worth now.
            self._worth[states] = left
        self._table[row, states] = np.rint(self._worth[states] - left)

    def _worth_left(self, rows: int | slice, states: int | slice, gpus: Floats) -> Floats:
        host = np.minimum(
            self._cpu[states] - self._asked_cpu[rows],
            self._memory[states] - self._asked_memory[rows],
        )
        left: Floats = self._prices.worth(host, gpus[0], gpus[1]) + gpus[2]
        return left
