"""The scheduler: from a snapshot to a plan."""

import math
from collections.abc import Iterable

from instance_manager.scheduler.explain import shortfall, trouble_with_parts
from instance_manager.scheduler.filters import Fit
from instance_manager.scheduler.ledger import Ledger
from instance_manager.scheduler.needs import Needs, needs_of
from instance_manager.scheduler.placing import Placer
from instance_manager.scheduler.plan import Decision, Plan
from instance_manager.scheduler.queue import Queue, rank_of
from instance_manager.scheduler.shape import Shape, shape_of
from instance_manager.scheduler.shrinking import as_if_gone, shrink
from instance_manager.state.snapshot import Snapshot, bookings_on, changes_between
from instance_manager.state.specs import minimum_replicas
from instance_manager.v1.workload_pb2 import Replica, Workload


class Scheduler:
    """Decides with no I/O, clock or randomness: the same snapshot and time give the same plan.

    Between calls it keeps caches, so that a pass costs what has changed. Use it from one thread.
    """

    def __init__(self) -> None:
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
        problems = set(self._broken.values())

        def stop(workload_id: str) -> Decision:
            workload, needs = self._stopping[workload_id]
            stops = needs.stop or shrink(self._ledger, snapshot, workload, needs.surplus, problems)
            return Decision(workload_id, stop=stops)

        def try_to_place(workload_id: str) -> bool:
            try:
                decision = self._place(snapshot, *self._waiting[workload_id], problems)
            except Exception as error:
                problems.add(_problem(workload_id, error))
                return True  # The fault is its own; the next in its line still gets a turn.
            if decision:
                decisions.append(decision)
            return decision is not None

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
        known: dict[tuple[Shape, int, int], str] = {}

        def reason(workload: Workload) -> str:
            needs = needs_of(snapshot, workload, now)
            if needs.note or not (needs.missing or needs.replace):
                return needs.note or trouble_with_parts(snapshot, workload)
            shape, nodes = shape_of(workload.spec, workload.owner_is_admin), workload.spec.nodes
            request = (shape, nodes, needs.at_least)
            if request not in known:
                known[request] = shortfall(Fit(self._ledger, shape), nodes, needs.at_least)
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
            spec = workload.spec
            shape = shape_of(spec, workload.owner_is_admin)
            self._waiting[workload_id] = workload, shape, needs
            # Whether several parts fit can depend on the strategy and on where the others are.
            is_plain = not workload.replicas and needs.at_least * spec.nodes == 1
            self._queue.add(shape if is_plain else workload_id, rank_of(workload))

    def _place(
        self,
        snapshot: Snapshot,
        workload: Workload,
        shape: Shape,
        needs: Needs,
        problems: set[str],
    ) -> Decision | None:
        def placer() -> Placer:
            return Placer(self._ledger, workload, shape, problems)

        if placed := placer().place(needs.missing, needs.at_least):
            return Decision(workload.id, placed)
        if not needs.replace:
            return None
        old = next(r for r in workload.replicas if r.attempt_id == needs.replace)
        if placed := placer().place([old.index], 1):
            return Decision(workload.id, placed)
        # With no room for both, the old one goes first: if that makes room, and the service has
        # not already fallen below its minimum.
        if workload.ready_replicas < minimum_replicas(workload.spec):
            return None
        with as_if_gone(self._ledger, snapshot, [old]):
            trial = placer()
            fits = trial.place([old.index], 1)
            trial.undo()
        return Decision(workload.id, stop=((old.attempt_id, Replica.REPLACED),)) if fits else None


def _problem(workload_id: str, error: Exception) -> str:
    return f"workload {workload_id} was passed over: {error!r}"
