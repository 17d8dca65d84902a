"""The `pack` strategy itself: keeping the cost table current, and choosing from it."""

import functools
import math
from collections import Counter
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from instance_manager.common.amounts import NOTHING, Amounts, Named
from instance_manager.scheduler.placement import builtin_scorers
from instance_manager.scheduler.placement.candidates import (
    NONE,
    CandidateSet,
    Choice,
    Footprint,
    NoChoice,
)
from instance_manager.scheduler.placement.filters import NodeFit, with_slices
from instance_manager.scheduler.placement.pack.cost_model import (
    PER_GPU,
    Mix,
    MixStats,
    gap_of,
    gpu_requests,
)
from instance_manager.scheduler.placement.pack.cost_table import CostRow, CostTable
from instance_manager.scheduler.placement.pack.fragmentation import WHOLE
from instance_manager.scheduler.placement.pack.node_states import Kinds, States
from instance_manager.scheduler.placement.pack.premiums import Premiums
from instance_manager.scheduler.resources.gpu_names import GpuKind
from instance_manager.scheduler.resources.node import TAKEN
from instance_manager.scheduler.resources.node_table import NO_GPU, Bools, Floats, Ints, NodeTable
from instance_manager.scheduler.resources.request import Constraints, Request
from instance_manager.v1.request_mix_pb2 import RequestMix

# States that nodes have left are kept, as others will pass through them. When these, with the
# arrangements of their GPUs, number this many more than four to a node, the table starts afresh.
_SPARE_STATES: Final = 8192
# It also does when this many different requests have been asked for.
_MAX_REQUESTS: Final = 512
_MAX_MASKS: Final = 1_000
_UNKNOWN: Final = np.zeros(0, bool)


class PackStrategy:
    """Chooses the place where a request takes least from what later requests could use.

    Each instance serves one node table. Its caches never change an answer.
    """

    _costs: CostTable

    def __init__(self) -> None:
        self._record: RequestMix | None = None
        self._mix: Mix = ()
        self._supply: Counter[GpuKind] = Counter()
        self._kinds: list[Kinds] = []  # by column
        self._kinds_by_slot: Ints | None = None
        self._barred: dict[Constraints, Bools | None] = {}
        self._barred_as_of = -1  # the table's `record_changes`
        self._forget()

    def _forget(self) -> None:
        self._generation, self._capacity = -1, 0
        self._states = States((), 0)
        self._priced_for: object = None
        self._premiums = Premiums()

    def score(self, candidates: CandidateSet) -> Floats:
        """1 for the cheapest place, and a half for one that costs a GPU more."""
        if candidates.request is None:
            return _worth_keeping(candidates)
        costs, _ = self._row(candidates.table, candidates.request)
        costs = costs + self._premiums.of(candidates.request)
        cost = costs[columns := candidates.columns[:, 0]].astype(float)
        if named := candidates.request.amounts.named:
            # Slack may differ by too little to show in a score, so it is turned into a step.
            exact = _with_slack(costs, candidates.table, named)[columns]
            cost += 0.5 * (exact > exact.min())
        scores: Floats = 1 / (1 + (cost - cost.min()) / PER_GPU)
        return scores

    def gpu_order(self, fit: NodeFit, _: Footprint, columns: Ints) -> Floats:
        arrays, ask = fit.arrays, self._row(fit.table, fit.request).ask
        if self._kinds_by_slot is None:
            self._kinds_by_slot = np.full_like(arrays.gpu_kind, NO_GPU)
            for column, kinds in enumerate(self._kinds):
                self._kinds_by_slot[: len(kinds), column] = kinds
        gaps = gap_of(arrays.gpu_free[:, columns], arrays.gpu_size[:, columns])
        gaps[arrays.gpu_idle[:, columns]] = WHOLE
        return self._costs.gpu_costs.ranks(ask, self._kinds_by_slot[:, columns], gaps).astype(float)

    def fast_path(
        self, table: NodeTable, request: Request, allowed: Bools | None
    ) -> Choice | NoChoice:
        """What the filters and `score` would choose, read straight from the cost table."""
        costs: NDArray[Any]
        costs, ask = self._row(table, request)
        if not table.names:
            return NoChoice.NO_ROOM
        costs = costs + self._premiums.of(request)
        if allowed is not None:
            costs = np.where(allowed, costs, np.inf)
        if not request.gpus and not any(request.amounts):  # It would fit where nothing is left.
            costs = np.where(table.arrays.occupancy == TAKEN, np.inf, costs)
        if named := request.amounts.named:
            costs = _with_slack(costs, table, named)
        column, barred = int(costs.argmin()), self._barred_by(table, request.constraints)
        if barred is not None and barred[column]:
            costs = np.where(barred, np.inf, costs)
            column = int(costs.argmin())
        if costs.item(column) == math.inf:
            return NoChoice.NO_ROOM
        if not (count := request.gpus):
            return column, ()
        info = table.infos[column]
        slots = self._costs.gpu_costs.cheapest(ask, count, self._states.slots[column].gpus)
        is_sure = (
            len(slots) == count
            and not request.constraints.uuids
            and (True not in info.unified or request.whole)
            and (count == 1 or len(set(info.models)) == 1)
        )
        return (column, slots) if is_sure else NoChoice.UNDECIDED

    def _barred_by(self, table: NodeTable, constraints: Constraints) -> Bools | None:
        """The nodes that refuse such parts whatever they ask for; None if there are none."""
        if self._barred_as_of != table.record_changes:
            self._barred, self._barred_as_of = {}, table.record_changes
        if (barred := self._barred.get(constraints, _UNKNOWN)) is _UNKNOWN:
            if len(self._barred) >= _MAX_MASKS:
                self._barred.clear()
            fit = NodeFit(table, Request(NOTHING, 0, 0, 0, constraints))
            passed = fit.eligible & fit.arrays.is_open
            barred = self._barred[constraints] = None if passed.all() else ~passed
        return barred

    def _row(self, table: NodeTable, request: Request) -> CostRow:
        try:
            if table.generation != self._generation or table.mix is not self._record:
                self._review(table)
            costs, premiums = self._costs, self._premiums
            premiums.follow_records(table)
            while table.moved:
                costs.move(column := table.moved.pop(), free := table.free[column])
                premiums.move(column, free)
            if table.has_slices:
                request = with_slices(table, request)
            if request.amounts.named:
                request = _without_named(request)
            row = costs.rows.get(request)
            if not row and (request.constraints.nodes or request.constraints.excluded):
                # A job for each node would otherwise fill the table with rows that are all alike.
                anywhere = request.constraints._replace(nodes=(), excluded=())
                row = costs.rows.get(
                    request := request._replace(constraints=anywhere, filtering=None)
                )
            has_too_many = not row and len(costs.requests) >= _MAX_REQUESTS
            if has_too_many or self._states.size() > self._capacity:
                self._forget()
                self._review(table)
                self._premiums.follow_records(table)
                row = None
            return row or self._costs.row_of(request)
        except BaseException:
            # A table that is half written could offer room that is taken.
            self._forget()
            raise

    def _review(self, table: NodeTable) -> None:
        """Catch up with new nodes or a new request mix.

        The states are kept unless the kinds of GPU have changed, and the costs unless a price has.
        """
        if table.mix is not self._record:
            self._mix, self._record = gpu_requests(table.mix), table.mix
        if table.generation != self._generation:
            self._count_gpus(table)
            gpus = sorted(self._supply), max(map(len, self._kinds), default=0)
            if gpus != (self._states.kinds, self._states.most_gpus):
                self._states = States(*gpus)
            self._states.lay_out(self._kinds, table.free)
            table.moved.clear()
            self._generation, self._capacity = (
                table.generation,
                4 * len(table.names) + _SPARE_STATES,
            )
        stats = MixStats(self._mix, self._supply)
        prices = self._states, stats.mix, stats.typical_size, stats.grades
        if prices != self._priced_for:
            self._states.keep_occupied()
            self._costs, self._priced_for = CostTable(stats, self._states), prices
        self._costs.follow_lay_out()

    def _count_gpus(self, table: NodeTable) -> None:
        layouts = [(m.models, m.sizes, m.sliced) for m in table.infos]
        self._supply, counts = Counter(), Counter(layouts)
        for layout, nodes in counts.items():
            for kind in map(GpuKind, *layout):
                self._supply[kind] += nodes
        codes = {kind: code for code, kind in enumerate(sorted(self._supply))}
        kinds = {each: tuple(codes[k] for k in map(GpuKind, *each)) for each in counts}
        self._kinds = [kinds[layout] for layout in layouts]
        self._kinds_by_slot = None


@functools.lru_cache(maxsize=4096)
def _without_named(request: Request) -> Request:
    """The cost table knows only GPUs, CPU and RAM."""
    cpu, memory, _ = request.amounts
    return Request(Amounts(cpu, memory), *request[1:])


def _with_slack(costs: NDArray[Any], table: NodeTable, named: Named) -> Floats:
    """Infinite where a named resource is short. Costs are whole numbers, so it only breaks ties."""
    total = costs.astype(float)
    for name, need in named:
        total += table.named.slack(name, need)
    return total


def _worth_keeping(replicas: CandidateSet) -> Floats:
    """Those on the fullest nodes and GPUs stay, so that the others' going frees whole ones."""
    arrays, lead = replicas.table.arrays, replicas.columns[:, 0]
    installed = (arrays.gpu_kind[:, lead] != NO_GPU).sum(axis=0)
    busy = (arrays.gpu_claims[:, lead] > 0).sum(axis=0) / np.maximum(installed, 1)
    scores: Floats = (busy * (lead != NONE) + builtin_scorers.binpack(replicas)) / 2
    return scores
