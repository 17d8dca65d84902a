"""What each owner's running work holds and uses, for Prometheus."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Final

from prometheus_client.core import GaugeMetricFamily

from instance_manager.controller.readings.recent import RecentReadings
from instance_manager.controller.readings.series import Point
from instance_manager.state.snapshot import Snapshot, claims_on

MAX_OWNERS: Final = 50
# No token's name has a bracket in it.
_OTHERS: Final = "(others)"
_UNKNOWN: Final = Point(0)
_HELP: Final = {
    "gpus": "GPUs that running work holds, those of them that are measured, and those in use.",
    "cpus": "The same for CPUs.",
    "memory_bytes": "The same for RAM.",
}

# By the gauge's name and its `state`.
_Totals = defaultdict[tuple[str, str], float]


def reading_gauges(snapshot: Snapshot, readings: RecentReadings) -> Iterator[GaugeMetricFamily]:
    """The owners who hold the most GPUs have series of their own, and the rest share one."""
    totals = _totals_by_owner(snapshot, readings)
    ranked = sorted(totals, key=lambda owner: (-totals[owner].get(("gpus", "held"), 0), owner))
    for owner in ranked[MAX_OWNERS:]:
        for key, value in totals.pop(owner).items():
            totals[_OTHERS][key] += value
    families = {
        name: GaugeMetricFamily(f"gim_owner_{name}", help, labels=["owner", "state"])
        for name, help in _HELP.items()
    }
    for owner, total in sorted(totals.items()):
        for (name, state), value in sorted(total.items()):
            families[name].add_metric((owner, state), value)
    yield from families.values()


def _totals_by_owner(snapshot: Snapshot, readings: RecentReadings) -> defaultdict[str, _Totals]:
    totals = defaultdict[str, _Totals](lambda: defaultdict(float))
    for node, record in snapshot.nodes.items():
        claims = claims_on(snapshot, node)
        has_shares = any(size for claim in claims for _, size in claim.gpus)
        sizes = {g.uuid: g.memory_bytes for g in record.value.inventory.gpus} if has_shares else {}
        for claim in claims:
            workload = snapshot.workloads[claim.workload_id].value
            total, use = totals[workload.owner], readings.current(node, claim.attempt_id)
            latest, amounts = use.latest if use else _UNKNOWN, claim.amounts
            if claim.gpus:
                gpus = sum(size / (sizes.get(u) or size) if size else 1 for u, size in claim.gpus)
                _add(total, "gpus", gpus, gpus * latest.gpu_percent / 100)
                if workload.gpus_idle_since:
                    total["gpus", "idle"] += gpus
            _add(total, "cpus", amounts.cpu_milli / 1000, latest.cpu_milli / 1000)
            _add(total, "memory_bytes", amounts.memory_bytes, latest.memory_bytes)
    return totals


def _add(total: _Totals, name: str, held: float, used: float) -> None:
    total[name, "held"] += held
    if not math.isnan(used):
        total[name, "measured"] += held
        total[name, "used"] += used
