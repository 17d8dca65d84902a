"""What a workload needs next: replicas to start, to stop, or to replace."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from instance_manager.common.nodes import quarantine_of
from instance_manager.scheduler.plan import Stop
from instance_manager.scheduler.queue.fallback import Fallback, fallback_for
from instance_manager.scheduler.queue.restarts import next_start, settles_at, stalls_at
from instance_manager.scheduler.queue.waits import Wait
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.specs import minimum_replicas
from instance_manager.state.workload_lifecycle import (
    describe_exit,
    has_lead_succeeded,
    is_active,
    is_service,
    latest_attempts,
    latest_attempts_at,
    succeeded_indexes,
)
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.workload_pb2 import Part, Replica, Workload, WorkloadSpec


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
    # The indexes to place as the stable revision. They come before `missing` and `replace`.
    restore: Sequence[int] = ()
    # The attempt in `replace` must not stop before its successor has started.
    only_beside: bool = False
    # Set if some replica may not start yet, whatever room there is.
    delay: Wait | None = None

    @property
    def needs_room(self) -> bool:
        return bool(self.missing or self.replace or self.restore)


@functools.lru_cache(maxsize=256)
def _first_start(replicas: int, at_least: int) -> ReplicaDiff:
    """Shared, as a long queue would otherwise hold a copy for each workload."""
    return ReplicaDiff(missing=range(replicas), at_least=at_least)


def _gate(workload: Workload, spec: WorkloadSpec, now: float) -> ReplicaDiff | None:
    """A diff that says why the workload may not start yet: it is held, its start time has not come,
    or its dependencies have not finished. None if it may."""
    if workload.held:
        return ReplicaDiff(note="held; `gim release` lets it start", delay=Wait.HELD)
    if (start := spec.start_at) > now:
        return ReplicaDiff(wake_at=start, note="its start time has not come", delay=Wait.START_TIME)
    if workload.awaits_dependencies:
        ids = [needed.workload for needed in spec.dependencies[:11]]
        awaited = [", ".join(ids[:10]) + " and more" * (len(ids) > 10)] if ids else []
        awaited += [f"any earlier job named {spec.name}"] * spec.singleton
        return ReplicaDiff(
            note=f"waiting for {' and '.join(awaited)} to finish", delay=Wait.DEPENDENCY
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
    present |= succeeded_indexes(workload)
    if len(present) > spec.replicas:
        return ReplicaDiff(surplus=len(present) - spec.replicas)

    latest = latest_attempts(workload)
    unused = (index for index in itertools.count() if index not in present)
    absent = list(itertools.islice(unused, spec.replicas - len(present)))
    moving = {r.attempt_id for r in active if is_service(workload) and _must_move(snapshot, r)}
    # One may have a successor though its reason to move, such as a drain, has passed.
    moving.update(r.attempt_id for r in active if _has_successor(r, latest[r.index]))
    fallback = fallback_for(workload, present.union(absent), moving, now)
    if fallback.revision is not None:
        # A failed replica's back-off holds even if an old one has started at its index since.
        own = latest_attempts_at(workload, workload.revision).values()
        latest |= {r.index: r for r in own if r.stop_cause == Replica.FAILURE}
    starts = {index: next_start(latest.get(index), workload.revision) for index in absent}
    starts |= dict.fromkeys(starts.keys() & overtakable(workload), -math.inf)
    starts |= dict.fromkeys(starts.keys() & fallback.held, math.inf)
    storing = _awaited_files(snapshot, workload) if spec.keep else {}
    starts |= dict.fromkeys(storing.keys() & absent, math.inf)
    missing = [index for index in absent if starts[index] <= now]
    delayed = [latest[index] for index in absent if starts[index] > now and index in latest]
    # A replica that stopped to make room for its successor gets one, even below the minimum.
    is_owed = any(latest[i].stop_cause == Replica.REPLACED for i in missing if i in latest)
    diff = ReplicaDiff(
        missing=missing,
        at_least=1 if is_owed else max(1, minimum_replicas(spec) - len(present) - len(delayed)),
        wake_at=_soonest([*starts.values(), *deadlines.values(), fallback.wake_at], now),
        note=_storing_note(storing) or (_delay_note(delayed[0]) if delayed else ""),
        restore=fallback.due,
        delay=_delay_of(delayed[0]) if delayed else None,
    )
    if outgoing := [r for r in active if r.revision != workload.revision or r.attempt_id in moving]:
        # A successor may have to start while the service is short of its minimum.
        diff = _replace(workload, outgoing, diff._replace(at_least=1), latest, fallback, now)
    return diff._replace(missing=(), replace="") if fallback.is_paused else diff


def overtakable(workload: Workload) -> set[int]:
    """The indexes that may start again while their last replica stops, as requests are waiting."""
    if not workload.spec.HasField("autoscale"):
        return set()
    # An index has two replicas at most, however often the count rises and falls.
    counts, latest = Counter(r.index for r in workload.replicas), latest_attempts(workload)
    alone = (latest[index] for index, count in counts.items() if count == 1)
    return {r.index for r in alone if r.stop_cause == Replica.SCALED_DOWN}


def _has_successor(replica: Replica, last: Replica) -> bool:
    is_other = is_active(last) and last.attempt_id != replica.attempt_id
    return is_other and last.revision == replica.revision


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
    return (may_rerun or not is_active(replica) or has_lead_succeeded(workload, replica)) and any(
        node.state == Node.LOST for _, node in _live_parts(snapshot, replica)
    )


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


def _delay_of(last: Replica) -> Wait:
    has_ended = all(part.state == Part.ENDED for part in last.parts)
    is_backing_off = has_ended and last.stop_cause == Replica.FAILURE
    return Wait.RESTART_BACKOFF if is_backing_off else Wait.STOPPING


def _delay_note(last: Replica) -> str:
    if last.stop_cause != Replica.FAILURE:
        why = " after being preempted" * (last.stop_cause == Replica.PREEMPTED)
        why += " after being requeued" * (last.stop_cause == Replica.REQUEUED)
        doing = "finishing its requests" if last.drain_deadline else "stopping"
        return f"replica {last.index} is {doing}{why}"
    times = f" {last.failures} times in a row" if last.failures > 1 else ""
    return f"replica {last.index} failed{times} ({describe_exit(last.exit)}) and will be restarted"


def _replace(
    workload: Workload,
    outgoing: list[Replica],
    diff: ReplicaDiff,
    latest: Mapping[int, Replica],
    fallback: Fallback,
    now: float,
) -> ReplicaDiff:
    """The next step of a rolling update or a move.

    An outgoing replica stops only after its successor has stayed ready for a while.
    """
    outgoing_ids = {replica.attempt_id for replica in outgoing}
    fresh = {
        r.index: r for r in workload.replicas if is_active(r) and r.attempt_id not in outgoing_ids
    }
    settled_at = {index: settles_at(replica) for index, replica in fresh.items()}
    # Where an old replica has moved as an old one, this is the newcomer.
    youngest = {r.index: r for r in sorted(outgoing, key=lambda replica: replica.placed_at)}

    def may_stop_at(replica: Replica) -> float:
        if not replica.ready_at and replica.revision != fallback.revision:
            return -math.inf
        other = youngest[replica.index]
        moved_at = math.inf if other is replica else settles_at(other)
        return min(moved_at, settled_at.get(replica.index, math.inf))

    if done := [replica for replica in outgoing if may_stop_at(replica) <= now]:
        return ReplicaDiff(stop=tuple((replica.attempt_id, Replica.REPLACED) for replica in done))

    # By index: until when its replacement is busy, and with what.
    waits = {index: (at, _unsettled_note(fresh[index])) for index, at in settled_at.items()}
    for index in {replica.index for replica in outgoing} - fresh.keys():
        waits[index] = next_start(latest[index], workload.revision), _delay_note(latest[index])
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
        slow = any(stalls_at(workload.spec, replica) <= now for replica in fresh.values())
        doing = "roll-out stalled" if failing or slow else "rolling out"
    times = [diff.wake_at, *map(may_stop_at, outgoing), *(at for at, _ in waits.values())]
    diff = diff._replace(wake_at=_soonest(times, now))
    if pending:
        return diff._replace(note=f"{doing}: {min(pending)[1]}")
    failure = fallback.failure
    # The index that failed is tried again first, and then those that serve nothing.
    first = min(
        due, key=lambda r: (not failure or r.index != failure.index, r.ready_at > 0, r.index)
    )
    if failure and fallback.only_beside:
        diff = diff._replace(only_beside=True, note=_no_retry_note(failure))
    return diff._replace(replace=first.attempt_id)


def _no_retry_note(failure: Replica) -> str:
    return (
        f"roll-out stalled: replica {failure.index} failed ({describe_exit(failure.exit)}), and is "
        "tried again only where it fits beside the old ones; `gim rollback` gives it up"
    )


def _unsettled_note(replica: Replica) -> str:
    detail = next((f" ({part.detail})" for part in replica.parts if part.detail), "")
    state = "has only just become ready" if replica.ready_at else f"is not ready{detail}"
    return f"the new replica {replica.index} {state}"
