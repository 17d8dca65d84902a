"""What `gim show` and `gim run` say about a workload's attempts."""

import time
from typing import Final

from instance_manager.cli.output import formatting
from instance_manager.cli.output.render import print_table
from instance_manager.common.units import format_duration, format_exit_code
from instance_manager.common.workloads.attempts import (
    all_attempts,
    attempt_number,
    run_seconds,
    started_at,
    total_run_seconds,
)
from instance_manager.v1.workload_pb2 import Replica, Workload, WorkloadSpec

_STOP_CAUSES: Final = {
    Replica.CANCELLED: "cancelled",
    Replica.FAILURE: "stopped, as its job failed",
    Replica.SCALED_DOWN: "scaled down",
    Replica.REPLACED: "replaced",
    Replica.NODE_LOST: "its node was lost",
    Replica.EVICTED: "its node was drained or removed",
    Replica.PREEMPTED: "preempted",
}


def run_time(workload: Workload) -> str:
    """How long a job has run over all of its attempts. Empty if it never has."""
    seconds = total_run_seconds(workload, workload.finished_at or time.time())
    return format_duration(seconds) if seconds else ""


def first_failure(workload: Workload) -> str:
    """For work of several parts: the part whose failure ended the latest attempt that failed, and
    how to read its log. The other parts' logs mostly show only that they were stopped."""
    attempts = (each for each in all_attempts(workload) if each.HasField("failed_part"))
    if not (replica := max(attempts, key=lambda each: each.exit.at, default=None)):
        return ""
    has_parts, has_replicas = len(replica.parts) > 1, workload.spec.replicas > 1
    if not (has_parts or has_replicas) or replica.failed_part >= len(replica.parts):
        return ""
    which = {"replica": replica.index} if has_replicas else {}
    which |= {"part": replica.failed_part} if has_parts else {}
    if replica.restarts or workload.state != Workload.FAILED:
        which["attempt"] = attempt_number(replica)
    names = ", ".join(f"{name} {number}" for name, number in which.items())
    flags = " ".join(f"--{name} {number}" for name, number in which.items())
    node = replica.parts[replica.failed_part].node
    return f"{names}, on {node}; see `gim logs {workload.id} {flags}`"


def print_attempts(workload: Workload) -> None:
    """Print nothing while every attempt is a first one that still runs."""
    attempts, now = all_attempts(workload), workload.finished_at or time.time()
    if not any(each.restarts or each.lost_at or each.HasField("exit") for each in attempts):
        return
    skip = 0 if any(replica.index for replica in attempts) else 1
    rows = (
        (
            replica.index,
            attempt_number(replica),
            formatting.shortened(",".join(part.node for part in replica.parts), 40),
            formatting.timestamp(start) if (start := started_at(replica)) else "-",
            formatting.timestamp(end) if (end := _ended_at(replica)) else "-",
            format_duration(run_seconds(replica, now)) if start else "-",
            _why_it_ended(workload, replica),
        )[skip:]
        for replica in attempts
    )
    print()
    print_table(("REPLICA", "ATTEMPT", "NODE", "STARTED", "ENDED", "RAN", "WHY")[skip:], rows)
    made = sum({replica.index: attempt_number(replica) for replica in attempts}.values())
    if made > len(attempts):
        print(f"({made - len(attempts):,} older attempts are not listed)")


def _ended_at(replica: Replica) -> float:
    parts = replica.parts
    return replica.lost_at or all(p.state == p.ENDED for p in parts) * max(p.exit.at for p in parts)


def _why_it_ended(workload: Workload, replica: Replica) -> str:
    exit = replica.exit
    # An earlier release did not record which part failed.
    has_failed = replica.HasField("failed_part") or (
        replica.stop_cause == Replica.FAILURE and workload.spec.replicas == 1
    )
    if replica.stop_cause == Replica.REQUEUED:
        return f"requeued by {replica.requeued_by}"
    if replica.stop_cause and not has_failed:
        return _STOP_CAUSES.get(replica.stop_cause, "stopped")
    if not replica.HasField("exit"):
        return "-"
    if not replica.stop_cause:
        return "succeeded" if workload.spec.kind == WorkloadSpec.JOB else "ended"
    part = f"part {replica.failed_part}: " * (len(replica.parts) > 1)
    return part * replica.HasField("failed_part") + (
        exit.reason or f"exited with code {format_exit_code(exit.code)}"
    )
