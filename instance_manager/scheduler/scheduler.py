"""The scheduler: from a snapshot to a plan."""

import math
from collections.abc import Callable, Iterable, Mapping, Set

from instance_manager.common.timers import Timers
from instance_manager.scheduler.cycle.budget import PassSize
from instance_manager.scheduler.cycle.cache import SchedulerCache
from instance_manager.scheduler.cycle.cycle import Cycle
from instance_manager.scheduler.cycle.scale_down import scale_down
from instance_manager.scheduler.cycle.victims import is_terminating, spare_replicas
from instance_manager.scheduler.explain.explainer import Explainer
from instance_manager.scheduler.placement.scorer import Scorer
from instance_manager.scheduler.placement.scoring import Maxima, keeping_scorers, placing_scorers
from instance_manager.scheduler.placement.strategies import Strategy
from instance_manager.scheduler.placement.user_filters import Filter, FilterChain
from instance_manager.scheduler.plan import Decision, Plan
from instance_manager.scheduler.queue.pending import pending_of
from instance_manager.scheduler.queue.policy import QueuePolicy
from instance_manager.scheduler.queue.replicas import ReplicaDiff, diff_replicas
from instance_manager.scheduler.queue.usage import steady_job_usage, workload_usage
from instance_manager.state.follower import Follower
from instance_manager.state.snapshot import Snapshot, claims_on
from instance_manager.state.specs import spec_at
from instance_manager.state.workload_lifecycle import is_grace_capped
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.workload_pb2 import Replica, Workload


class Scheduler:
    """Decides with no I/O, clock or randomness: the same snapshot and time give the same plan.

    `scorers` are added to the built-in ones when a replica is placed, and `scale_down_scorers`
    when one must go. `filters` may refuse nodes. All of them must be as pure.

    Between calls it keeps caches, so that a call reads only what changed. Use it from one thread.
    """

    def __init__(
        self,
        *,
        scorers: Iterable[Scorer] = (),
        maxima: Maxima | None = None,
        filters: Iterable[Filter] = (),
        scale_down_scorers: Iterable[Scorer] = (),
    ) -> None:
        chains = placing_scorers(scorers), keeping_scorers(scale_down_scorers)
        self._cache = SchedulerCache(maxima or Maxima(), *chains, filters)
        self._policy = QueuePolicy()
        self._pass_size = PassSize()
        self._follower = Follower()
        self._now = -math.inf
        self._max_grace = math.inf  # the one that the caches go by
        self._stopping: dict[str, tuple[Workload, ReplicaDiff]] = {}
        self._timers = Timers()
        self._broken: dict[str, Exception] = {}
        self._failures: dict[str, Exception] = {}  # those of the latest cycle
        self._skipped: Set[str] = frozenset()
        # The workloads to read again at the next call, though their records have not changed.
        self._stale: set[str] = set()

    def plan(self, snapshot: Snapshot, now: float) -> Plan:
        """What to place and what to stop. `now` is in seconds since the Unix epoch."""
        decisions = self._cycle(snapshot, now).decisions
        passed_over = (f"workload {k} was passed over: {e!r}" for k, e in self._failures.items())
        problems = tuple(sorted([*plugin_problems_of(self).values(), *passed_over]))
        return Plan(tuple(decisions), self._timers.soonest(), problems)

    def explain(self, snapshot: Snapshot, workloads: Iterable[Workload], now: float) -> list[str]:
        """For each workload, what it is waiting for; empty if nothing."""
        explainer = explainer_of(self, snapshot, now)
        return ["; ".join(explainer.causes(workload)) for workload in workloads]

    def _cycle(self, snapshot: Snapshot, now: float) -> Cycle:
        self._catch_up(snapshot, now)
        table, scoring = self._cache.table, self._cache.scoring
        scoring.problems, self._cache.filters.problems = {}, {}
        cycle = Cycle(self._cache, snapshot, self._policy, now)
        cycle.failures.update(self._broken)
        self._failures = cycle.failures
        for workload_id, (workload, diff) in sorted(self._stopping.items()):
            try:
                stops = diff.stop or scale_down(table, snapshot, workload, diff.surplus, scoring)
                cycle.decisions.append(Decision(workload_id, stop=stops))
            except Exception as error:
                cycle.failures[workload_id] = error
        self._pass_size.note(self._cache.queue.arrivals, now)
        cycle.run(self._pass_size.current)
        return cycle

    def _catch_up(self, snapshot: Snapshot, now: float) -> None:
        """Bring the caches up to date with the snapshot."""
        if now < self._now:  # Timers that have fired would have to be set again.
            self._follower.reset()
        if (max_grace := self._policy.max_grace) != self._max_grace:
            self._max_grace = max_grace
            self._follower.reset()
        with self._follower.advance(snapshot) as changes:
            self._cache.table.sync(snapshot, changes.nodes, changes.claimed, changes.workloads)
            self._cache.table.set_elsewhere(self._cache.launchable(snapshot))
            edited = changes.workloads
            if not changes.is_reset:
                edited.update(c.workload_id for n in changes.nodes for c in claims_on(snapshot, n))
                edited.update(self._timers.pop_due(now))
            edited.update(self._stale)
            self._stale.clear()
            self._read_workloads(snapshot, edited, now)
        self._now = now

    def _read_workloads(self, snapshot: Snapshot, edited: set[str], now: float) -> None:
        cache = self._cache
        if cache.reread is not None:
            cache.reread |= edited
            if len(cache.reread) > len(snapshot.workloads):  # Nobody may ever ask again.
                cache.reread = None
        indexes = cache.preemptible, cache.terminating, cache.delayed, self._stopping, self._broken
        for index in indexes:
            for workload_id in index.keys() & edited:
                del index[workload_id]
        self._timers.clear(edited)
        cache.queue.discard(edited)
        cache.usage_index.discard(edited)
        table, fast_paths = cache.table, cache.fast_paths
        for workload_id in edited:
            usage = None
            try:
                if record := snapshot.workloads.get(workload_id):
                    workload = record.value
                    # Holding these stops protobuf from wrapping them again at each later read.
                    _spec, replicas = workload.spec, workload.replicas
                    if replicas and fast_paths:
                        usage = steady_job_usage(table, workload)
                    if not usage:
                        usage = workload_usage(snapshot, workload) if replicas else None
                        if workload_id not in self._skipped:
                            diff = diff_replicas(snapshot, workload, now, fast_paths)
                            self._index(workload, diff, bool(usage))
            except Exception as error:
                self._broken[workload_id] = error
            if usage:
                cache.usage_index.add(workload_id, usage)

    def _index(self, workload: Workload, diff: ReplicaDiff, is_placed: bool) -> None:
        """File the workload under each thing that it needs or allows."""
        if diff.stop or diff.surplus:
            self._stopping[workload.id] = workload, diff
        elif diff.needs_room:
            self._cache.queue.add(pending_of(workload, diff, self._cache.filters))
        elif diff.delay:
            self._cache.delayed[workload.id] = diff.delay
        if diff.wake_at < math.inf:
            self._timers.set(workload.id, diff.wake_at)
        if is_placed and spare_replicas(workload):
            self._cache.preemptible[workload.id] = workload
        if is_placed and _leaves_in_time(workload, self._max_grace):
            self._cache.terminating[workload.id] = workload


def _leaves_in_time(workload: Workload, max_grace: float) -> bool:
    """Whether it has attempts that are terminating, and all of those will go within `max_grace`.

    A preemptor waits for such attempts, and stops nothing else meanwhile.
    """

    def is_in_time(replica: Replica) -> bool:
        spec = spec_at(workload, replica.revision)
        is_capped = replica.killed or is_grace_capped(spec, replica.stop_cause)
        return is_capped or spec.grace_seconds <= max_grace

    terminating = list(filter(is_terminating, workload.replicas))
    return bool(terminating) and all(map(is_in_time, terminating))


# What follows is for gim's own packages, and so is not offered as methods of the public class.


def set_policy(scheduler: Scheduler, policy: QueuePolicy) -> None:
    scheduler._policy = policy


def limit_plans(scheduler: Scheduler, size: PassSize) -> None:
    """Make each plan place only about so many parts. The plans that follow place the rest."""
    scheduler._pass_size = size


def set_launchable(scheduler: Scheduler, nodes: Callable[[Snapshot], Iterable[Node]]) -> None:
    """Say what the pools' new machines would be. Their whole cards keep work off slices."""
    scheduler._cache.launchable = nodes


def skip_workloads(scheduler: Scheduler, ids: Set[str]) -> None:
    """Decide nothing about these until the next call. What they run keeps its claims and counts
    against quotas, but they take no room in a plan and are not preempted."""
    scheduler._stale.update(ids ^ scheduler._skipped)
    scheduler._skipped = ids


def failures_of(scheduler: Scheduler) -> Mapping[str, Exception]:
    """The errors of the workloads that the latest plan passed over, by id."""
    return scheduler._failures


def plugin_problems_of(scheduler: Scheduler) -> dict[str, str]:
    """The scorers and filters that have failed since the latest plan began, by subject."""
    return scheduler._cache.scoring.problems | scheduler._cache.filters.problems


def filters_of(scheduler: Scheduler) -> FilterChain:
    return scheduler._cache.filters


def explainer_of(scheduler: Scheduler, snapshot: Snapshot, now: float) -> Explainer:
    """Run a cycle and return its explainer, which holds until the scheduler is next used."""
    finished = scheduler._cycle(snapshot, now)
    finished.cache.queue.group_newcomers()
    return Explainer(finished, now)


def cycle_of(scheduler: Scheduler, snapshot: Snapshot, now: float) -> Cycle:
    """A cycle that has placed nothing yet. It holds until the scheduler is next used."""
    scheduler._catch_up(snapshot, now)
    scheduler._cache.queue.group_newcomers()
    return Cycle(scheduler._cache, snapshot, scheduler._policy, now)


def scheduler_with(strategy: Strategy) -> Scheduler:
    """For the simulator: a scheduler that places jobs by this strategy, in place of `pack`."""
    scheduler = Scheduler()
    scheduler._cache.scoring.strategies["pack"] = strategy
    return scheduler


def scheduler_without_fast_paths(filters: Iterable[Filter] = ()) -> Scheduler:
    """For tests: a slow scheduler that must make the same plans as the ordinary one."""
    scheduler = Scheduler()
    scheduler._cache = SchedulerCache(Maxima(), filters=filters, fast_paths=False)
    return scheduler
