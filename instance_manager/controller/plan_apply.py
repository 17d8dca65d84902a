"""Turning the scheduler's plan into transactions. Attempts get their ids here."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Final

from instance_manager.common.isolate import WORKLOAD, Isolate, unisolated
from instance_manager.common.units import plural
from instance_manager.common.workloads.attempts import run_seconds
from instance_manager.controller.cluster import random_ids
from instance_manager.scheduler.plan import Decision, Plan, Stop, add_replica
from instance_manager.state.events import SYSTEM, event
from instance_manager.state.ledger.charges import gpu_models_of, name_models
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.tables import copy_of
from instance_manager.state.transactions import Transaction, bump_guard, merged
from instance_manager.state.workload_lifecycle import (
    latest_attempts,
    latest_attempts_at,
    save,
    stop,
)
from instance_manager.v1.workload_pb2 import Replica

_CAUSES: Final = {
    Replica.SCALED_DOWN: "scaled down",
    Replica.REPLACED: "replaced",
    Replica.NODE_LOST: "its node is lost",
    Replica.EVICTED: "its node's drain reached the deadline",
}


def plan_transactions(
    snapshot: Snapshot, plan: Plan, now: float, isolate: Isolate = unisolated
) -> list[Transaction]:
    # Transactions that share a guard all write the same value to it, so any may be dropped.
    newcomers: defaultdict[str, set[str]] = defaultdict(set)
    nodes = [_nodes(decision) for decision in plan.decisions]
    for decision, own in zip(plan.decisions, nodes, strict=True):
        for node in own:
            newcomers[node].add(decision.workload_id)
    names = {*newcomers, *(quota for decision in plan.decisions for quota in decision.quotas)}
    models = {
        name: gpu_models_of(found.value)
        for name in newcomers
        if (found := snapshot.nodes.get(name))
    }
    guards = {name: bump_guard(snapshot, name, newcomers[name]) for name in names}
    ids = iter(random_ids(sum(len(decision.place) for decision in plan.decisions)))

    def transaction(decision: Decision, own: dict[str, None]) -> Transaction:
        parts = [_saved(snapshot, decision, now, models, ids)]
        parts += map(guards.__getitem__, (*own, *decision.quotas))
        if decision.stop or decision.preempt:
            parts += (_saved(snapshot, each, now, models, ids) for each in _for_victims(decision))
            parts += _events(decision, now)
        return merged(parts)

    made = (
        isolate(WORKLOAD, decision.workload_id, partial(transaction, decision, own))
        for decision, own in zip(plan.decisions, nodes, strict=True)
    )
    return list(filter(None, made))


def _events(decision: Decision, now: float) -> list[Transaction]:
    stops = [(decision.workload_id, _CAUSES[cause]) for _, cause in decision.stop]
    stops += [(victim, f"preempted by {decision.workload_id}") for victim, _ in decision.preempt]
    return [
        event(now, SYSTEM, "workload", key, f"{plural(count, 'replica')} stopped", why)
        for (key, why), count in Counter(stops).items()
    ]


def _nodes(decision: Decision) -> dict[str, None]:
    return {part.node: None for placement in decision.place for part in placement.parts}


def _for_victims(decision: Decision) -> list[Decision]:
    stops: defaultdict[str, list[Stop]] = defaultdict(list)
    for workload_id, attempt_id in decision.preempt:
        stops[workload_id].append((attempt_id, Replica.PREEMPTED))
    return [Decision(workload_id, stop=tuple(each)) for workload_id, each in stops.items()]


def _saved(
    snapshot: Snapshot,
    decision: Decision,
    now: float,
    models: Mapping[str, Mapping[str, str]],
    ids: Iterator[str],
) -> Transaction:
    """`models` has those of the GPUs, by node and UUID. `ids` are for new attempts."""
    record = snapshot.workloads[decision.workload_id]
    draft = copy_of(record.value)
    if decision.stop:
        causes = dict(decision.stop)
        for replica in draft.replicas:
            if cause := causes.get(replica.attempt_id):
                stop(replica, cause)
                if cause == Replica.NODE_LOST:
                    replica.lost_at = now
    if decision.promised_nodes or (decision.place and draft.promised_nodes):
        draft.promised_nodes[:] = decision.promised_nodes
        draft.victims.clear()
        draft.victims.update({attempt_id: victim for victim, attempt_id in decision.preempt})
    replicas = draft.replicas
    latest = latest_attempts(record.value) if replicas or draft.ended else {}
    revision = draft.revision if decision.revision is None else decision.revision
    # In an unfinished roll-out, attempts of two revisions may take turns at one index.
    own = latest_attempts_at(record.value, revision) if draft.earlier_specs else latest
    for placement in decision.place:
        replica = add_replica(replicas, placement)
        replica.attempt_id, replica.revision, replica.placed_at = next(ids), revision, now
        for part in replica.parts[:]:
            name_models(part, models.get(part.node, {}))
        if last := latest.get(replica.index):
            # Attempts are told apart by this time, so it must rise even if the clock does not.
            replica.placed_at = max(now, math.nextafter(last.placed_at, math.inf))
            same = own.get(replica.index, last)
            replica.failures = same.failures if same.revision == revision else 0
            replica.restarts = last.restarts + 1
            replica.earlier_run_seconds = last.earlier_run_seconds + run_seconds(last, now)
    return save(record, draft, now)
