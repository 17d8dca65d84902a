"""The reconciler: moves our own instances through their lifecycle."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from instance_manager.common.isolate import INSTANCE, TASK, Isolate, unisolated
from instance_manager.common.timers import Timers
from instance_manager.reconciler.autoscaler.drain_deadline import evict_overdue_services, overdue_at
from instance_manager.reconciler.autoscaler.idle import idle_until
from instance_manager.reconciler.autoscaler.rules import Autoscaler, resize
from instance_manager.reconciler.autoscaler.scale_up import Forecast, ScaleUpEstimator
from instance_manager.reconciler.config import FleetConfig
from instance_manager.reconciler.drift import DriftDetector
from instance_manager.reconciler.instance_counts import InstanceCounts
from instance_manager.reconciler.launched import (
    InstanceView,
    Transition,
    UnhealthySince,
    may_write_off,
    next_transition,
    unhealthy_since,
)
from instance_manager.reconciler.observations import Observations
from instance_manager.reconciler.plan_builder import PlanBuilder, pool_state
from instance_manager.reconciler.registered import follow_node
from instance_manager.scheduler.demand import PendingDemand
from instance_manager.scheduler.scheduler import Scheduler
from instance_manager.state.follower import Follower
from instance_manager.state.instances.lifecycle import FINAL
from instance_manager.state.snapshot import (
    Snapshot,
    claims_on,
    is_frozen,
    is_unreadable,
    owed_by,
)
from instance_manager.state.tables import NODES, SCALING, SCALING_KEY, InstanceTable, version_of
from instance_manager.state.transactions import Transaction
from instance_manager.v1.instance_pb2 import Instance
from instance_manager.v1.node_pb2 import Node


class ReconcileResult(NamedTuple):
    """What one pass of the reconciler decided."""

    transactions: list[Transaction]
    # When to run another pass even if nothing changes.
    wake_at: float


class Reconciler:
    """Decides the next status of each instance, and how many machines each pool should have.

    It makes no calls and no commits itself. A pass looks only at the instances that have changed,
    whose timers are due, or that the last pass tried to change.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        new_id: Callable[[], str],
        owes_logs: Callable[[Node], bool] = lambda node: False,
    ) -> None:
        self._owes_logs = owes_logs
        self._counts = InstanceCounts()
        self._pending, self._new_id = PendingDemand(scheduler), new_id
        self._estimator = ScaleUpEstimator(self._pending)
        self._drift = DriftDetector()
        self._timers = Timers()
        self._follower = Follower()
        self._config = FleetConfig()
        # The instances that the next pass must look at, whether or not they have changed.
        self._unsettled: set[str] = set()
        self._node_names: dict[str, str] = {}  # by instance id
        self._idle: set[str] = set()
        # The leaving machines whose services have had their time to move.
        self._overdue: set[str] = set()
        self._unhealthy: dict[str, UnhealthySince] = {}
        self._watching_since = math.inf
        self._forecast: tuple[object, Forecast] = (None, Forecast())

    def plan(
        self,
        snapshot: Snapshot,
        config: FleetConfig,
        observations: Observations | None,
        now: float,
        isolate: Isolate = unisolated,
    ) -> ReconcileResult:
        """Run one pass. Without `observations`, launched machines are left as they are."""
        if is_unreadable(snapshot, SCALING, SCALING_KEY):
            observations = None
        # Timeouts count only the time in which this server was observing the providers.
        is_new_watch = observations is not None and self._watching_since == math.inf
        self._watching_since = min(self._watching_since, now) if observations else math.inf
        due = self._catch_up(snapshot, afresh=is_new_watch or config is not self._config)
        due.update(self._timers.pop_due(now))
        self._config = config
        if observations:
            due |= self._drift.look(snapshot, self._counts, observations.listings)
            due |= observations.call_results.keys()

        builder, set_aside = PlanBuilder(snapshot, config, now), set()
        self._unsettled = due  # If this pass raises, the next takes it all up again.
        for instance_id in sorted(due):
            self._idle.discard(instance_id)
            self._overdue.discard(instance_id)
            work = partial(self._reconcile_instance, builder, instance_id, observations)
            if (look_again_at := isolate(INSTANCE, instance_id, work)) is None:
                set_aside.add(instance_id)
            else:
                self._timers.set(instance_id, look_again_at)
        if observations:
            isolate(TASK, "orphans", partial(self._drift.record_orphans, builder))
        # The autoscaler needs counts that match the records, so it runs only in a pass that changes
        # no status. Such a pass comes soon, however much else keeps changing.
        if observations and not builder.has_transitions:
            isolate(TASK, "autoscaler", partial(self._autoscale, builder))
        self._unsettled = builder.touched | set_aside
        retries = (pool_state(snapshot, pool).retry_at for pool in config.pools.values())
        wake_at = min([self._timers.soonest(), *(at for at in retries if at > now)])
        return ReconcileResult(builder.transactions(), wake_at)

    def _autoscale(self, builder: PlanBuilder) -> None:
        idle, counts = self._idle - builder.touched, self._counts
        resize(Autoscaler(builder, counts, idle, lambda: self._demand(builder), self._new_id))
        if not builder.has_transitions:
            waits = partial(self._waits, builder)
            evict_overdue_services(builder, counts, self._overdue, waits, self._pending.filters)

    def counts_at(self, snapshot: Snapshot) -> InstanceCounts:
        self._unsettled = self._catch_up(snapshot, afresh=False)
        return self._counts

    def _catch_up(self, snapshot: Snapshot, afresh: bool) -> set[str]:
        # The earlier snapshot knows the instance of a node that has since gone.
        views = [view for view in (self._follower.snapshot, snapshot) if view]
        with self._follower.advance(snapshot) as changes:
            self._counts.update(snapshot, changes.instances)
            due = (
                self._unsettled | changes.instances | (set(snapshot.instances) if afresh else set())
            )
            for view in views:
                for name in changes.nodes:
                    if node := view.nodes.get(name):
                        self._node_names[node.value.instance_id] = name
                        due.add(node.value.instance_id)
            # A launched machine's node has its instance's id for a name.
            due.update(name for name in changes.claimed if name in snapshot.instances)
        return due

    def _reconcile_instance(
        self, builder: PlanBuilder, key: str, observations: Observations | None
    ) -> float:
        """Returns when to look at the instance again, even if nothing changes."""
        snapshot, record = builder.snapshot, builder.snapshot.instances.get(key)
        instance = record.value if record else None
        name = self._node_names.get(key) or (instance.node_id if instance else "") or key
        if is_unreadable(snapshot, InstanceTable(snapshot.cluster_id), key):
            return math.inf
        if is_unreadable(snapshot, NODES, name) or is_frozen(snapshot, name):
            return math.inf
        found = snapshot.nodes.get(name)
        node = found.value if found and found.value.instance_id == key else None
        if not node:
            self._node_names.pop(key, None)
            self._unhealthy.pop(key, None)

        if instance and instance.status in FINAL:
            if (expiry := _status_time(instance) + builder.config.timeouts.retention) > builder.now:
                return expiry
            builder.delete(instance)
        elif instance and instance.HasField("launch"):
            return (
                self._reconcile_launched(builder, instance, node, observations)
                if observations
                else math.inf
            )
        elif (not instance or instance.registered) and (
            after := follow_node(instance, node, builder.now)
        ):
            builder.add(
                key, builder.put(after), Transaction((), (NODES.at(name, version_of(found)),))
            )
        return math.inf

    def _reconcile_launched(
        self,
        builder: PlanBuilder,
        instance: Instance,
        node: Node | None,
        observations: Observations,
    ) -> float:
        key, call_result = instance.instance_id, observations.call_results.get(instance.instance_id)
        unhealthy = self._unhealthy.get(key, UnhealthySince())
        if node:
            unhealthy = self._unhealthy[key] = unhealthy_since(
                instance, node, unhealthy, builder.now
            )
        view = InstanceView(
            instance,
            node,
            bool(claims_on(builder.snapshot, key)),
            builder.now,
            max(_status_time(instance), self._watching_since),
            builder.config.timeouts,
            call_result if call_result and call_result.version == instance.version else None,
            self._drift.found.get(key, ""),
            self._drift.missing(instance),
            unhealthy,
            self._drift.shutdown(instance),
            bool(owed_by(builder.snapshot, key)),
            node is not None and self._owes_logs(node),
        )
        if may_write_off(view):
            builder.write_off(instance)
            return math.inf
        step = next_transition(view)
        if isinstance(step, Transition):
            builder.apply(instance, step)
            return math.inf
        if instance.status == Instance.STOPPING:
            if (until := overdue_at(builder, instance)) > builder.now:
                return min(step, until)
            self._overdue.add(key)
        if instance.status == Instance.RUNNING:
            if (until := idle_until(builder, instance)) > builder.now:
                return min(step, until)
            self._idle.add(key)
        return step

    def _waits(self, builder: PlanBuilder, workload_id: str) -> bool:
        return workload_id in self._pending.update(builder.snapshot, builder.now)

    def _demand(self, builder: PlanBuilder) -> Forecast:
        snapshot, config, now = builder.snapshot, builder.config, builder.now
        if not config.pools or not self._pending.update(snapshot, now):
            return Forecast()
        backing_off = [now < pool_state(snapshot, pool).retry_at for pool in config.pools.values()]
        # The end of a workload's back-off changes no record, so a forecast lasts a second at most.
        basis = (snapshot.version, id(config), backing_off, int(now))
        if basis != self._forecast[0]:
            self._forecast = basis, self._estimator.forecast(snapshot, self._counts, config, now)
        return self._forecast[1]


def _status_time(instance: Instance) -> float:
    return instance.status_history[-1].timestamp_ns / 1e9 if instance.status_history else 0.0
