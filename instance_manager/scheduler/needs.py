"""What a workload needs next: replicas to start, to stop, or to replace."""

import itertools
import math
from collections.abc import Sequence
from typing import Final, NamedTuple

from instance_manager.scheduler.plan import Stop
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.specs import minimum_replicas
from instance_manager.state.workload_lifecycle import (
    describe_exit,
    has_succeeded,
    is_active,
    is_service,
    latest_attempts,
)
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.workload_pb2 import Part, Replica, Workload

MAX_BACK_OFF_SECONDS: Final = 60.0
# A successor must stay ready this long, or a version that crashes at once would replace them all.
SETTLE_SECONDS: Final = 3.0


class Needs(NamedTuple):
    """At most one of `stop` and `surplus` is set, and then nothing else is."""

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


def needs_of(snapshot: Snapshot, workload: Workload, now: float) -> Needs:
    spec = workload.spec
    if lost := [r for r in workload.replicas if _is_given_up(snapshot, workload, r)]:
        return Needs(stop=tuple((replica.attempt_id, Replica.NODE_LOST) for replica in lost))
    if workload.HasField("outcome"):
        return Needs()
    if not workload.replicas and not workload.ended:
        return Needs(missing=range(spec.replicas), at_least=minimum_replicas(spec))
    active = list(filter(is_active, workload.replicas))
    present = {replica.index for replica in active}
    present.update(replica.index for replica in workload.ended if has_succeeded(replica))
    if len(present) > spec.replicas:
        return Needs(surplus=len(present) - spec.replicas)

    latest = latest_attempts(workload)
    unused = (index for index in itertools.count() if index not in present)
    absent = list(itertools.islice(unused, spec.replicas - len(present)))
    starts = {index: _next_start(workload, latest.get(index)) for index in absent}
    missing = [index for index in absent if starts[index] <= now]
    delayed = [latest[index] for index in absent if starts[index] > now]
    needs = Needs(
        missing=missing,
        at_least=max(1, minimum_replicas(spec) - len(present) - len(delayed)),
        wake_at=min((start for start in starts.values() if start > now), default=math.inf),
        note=_delay_note(delayed[0]) if delayed else "",
    )
    outgoing = [replica for replica in active if replica.revision != workload.revision]
    return _roll_over(workload, outgoing, needs, now) if outgoing else needs


def _is_given_up(snapshot: Snapshot, workload: Workload, replica: Replica) -> bool:
    """A job that allows no retry stays with its lost node, where it may well still be running."""
    if replica.stop_cause == Replica.NODE_LOST:
        return False
    may_rerun = is_service(workload) or replica.failures < workload.spec.retries
    return (may_rerun or not is_active(replica)) and any(
        part.state != Part.ENDED
        and (node := snapshot.nodes.get(part.node))
        and node.value.state == Node.LOST
        for part in replica.parts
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


def _delay_note(last: Replica) -> str:
    if last.stop_cause != Replica.FAILURE:
        return f"replica {last.index} is stopping"
    times = f" {last.failures} times in a row" if last.failures > 1 else ""
    return f"replica {last.index} failed{times} ({describe_exit(last.exit)}) and will be restarted"


def _roll_over(workload: Workload, outgoing: list[Replica], needs: Needs, now: float) -> Needs:
    """Replace one replica at a time, each only after its successor has proved itself."""
    leaving = {replica.attempt_id for replica in outgoing}
    fresh = {r.index: r for r in workload.replicas if is_active(r) and r.attempt_id not in leaving}
    settled_at = {
        index: replica.ready_at + SETTLE_SECONDS if replica.ready_at else math.inf
        for index, replica in fresh.items()
    }
    done = [r for r in outgoing if not r.ready_at or settled_at.get(r.index, math.inf) <= now]
    if done:
        return Needs(stop=tuple((replica.attempt_id, Replica.REPLACED) for replica in done))

    latest = latest_attempts(workload)
    waits = [(at, _unsettled_note(fresh[index])) for index, at in settled_at.items()]
    tried = [latest[replica.index] for replica in outgoing if replica.index not in fresh]
    waits += [(_next_start(workload, last), _delay_note(last)) for last in tried]
    waits += [
        (math.inf, _delay_note(r)) for r in workload.replicas if r.stop_cause == Replica.REPLACED
    ]
    waits += [(needs.wake_at, needs.note)] if needs.note else []
    if pending := [wait for wait in waits if wait[0] > now]:
        wake_at, note = min(pending)
        failing = any(r.failures and r.revision == workload.revision for r in latest.values())
        return needs._replace(
            wake_at=wake_at, note=f"{'roll-out stalled' if failing else 'rolling out'}: {note}"
        )
    return needs._replace(replace=min(outgoing, key=lambda replica: replica.index).attempt_id)


def _unsettled_note(replica: Replica) -> str:
    detail = next((f" ({part.detail})" for part in replica.parts if part.detail), "")
    state = "has only just become ready" if replica.ready_at else f"is not ready{detail}"
    return f"the new replica {replica.index} {state}"
