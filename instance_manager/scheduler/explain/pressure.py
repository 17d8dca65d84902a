"""The queue-pressure report, with gflow's fields and counting rules."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Final, NamedTuple

from instance_manager.common.gpu_state import GpuState
from instance_manager.common.nodes import gpu_trouble
from instance_manager.scheduler.queue.policy import QuotaScope, scopes_of
from instance_manager.scheduler.queue.usage import CycleUsage
from instance_manager.scheduler.queue.waits import Wait
from instance_manager.state.gpus import reserved_gpus, states_on
from instance_manager.state.snapshot import Snapshot, reservations_of
from instance_manager.state.specs import minimum_replicas, replica_milli_of
from instance_manager.state.workload_index import WorkloadIndex
from instance_manager.state.workload_lifecycle import FINAL_STATES
from instance_manager.v1.node_pb2 import Gpu, Node
from instance_manager.v1.queue_service_pb2 import Pressure
from instance_manager.v1.workload_pb2 import Part, Workload

_TOP: Final = 10
_MOST: Final = 2**32 - 1
_IN_QUEUE: Final = ("Resources", "Quota")
# gflow has no labels for these. "Cleaning" and "JobArrayTaskLimit" are Slurm's.
_ARRAY_LIMIT: Final = "JobArrayTaskLimit"
_DELAY_LABELS: Final[Mapping[Wait | None, str]] = {
    Wait.RESTART_BACKOFF: "RestartBackoff",
    Wait.STOPPING: "Cleaning",
}


class _Kind(NamedTuple):
    """All that the report needs of a workload. Those that are alike are only counted."""

    scopes: tuple[QuotaScope, ...]
    is_running: bool
    gpus: int  # held if it is running, else asked for
    is_held: bool = False
    start_at: float = 0
    has_dependencies: bool = False
    least_gpu_milli: int = 0
    has_run: bool = False


def _kind_of(workload: Workload) -> _Kind | None:
    spec, scopes = workload.spec, scopes_of(workload)
    if workload.state in FINAL_STATES or workload.state == Workload.IDLE:
        return None
    if workload.state not in (Workload.QUEUED, Workload.HELD):
        parts = (p for r in workload.replicas[:] for p in r.parts[:] if p.state != Part.ENDED)
        return _Kind(scopes, True, sum(len(part.claim.gpus) for part in parts))
    return _Kind(
        scopes,
        False,
        spec.resources.gpus * spec.nodes * spec.replicas,
        workload.held,
        spec.start_at,
        workload.awaits_dependencies,
        replica_milli_of(spec) * minimum_replicas(spec),
        bool(workload.ended or workload.replicas),
    )


class PressureGauge:
    """Makes the report of `gim pressure`, keeping counts so that a long queue is cheap."""

    def __init__(self) -> None:
        self._kinds = WorkloadIndex(_kind_of)

    def follow(self, snapshot: Snapshot) -> None:
        self._kinds.at(snapshot)

    def report(
        self, snapshot: Snapshot, usage: CycleUsage, now: float, delayed: Mapping[str, Wait]
    ) -> Pressure:
        """`delayed` is the scheduler's index of what waits outside its queue."""
        totals: Counter[str] = Counter()
        reasons: Counter[str] = Counter()
        # By array: how many members have been counted as the next that its limit lets start.
        turns: Counter[QuotaScope] = Counter()
        groups: defaultdict[QuotaScope, Counter[str]] = defaultdict(Counter)
        for kind, ids in self._kinds.at(snapshot).items():
            count = len(ids)
            if kind.is_running:
                own = {"running": count}
                totals.update(running_jobs=count, running_allocated_gpus=count * kind.gpus)
            else:
                own = {"queued": count, "requested_gpus": count * kind.gpus}
                label = _label(kind, usage, now)
                labels = Counter({label: count})
                if kind.has_run:
                    labels = Counter(_DELAY_LABELS.get(delayed.get(key), label) for key in ids)
                if label in _IN_QUEUE and (array := kind.scopes[-1]).limit:
                    allowed = min(labels[label], int(usage.jobs_left(array)) - turns[array])
                    turns[array] += allowed
                    labels[_ARRAY_LIMIT], labels[label] = labels[label] - allowed, allowed
                reasons += labels
                totals["held_jobs" if kind.is_held else "queued_jobs"] += count
                totals["queued_requested_gpus"] += count * kind.gpus * (not kind.is_held)
            for scope in kind.scopes:
                groups[scope].update(own)
        report = Pressure(generated_at=int(now), version=snapshot.version, blocked_reasons=reasons)
        for field, total in totals.items():
            setattr(report, field, min(total, _MOST))
        report.users.extend(_top((a.name, c) for a, c in groups.items() if a.kind == "user"))
        report.projects.extend(_top((a.name, c) for a, c in groups.items() if a.kind == "project"))
        _add_gpus(report, snapshot, now)
        return report


def _label(kind: _Kind, usage: CycleUsage, now: float) -> str:
    over = {a.kind for a in kind.scopes if not usage.allowance(a, kind.least_gpu_milli, False)}
    labels = (
        (kind.is_held, "JobHeldUser"),
        (kind.start_at > now, "BeginTime"),
        (kind.has_dependencies, "Dependency"),
        ("array" in over, _ARRAY_LIMIT),
        (over, "Quota"),
    )
    return next((label for applies, label in labels if applies), "Resources")


def _top(groups: Iterable[tuple[str, Counter[str]]]) -> list[Pressure.Group]:
    rows = (
        (-min(counts["requested_gpus"], _MOST), -counts["queued"], name, counts["running"])
        for name, counts in groups
    )
    return [
        Pressure.Group(name=name, queued=-queued, running=running, requested_gpus=-gpus)
        for gpus, queued, name, running in heapq.nsmallest(_TOP, rows)
    ]


def _add_gpus(report: Pressure, snapshot: Snapshot, now: float) -> None:
    live = [record.value for record in reservations_of(snapshot).values() if record.value.end > now]
    active = [reservation for reservation in live if reservation.start <= now]
    report.reservations_total, report.reservations_active = len(live), len(active)
    reserved = reserved_gpus(snapshot, now)
    for name in sorted(snapshot.nodes):
        node, ids = snapshot.nodes[name].value, reserved.get(name, {})
        for gpu, states in sorted(states_on(snapshot, node, ids), key=lambda each: each[0].index):
            if states[0] is GpuState.CLAIMED:
                report.unavailable_gpus.add(node=name, index=gpu.index)
            elif reason := _gflow_reason(node, gpu, states, ids):
                report.unavailable_gpus.add(node=name, index=gpu.index, reason=reason)
            else:
                report.available_gpus.add(node=name, index=gpu.index)
    report.total_gpus = len(report.available_gpus) + len(report.unavailable_gpus)


def _gflow_reason(node: Node, gpu: Gpu, states: list[GpuState], ids: Mapping[str, str]) -> str:
    """Why the GPU is unavailable, in gflow's words and order. A shared GPU counts as available."""
    if GpuState.CLOSED in states:
        return "node_cordoned" if node.state == Node.READY and node.cordoned else "node_not_ready"
    if GpuState.RESERVED in states:
        return f"reserved({ids[gpu.uuid]})"
    if GpuState.QUARANTINED in states or GpuState.UNAVAILABLE in states:
        trouble = gpu_trouble(node, gpu)
        return "nvml_query_failed" if trouble == node.inventory.probe_error else trouble
    if states[0] is GpuState.FOREIGN:
        return f"unmanaged(pid={','.join(map(str, sorted(gpu.foreign_pids)))})"
    return ""
