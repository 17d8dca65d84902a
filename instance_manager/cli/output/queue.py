"""How the answers about the queue are printed."""

import itertools
from collections.abc import Iterable, Sequence

from instance_manager.cli.output import formatting
from instance_manager.cli.output.attempts import run_time
from instance_manager.cli.output.render import print_table, printable
from instance_manager.common.units import HOUR_SECONDS, plural
from instance_manager.v1.queue_pb2 import Reservation, Usage
from instance_manager.v1.queue_service_pb2 import Explanation, Pressure
from instance_manager.v1.workload_pb2 import Replica, Workload

_SHOWN = 10


def print_explanation(reply: Explanation) -> None:
    workload, kind = reply.workload, formatting.enum_field(reply.workload.spec, "kind")
    state = f"{formatting.enum_field(workload, 'state')}, {formatting.ready_count(workload)} ready"
    if not workload.id:
        state = "would wait" if reply.causes else "would start now"
    place = f", number {reply.position:,} in the queue" * bool(reply.position)
    print(f"{kind} {workload.id or '(not submitted)'}: {state}{place}")
    lines = list(reply.causes)
    if reply.HasField("estimated_start"):
        later = ", or later if those ahead take the room" * (reply.position > 1)
        start = formatting.timestamp(reply.estimated_start)
        lines.append(f"by the time limits, it can start by {start}{later}")
    if reply.smaller_gpus:
        nodes = f" --nodes {reply.smaller_nodes}" * (workload.spec.nodes > 1)
        lines.append(f"it would start now with --gpus {reply.smaller_gpus}{nodes}")
    if defaults := formatting.defaults_taken(workload.spec):
        lines.append(f"by default, it has {defaults}")
    lines += map(_placed, (*workload.replicas, *reply.preview)[:_SHOWN] or workload.ended[:_SHOWN])
    for line in lines:
        print(f"  {printable(line)}")
    for heading, others in (("AHEAD", reply.ahead), ("IN THE WAY", reply.holders)):
        if others:
            print()
            rows = (
                (
                    o.id,
                    o.name or "-",
                    o.owner,
                    f"{o.gpus:g}",
                    formatting.timestamp(o.ends_by) if o.ends_by else "-",
                )
                for o in others
            )
            print_table((heading, "NAME", "OWNER", "GPUS", "ENDS BY"), rows)


def _placed(replica: Replica) -> str:
    where = "; ".join(
        f"{part.node} with {formatting.gpus_held(part.claim)}" for part in replica.parts
    )
    scores = ", ".join(f"{name} {points:.4g}" for name, points in sorted(replica.scores.items()))
    return f"replica {replica.index} on {where}" + f", chosen by its scores: {scores}" * bool(
        scores
    )


def print_pressure(report: Pressure) -> None:
    reasons = ", ".join(f"{label} {n:,}" for label, n in sorted(report.blocked_reasons.items()))
    troubled = [gpu for gpu in report.unavailable_gpus if gpu.HasField("reason")]
    facts = {
        "version:": report.version,
        "gpus:": f"{len(report.available_gpus):,} of {report.total_gpus:,} available",
        "available:": _gpus(report.available_gpus),
        "running:": _jobs(report.running_jobs, report.running_allocated_gpus),
        "queued:": _jobs(report.queued_jobs, report.queued_requested_gpus),
        "held:": plural(report.held_jobs, "job"),
        "blocked by:": reasons or "-",
        "reservations:": f"{report.reservations_active} active of {report.reservations_total}",
    }
    print_table((), facts.items())
    if troubled:
        print()
        by_reason = itertools.groupby(sorted(troubled, key=lambda g: g.reason), lambda g: g.reason)
        print_table(("UNAVAILABLE", "GPUS"), ((why, _gpus(list(gpus))) for why, gpus in by_reason))
    for heading, groups in (("USER", report.users), ("PROJECT", report.projects)):
        if groups:
            print()
            rows = ((g.name, g.queued, g.running, g.requested_gpus) for g in groups)
            print_table((heading, "QUEUED", "RUNNING", "REQUESTED GPUS"), rows)


def _jobs(jobs: int, gpus: int) -> str:
    return f"{plural(jobs, 'job')}, {plural(gpus, 'GPU')}"


def _gpus(gpus: Sequence[Pressure.Gpu]) -> str:
    named = " ".join(f"{gpu.node}:{gpu.index}" for gpu in gpus[: 2 * _SHOWN]) or "-"
    return named + f" and {len(gpus) - 2 * _SHOWN:,} more" * (len(gpus) > 2 * _SHOWN)


def print_history(workloads: Iterable[Workload]) -> None:
    def row(workload: Workload) -> tuple[object, ...]:
        return (
            workload.id,
            formatting.title(workload),
            workload.owner,
            workload.spec.project or "-",
            formatting.enum_field(workload, "state"),
            workload.exit_code if workload.HasField("exit_code") else "-",
            formatting.gpus_asked(workload.spec.resources),
            run_time(workload) or "-",
            formatting.timestamp(workload.finished_at),
            workload.reason,
        )

    header = (
        "ID",
        "NAME",
        "OWNER",
        "PROJECT",
        "STATE",
        "EXIT",
        "GPUS",
        "RAN",
        "FINISHED",
        "REASON",
    )
    print_table(header, map(row, workloads))


def print_usage(entries: Iterable[Usage]) -> None:
    print_table(
        ("USER", "PROJECT", "GPU-HOURS", "RECENT"),
        (
            (
                u.user,
                u.project or "-",
                *(f"{s / HOUR_SECONDS:.3f}" for s in (u.gpu_seconds, u.recent_gpu_seconds)),
            )
            for u in entries
        ),
    )


def print_reservations(reservations: Iterable[Reservation]) -> None:
    print_table(
        ("ID", "USER", "PROJECT", "START", "END", "GPUS"),
        (
            (
                *(
                    r.id,
                    r.user or "-",
                    r.project or "-",
                    formatting.timestamp(r.start),
                    formatting.timestamp(r.end),
                ),
                ", ".join(f"{len(gpus.uuids)} on {gpus.node}" for gpus in r.gpus),
            )
            for r in reservations
        ),
    )
