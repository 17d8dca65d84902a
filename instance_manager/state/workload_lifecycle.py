"""The life of a workload. Functions here edit a draft; `settle` then draws the consequences.

They run several times for each job, so repeated fields are read as slices: iterating over one
directly takes three times as long.
"""

from collections.abc import Mapping, Sequence
from typing import Final

from gim_storage import Write
from instance_manager.common.units import format_exit_code
from instance_manager.common.workloads.attempts import attempts_by_time
from instance_manager.state.draining import update_draining
from instance_manager.state.events import SYSTEM, event
from instance_manager.state.formats import format_for_edit
from instance_manager.state.history import index_entry
from instance_manager.state.ledger.charges import charge_for
from instance_manager.state.limits.records import (
    SMALL_RECORD_BYTES,
    check_room_for_attempts,
    shrink,
    trim_earlier_attempts,
)
from instance_manager.state.revisions import update_revisions
from instance_manager.state.specs import has_lead_ended, minimum_replicas
from instance_manager.state.tables import (
    CHARGES,
    FINISHED,
    FINISHED_HOURS,
    HOUR_SECONDS,
    MODEL_NAMES,
    SERVICE_NAMES,
    WORKLOADS,
    Record,
    Table,
    copy_of,
    environment_key,
    finished_in,
)
from instance_manager.state.transactions import Transaction, merged
from instance_manager.v1.agent_pb2 import AttemptStatus
from instance_manager.v1.workload_pb2 import Exit, Part, Replica, Workload, WorkloadSpec

FINAL_STATES: Final = frozenset({Workload.SUCCEEDED, Workload.FAILED, Workload.CANCELLED})

# A report that asks for anything else is late or repeated, and changes nothing.
_PART_TRANSITIONS: Final[Mapping[int, frozenset[int]]] = {
    Part.ASSIGNED: frozenset({Part.ASSIGNED, Part.RUNNING, Part.ENDED}),
    Part.RUNNING: frozenset({Part.RUNNING, Part.ENDED}),
    Part.ENDED: frozenset(),
}
_FAILED_NODES_KEPT: Final = 8
_RUN_AGAIN: Final = frozenset({Replica.EVICTED, Replica.PREEMPTED, Replica.NODE_LOST})

# A replica that was ready for this long before it failed is not in a crash loop.
HEALTHY_SECONDS: Final = 60.0


def is_service(workload: Workload) -> bool:
    return workload.spec.kind == WorkloadSpec.SERVICE


def is_lease(workload: Workload) -> bool:
    return workload.spec.kind == WorkloadSpec.LEASE


def is_active(replica: Replica) -> bool:
    return replica.stop_cause == Replica.NOT_STOPPED


def succeeded_indexes(workload: Workload) -> set[int]:
    """Those that need not run again. Nobody waits for a lost part that only held its node."""
    indexes = {r.index for r in workload.ended[:] if is_active(r) and r.HasField("exit")}
    if workload.spec.lead_only:
        lost = (r for r in workload.replicas[:] if r.stop_cause == Replica.NODE_LOST)
        indexes.update(r.index for r in lost if has_lead_succeeded(workload, r))
    return indexes


def has_lead_succeeded(workload: Workload, replica: Replica) -> bool:
    """Whether a `lead_only` attempt has done its work, whatever becomes of its other parts."""
    has_ended = has_lead_ended(workload.spec, replica)
    return has_ended and _has_finished(workload, replica, [replica.parts[0].exit])


def is_storing(workload: Workload) -> bool:
    """Whether it waits for kept files to be stored."""
    return bool(owed := workload.owed) and not all(each.late for each in owed)


def latest_attempts(workload: Workload) -> dict[int, Replica]:
    """For each index, the attempt that was placed last, whether or not it has ended."""
    attempts = sorted(workload.ended[:] + workload.replicas[:], key=lambda r: r.placed_at)
    return {replica.index: replica for replica in attempts}


def latest_attempts_at(workload: Workload, revision: int) -> dict[int, Replica]:
    """For each index, the attempt of this revision that was placed last."""
    return {r.index: r for r in attempts_by_time(workload) if r.revision == revision}


def describe_exit(exit: Exit) -> str:
    return exit.reason or f"exited with code {format_exit_code(exit.code)}"


def take_report(part: Part, status: AttemptStatus) -> bool:
    """Make the part as its agent says, in a status that is within its limits. Returns whether that
    changed it."""
    if (state := status.state) not in _PART_TRANSITIONS[part.state]:
        return False
    before = part.SerializeToString() if state == part.state else None
    part.state, part.ready = state, status.ready and state == Part.RUNNING
    if ports := status.ports:
        part.ports[:] = ports
    part.started_at = status.started_at or part.started_at
    part.detail = status.detail
    part.scratch_dir = status.scratch_dir or part.scratch_dir
    part.over_claim = part.over_claim or status.over_claim
    if state == Part.RUNNING:
        part.supervisor_version = status.supervisor_version
    elif state == Part.ENDED:
        part.exit.CopyFrom(status.exit)
        part.exit.DiscardUnknownFields()  # No limit covers them.
        if status.HasField("usage"):
            part.usage.CopyFrom(status.usage)
            part.usage.DiscardUnknownFields()
    return before is None or part.SerializeToString() != before


def stop(replica: Replica, cause: Replica.StopCause.ValueType) -> None:
    """Mark the replica as stopping. Its claims stay until its agents report the processes gone."""
    if cause == Replica.NODE_LOST and is_active(replica):
        replica.failures += 1
    replica.stop_cause = cause


def is_grace_capped(spec: WorkloadSpec, cause: int = Replica.NOT_STOPPED) -> bool:
    """Whether the site's `max_grace` applies to a stop with this cause, even with no drain.

    Preemption and backfill count on preemptible and time-limited work leaving, whoever stopped it.
    """
    is_forced_out = cause in (Replica.PREEMPTED, Replica.EVICTED)
    return is_forced_out or spec.preemptible or bool(spec.time_limit_seconds)


def conclude(workload: Workload, outcome: Workload.State.ValueType, reason: str) -> None:
    """Decide how the workload ends, and stop what still runs. The first decision stands."""
    if workload.HasField("outcome"):
        return
    workload.outcome, workload.reason = outcome, reason
    cause = Replica.FAILURE if outcome == Workload.FAILED else Replica.CANCELLED
    for replica in filter(is_active, workload.replicas):
        stop(replica, cause)


def settle(workload: Workload, now: float) -> None:
    """Bring everything that follows from the parts' states up to date."""
    spec, replicas, has_exits = workload.spec, workload.replicas[:], False
    for replica in replicas:
        exits, is_ready = [], True
        for part in replica.parts[:]:
            is_ready = is_ready and part.ready
            if part.state == Part.ENDED:
                exits.append(part.exit)
        if exits:
            has_exits = True
            is_over = len(exits) == len(replica.parts)
            if has_lead_ended(spec, replica) and _is_clean(exits[0]):
                del exits[1:]  # The others are stopped because of it.
            if is_over and _finished_before_its_stop(workload, replica, exits):
                replica.stop_cause = Replica.NOT_STOPPED
            if is_active(replica):
                _notice_failure(workload, replica, exits, now)
        if not is_ready or not is_active(replica):
            replica.ready_at = 0
        elif not replica.ready_at:
            replica.ready_at = now
    if spec.kind == WorkloadSpec.LEASE and not all(map(is_active, replicas)):
        # Its holder knows only these GPUs, so it cannot be placed again.
        conclude(workload, Workload.FAILED, "it was preempted, or its node was drained or removed")
    if has_exits:
        _retire_ended(workload, now)
        replicas = workload.replicas[:]
    may_succeed = has_exits or (spec.keep and not workload.HasField("outcome"))
    if may_succeed and _has_run_cleanly(workload) and not is_storing(workload):
        conclude(workload, Workload.SUCCEEDED, "")
        workload.exit_code = 0
    if workload.gpus_idle_announced and not any(map(is_active, replicas)):
        workload.gpus_idle_since, workload.gpus_idle_announced = 0, False
    workload.ready_replicas = len({r.index for r in replicas if r.ready_at}) if replicas else 0
    workload.state = state = derive_state(workload, replicas)
    if state in FINAL_STATES and not workload.finished_at:
        workload.finished_at = now


def _has_run_cleanly(workload: Workload) -> bool:
    return not is_service(workload) and len(succeeded_indexes(workload)) == workload.spec.replicas


def derive_state(workload: Workload, replicas: Sequence[Replica]) -> Workload.State.ValueType:
    if workload.HasField("outcome"):
        # Nobody should wait for a lost node, though its claims stay until it answers.
        remaining = any(replica.stop_cause != Replica.NODE_LOST for replica in replicas)
        return Workload.STOPPING if remaining or is_storing(workload) else workload.outcome
    spec = workload.spec
    if not spec.replicas:
        return Workload.IDLE
    service = spec.kind == WorkloadSpec.SERVICE
    if workload.ready_replicas >= (minimum_replicas(spec) if service else 1):
        return Workload.RUNNING
    if not (active := list(filter(is_active, replicas))):
        if workload.owed and _has_run_cleanly(workload):
            return Workload.RUNNING  # Storing its files is all that is left.
        return Workload.HELD if workload.held else Workload.QUEUED
    if service:
        return Workload.DEGRADED if workload.ready_replicas == len(active) else Workload.STARTING
    states = [part.state for replica in active for part in replica.parts[:]]
    return Workload.STARTING if Part.ASSIGNED in states else Workload.RUNNING


def environment_key_of(workload: Workload, revision: int) -> str:
    return environment_key(workload.array_id or workload.id, revision)


def save(record: Record[Workload], draft: Workload, now: float) -> Transaction:
    """Settle the draft and store it over the record. Finished work leaves the live table."""
    # Settling moves ended attempts elsewhere, and may drop their claims and readings.
    before, key, reported = record.value, draft.id, draft.replicas[:]
    settle(draft, now)
    if before.HasField("former_labels") and before.spec.labels == draft.spec.labels:
        draft.ClearField("former_labels")
    replicas, writes = draft.replicas[:], []
    if is_service(draft):
        update_draining(before, draft, now)
        writes += update_revisions(before, draft, now)
    if not replicas and draft.state in FINAL_STATES and not draft.owed:
        writes += (WORKLOADS.delete(key), _put(FINISHED, before, draft))
        hour = int(now // HOUR_SECONDS)
        writes.append(finished_in(hour).put(key, index_entry(draft)))
        writes.append(FINISHED_HOURS.put(str(hour), ""))
    else:
        writes.append(_put(WORKLOADS, before, draft))
    # A cancelled service's names are free at once, while its processes are still stopping.
    if draft.HasField("outcome") and is_service(draft) and not before.HasField("outcome"):
        writes.append(SERVICE_NAMES.delete(draft.spec.name))
        writes += map(MODEL_NAMES.delete, before.spec.serves)
    if held := before.replicas:
        # An attempt is charged as it ends, or as its node is given up for lost.
        going_on = {r.attempt_id for r in replicas if r.stop_cause != Replica.NODE_LOST}
        lost = Replica.NODE_LOST
        if due := [r for r in held[:] if r.attempt_id not in going_on and r.stop_cause != lost]:
            latest = {replica.attempt_id: replica for replica in reported}
            for replica in due:
                charge = charge_for(before, latest.get(replica.attempt_id, replica), now)
                if charge.gpu_seconds:
                    writes.append(CHARGES.put(replica.attempt_id, charge))
    return Transaction(tuple(writes), (WORKLOADS.at(key, record.version),))


def save_edit(record: Record[Workload], draft: Workload, now: float) -> Transaction:
    """Like `save`, for a change that a caller asked for."""
    writes, conditions = save(record, draft, now)
    return Transaction(writes + format_for_edit(draft), conditions)


def _put(table: Table[Workload], before: Workload, draft: Workload) -> Write:
    """The write that stores the draft, after holding a large one to the limits of a record."""
    write = table.put(draft.id, draft)
    if len(write.value or "") <= SMALL_RECORD_BYTES:
        return write
    shrink(draft)
    if len(draft.replicas) > len(before.replicas):
        check_room_for_attempts(draft)
    return table.put(draft.id, draft)


def save_with_event(record: Record[Workload], draft: Workload, now: float) -> Transaction:
    """Like `save`, for changes that no caller asked for. A failure or cancellation also makes an
    event."""
    saved = save(record, draft, now)
    if record.value.HasField("outcome") or draft.outcome not in (
        Workload.FAILED,
        Workload.CANCELLED,
    ):
        return saved
    action = Workload.State.Name(draft.outcome).lower()
    return merged([saved, event(now, SYSTEM, "workload", draft.id, action, draft.reason)])


def _is_clean(exit: Exit) -> bool:
    return exit.HasField("code") and exit.code == 0 and not exit.timed_out and not exit.reason


def _finished_before_its_stop(workload: Workload, replica: Replica, exits: list[Exit]) -> bool:
    """Whether a job's attempt that is due to run again had in fact succeeded already."""
    return replica.stop_cause in _RUN_AGAIN and _has_finished(workload, replica, exits)


def _has_finished(workload: Workload, replica: Replica, exits: list[Exit]) -> bool:
    """Whether these exits show that a job's attempt has done its work, even if it is stopped.

    Exit code 0 alone does not show that, as a job may save a checkpoint on SIGTERM and exit 0.
    """
    return (
        not replica.requeued_by
        and workload.spec.kind == WorkloadSpec.JOB
        and (not workload.HasField("outcome") or workload.outcome == Workload.SUCCEEDED)
        and all(exit.unprompted and _is_clean(exit) for exit in exits)
        and latest_attempts(workload)[replica.index].attempt_id == replica.attempt_id
        and not any(owed.late and owed.attempt_id == replica.attempt_id for owed in workload.owed)
        # With `lead_only`, another part may have gone with its machine, and its files with it.
        and (not workload.spec.keep or all(part.exit.HasField("code") for part in replica.parts))
    )


def _notice_failure(workload: Workload, replica: Replica, exits: list[Exit], now: float) -> None:
    """One part's failure stops its whole replica. Only a job is meant to end by itself."""
    failed = [e for e in exits if workload.spec.kind != WorkloadSpec.JOB or not _is_clean(e)]
    if not failed:
        return
    node_faults = [exit for exit in failed if exit.node_fault]
    replica.stop_cause = Replica.EVICTED if node_faults else Replica.FAILURE
    replica.exit.CopyFrom(min(node_faults or failed, key=lambda exit: exit.at))
    encoded = [part.exit.SerializeToString() for part in replica.parts]
    replica.failed_part = encoded.index(replica.exit.SerializeToString())
    if workload.spec.kind == WorkloadSpec.JOB and (node_faults or workload.spec.retries):
        _note_failed_node(workload, replica)
    # Back-off is counted on the server's clock; the part keeps the agent's.
    replica.exit.at = now
    if node_faults:  # It is placed again, and no failure is counted.
        return
    if is_service(workload):
        was_healthy = replica.ready_at and now - replica.ready_at >= HEALTHY_SECONDS
        replica.failures = 1 if was_healthy else replica.failures + 1
        return
    replica.failures += 1
    # Another try would only run into the same time limit, or the same refusal.
    if replica.failures > workload.spec.retries or replica.exit.timed_out or replica.exit.permanent:
        if replica.exit.HasField("code"):
            workload.exit_code = replica.exit.code
        conclude(workload, Workload.FAILED, describe_exit(replica.exit))


def _note_failed_node(workload: Workload, replica: Replica) -> None:
    """Of a gang's nodes, only the one whose part failed first is suspect."""
    node = replica.parts[replica.failed_part].node
    others = [name for name in workload.failed_nodes if name != node]
    workload.failed_nodes[:] = [*others, node][-_FAILED_NODES_KEPT:]


def _retire_ended(workload: Workload, now: float) -> None:
    """Move attempts with no part left into `ended`, which keeps the latest for each index."""
    over = [
        position
        for position, replica in enumerate(workload.replicas)
        if all(part.state == Part.ENDED for part in replica.parts)
    ]
    if not over:
        return
    latest = {replica.index: replica for replica in workload.ended}
    superseded: list[Replica] = []
    for position in reversed(over):
        replica = workload.replicas[position]
        if not replica.HasField("exit"):
            deciding = replica.parts[:1] if workload.spec.lead_only else replica.parts
            replica.exit.CopyFrom(max((part.exit for part in deciding), key=lambda e: e.at))
            replica.exit.at = now
        if replica.index not in latest:
            latest[replica.index] = workload.ended.add()
        if (last := latest[replica.index]).placed_at > replica.placed_at:
            superseded.append(_summary(replica))
        else:
            superseded += [_summary(last)] if last.attempt_id else []
            last.CopyFrom(replica)
        del workload.replicas[position]
    if superseded:
        workload.earlier.extend(superseded)
        trim_earlier_attempts(workload)


def _summary(replica: Replica) -> Replica:
    """A copy of an ended attempt, without what mattered only while it was placed."""
    summary = copy_of(replica)
    summary.ClearField("scores")
    for part in summary.parts[:]:
        part.ClearField("claim")
        part.ClearField("gpu_models")
        part.ClearField("ports")
    return summary
