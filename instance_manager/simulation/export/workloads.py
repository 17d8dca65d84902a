"""Finished workloads as a trace's rows: one for each part of each attempt."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple

from instance_manager.common.amounts import amounts_of
from instance_manager.common.workloads.attempts import all_attempts, attempt_number
from instance_manager.simulation.export.losses import Loss
from instance_manager.simulation.export.nodes import FleetGpus
from instance_manager.simulation.trace import WHOLE, Arrival
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.workload_pb2 import Claim, Replica, Workload, WorkloadSpec


class Period(NamedTuple):
    """The span of time to export, in seconds since the Unix epoch."""

    since: float = 0
    until: float = math.inf

    def overlaps(self, start: float, end: float) -> bool:
        return start < self.until and end >= self.since


class TraceRow(NamedTuple):
    """One row of a file of workloads. Times are whole seconds."""

    arrival: Arrival
    created_at: int
    scheduled_at: int
    deleted_at: int
    time_limit: int  # 0 if it has none


def _is_job(workload: Workload) -> bool:
    return workload.spec.kind == WorkloadSpec.JOB


def _could_be_held(workload: Workload) -> bool:
    """The record does not say when such a job became free to start."""
    spec = workload.spec
    return bool(spec.hold or spec.dependencies or spec.singleton or workload.array_limit)


def _is_pinned(workload: Workload) -> bool:
    spec = workload.spec
    places = spec.node_names, spec.excluded_nodes, spec.node_labels, spec.resources.gpu_uuids
    return any((spec.pool, *places))


_LOSSES: Final[Mapping[Loss, Callable[[Workload], object]]] = {
    Loss.SERVICE: lambda w: not _is_job(w),
    Loss.GANG: lambda w: _is_job(w) and w.spec.replicas * w.spec.nodes > 1,
    Loss.RETRIED: lambda w: _is_job(w) and any(attempt.restarts for attempt in w.ended),
    Loss.HELD: lambda w: _is_job(w) and _could_be_held(w),
    Loss.BYTES: lambda w: w.spec.resources.gpu_memory_bytes,
    Loss.AS_PLACED: lambda w: w.spec.exclusive or w.spec.layers,
    Loss.PINNED: _is_pinned,
    Loss.PRIORITY: lambda w: w.spec.priority or w.spec.preemptible,
    Loss.STRATEGY: lambda w: w.spec.strategy,
}


def trace_rows(
    nodes: Sequence[Node], workloads: Sequence[Workload], period: Period, losses: Counter[Loss]
) -> list[TraceRow]:
    """The rows in order of arrival."""
    gpus, rows, owners, used = FleetGpus(nodes), list[TraceRow](), set[str](), set[str]()
    for workload in sorted(workloads, key=lambda w: (int(w.array_id or w.id), w.array_index)):
        if not period.overlaps(workload.submitted_at, workload.finished_at or math.inf):
            continue
        if not workload.finished_at or not workload.ended:
            losses[Loss.NEVER_RAN if workload.finished_at else Loss.UNFINISHED] += 1
            continue
        losses[Loss.FORGOTTEN] += max(
            0, sum(attempt.restarts for attempt in workload.ended) - len(workload.earlier)
        )
        if attempts := [each for each in _attempts(workload) if period.overlaps(*each[1:])]:
            rows += (row for each in attempts for row in _rows(workload, *each, gpus))
            losses.update(loss for loss, applies in _LOSSES.items() if applies(workload))
            owners.add(workload.owner)
            used.update(part.node for attempt, _, _ in attempts for part in attempt.parts)
    losses[Loss.OWNERS] = len(owners) if len(owners) > 1 else 0
    losses[Loss.GONE] = len(used.difference(node.name for node in nodes))
    return sorted(rows, key=lambda row: row.created_at)


def _attempts(workload: Workload) -> Iterator[tuple[Replica, float, float]]:
    """Each attempt, with when it began to wait for room and when it gave its room back."""
    free_from = max(workload.submitted_at, workload.spec.start_at)
    ends: dict[tuple[int, int], float] = {}  # by index and number
    for attempt in all_attempts(workload):
        index, number, placed_at = attempt.index, attempt_number(attempt), attempt.placed_at
        end = attempt.lost_at or attempt.exit.at or workload.finished_at
        ends[index, number] = max(end, placed_at)
        if not _is_job(workload) or (number == 1 and _could_be_held(workload)):
            arrived = placed_at
        else:
            arrived = free_from if number == 1 else ends.get((index, number - 1), placed_at)
        yield attempt, min(arrived, placed_at), ends[index, number]


def _rows(
    workload: Workload, attempt: Replica, arrived: float, ended: float, gpus: FleetGpus
) -> Iterator[TraceRow]:
    spec, placed_at = workload.spec, int(attempt.placed_at)
    deleted_at = placed_at + max(1, round(ended - attempt.placed_at))
    limit = spec.time_limit_seconds if _is_job(workload) else 0
    if attempt.HasField("changed_time_limit_seconds"):
        limit = attempt.changed_time_limit_seconds
    # Only a replica's last attempt keeps its claims.
    last = next((one for one in workload.ended if one.index == attempt.index), attempt)
    for rank in range(len(attempt.parts)):
        name = f"{spec.name or 'job'}#{workload.id}"
        name += f" replica {attempt.index}" * (attempt.index > 0 or spec.replicas > 1)
        name += f" part {rank}" * (len(attempt.parts) > 1)
        name += f" attempt {attempt_number(attempt)}" * (attempt.restarts > 0)
        arrival = _arrival(name, spec, last.parts[min(rank, len(last.parts) - 1)].claim, gpus)
        yield TraceRow(arrival, int(arrived), placed_at, deleted_at, math.ceil(limit))


def _arrival(name: str, spec: WorkloadSpec, claim: Claim, gpus: FleetGpus) -> Arrival:
    cpu, memory, named = amounts_of(claim)
    if not claim.gpus:
        return Arrival(name, cpu, memory, 0, 0, (), named)
    need, first = spec.resources, claim.gpus[0]
    size = 0 if need.gpu_share_milli else first.memory_bytes
    milli = (first.memory_bytes and need.gpu_share_milli) or WHOLE
    if size:
        card = gpus.by_uuid.get(first.uuid)
        cards = [card] if card else gpus.suited_to(need, size)
        # Rounding down lets the claims that shared a card share it again.
        milli = max(1, WHOLE * size // max(size, min((one.size for one in cards), default=0)))
    return Arrival(name, cpu, memory, len(claim.gpus), milli, gpus.models_for(need, size), named)
