"""Finding room for a workload's replicas: filter the nodes, score those left, take the best."""

import bisect
from collections.abc import Collection, Sequence

import numpy as np

from instance_manager.scheduler.placement.candidates import (
    NONE,
    CandidateSet,
    Choice,
    Footprint,
    NoChoice,
)
from instance_manager.scheduler.placement.filters import NodeFit
from instance_manager.scheduler.placement.offload import layer_choices, smallest_request
from instance_manager.scheduler.placement.scoring import Scoring
from instance_manager.scheduler.placement.topology import best_connected
from instance_manager.scheduler.plan import PlacedPart, Placement
from instance_manager.scheduler.resources.node import (
    VACANT,
    FreeResources,
    NodeInfo,
    held_by,
    subtract,
    taken_whole,
)
from instance_manager.scheduler.resources.node_table import Bools, Ints, NodeTable
from instance_manager.scheduler.resources.request import Request
from instance_manager.v1.workload_pb2 import Workload


class Placer:
    """Places the replicas of one workload, subtracting each from the node table as it goes."""

    def __init__(
        self,
        table: NodeTable,
        workload: Workload,
        request: Request,
        scoring: Scoring,
        only: Collection[int] = (),
    ):
        """`only` holds the columns to choose from; the default is all."""
        self._within: Bools | None = None
        if only:
            self._within = np.zeros(len(table.names), bool)
            self._within[list(only)] = True
        self._lead_scores: tuple[tuple[str, float], ...] = ()
        self._table, self._workload, self._request = table, workload, request
        self._spec, self._scoring = workload.spec, scoring
        # Each part's column, what was free there before it, its slots, and whether it leads.
        self._assumed: list[tuple[int, FreeResources, Sequence[int], bool]] = []
        self._footprint: Footprint | None = None
        # Set when the count said that there might be room and placing one by one found none.
        # Unlike any other refusal, that could change if the fleet became fuller.
        self.gave_up = False

    def place(self, indexes: Sequence[int], at_least: int) -> tuple[Placement, ...]:
        """Place as many as fit, or none at all if that would be fewer than `at_least`."""
        spec = self._spec
        several = at_least * spec.nodes > 1
        if several:
            indexes = indexes[: self.most_replicas(len(indexes))]
        if len(indexes) < at_least:
            return ()
        placements = self._place_each(indexes, at_least, spec.layers)
        if not placements and at_least > 1:
            placements = self._place_with_fewer_layers(indexes[:at_least])
        self.gave_up = several and not placements
        return placements

    def _place_each(
        self, indexes: Sequence[int], at_least: int, most_layers: int
    ) -> tuple[Placement, ...]:
        placements = []
        for position, index in enumerate(indexes):
            if not (placement := self._place_replica(index, len(indexes) - position, most_layers)):
                break
            placements.append(placement)
        if len(placements) < at_least:
            self.undo()
            return ()
        return tuple(placements)

    def _place_with_fewer_layers(self, indexes: Sequence[int]) -> tuple[Placement, ...]:
        """The first replicas may have taken layers that the last ones needed in order to start."""

        def fits(most_layers: int) -> bool:
            placements = self._place_each(indexes, len(indexes), most_layers)
            self.undo()
            return bool(placements)

        limits = range(self._spec.layers - 1, self._spec.min_gpu_layers - 1, -1)
        first = bisect.bisect_left(limits, True, key=fits)
        return self._place_each(indexes, len(indexes), limits[first]) if limits[first:] else ()

    def most_replicas(self, wanted: int) -> int:
        """An upper bound on how many more replicas fit, found without placing any."""
        parts = self._most_parts(smallest_request(self._request, self._spec))
        # A node gives each replica at most one part, so the bound tightens as the count falls.
        while (bound := int(np.minimum(parts, wanted).sum()) // self._spec.nodes) < wanted:
            wanted = bound
        return wanted

    def undo(self, keep: int = 0) -> None:
        """Give back to the node table all but the first `keep` parts that were placed."""
        while len(self._assumed) > keep:
            column, free, _, _ = self._assumed.pop()
            if self._footprint:
                self._footprint.remove(column, self._table.free[column], free)
            self._table.set_free(column, free)

    @property
    def _own(self) -> Footprint:
        """Made on first use, as it is of the fleet's size and most placements never need it."""
        if self._footprint is None:
            self._footprint = Footprint(self._table, self._workload, for_placing=True)
            for column, _, slots, is_lead in self._assumed:
                self._footprint.add(column, slots, is_lead)
        return self._footprint

    def _most_parts(self, request: Request) -> Ints:
        parts = NodeFit(self._table, request).most_parts()
        if self._within is not None:
            parts = parts * self._within
        if limit := self._spec.max_replicas_per_node:
            parts = np.clip(limit - self._own.parts, 0, parts)
        return parts

    def _place_replica(self, index: int, remaining: int, most_layers: int) -> Placement | None:
        for layers, request in layer_choices(self._table, self._request, self._spec, most_layers):
            if parts := self._place_parts(request, remaining):
                return Placement(index, parts, layers, self._lead_scores)
        return None

    def _place_parts(self, request: Request, remaining: int) -> tuple[PlacedPart, ...]:
        nodes, start, parts = self._spec.nodes, len(self._assumed), []
        roomy, forced = None, 0
        if nodes > 1 and remaining > 1:
            # A node with room for every remaining replica wastes a part whenever one passes it
            # by. Only so many can be wasted before the last replicas find too few nodes.
            parts_by_node = np.minimum(self._most_parts(request), remaining)
            roomy, spare = parts_by_node == remaining, int(parts_by_node.sum()) - remaining * nodes
            forced = int(roomy.sum()) - spare if spare >= 0 else 0
        for rank in range(nodes):
            allowed = self._allowed(start, roomy if rank < forced else None)
            if not (choice := self._choose_for_retry(request, allowed)):
                self.undo(keep=start)
                return ()
            parts.append(self._assume(request, *choice, is_lead=not rank))
        return tuple(parts)

    def _allowed(self, start: int, only: Bools | None) -> Bools | None:
        """The nodes that the workload's own rules leave for the next part; None means all."""
        if self._within is not None:
            only = self._within if only is None else only & self._within
        taken = [part[0] for part in self._assumed[start:]]
        limit = self._spec.max_replicas_per_node
        if not taken and not limit:
            return only
        allowed = self._own.parts < (limit or np.inf)
        allowed[taken] = False
        return allowed if only is None else allowed & only

    def _choose_for_retry(self, request: Request, allowed: Bools | None) -> Choice | None:
        """Avoid the nodes on which the job has failed. If no other node has room, allow them
        again one by one, the longest ago first."""
        columns = self._table.columns
        failed = [columns[name] for name in self._workload.failed_nodes[:] if name in columns]
        for first in range(len(failed)):
            others = np.ones(len(columns), bool) if allowed is None else allowed.copy()
            others[failed[first:]] = False
            if choice := self._choose(request, others):
                return choice
        return self._choose(request, allowed)

    def _choose(self, request: Request, allowed: Bools | None) -> Choice | None:
        strategy = self._scoring.strategy(self._spec)
        is_fast = self._scoring.has_fast_paths(self._spec)
        if is_fast and strategy.fast_path:
            choice = strategy.fast_path(self._table, request, allowed)
            if isinstance(choice, tuple):
                self._scoring.note_full_score()
                return choice
            if choice is NoChoice.NO_ROOM:
                return None
        fit, own = NodeFit(self._table, request), self._own
        columns = np.flatnonzero(fit.nodes if allowed is None else fit.nodes & allowed)
        if not len(columns):
            return None
        if is_fast:
            columns = strategy.contenders(fit, columns)
        if request.gpus:
            order = strategy.gpu_order(fit, own, columns)
            order = np.where(fit.gpus.take(columns, 1), order, np.inf)
            slots = order.argsort(axis=0, kind="stable")[: request.gpus].T
            gpu_bytes = fit.gpu_bytes[slots, columns[:, None]]
        else:
            slots = np.full((len(columns), 1), NONE)
            gpu_bytes = np.zeros_like(slots)
        candidates = CandidateSet(
            self._spec,
            self._table,
            own,
            columns[:, None],
            np.full((len(columns), 1), request.amounts.memory_bytes),
            slots[:, None],
            gpu_bytes[:, None],
            request=request,
            owner=self._workload.owner,
        )
        if is_fast and strategy.new_nodes_first and not fit.arrays.uses[columns[0]]:
            best = 0  # `contenders` has left only a node that runs nothing.
            self._scoring.note_full_score()
        else:
            best = self._scoring.best(candidates)
        return int(columns[best]), sorted(slots[best, : request.gpus].tolist())

    def _assume(
        self, request: Request, column: int, slots: Sequence[int], is_lead: bool
    ) -> PlacedPart:
        free = self._table.free[column]
        part, slots = assume(self._table, request, column, slots, is_lead)
        if (info := self._table.infos[column]).names_holders:
            self._table.set_free(column, held_by(info, self._table.free[column], self._workload.id))
        if self._footprint:
            self._footprint.add(column, slots, is_lead)
        if is_lead:
            self._lead_scores = self._scoring.last_scores
        self._assumed.append((column, free, slots, is_lead))
        return part


def assume(
    table: NodeTable, request: Request, column: int, slots: Sequence[int], is_lead: bool
) -> tuple[PlacedPart, Sequence[int]]:
    """Subtract a part from the node table, as if its placement were committed already.

    Also returns the slots taken, which differ from those given if others are better connected.
    """
    info, free = table.infos[column], table.free[column]
    if request.constraints.exclusive:
        return _assume_whole(table, request, column, is_lead)
    if info.links and len(slots) > 1:
        usable = np.flatnonzero(NodeFit(table, request).free_gpus[:, column]).tolist()
        models = () if request.constraints.mix_models else info.models
        in_order = tuple(dict.fromkeys((*slots, *usable)))
        slots = best_connected(info.links, in_order, len(slots), models)
    gpus, claimed, has_room = [], [], free.amounts.covers(request.amounts)
    for slot in slots:
        gpus.append((slot, size := request.bytes_on(info.sizes[slot])))
        claimed.append((info.uuids[slot], size))
        has_room = has_room and (size <= free.gpu_free[slot] if size else free.gpu_idle[slot])
    # A strategy chooses from its caches, and no fault in those may claim a GPU twice.
    if not has_room:
        raise RuntimeError(f"the place chosen on {table.names[column]} has no room")
    table.set_free(column, subtract(info, free, request.amounts, gpus, is_lead and not gpus))
    # This runs for each placement, and the named tuple's own constructor is slow.
    fields = table.names[column], request.amounts, tuple(claimed), False
    return tuple.__new__(PlacedPart, fields), slots


def _assume_whole(
    table: NodeTable, request: Request, column: int, is_lead: bool
) -> tuple[PlacedPart, Sequence[int]]:
    """The part claims all of the node's CPUs and memory, and every GPU that can be used."""
    info, free = table.infos[column], table.free[column]
    if free.occupancy != VACANT:
        raise RuntimeError(f"the node chosen, {table.names[column]}, is not empty")
    slots = [slot for slot, is_idle in enumerate(free.gpu_idle) if is_idle]
    amounts = free.amounts._replace(named=request.amounts.named)
    part = PlacedPart(table.names[column], amounts, tuple((info.uuids[s], 0) for s in slots), True)
    table.set_free(column, subtract_part(info, free, part, is_lead))
    return part, slots


def subtract_part(
    info: NodeInfo, free: FreeResources, part: PlacedPart, is_lead: bool = True
) -> FreeResources:
    gpus = [(info.slots[uuid], size) for uuid, size in part.gpus]
    left = subtract(info, free, part.amounts, gpus, is_lead and not gpus)
    return taken_whole(left) if part.is_exclusive else left


def assume_all(table: NodeTable, placed: Sequence[Placement], workload_id: str) -> None:
    """Subtract placements that were found earlier and then undone."""
    for placement in placed:
        for rank, part in enumerate(placement.parts):
            column = table.columns[part.node]
            free = subtract_part(table.infos[column], table.free[column], part, not rank)
            table.set_free(column, held_by(table.infos[column], free, workload_id))
