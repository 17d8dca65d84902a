"""The scheduler: from a snapshot to a plan."""

import math
from collections.abc import Hashable, Iterable

from instance_manager.scheduler.chain import Scorer
from instance_manager.scheduler.explain import shortfall, trouble_with_parts
from instance_manager.scheduler.filters import Fit
from instance_manager.scheduler.ledger import Ledger
from instance_manager.scheduler.needs import Needs, needs_of
from instance_manager.scheduler.offload import least_shape
from instance_manager.scheduler.placing import Placer
from instance_manager.scheduler.plan import Decision, Plan
from instance_manager.scheduler.queue import Queue, rank_of
from instance_manager.scheduler.scoring import Maxima, Scoring
from instance_manager.scheduler.shape import Shape, shape_of
from instance_manager.scheduler.shrinking import as_if_gone, shrink
from instance_manager.scheduler.strategies import Strategy
from instance_manager.state.snapshot import Snapshot, bookings_on, changes_between
from instance_manager.state.specs import minimum_replicas
from instance_manager.v1.workload_pb2 import Replica, Workload


class Scheduler:
    """Decides with no I/O, clock or randomness: the same snapshot and time give the same plan.

    `scorers` are added to the built-in ones when a replica is placed, and must be as pure.
    Between calls it keeps caches, so that a pass costs what has changed. Use it from one thread.
    """

    def __init__(self, *, scorers: Iterable[Scorer] = (), maxima: Maxima | None = None) -> None:
        self._scoring = Scoring(maxima or Maxima(), tuple(scorers))
        self._ledger = Ledger()
        self._snapshot: Snapshot | None = None
        self._now = -math.inf
        self._queue = Queue()
        self._waiting: dict[str, tuple[Workload, Shape, Needs]] = {}
        self._stopping: dict[str, tuple[Workload, Needs]] = {}
        self._timers: dict[str, float] = {}
        self._broken: dict[str, str] = {}

    def plan(self, snapshot: Snapshot, now: float) -> Plan:
        """What to place and what to stop. `now` is in seconds since the Unix epoch."""
        self._catch_up(snapshot, now)
        decisions: list[Decision] = []
        problems = self._scoring.problems = set(self._broken.values())

        def stop(workload_id: str) -> Decision:
            workload, needs = self._stopping[workload_id]
            stops = needs.stop or shrink(
                self._ledger, snapshot, workload, needs.surplus, self._scoring
            )
            return Decision(workload_id, stop=stops)

        def try_to_place(workload_id: str) -> bool:
            """False if nothing that asks for the same can be placed until room appears."""
            workload, shape, needs = self._waiting[workload_id]
            placer = Placer(self._ledger, workload, shape, self._scoring)
            try:
                decision = self._place(snapshot, placer, workload, shape, needs)
            except Exception as error:
                problems.add(_problem(workload_id, error))
                return True
            if decision:
                decisions.append(decision)
            return decision is not None or placer.gave_up

        for workload_id in sorted(self._stopping):
            try:
                decisions.append(stop(workload_id))
            except Exception as error:
                problems.add(_problem(workload_id, error))
        self._queue.serve(self._ledger.gains, try_to_place)
        wake_at = min(self._timers.values(), default=math.inf)
        return Plan(tuple(decisions), wake_at, tuple(sorted(problems)))

    def explain(self, snapshot: Snapshot, workloads: Iterable[Workload], now: float) -> list[str]:
        """For each workload, what it is waiting for; empty if nothing."""
        self._catch_up(snapshot, now)
        known: dict[Hashable, str] = {}

        def reason(workload: Workload) -> str:
            needs = needs_of(snapshot, workload, now)
            if needs.note or not (needs.missing or needs.replace):
                return needs.note or trouble_with_parts(snapshot, workload)
            shape = shape_of(workload.spec, workload.owner_is_admin)
            if (request := _request(workload, shape, needs)) not in known:
                placer = Placer(self._ledger, workload, shape, self._scoring)
                room = placer.most_replicas(needs.at_least)
                fit = Fit(self._ledger, least_shape(shape, workload.spec))
                known[request] = shortfall(snapshot, fit, workload.spec, room, needs.at_least)
            return ("" if needs.missing else "no room for the next new replica: ") + known[request]

        return [reason(workload) for workload in workloads]

    def _catch_up(self, snapshot: Snapshot, now: float) -> None:
        changes = changes_between(self._snapshot, snapshot) if now >= self._now else None
        # If this raises half-way, the next call starts afresh.
        self._snapshot = None
        self._ledger.sync(snapshot, changes)
        if changes is None:
            edited = {*snapshot.workloads, *self._waiting, *self._stopping, *self._timers}
            edited.update(self._broken)
        else:
            edited = changes.workloads
            edited.update(b.workload_id for n in changes.nodes for b in bookings_on(snapshot, n))
            edited.update(key for key, due in self._timers.items() if due <= now)
        for workload_id in edited:
            self._queue.discard(workload_id)
            for cache in (self._waiting, self._stopping, self._timers, self._broken):
                cache.pop(workload_id, None)
            if record := snapshot.workloads.get(workload_id):
                try:
                    self._file(workload_id, record.value, needs_of(snapshot, record.value, now))
                except Exception as error:
                    self._broken[workload_id] = _problem(workload_id, error)
        self._snapshot, self._now = snapshot, now

    def _file(self, workload_id: str, workload: Workload, needs: Needs) -> None:
        if needs.wake_at < math.inf:
            self._timers[workload_id] = needs.wake_at
        if needs.stop or needs.surplus:
            self._stopping[workload_id] = workload, needs
        elif needs.missing or needs.replace:
            shape = shape_of(workload.spec, workload.owner_is_admin)
            self._waiting[workload_id] = workload, shape, needs
            self._queue.add(_request(workload, shape, needs), rank_of(workload))

    def _place(
        self, snapshot: Snapshot, placer: Placer, workload: Workload, shape: Shape, needs: Needs
    ) -> Decision | None:
        if placed := placer.place(needs.missing, needs.at_least):
            return Decision(workload.id, placed)
        if not needs.replace:
            return None
        old = next(r for r in workload.replicas if r.attempt_id == needs.replace)
        if placed := placer.place([old.index], 1):
            return Decision(workload.id, placed)
        # With no room for both, the old one goes first: if that makes room, and the service has
        # not already fallen below its minimum.
        if workload.ready_replicas < minimum_replicas(workload.spec):
            return None
        with as_if_gone(self._ledger, snapshot, [old]):
            others = Workload(
                spec=workload.spec, replicas=[r for r in workload.replicas if r != old]
            )
            trial = Placer(self._ledger, others, shape, self._scoring)
            fits = trial.place([old.index], 1)
            trial.undo()
        return Decision(workload.id, stop=((old.attempt_id, Replica.REPLACED),)) if fits else None


def scheduler_with(strategy: Strategy) -> Scheduler:
    """For the simulator: a scheduler that places jobs by this strategy, in place of `pack`."""
    scheduler = Scheduler()
    scheduler._scoring.strategies["pack"] = strategy
    return scheduler


def _request(workload: Workload, shape: Shape, needs: Needs) -> Hashable:
    """Equal for workloads that fit, or fail to fit, in the same fleets."""
    if workload.replicas:
        return workload.id
    spec = workload.spec
    limit = spec.max_replicas_per_node
    return shape, spec.nodes, needs.at_least, limit, spec.layers, spec.min_gpu_layers


def _problem(workload_id: str, error: Exception) -> str:
    return f"workload {workload_id} was passed over: {error!r}"
