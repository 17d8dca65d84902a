"""What a workload needs next: replicas to start, to stop, or to replace."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple

from instance_manager.common.nodes import quarantine_of
from instance_manager.scheduler.plan import Stop
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.specs import minimum_replicas, needs_preparing, prepared_at
from instance_manager.state.workload_lifecycle import (
    describe_exit,
    has_succeeded,
    is_active,
    is_service,
    latest_attempts,
)
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.workload_pb2 import Part, Replica, Workload, WorkloadSpec

MAX_BACK_OFF_SECONDS: Final = 60.0
# A successor must stay ready this long, or a version that crashes at once would replace them all.
SETTLE_SECONDS: Final = 3.0
# One that is not ready after this long is reported as stalling the roll-out.
_STALL_SECONDS: Final = 600.0


class ReplicaDiff(NamedTuple):
    """What must change for a workload to have the replicas that it should.

    At most one of `stop` and `surplus` is set, and then nothing else is.
    """

    stop: tuple[Stop, ...] = ()
    surplus: int = 0
    # The indexes to place now, and the fewest of them that are worth placing.
    missing: Sequence[int] = ()
    at_least: int = 1
    # The attempt that is next to get a successor.
    replace: str = ""
    wake_at: float = math.inf
    # What it waits for, other than room.
    note: str = ""


@functools.lru_cache(maxsize=256)
def _first_start(replicas: int, at_least: int) -> ReplicaDiff:
    """Shared, as a long queue would otherwise hold a copy for each workload."""
    return ReplicaDiff(missing=range(replicas), at_least=at_least)


def _gate(workload: Workload, spec: WorkloadSpec, now: float) -> ReplicaDiff | None:
    """A diff that says why the workload may not start yet: it is held, its start time has not come,
    or its dependencies have not finished. None if it may."""
    if workload.held:
        return ReplicaDiff(note="held; `gim release` lets it start")
    if (start := spec.start_at) > now:
        return ReplicaDiff(wake_at=start, note="its start time has not come")
    if workload.awaits_dependencies:
        ids = [needed.workload for needed in spec.dependencies[:11]]
        return ReplicaDiff(
            note=f"waiting for {', '.join(ids[:10])}{' and more' * (len(ids) > 10)} to finish"
        )
    return None


def diff_replicas(
    snapshot: Snapshot, workload: Workload, now: float, fast_paths: bool = True
) -> ReplicaDiff:
    """Compare the replicas that the workload has with those that it should have."""
    spec = workload.spec
    if fast_paths and not (workload.replicas or workload.ended or workload.HasField("outcome")):
        return _gate(workload, spec, now) or _first_start(spec.replicas, minimum_replicas(spec))
    if lost := [r for r in workload.replicas if _is_given_up(snapshot, workload, r)]:
        return ReplicaDiff(stop=tuple((replica.attempt_id, Replica.NODE_LOST) for replica in lost))
    if workload.HasField("outcome"):
        return ReplicaDiff(
            note=_storing_note(_awaited_files(snapshot, workload) if spec.keep else {})
        )
    if not any(map(is_active, workload.replicas)) and (gate := _gate(workload, spec, now)):
        return gate
    active = list(filter(is_active, workload.replicas))
    deadlines = {replica.attempt_id: _drain_deadline(snapshot, replica) for replica in active}
    if evicted := [attempt_id for attempt_id, deadline in deadlines.items() if deadline <= now]:
        return ReplicaDiff(stop=tuple((attempt_id, Replica.EVICTED) for attempt_id in evicted))
    present = {replica.index for replica in active}
    present.update(replica.index for replica in workload.ended if has_succeeded(replica))
    if len(present) > spec.replicas:
        return ReplicaDiff(surplus=len(present) - spec.replicas)

    latest = latest_attempts(workload)
    unused = (index for index in itertools.count() if index not in present)
    absent = list(itertools.islice(unused, spec.replicas - len(present)))
    starts = {index: _next_start(workload, latest.get(index)) for index in absent}
    storing = _awaited_files(snapshot, workload) if spec.keep else {}
    starts |= dict.fromkeys(storing.keys() & absent, math.inf)
    missing = [index for index in absent if starts[index] <= now]
    delayed = [latest[index] for index in absent if starts[index] > now]
    # A replica that stopped to make room for its successor gets one, even below the minimum.
    is_owed = any(latest[i].stop_cause == Replica.REPLACED for i in missing if i in latest)
    diff = ReplicaDiff(
        missing=missing,
        at_least=1 if is_owed else max(1, minimum_replicas(spec) - len(present) - len(delayed)),
        wake_at=_soonest([*starts.values(), *deadlines.values()], now),
        note=_storing_note(storing) or (_delay_note(delayed[0]) if delayed else ""),
    )
    outgoing = [
        replica
        for replica in active
        if replica.revision != workload.revision
        or (is_service(workload) and _must_move(snapshot, replica))
        # It has a successor, though its reason to move, such as a drain, may have passed.
        or (is_active(last := latest[replica.index]) and last.attempt_id != replica.attempt_id)
    ]
    # A successor may have to start while the service is short of its minimum.
    return _replace(workload, outgoing, diff._replace(at_least=1), now) if outgoing else diff


def _soonest(times: Iterable[float], now: float) -> float:
    return min((time for time in times if time > now), default=math.inf)


def _live_parts(snapshot: Snapshot, replica: Replica) -> Iterator[tuple[Part, Node]]:
    for part in replica.parts:
        if part.state != Part.ENDED and (node := snapshot.nodes.get(part.node)):
            yield part, node.value


def _drain_deadline(snapshot: Snapshot, replica: Replica) -> float:
    drains = (node.drain for _, node in _live_parts(snapshot, replica))
    return min((drain.deadline for drain in drains if drain.HasField("deadline")), default=math.inf)


def _must_move(snapshot: Snapshot, replica: Replica) -> bool:
    return any(
        node.HasField("drain") or any(quarantine_of(node, gpu.uuid) for gpu in part.claim.gpus)
        for part, node in _live_parts(snapshot, replica)
    )


def _is_given_up(snapshot: Snapshot, workload: Workload, replica: Replica) -> bool:
    """A job that allows no retry stays with its lost node, where it may well still be running."""
    if replica.stop_cause == Replica.NODE_LOST:
        return False
    may_rerun = is_service(workload) or replica.failures < workload.spec.retries
    return (may_rerun or not is_active(replica)) and any(
        node.state == Node.LOST for _, node in _live_parts(snapshot, replica)
    )


def _next_start(workload: Workload, last: Replica | None) -> float:
    """When the index may be tried again, given its last attempt."""
    if last is None or is_active(last) or last.stop_cause == Replica.NODE_LOST:
        return -math.inf
    if any(part.state != Part.ENDED for part in last.parts):
        return math.inf
    if last.stop_cause == Replica.FAILURE and last.revision == workload.revision:
        return last.exit.at + min(2.0 ** min(last.failures - 1, 16), MAX_BACK_OFF_SECONDS)
    return -math.inf


def _awaited_files(snapshot: Snapshot, workload: Workload) -> dict[int, str]:
    """By index: a node whose kept files the next attempt must start from, and what delays them."""
    # When one node of a replica is lost, the others still have their checkpoints to give.
    stopping = {
        replica.index: part.node
        for replica in latest_attempts(workload).values()
        if replica.stop_cause == Replica.NODE_LOST
        for part, node in _live_parts(snapshot, replica)
        if node.state != Node.LOST
    }
    return stopping | {
        owed.index: owed.node + f" ({owed.detail})" * bool(owed.detail)
        for owed in workload.owed
        if not owed.late
    }


def _storing_note(nodes: Mapping[int, str]) -> str:
    return f"storing its kept files from {nodes[min(nodes)]}" if nodes else ""


def _delay_note(last: Replica) -> str:
    if last.stop_cause != Replica.FAILURE:
        preempted = " after being preempted" * (last.stop_cause == Replica.PREEMPTED)
        return f"replica {last.index} is stopping{preempted}"
    times = f" {last.failures} times in a row" if last.failures > 1 else ""
    return f"replica {last.index} failed{times} ({describe_exit(last.exit)}) and will be restarted"


def _replace(
    workload: Workload, outgoing: list[Replica], diff: ReplicaDiff, now: float
) -> ReplicaDiff:
    """The next step of a rolling update or a move.

    An outgoing replica stops only after its successor has stayed ready for a while.
    """
    outgoing_ids = {replica.attempt_id for replica in outgoing}
    fresh = {
        r.index: r for r in workload.replicas if is_active(r) and r.attempt_id not in outgoing_ids
    }
    settled_at = {
        index: replica.ready_at + SETTLE_SECONDS if replica.ready_at else math.inf
        for index, replica in fresh.items()
    }
    done = [r for r in outgoing if not r.ready_at or settled_at.get(r.index, math.inf) <= now]
    if done:
        return ReplicaDiff(stop=tuple((replica.attempt_id, Replica.REPLACED) for replica in done))

    latest = latest_attempts(workload)
    # By index: until when its replacement is busy, and with what.
    waits = {index: (at, _unsettled_note(fresh[index])) for index, at in settled_at.items()}
    for index in {replica.index for replica in outgoing} - fresh.keys():
        waits[index] = _next_start(workload, latest[index]), _delay_note(latest[index])
    due = [replica for replica in outgoing if waits[replica.index][0] <= now]
    if all(replica.revision == workload.revision for replica in outgoing):
        # Moving a version that works risks nothing, so no replica waits for another.
        pending, doing = [] if due else [waits[replica.index] for replica in outgoing], "moving"
    else:
        stopping = (r for r in workload.replicas if r.stop_cause == Replica.REPLACED)
        pending = [wait for wait in waits.values() if wait[0] > now]
        pending += [(math.inf, _delay_note(replica)) for replica in stopping]
        pending += [(math.inf, diff.note)] * bool(diff.note)
        failing = any(r.failures and r.revision == workload.revision for r in latest.values())
        slow = any(_is_slow(workload.spec, replica, now) for replica in fresh.values())
        doing = "roll-out stalled" if failing or slow else "rolling out"
    wake_at = _soonest([diff.wake_at, *(at for at, _ in waits.values())], now)
    if pending:
        return diff._replace(wake_at=wake_at, note=f"{doing}: {min(pending)[1]}")
    return diff._replace(wake_at=wake_at, replace=min(due, key=lambda r: r.index).attempt_id)


def _is_slow(spec: WorkloadSpec, replica: Replica, now: float) -> bool:
    """A pull takes as long as its image needs, and has a deadline of its own."""
    if replica.ready_at or (
        needs_preparing(spec) and not all(part.prepared_at for part in replica.parts)
    ):
        return False
    return now - prepared_at(spec, replica) >= _STALL_SECONDS


def _unsettled_note(replica: Replica) -> str:
    detail = next((f" ({part.detail})" for part in replica.parts if part.detail), "")
    state = "has only just become ready" if replica.ready_at else f"is not ready{detail}"
    return f"the new replica {replica.index} {state}"
