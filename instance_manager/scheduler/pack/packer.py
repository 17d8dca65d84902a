"""Keeping the table of losses in step with a ledger, and choosing from it."""

import functools
from collections import Counter
from typing import Final

import numpy as np
from numpy.typing import NDArray

from instance_manager.scheduler import scorers
from instance_manager.scheduler.candidates import NONE, Candidates, Choice, Footprint
from instance_manager.scheduler.filters import Fit
from instance_manager.scheduler.ledger import NO_GPU, Bools, Floats, Ints, Ledger
from instance_manager.scheduler.pack.losses import Losses
from instance_manager.scheduler.pack.prices import (
    PER_GPU,
    Demand,
    GpuKind,
    Mix,
    gap_of,
    gpu_requests,
)
from instance_manager.scheduler.shape import Shape, Where
from instance_manager.v1.request_mix_pb2 import RequestMix

# States that nodes have left are kept, as others will pass through them. When there are this many
# more than twice the nodes, the table starts afresh.
_SPARE_STATES: Final = 4096
_MAX_MASKS: Final = 1_000
_UNKNOWN: Final = np.zeros(0, bool)


class Packer:
    """Serves one ledger. What it answers depends on that ledger's contents alone."""

    _losses: Losses

    def __init__(self) -> None:
        self._edition = -1
        self._record: RequestMix | None = None
        self._mix: Mix = ()
        self._priced_for: object = None
        self._capacity = 0
        # By column: each GPU's kind, and the node's state.
        self._kinds: list[tuple[int, ...]] = []
        self._states: Ints = np.zeros(0, np.int64)
        self._kinds_by_slot: Ints | None = None
        self._barred: dict[Where, Bools | None] = {}

    def score(self, candidates: Candidates) -> Floats:
        """1 for the place that loses least, and a half for one that loses a GPU more."""
        if candidates._shape is None:
            return _worth_keeping(candidates)
        _, losses = self._by_node(candidates._ledger, candidates._shape)
        loss = losses[candidates._columns[:, 0]].astype(float)
        scores: Floats = 1 / (1 + (loss - loss.min()) / PER_GPU)
        return scores

    def gpu_order(self, fit: Fit, _: Footprint, columns: Ints) -> Floats:
        self._follow(fit.ledger)
        arrays = fit.arrays
        if self._kinds_by_slot is None:
            self._kinds_by_slot = np.full_like(arrays.gpu_model, NO_GPU)
            for column, kinds in enumerate(self._kinds):
                self._kinds_by_slot[: len(kinds), column] = kinds
        gaps = gap_of(arrays.gpu_free[:, columns], arrays.gpu_size[:, columns])
        gaps += arrays.gpu_idle[:, columns]
        _row, ask = self._losses.of(fit.shape)
        return self._losses.moves.ranks(ask, self._kinds_by_slot[:, columns], gaps).astype(float)

    def shortcut(self, ledger: Ledger, shape: Shape, allowed: Bools | None) -> Choice | bool:
        """What the filters and `score` would choose, straight from the table.

        False if no node has room; True if one may have, which only the filters can tell.
        """
        ask, losses = self._by_node(ledger, shape)
        if (barred := self._barred_by(ledger, shape.where)) is not None:
            losses[barred] = np.inf
        if allowed is not None:
            losses[~allowed] = np.inf
        if not ledger.names or losses.item(column := int(losses.argmin())) == np.inf:
            return False
        if not shape.gpus:
            return column, ()
        machine, room = ledger.machines[column], ledger.rooms[column]
        slots = self._losses.moves.cheapest(
            ask, (self._kinds[column], room.gpu_free, room.gpu_idle)
        )
        is_sure = (
            len(slots) == shape.gpus
            and not shape.where.uuids
            and (shape.whole or not any(machine.unified))
            and (shape.gpus == 1 or len(set(machine.models)) == 1)
        )
        return (column, slots) if is_sure else True

    def _by_node(self, ledger: Ledger, shape: Shape) -> tuple[int, NDArray[np.float32]]:
        self._follow(ledger)
        by_state, ask = self._losses.of(shape)
        return ask, by_state.take(self._states)

    def _barred_by(self, ledger: Ledger, where: Where) -> Bools | None:
        """The nodes that refuse such parts whatever they ask for; None if there are none."""
        if (barred := self._barred.get(where, _UNKNOWN)) is _UNKNOWN:
            if len(self._barred) >= _MAX_MASKS:
                self._barred.clear()
            passed = Fit(ledger, Shape(0, 0, 0, 0, 0, where)).nodes
            barred = self._barred[where] = None if passed.all() else ~passed
        return barred

    def _follow(self, ledger: Ledger) -> None:
        if (
            ledger.edition != self._edition
            or ledger.mix is not self._record
            or len(self._losses.states) + len(ledger.moved) > self._capacity
        ):
            self._review(ledger)
        for column in ledger.moved:
            self._states[column] = self._losses.state_of(self._kinds[column], ledger.rooms[column])
        ledger.moved.clear()

    def _review(self, ledger: Ledger) -> None:
        """Keep the table unless a price has changed or it is full."""
        self._edition = -1  # If this raises half-way, the next call comes here again.
        if ledger.mix is not self._record:
            self._mix, self._record = gpu_requests(ledger.mix), ledger.mix
        layouts = [(m.models, m.sizes, m.sliced) for m in ledger.machines]
        supply: Counter[GpuKind] = Counter()
        for layout, nodes in Counter(layouts).items():
            for kind in map(GpuKind, *layout):
                supply[kind] += nodes
        demand = Demand(self._mix, supply)
        most_gpus = max((len(models) for models, _, _ in layouts), default=0)
        priced_for = (demand.mix, demand.typical_size, demand.grades, most_gpus)
        if (
            priced_for != self._priced_for
            or len(self._losses.states) + len(layouts) > self._capacity
        ):
            capacity = 2 * len(layouts) + _SPARE_STATES
            self._losses = Losses(demand, most_gpus, capacity)
            self._priced_for, self._capacity = priced_for, capacity
        codes = {kind: code for code, kind in enumerate(self._losses.moves.kinds)}
        kinds = {each: tuple(codes[k] for k in map(GpuKind, *each)) for each in set(layouts)}
        self._kinds = [kinds[layout] for layout in layouts]
        number = functools.cache(self._losses.state_of)
        self._states = np.fromiter(map(number, self._kinds, ledger.rooms), np.int64, len(layouts))
        self._kinds_by_slot = None
        self._barred.clear()
        ledger.moved.clear()
        self._edition = ledger.edition


def _worth_keeping(replicas: Candidates) -> Floats:
    """Those on the fullest nodes and GPUs stay, so that the others' going frees whole ones."""
    arrays, lead = replicas._ledger.arrays, replicas._columns[:, 0]
    installed = (arrays.gpu_model[:, lead] != NO_GPU).sum(axis=0)
    busy = (arrays.gpu_claims[:, lead] > 0).sum(axis=0) / np.maximum(installed, 1)
    scores: Floats = (busy * (lead != NONE) + scorers.binpack(replicas)) / 2
    return scores
