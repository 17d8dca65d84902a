"""The control loop's stage that samples services' load, and stores the counts that result."""

from functools import partial
from typing import Final

from instance_manager.common.clock import Clock
from instance_manager.common.isolate import WORKLOAD, Isolate
from instance_manager.controller.autoscaling.counts import set_count
from instance_manager.controller.autoscaling.rule import (
    History,
    NewCount,
    decide,
    growth_limit,
    observe,
)
from instance_manager.controller.gateways import DROP_SECONDS, Gateways
from instance_manager.state.events import SYSTEM, event
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.tables import Record, copy_of
from instance_manager.state.transactions import Transaction, merged
from instance_manager.state.workload_index import WorkloadIndex
from instance_manager.state.workload_lifecycle import HEALTHY_SECONDS, is_active, save
from instance_manager.v1.workload_pb2 import Replica, Workload

# A failed replica that has not been tried again by now was scaled away. Back-off is shorter.
_FAILURE_MATTERS_SECONDS: Final = 120.0
_EVENT_SECONDS: Final = 60.0


def _is_awake(workload: Workload) -> bool | None:
    """None for all but the live services that autoscale."""
    if not workload.spec.HasField("autoscale") or workload.HasField("outcome"):
        return None
    return workload.spec.replicas > 0


class ServiceAutoscaler:
    """Keeps each autoscaled service's recent load in memory, and applies the rule to it.

    A new leader starts with no history, and so lowers no count until it has some.
    """

    def __init__(self, clock: Clock, gateways: Gateways) -> None:
        self._clock, self._gateways = clock, gateways
        self._index = WorkloadIndex(_is_awake, only_special=True)
        self._histories: dict[str, History] = {}
        # By id: the time of the last change of count that we made or have seen.
        self._changed_at: dict[str, float] = {}
        # The ids of the autoscaled services at the last sweep. Safe to read from any thread.
        self.services: frozenset[str] = frozenset()

    def transactions(
        self, snapshot: Snapshot, now: float, isolate: Isolate, is_sweep: bool
    ) -> list[Transaction]:
        """Load is sampled at each sweep, but a request wakes a service in any pass."""
        is_reporting = self._gateways.is_reporting()
        if not (is_sweep or is_reporting):
            return []
        groups = self._index.at(snapshot)
        if is_sweep:
            self.services = frozenset().union(*groups.values())
            for key in self._histories.keys() - (self.services if is_reporting else set()):
                del self._histories[key]
                self._changed_at.pop(key, None)
        if not is_reporting:
            return []
        due = [key for key in groups.get(False, ()) if self._gateways.load(key).waiting]
        due += groups.get(True, ()) if is_sweep else ()
        made = (
            isolate(WORKLOAD, key, partial(self._scale, snapshot.workloads[key], now))
            for key in sorted(due)
        )
        return list(filter(None, made))

    def _scale(self, record: Record[Workload], now: float) -> Transaction | None:
        service, at = record.value, self._clock.monotonic()
        load = self._gateways.load(service.id)
        requests = load.mean_in_flight + max(load.mean_waiting, load.waiting)
        self._histories[service.id] = history = observe(
            self._history_of(service, at),
            at,
            requests,
            service.spec.autoscale.target,
            _limit(service, now),
        )
        if not (change := decide(service.spec, history, at)):
            return None
        self._changed_at[service.id] = now
        return _stored(record, change, now)

    def _history_of(self, service: Workload, at: float) -> History:
        history = self._histories.get(service.id)
        # After a gap, it was at zero or this server was frozen.
        if not history or at - history.samples[-1].at >= DROP_SECONDS:
            history = History(known_since=at)
        # A count that a caller has set stands for as long as one that rests on partial knowledge.
        changed_at = service.last_scaling.at
        if changed_at > self._changed_at.get(service.id, 0) or self._gateways.silent_count():
            history = history._replace(known_since=at)
        self._changed_at[service.id] = changed_at
        last = max(history.last_request_at, self._gateways.last_request_at(service.id))
        return history._replace(last_request_at=last)


def _limit(service: Workload, now: float) -> int:
    """The most replicas that load may ask for. While replicas fail, only those that have stayed
    ready count, and for less, so that a crash loop takes no more GPUs and launches no machines."""
    active = list(filter(is_active, service.replicas))
    healthy = {r.index for r in active if r.ready_at and now - r.ready_at >= HEALTHY_SECONDS}
    on_trial = {replica.index for replica in active} - healthy
    latest = max(service.ended, key=lambda replica: replica.exit.at, default=None)
    is_failing = any(
        now - last.exit.at < _FAILURE_MATTERS_SECONDS
        or last.index in on_trial
        or (not healthy and last == latest)
        for last in service.ended
        if last.stop_cause == Replica.FAILURE and last.index not in healthy
    )
    if is_failing:
        return max(1, 2 * len(healthy))
    return growth_limit(service.ready_replicas, service.spec.replicas)


def _stored(record: Record[Workload], change: NewCount, now: float) -> Transaction:
    service, count = record.value, record.value.spec.replicas
    set_count(draft := copy_of(service), change.replicas, change.reason, now)
    saved = save(record, draft, now)
    # Of the steps of a quick ramp, only those that pass a power of two make events.
    is_small = count.bit_length() == change.replicas.bit_length()
    if is_small and now - service.last_scaling.at < _EVENT_SECONDS:
        return saved
    action = f"scaled from {count} to {change.replicas}"
    return merged([saved, event(now, SYSTEM, "workload", service.id, action, change.reason)])
