"""From the scheduler's plan to steps. Attempts get their ids here."""

import math
from collections import defaultdict

from instance_manager.controller.cluster import random_id
from instance_manager.scheduler.plan import Decision, Plan
from instance_manager.state.bookings import claim_of
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.steps import Step, bump_guard, merged
from instance_manager.state.tables import copy_of
from instance_manager.state.workload_lifecycle import latest_attempts, save, stop
from instance_manager.v1.workload_pb2 import Workload


def plan_steps(snapshot: Snapshot, plan: Plan, now: float) -> list[Step]:
    # Steps that share a guard all write the same value to it, so any of them may be dropped.
    newcomers: defaultdict[str, set[str]] = defaultdict(set)
    for decision in plan.decisions:
        for node in _nodes(decision):
            newcomers[node].add(decision.workload_id)
    guards = {node: bump_guard(snapshot, node, ids) for node, ids in newcomers.items()}
    steps = []
    for decision in plan.decisions:
        record = snapshot.workloads[decision.workload_id]
        saved = save(record, _carried_out(decision, record.value, now), now)
        steps.append(merged([saved, *(guards[node] for node in _nodes(decision))]))
    return steps


def _nodes(decision: Decision) -> dict[str, None]:
    return dict.fromkeys(part.node for placement in decision.place for part in placement.parts)


def _carried_out(decision: Decision, workload: Workload, now: float) -> Workload:
    draft, causes = copy_of(workload), dict(decision.stop)
    for replica in draft.replicas:
        if cause := causes.get(replica.attempt_id):
            stop(replica, cause)
    latest = latest_attempts(workload)
    for placement in decision.place:
        replica = draft.replicas.add(
            index=placement.replica_index,
            attempt_id=random_id(),
            revision=draft.revision,
            placed_at=now,
            gpu_layers=placement.gpu_layers,
        )
        if last := latest.get(replica.index):
            # Attempts are told apart by this time, so it must rise even if the clock does not.
            replica.placed_at = max(now, math.nextafter(last.placed_at, math.inf))
            replica.failures = last.failures if last.revision == draft.revision else 0
        for node, cpu_milli, memory_bytes, gpus in placement.parts:
            replica.parts.add(node=node, claim=claim_of(cpu_milli, memory_bytes, gpus))
    return draft
