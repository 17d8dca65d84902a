"""Answers about the queue. They come from a second scheduler, and never hold up placing."""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Final

from gim_storage import StorageError
from instance_manager.common.cancellation import FairLock, check_cancelled
from instance_manager.common.isolate import WORKLOAD
from instance_manager.controller.agents.assignments import endpoints_of
from instance_manager.controller.loop import ControlLoop
from instance_manager.reconciler.autoscaler.scale_up import launchable_nodes
from instance_manager.scheduler.cycle.cycle import Cycle
from instance_manager.scheduler.explain.explainer import Explainer
from instance_manager.scheduler.explain.order import QueueOrder
from instance_manager.scheduler.explain.pressure import PressureGauge
from instance_manager.scheduler.scheduler import (
    Scheduler,
    cycle_of,
    explainer_of,
    set_launchable,
    set_policy,
    skip_workloads,
)
from instance_manager.server.queries.pools import PoolQueries
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.workload_lifecycle import FINAL_STATES, latest_attempts
from instance_manager.v1.queue_service_pb2 import Explanation, Pressure
from instance_manager.v1.workload_pb2 import Workload

# Following along in the background keeps the first question after a large submit quick, and the
# first submit after many nodes have joined.
_FOLLOW_SECONDS: Final = 1.0
# While work keeps changing, it is done only this often, which spares reading each passing state.
_BUSY_FOLLOW_SECONDS: Final = 10.0
# That still costs a sixth of a busy server's time, so it ends this long after the last question.
_INTEREST_SECONDS: Final = 600.0


def _history(workload: Workload) -> str:
    """Why work that has run is waiting again. While an attempt stops, the explainer says that."""
    if not workload.ended or workload.state not in (Workload.QUEUED, Workload.HELD):
        return ""
    latest = latest_attempts(workload).values()
    return "preempted" * (
        not workload.replicas and any(r.stop_cause == r.PREEMPTED for r in latest)
    )


class QueueQueries:
    """Answers `why` and `pressure`, and adds the reason to each workload that is listed.

    It runs a second scheduler on the same snapshots, so that no question holds up placement. Its
    methods block, and are safe from any thread.
    """

    def __init__(self, loop: ControlLoop, pools: PoolQueries, scheduler: Scheduler) -> None:
        self._loop, self._pools, self._scheduler = loop, pools, scheduler
        self._gauge, self._lock = PressureGauge(), FairLock()
        # The latest explainer, with its snapshot and time, until the scheduler is next used.
        self._latest: tuple[Explainer, Snapshot, float] | None = None
        self._asked_at = -math.inf

    @contextlib.contextmanager
    def locked_snapshot(self) -> Iterator[Snapshot]:
        """The snapshot for `add_reasons` and `explanation`. Taken under the lock, so that the
        scheduler's caches never have to go back in time."""
        with self._lock:
            set_policy(self._scheduler, self._loop.workloads.policy)
            set_launchable(self._scheduler, partial(launchable_nodes, self._loop.config))
            skip_workloads(self._scheduler, self._set_aside().keys())
            yield self._loop.cluster.snapshots.get()

    def follow(self, stop: threading.Event) -> None:
        cluster, workloads, due = self._loop.cluster, None, 0.0
        while not stop.wait(_FOLLOW_SECONDS):
            with contextlib.suppress(StorageError), self.locked_snapshot() as snapshot:
                is_due = due <= cluster.clock.monotonic() < self._asked_at + _INTEREST_SECONDS
                if snapshot.workloads is workloads or is_due:
                    self._cycle(snapshot, self._now())
                    self._gauge.follow(snapshot)
                    due = cluster.clock.monotonic() + _BUSY_FOLLOW_SECONDS
                workloads = snapshot.workloads
            with contextlib.suppress(StorageError):
                self._loop.workloads.check_feasible((), is_admin=False)

    def pressure(self) -> Pressure:
        self._asked_at = self._loop.cluster.clock.monotonic()
        with self.locked_snapshot() as snapshot:
            cycle = self._cycle(snapshot, now := self._now())
            return self._gauge.report(snapshot, cycle.usage, now, cycle.cache.delayed)

    def order(self, snapshot: Snapshot) -> QueueOrder:
        """Good while the lock is held."""
        return self._explainer(snapshot, may_reuse=True).order()

    def add_reasons(
        self, snapshot: Snapshot, workloads: Sequence[Workload], may_reuse: bool = False
    ) -> None:
        live = [w for w in workloads if w.state not in FINAL_STATES and not w.members]
        if live:
            explainer = self._explainer(snapshot, may_reuse)
            for workload, causes in zip(live, self._causes(explainer, snapshot, live), strict=True):
                workload.reason = "; ".join(causes)
                workload.endpoints.extend(endpoints_of(snapshot, workload))

    def explanation(self, snapshot: Snapshot, workload: Workload) -> Explanation:
        if workload.state in FINAL_STATES:
            return Explanation(workload=workload, causes=filter(None, [workload.reason]))
        explainer = self._explainer(snapshot)
        is_set_aside = workload.id in self._set_aside()
        reply = Explanation(workload=workload) if is_set_aside else explainer.explanation(workload)
        if reply.position or not reply.causes or workload.reason:
            reply.causes[:] = self._causes(explainer, snapshot, [workload])[0]
        return reply

    def _cycle(self, snapshot: Snapshot, now: float) -> Cycle:
        self._latest = None
        return cycle_of(self._scheduler, snapshot, now)

    def _explainer(self, snapshot: Snapshot, may_reuse: bool = False) -> Explainer:
        """A listing's pages share one scheduling cycle while nothing changes."""
        now, self._asked_at = self._now(), self._loop.cluster.clock.monotonic()
        if may_reuse and self._latest:
            explainer, its_snapshot, made_at = self._latest
            if its_snapshot is snapshot and 0 <= now - made_at < _FOLLOW_SECONDS:
                return explainer
        self._latest = None
        self._latest = explainer_of(self._scheduler, snapshot, now), snapshot, now
        return self._latest[0]

    def _causes(
        self, explainer: Explainer, snapshot: Snapshot, workloads: Sequence[Workload]
    ) -> list[list[str]]:
        set_aside = self._set_aside()
        own: dict[str, list[str]] = {}
        short = []
        for workload in (w for w in workloads if w.id not in set_aside):
            check_cancelled()
            try:
                own[workload.id] = explainer.causes(workload)
                if self._loop.config.pools and explainer.lacks_room(workload):
                    short.append(workload)
            except Exception as error:  # One such workload must not spoil everyone's listing.
                own[workload.id] = [f"the server failed to work out why it waits: {error!r}"]
        texts = self._pools.outlooks(snapshot, short, self._now())
        outlooks = {workload.id: outlook for workload, outlook in zip(short, texts, strict=True)}

        def causes(workload: Workload) -> list[str]:
            key, outlook = workload.id, outlooks.get(workload.id, "")
            # With pools that grow, having no node is normal, and no cause for advice.
            explained = own.get(key, []) if snapshot.nodes or not outlook else []
            return list(
                filter(
                    None,
                    [workload.reason, _history(workload), set_aside.get(key), *explained, outlook],
                )
            )

        return list(map(causes, workloads))

    def _set_aside(self) -> dict[str, str]:
        reasons = self._loop.set_aside.reasons().items()
        return {item.name: reason for item, reason in reasons if item.kind == WORKLOAD}

    def _now(self) -> float:
        return self._loop.cluster.clock.time()
