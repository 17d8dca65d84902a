"""What a request does to a node's GPUs, whatever the node's CPU and RAM."""

from typing import Final

import numpy as np

from instance_manager.scheduler.ledger import Floats, Ints
from instance_manager.scheduler.pack.gaps import WHOLE
from instance_manager.scheduler.pack.prices import (
    PER_GPU,
    Demand,
    GpuKind,
    Grade,
    allows,
    gap_of,
    gap_worth,
    hundredths,
)
from instance_manager.scheduler.shape import Shape

MAX_SHAPES: Final = 512

Gpu = tuple[int, int, bool]  # its kind, its free bytes, and whether it is idle
Slots = tuple[tuple[int, ...], tuple[int, ...], tuple[bool, ...]]  # those three, by slot

_MAX_REMEMBERED: Final = 20_000
_GAPS: Final = WHOLE + 1
_NEVER: Final = 2**62
# A trace of usable GPU spares those who divide by it a test for zero.
_FLOORS: Final = np.array([1e-6, 0, -np.inf])[:, None, None]


class Moves:
    """A table by **ask**, the part of a shape that concerns GPUs, and by a node's set of GPUs.

    A **move** is taking so many hundredths from a GPU of some grade and gap. An ask makes the
    cheapest move that a set offers, once for each GPU that it wants. That is exact on most nodes.
    On the rest (mixed models, several shares, unified memory) an ask may seem to fit and not do
    so, but one that fits never seems not to.
    """

    def __init__(self, demand: Demand, most_gpus: int, most_sets: int) -> None:
        self.kinds = list(demand.grades)
        self._price(demand)
        self.asks: dict[tuple[object, ...], int] = {}
        # By kind, with one more for where there is no GPU, and by ask.
        self._needs = np.zeros((len(self.kinds) + 1, MAX_SHAPES), np.int64)
        self._steps = np.zeros_like(self._needs)
        self._counts, self._whole_counts = np.zeros((2, MAX_SHAPES))

        self._sets: dict[tuple[Gpu, ...], int] = {}
        self._unscored: list[tuple[Gpu, ...]] = []
        self._widest = 1
        self._known_sets: dict[Slots, int] = {}
        self._known_choices: dict[tuple[int, Slots], list[int]] = {}
        # The kind, room and first move of each distinct GPU. Zeros pad, and have no room.
        self._gpus = np.zeros((3, max(most_gpus, 1), most_sets, 1), np.int64)
        # By set, then by ask and set: usable GPU, idle GPUs, and the change in the gaps' worth.
        self._before = np.zeros((3, most_sets, 1))
        self._after = np.zeros((MAX_SHAPES, 3, most_sets))

    def _price(self, demand: Demand) -> None:
        grades = sorted(set(demand.grades.values()))
        curves = np.array([gap_worth(demand.mix, grade) for grade in grades or [Grade(0, 0)]])
        gap, step = np.arange(_GAPS)[:, None], np.arange(_GAPS)
        worth, usable = (curves[..., None] - curves[..., np.maximum(gap - step, 0)]).swapaxes(0, 1)
        opened = np.broadcast_to((gap == WHOLE) & (step > 0), worth.shape)
        # What each move takes. The last one stands for there being none.
        taken = np.reshape([usable, opened, np.rint(worth * PER_GPU)], (3, -1))
        self._taken: Floats = np.hstack([taken, [[0], [0], [np.inf]]])
        # The least rank is the cheapest move, and its remainder says which move that is.
        self._count = count = self._taken.shape[1]
        self._ranks: Ints = taken[2].astype(np.int64) * count + np.arange(count - 1)
        self._no_move = _NEVER // count * count - 1
        places = [grades.index(demand.grades[kind]) for kind in self.kinds]
        self._first_moves = [place * _GAPS**2 for place in places]
        self._usable: list[list[float]] = [curves[place, 1].tolist() for place in places]

    def ask_of(self, shape: Shape) -> int:
        key = shape.gpus, shape.share, shape.gpu_bytes, shape.where.models
        if (ask := self.asks.get(key)) is None:
            ask = self.asks[key] = len(self.asks)
            self._counts[ask], self._whole_counts[ask] = shape.gpus, shape.gpus * shape.whole
            self._needs[:, ask] = self._steps[:, ask] = 0
            if shape.gpus:
                self._needs[:, ask] = [*(_need(shape, kind) for kind in self.kinds), _NEVER]
                self._steps[:-1, ask] = [min(WHOLE, hundredths(shape, k.size)) for k in self.kinds]
            if scored := len(self._sets) - len(self._unscored):
                self._score(slice(ask, ask + 1), slice(0, scored), self._widest)
        return ask

    def forget_asks(self) -> None:
        self.asks.clear()
        self._known_choices.clear()

    def set_of(self, slots: Slots) -> int:
        if (number := self._known_sets.get(slots)) is None:
            gpus = tuple(sorted([gpu for gpu in zip(*slots, strict=True) if gpu[1] or gpu[2]]))
            if (number := self._sets.get(gpus)) is None:
                number = self._sets[gpus] = len(self._sets)
                self._unscored.append(gpus)
            if len(self._known_sets) < _MAX_REMEMBERED:
                self._known_sets[slots] = number
        return number

    def after(self) -> Floats:
        """By ask, figure and set. The change in worth is minus infinity where there is no room."""
        if self._unscored:
            new = slice(len(self._sets) - len(self._unscored), len(self._sets))
            width = max(map(self._describe, self._unscored, range(new.start, new.stop)))
            self._widest = max(self._widest, width)
            self._score(slice(0, len(self.asks)), new, width)
            self._unscored.clear()
        return self._after

    def cheapest(self, ask: int, slots: Slots) -> list[int]:
        """The slots that the ask takes, or too few if too few have room. Not to be changed."""
        if (known := self._known_choices.get((ask, slots))) is not None:
            return known
        gpus = list(zip(*slots, strict=True))
        ranks = {
            (kind, free, idle): self._ranks.item(
                self._first_moves[kind]
                + (gap_of(free, self.kinds[kind].size) + idle) * _GAPS
                + self._steps.item(kind, ask)
            )
            for kind, free, idle in set(gpus)
            if self._needs.item(kind, ask) <= free + idle
        }
        ranked = sorted([(ranks[gpu], place) for place, gpu in enumerate(gpus) if gpu in ranks])
        chosen = sorted([place for _, place in ranked[: int(self._counts[ask])]])
        if len(self._known_choices) < _MAX_REMEMBERED:
            self._known_choices[ask, slots] = chosen
        return chosen

    def ranks(self, ask: int, kinds: Ints, gaps: Ints) -> Ints:
        """The same order, as numbers, for arrays of GPUs."""
        first_moves = np.array([*self._first_moves, 0])[kinds] + gaps * _GAPS
        ranks: Ints = self._ranks[first_moves + self._steps[kinds, ask]]
        return ranks

    def _describe(self, gpus: tuple[Gpu, ...], number: int) -> int:
        """Write a set into the arrays. Returns how many rows that took."""
        usable, idle_gpus, rows, last = 0.0, 0, 0, None
        for gpu in gpus:
            kind, free, idle = gpu
            if gpu != last:
                last, gap = gpu, gap_of(free, self.kinds[kind].size) + idle
                move = self._first_moves[kind] + gap * _GAPS
                self._gpus[:, rows, number, 0] = kind, free + idle, move
                rows += 1
            usable += self._usable[kind][gap]
            idle_gpus += idle
        self._before[:2, number, 0] = usable, idle_gpus
        return rows or 1

    def _score(self, asks: slice, sets: slice, width: int) -> None:
        gpus = self._gpus[:, :width, sets]
        kinds = gpus[0, ..., 0]
        # By GPU, set and ask.
        ranks = self._ranks.take(self._steps[:, asks].take(kinds, 0) + gpus[2])
        ranks[self._needs[:, asks].take(kinds, 0) > gpus[1]] = self._no_move
        moves = np.minimum.reduce(ranks) % self._count
        after = self._before[:, sets] - self._taken.take(moves, 1) * self._counts[asks]
        after[2][self._before[1, sets] < self._whole_counts[asks]] = -np.inf
        # Where GPUs differ, making one move several times can take more than there is.
        np.maximum(after, _FLOORS, out=after)
        self._after[asks, :, sets] = after.transpose(2, 0, 1)


def _need(shape: Shape, kind: GpuKind) -> int:
    """The room that the shape needs of such a GPU. An idle one has one more than its bytes."""
    claim = shape.bytes_on(kind.size)
    if claim > kind.size or (kind.sliced and shape.gpus > 1) or not allows(shape, kind.model):
        return _NEVER
    return claim or kind.size + 1
