"""The control loop."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Final

from gim_storage import OutcomeUnknown, Storage, StorageError, StoreUnavailable
from instance_manager.common.clock import Clock
from instance_manager.common.errors import GimError
from instance_manager.common.isolate import INSTANCE, NODE, TASK, WORKLOAD, Isolate
from instance_manager.common.pacing import CpuPacer
from instance_manager.controller.agents.collecting import CollectDeadlines
from instance_manager.controller.agents.heartbeats import HeartbeatMonitor
from instance_manager.controller.agents.image_pins import ImagePins
from instance_manager.controller.agents.inbox import ReportInbox
from instance_manager.controller.agents.registration import Join, join_all
from instance_manager.controller.agents.reports import report_transactions
from instance_manager.controller.autoscaling.stage import ServiceAutoscaler
from instance_manager.controller.cluster import Cluster, random_id
from instance_manager.controller.commands.nodes import NodeCommands
from instance_manager.controller.commands.workloads import WorkloadCommands
from instance_manager.controller.dependencies import Dependencies
from instance_manager.controller.gateways import Gateways
from instance_manager.controller.housekeeping import Housekeeping
from instance_manager.controller.lease_expiry import LeaseExpiry
from instance_manager.controller.plan_apply import plan_transactions
from instance_manager.controller.provisioner import Provisioner
from instance_manager.controller.readings.idle import IdleFlags
from instance_manager.controller.readings.recent import RecentReadings
from instance_manager.controller.service_timers import ServiceTimers
from instance_manager.controller.set_aside import Item, SetAside
from instance_manager.reconciler.autoscaler.scale_up import launchable_nodes
from instance_manager.reconciler.config import FleetConfig
from instance_manager.reconciler.reconciler import Reconciler
from instance_manager.scheduler.cycle.budget import PassSize
from instance_manager.scheduler.placement.strategies import STRATEGIES
from instance_manager.scheduler.scheduler import (
    Scheduler,
    failures_of,
    filters_of,
    limit_plans,
    plugin_problems_of,
    set_launchable,
    set_policy,
    skip_workloads,
)
from instance_manager.state.events import SYSTEM, event
from instance_manager.state.node_transactions import save_node
from instance_manager.state.restore_pause import is_paused
from instance_manager.state.snapshot import Snapshot, follows
from instance_manager.state.tables import NODES, WORKLOADS, InstanceTable
from instance_manager.state.transactions import Transaction, commit_transactions, merged
from instance_manager.state.usage import settle_charges
from instance_manager.v1.agent_pb2 import Report
from instance_manager.v1.node_pb2 import Inventory, Node

log = logging.getLogger(__name__)

NOT_READY_AFTER_SECONDS: Final = 20.0
LOST_AFTER_SECONDS: Final = 120.0
_SWEEP_SECONDS: Final = 1.0
# A server's `pass_size`. So many starts cost about 0.2 s, for which others' work has to wait.
PASS_SIZE: Final = 500

_SCHEDULING: Final = "scheduling"
_REPORTS: Final = "applying reports"
# If either of these fails as a whole, no work starts or ends, and the loop makes no progress.
_ESSENTIAL: Final = frozenset({Item(_SCHEDULING), Item(_REPORTS)})

# One activity of a pass. It decides from a snapshot and the time, and commits nothing.
_Decide = Callable[[Snapshot, float, Isolate], Sequence[Transaction]]


class ControlLoop:
    """Takes in what agents say, schedules, and reconciles instances. It knows nothing of gRPC.

    `run_once` and `run` belong to one thread; everything else is safe from any.
    """

    def __init__(
        self,
        storage: Storage,
        scheduler: Scheduler | None = None,
        clock: Clock = time,
        not_ready_after: float = NOT_READY_AFTER_SECONDS,
        lost_after: float = LOST_AFTER_SECONDS,
        pass_size: int | None = None,
    ) -> None:
        """With `pass_size`, a pass places about so many parts, and applies reports to at most so
        many workloads, while several owners submit work. Without it, a pass does everything."""
        self.cluster = Cluster(storage, clock)
        self.workloads = WorkloadCommands(self.cluster, STRATEGIES)
        self.fleet = NodeCommands(self.cluster)
        self.leases = LeaseExpiry(clock)
        self.gateways = Gateways(clock, self.wake)
        self.autoscaler = ServiceAutoscaler(clock, self.gateways)
        self.readings = RecentReadings(clock)
        self._idle_flags = IdleFlags(clock, self.readings)
        self._clock = clock
        self._scheduler = scheduler or Scheduler()
        self.filters = filters_of(self._scheduler)
        self._pass_size = PassSize(pass_size)
        limit_plans(self._scheduler, self._pass_size)
        self._reconciler = Reconciler(self._scheduler, random_id, self._may_owe_logs)
        self._config = FleetConfig()
        # Without one, no provider is called.
        self.provisioner: Provisioner | None = None
        self._may_provision = False
        self._heartbeats = HeartbeatMonitor(clock.monotonic(), not_ready_after, lost_after)
        self._sweep_seconds = min(_SWEEP_SECONDS, not_ready_after / 4)
        self._dependencies = Dependencies(storage)
        self._collect_deadlines = CollectDeadlines()
        self._service_timers = ServiceTimers(self.gateways)
        self._began_at = clock.time()
        self._housekeeping = Housekeeping(self.cluster)
        self.set_aside = SetAside(clock)
        # It rises for as long as the loop does its job, or is kept from that only by the store.
        self.progress = 0
        self._next_sweep = -math.inf
        self._is_sweep = self._has_more_to_delete = False
        stages: dict[str, _Decide] = {
            "housekeeping": self._keep_house,  # first, as only deleting helps a store that is full
            "checking heartbeats": self._check_heartbeats,
            "checking gateways": self._check_gateways,
            "expiring leases": self._expire_leases,
            _REPORTS: self._take_reports,
            "waiting for kept files": self._check_owed_files,
            "flagging idle GPUs": self._flag_idle,
            "charging usage": self._charge,
            "resolving dependencies": self._dependencies.transactions,
            "autoscaling services": self._autoscale,
            _SCHEDULING: self._schedule,
            "draining replicas": self._time_services,
            "reconciling": self._reconcile,
            "calling providers": self._call_providers,
        }
        self._stages = [(name, self.set_aside.during(name), call) for name, call in stages.items()]
        self._wake_at = math.inf
        self._checked: Snapshot | None = None
        self._woken = threading.Event()
        self._problems: dict[str, frozenset[str]] = {}
        self._inbox = ReportInbox()
        self._joins_in_doubt: set[str] = set()

    def only_schedule(self) -> None:
        """For the simulator: leave out every stage but scheduling."""
        self._stages = [stage for stage in self._stages if stage[0] == _SCHEDULING]

    def wake(self) -> None:
        self._woken.set()

    @property
    def config(self) -> FleetConfig:
        return self.provisioner.clouds.inform(self._config) if self.provisioner else self._config

    def configure(self, config: FleetConfig) -> None:
        self._config, self.workloads.policy = config, config.queue
        set_policy(self._scheduler, config.queue)
        set_launchable(self._scheduler, lambda snapshot: launchable_nodes(self.config, snapshot))
        self.wake()

    def join(self, name: str, key: str, inventory: Inventory) -> None:
        if refusal := self.join_all([Join(name, key, inventory)])[0]:
            raise refusal

    def join_all(self, joins: Sequence[Join]) -> list[GimError | None]:
        try:
            refusals = join_all(self.cluster, joins, self._joins_in_doubt)
        except OutcomeUnknown:
            self._joins_in_doubt.update(join.name for join in joins)
            raise
        for join, refusal in zip(joins, refusals, strict=True):
            if not refusal:
                self._joins_in_doubt.discard(join.name)
                self.heard(join.name)
        return refusals

    def heartbeat_seconds(self, snapshot: Snapshot) -> float:
        return self._heartbeats.heartbeat_seconds(len(snapshot.nodes))

    def heard(self, name: str) -> None:
        self._heartbeats.heard(name, self._clock.monotonic())

    def hung_up(self, name: str) -> None:
        self._heartbeats.hung_up(name)
        self._next_sweep = -math.inf
        self.wake()

    def report(self, name: str, report: Report) -> None:
        self._inbox.put(name, report)
        self.wake()

    def run(
        self, stop: threading.Event, timed: Callable[[], AbstractContextManager[object]]
    ) -> None:
        """Until `stop` is set and `wake` is called. Changes wake it; the sweep is the backstop."""
        # Much of a pass's cost is fixed, so a steady stream of events is taken in batches.
        pacer = CpuPacer(share=0.05, burst_seconds=0.05, longest_interval=0.03)
        while not stop.wait(pacer.pause()):
            self._woken.clear()
            try:
                with pacer.turn(), timed():
                    busy = self.run_once()
                self._note("pass", ())
            except Exception as error:
                busy, self._wake_at = False, math.inf
                self.progress += isinstance(error, StorageError)
                # The election loop reports an outage, and the end of a term.
                if not isinstance(error, StoreUnavailable):
                    self._note("pass", [str(error)], exc_info=not isinstance(error, StorageError))
            if not busy:
                self._woken.wait(min(self._sweep_seconds, self._wake_at - self._clock.time()))

    def run_once(self) -> bool:
        """One pass. Returns whether anything changed during it, so that there may be more to do.

        An error sets aside the item that caused it, or failing that its whole activity. Only the
        store's own errors are raised.
        """
        snapshot, busy, began = self._snapshot(), False, self._clock.monotonic()
        back_offs = self.set_aside.count
        self._is_sweep, self._wake_at = began >= self._next_sweep, math.inf
        if self._is_sweep:
            self._next_sweep = began + self._sweep_seconds
        for activity, isolate, decide in self._stages:
            work = partial(decide, snapshot, self._clock.time(), isolate)
            if transactions := isolate(TASK, "", work):
                refused = partial(self._set_aside_writer, activity)
                commit_transactions(self.cluster.storage, snapshot, transactions, refused)
                # A conflict that no other writer has caused would only repeat itself.
                before, snapshot = snapshot, self._snapshot()
                busy = busy or snapshot.version != before.version
        if self.set_aside:
            self.set_aside.drop_recovered(began)
        self.progress += not self.set_aside or _ESSENTIAL.isdisjoint(self.set_aside.reasons())
        # The plan gave room to an item that has just failed. The next pass gives it to others.
        return busy or self.set_aside.count != back_offs or self._dependencies.is_behind

    def _set_aside_writer(self, activity: str, refused: Transaction, error: Exception) -> None:
        """A transaction's first condition is on the record that it is about."""
        instances = InstanceTable(self.cluster.id)
        kinds = {WORKLOADS.name: WORKLOAD, NODES.name: NODE, instances.name: INSTANCE}
        about = (
            Item(activity, kinds[c.table], c.key)
            for c in refused.conditions[:1]
            if c.table in kinds
        )
        self.set_aside.add(next(about, Item(activity)), error)

    def _snapshot(self) -> Snapshot:
        snapshot = self.cluster.snapshots.get()
        if not follows(self._checked, snapshot):
            self._may_provision = False
            self.cluster.check_identity()
        self._checked = snapshot
        return snapshot

    def _check_heartbeats(
        self, snapshot: Snapshot, now: float, isolate: Isolate
    ) -> list[Transaction]:
        if not self._is_sweep:
            return []
        nodes = self._heartbeats.state_changes(snapshot, monotonic := self._clock.monotonic())
        for node in nodes:
            self._heartbeats.note_silence(node, now - monotonic)
        changes = (isolate(NODE, n.name, partial(_state_change, snapshot, n, now)) for n in nodes)
        return list(filter(None, changes))

    def _check_gateways(self, snapshot: Snapshot, now: float, _: Isolate) -> list[Transaction]:
        return self.gateways.sweep(snapshot) if self._is_sweep else []

    def _expire_leases(self, snapshot: Snapshot, now: float, isolate: Isolate) -> list[Transaction]:
        self.leases.follow(snapshot)
        return self.leases.expiries(snapshot, isolate) if self._is_sweep else []

    def _keep_house(self, snapshot: Snapshot, now: float, _: Isolate) -> list[Transaction]:
        """While it finds anything to delete, it gets a round in every pass."""
        if not self._is_sweep and not self._has_more_to_delete:
            return []
        keep = self.workloads.policy.keep_finished
        keep_failures = self._dependencies.needs_failures(snapshot)
        if keep_failures and self._dependencies.needs_successes(snapshot):
            keep = now  # Nothing is that old.
        old = self._housekeeping.transactions(snapshot, now, keep, keep_failures)
        self._has_more_to_delete = bool(old)
        return old

    def _charge(self, snapshot: Snapshot, now: float, _: Isolate) -> list[Transaction]:
        half_life = self.workloads.policy.usage_half_life
        return settle_charges(snapshot, now, half_life, not self._is_sweep)

    def _take_reports(self, snapshot: Snapshot, now: float, isolate: Isolate) -> list[Transaction]:
        if self._is_sweep:
            self._inbox.forget_removed_nodes(snapshot)
        if not (reports := self._inbox.pending()):
            return []
        transactions, with_news = report_transactions(
            snapshot,
            reports,
            now,
            isolate,
            self._pass_size.current,
            ImagePins(self.cluster.storage),
            self._config.timeouts.collect,
            self._inbox.applied_versions,
        )
        self._inbox.drop_spent({n: r for n, r in reports.items() if n not in with_news}, snapshot)
        return transactions

    def _check_owed_files(
        self, snapshot: Snapshot, now: float, isolate: Isolate
    ) -> list[Transaction]:
        if not self._is_sweep:
            return []
        wait = self._config.timeouts.collect
        return self._collect_deadlines.transactions(snapshot, now, wait, isolate)

    def _flag_idle(self, snapshot: Snapshot, now: float, isolate: Isolate) -> list[Transaction]:
        if not self._is_sweep:
            return []
        idle_after = self.workloads.policy.flag_idle_after
        self.readings.follow(snapshot, self.heartbeat_seconds(snapshot), idle_after)
        return self._idle_flags.transactions(snapshot, now, idle_after, isolate)

    def _may_owe_logs(self, node: Node) -> bool:
        """What a node told an earlier leader is not known."""
        return self._inbox.owes_logs.get(node.name, node.joined_at < self._began_at)

    def _autoscale(self, snapshot: Snapshot, now: float, isolate: Isolate) -> list[Transaction]:
        return self.autoscaler.transactions(snapshot, now, isolate, self._is_sweep)

    def _schedule(self, snapshot: Snapshot, now: float, isolate: Isolate) -> list[Transaction]:
        skip_workloads(self._scheduler, self.set_aside.skipped(_SCHEDULING, WORKLOAD))
        plan = self._scheduler.plan(snapshot, now)
        self._wake_at = plan.wake_at
        for workload_id, error in failures_of(self._scheduler).items():
            self.set_aside.add(Item(_SCHEDULING, WORKLOAD, workload_id), error)
        self._note_plugins()
        return plan_transactions(snapshot, plan, now, isolate)

    def _time_services(self, snapshot: Snapshot, now: float, isolate: Isolate) -> list[Transaction]:
        timers, max_grace = self._service_timers, self.workloads.policy.max_grace
        transactions = timers.transactions(snapshot, now, max_grace, isolate)
        self._wake_at = min(self._wake_at, timers.wake_at)
        return transactions

    def _reconcile(self, snapshot: Snapshot, now: float, isolate: Isolate) -> list[Transaction]:
        # Only a restore pauses a store, and after one the snapshot is loaded afresh.
        if self.provisioner and not self._may_provision:
            self._may_provision = not is_paused(self.cluster.storage)
        observations = (
            self.provisioner.observations() if self.provisioner and self._may_provision else None
        )
        transactions, wake_at = self._reconciler.plan(
            snapshot, self.config, observations, now, isolate
        )
        self._wake_at = min(self._wake_at, wake_at)
        if self.filters.problems:  # They may have failed on a machine that is yet to be launched.
            self._note_plugins()
        return transactions

    def _note_plugins(self) -> None:
        for subject, problem in plugin_problems_of(self._scheduler).items():
            self.set_aside.note_plugin(subject, problem)

    def _call_providers(self, snapshot: Snapshot, now: float, _: Isolate) -> list[Transaction]:
        """It writes nothing. The results of the calls reach the reconciler in a later pass."""
        if self.provisioner and self._may_provision:
            self.provisioner.act(snapshot, self._reconciler.counts_at(snapshot), self.config)
        return []

    def _note(self, source: str, problems: Iterable[str], exc_info: bool = False) -> None:
        """Log each problem once for as long as it lasts."""
        known, self._problems[source] = self._problems.get(source, frozenset()), frozenset(problems)
        for problem in sorted(self._problems[source] - known):
            log.error("%s", problem, exc_info=exc_info)


def _state_change(snapshot: Snapshot, node: Node, now: float) -> Transaction:
    state = Node.State.Name(node.state).lower().replace("_", " ")
    why = "its agent answers again" if node.state == Node.READY else "its agent does not answer"
    return merged([save_node(snapshot, node), event(now, SYSTEM, "node", node.name, state, why)])
