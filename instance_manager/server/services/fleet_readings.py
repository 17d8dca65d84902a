"""FleetService.ListReadings: what running work holds, beside what it uses."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from instance_manager.common.errors import InvalidInput
from instance_manager.controller.commands.auth import Caller
from instance_manager.controller.commands.lookup import find
from instance_manager.controller.loop import ControlLoop
from instance_manager.controller.readings.ranking import STANDINGS, first_claims
from instance_manager.controller.readings.series import reading_of
from instance_manager.server.queries.titles import title
from instance_manager.server.transport.pagination import MAX_PAGE_SIZE, Pager, workload_order
from instance_manager.state.snapshot import Snapshot, claims_on
from instance_manager.v1.fleet_service_pb2 import (
    ListReadingsReply,
    ListReadingsRequest,
    PartReadings,
)
from instance_manager.v1.workload_pb2 import Part, Replica, Workload


class _Listed(NamedTuple):
    workload: Workload
    replica: Replica
    rank: int

    @property
    def place(self) -> tuple[str, str]:
        """Its node and its attempt's id, by which its readings are kept."""
        return self.replica.parts[self.rank].node, self.replica.attempt_id


class _PartKeys(Collection[str]):
    """The keys of some workloads' parts. Only a listing's first page reads all of them."""

    def __init__(
        self, ids: Iterable[str], parts_of: Callable[[str], Mapping[str, _Listed]]
    ) -> None:
        self._ids, self._parts_of = ids, functools.cache(parts_of)

    def get(self, key: str) -> _Listed | None:
        return self._parts_of(key.partition(" ")[0]).get(key)

    def __contains__(self, key: object) -> bool:
        return self.get(str(key)) is not None

    def __iter__(self) -> Iterator[str]:
        return (key for each in self._all_ids for key in self._parts_of(each))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    @functools.cached_property
    def _all_ids(self) -> set[str]:
        return set(self._ids)


class ReadingsListing:
    """Answers ListReadings, in the order of workloads' ids, replicas and ranks."""

    def __init__(self, loop: ControlLoop) -> None:
        self._cluster, self._readings, self._pager = loop.cluster, loop.readings, Pager(_part_order)

    def page(self, request: ListReadingsRequest, caller: Caller) -> ListReadingsReply:
        if request.history and not request.workload:
            raise InvalidInput("`history` is for one workload or array; name it in `workload`")
        snapshot = self._cluster.snapshots.get()
        if request.first_by:
            return self._first(snapshot, request, caller)
        scope, keys = self._keys(snapshot, request, caller)
        chosen = self._pager.choose(request, keys, snapshot.version, scope=scope)
        sizes = functools.cache(functools.partial(_gpu_sizes, snapshot))
        parts, token, _ = chosen.page(
            lambda key: (found := keys.get(key)) and self._describe(found, sizes, request.history)
        )
        return ListReadingsReply(parts=parts, next_page_token=token)

    def _first(
        self, snapshot: Snapshot, request: ListReadingsRequest, caller: Caller
    ) -> ListReadingsReply:
        if request.history or request.first_by not in STANDINGS:
            raise InvalidInput(f"`first_by` is one of {', '.join(STANDINGS)}, without `history`")
        held = [(node, c) for node in sorted(snapshot.nodes) for c in claims_on(snapshot, node)]
        ids = {claim.workload_id for _, claim in held}
        if request.workload:
            named = find(self._cluster.storage, snapshot, request.workload, caller).records
            ids &= {record.value.id for record in named}
        workloads = {key: snapshot.workloads[key].value for key in ids}
        workloads = {key: each for key, each in workloads.items() if _is_wanted(each, request)}
        held = [each for each in held if each[1].workload_id in workloads]
        held.sort(key=lambda each: workload_order(each[1].workload_id))
        count = min(request.page_size or MAX_PAGE_SIZE, MAX_PAGE_SIZE)
        first = first_claims(held, workloads, self._readings, request.first_by, count)
        standings = {(node, claim.attempt_id): standing for standing, node, claim in first}
        shown = {
            (standings[listed.place], _part_order(key)): listed
            for workload_id in {claim.workload_id for *_, claim in first}
            for key, listed in self._parts(workloads[workload_id], request).items()
            if listed.place in standings
        }
        sizes = functools.cache(functools.partial(_gpu_sizes, snapshot))
        return ListReadingsReply(
            parts=[self._describe(shown[key], sizes, with_history=False) for key in sorted(shown)],
            totals=ListReadingsReply.Totals(
                parts=len(held),
                workloads=len(workloads),
                idle_workloads=sum(bool(each.gpus_idle_since) for each in workloads.values()),
                gpus=len({uuid for _, claim in held for uuid, _ in claim.gpus}),
            ),
        )

    def _keys(
        self, snapshot: Snapshot, request: ListReadingsRequest, caller: Caller
    ) -> tuple[str, _PartKeys]:
        """Also returns a text that is the same for requests that have the same keys."""
        records, named = snapshot.workloads, ""
        ids: Iterable[str] = (c.workload_id for n in snapshot.nodes for c in claims_on(snapshot, n))
        if request.workload:
            named, found = find(self._cluster.storage, snapshot, request.workload, caller)
            ids = records = {record.value.id: record for record in found}

        def parts_of(key: str) -> dict[str, _Listed]:
            record = records.get(key)
            return self._parts(record.value, request) if record else {}

        return repr((named, request.owner, request.project, request.history)), _PartKeys(
            ids, parts_of
        )

    def _parts(self, workload: Workload, request: ListReadingsRequest) -> dict[str, _Listed]:
        if not _is_wanted(workload, request):
            return {}
        attempts = workload.replicas[:] + (workload.ended[:] if request.history else [])
        return {
            f"{workload.id} {replica.index:010} {rank:05} {replica.attempt_id}": _Listed(
                workload, replica, rank
            )
            for replica in attempts
            for rank, part in enumerate(replica.parts[:])
            if part.state != Part.ENDED
            or (request.history and self._readings.remembers(part.node, replica.attempt_id))
        }

    def _describe(
        self, listed: _Listed, sizes_on: Callable[[str], Mapping[str, int]], with_history: bool
    ) -> PartReadings:
        workload, replica, rank = listed
        part = replica.parts[rank]
        key, sizes = listed.place, sizes_on(part.node)
        held = (gpu.memory_bytes or sizes.get(gpu.uuid, 0) for gpu in part.claim.gpus[:])
        shown = PartReadings(
            workload_id=workload.id,
            name=title(workload),
            owner=workload.owner,
            attempt_id=replica.attempt_id,
            index=replica.index,
            rank=rank,
            node=part.node,
            claim=part.claim,
            summary=part.usage if part.HasField("usage") else self._readings.summary_so_far(*key),
            gpus_idle_since=workload.gpus_idle_since,
            held_gpu_memory_bytes=max(held, default=0),
            ended=part.state == Part.ENDED,
        )
        if use := self._readings.current(*key):
            shown.gpu_idle_seconds = use.idle_seconds
        if with_history:
            shown.readings.extend(self._readings.history(*key))
        elif use:
            shown.readings.append(reading_of(use.latest))
        return shown


def _is_wanted(workload: Workload, request: ListReadingsRequest) -> bool:
    if request.owner and request.owner != workload.owner:
        return False
    return not request.project or request.project == workload.spec.project


def _gpu_sizes(snapshot: Snapshot, node: str) -> dict[str, int]:
    record = snapshot.nodes.get(node)
    return {gpu.uuid: gpu.memory_bytes for gpu in record.value.inventory.gpus[:]} if record else {}


def _part_order(key: str) -> str:
    workload_id, _, rest = key.partition(" ")
    return workload_order(workload_id) + rest
