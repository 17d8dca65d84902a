"""Switching a server between standby and leader as the election decides."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import AsyncIterator, Iterator
from typing import Final

from prometheus_client.core import GaugeMetricFamily

from gim_storage import StorageError, StoreUnavailable
from instance_manager.common.tasks import first_of
from instance_manager.common.units import format_duration
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.commands.tokens import find_token_in_store
from instance_manager.controller.election import (
    ElectionTimers,
    FencedStorage,
    LeaderElection,
    NotLeader,
)
from instance_manager.controller.watchdog import Watchdog
from instance_manager.server.auth.authorizer import Authorizer
from instance_manager.server.leader.leader import Leader, LeaderDependencies
from instance_manager.server.metrics import (
    autoscaling_gauges,
    file_store_gauge,
    fleet_gauges,
    gauge,
    set_aside_gauge,
)
from instance_manager.server.reading_gauges import reading_gauges
from instance_manager.server.services.election import ElectionService
from instance_manager.server.threads import in_thread
from instance_manager.server.transport.dispatch import Interrupted
from instance_manager.v1.cluster_pb2 import Token

log = logging.getLogger(__name__)

_TICK_SECONDS: Final = 0.1
_SILENT_SECONDS: Final = 1.0

# Callers get this in place of the store's own error, which may give away its address to someone
# who has not been authenticated yet.
STORE_IS_DOWN: Final = (
    "the store is unavailable; running work carries on, so try again once it is back. "
    "The server's log says why"
)


class ElectionLoop:
    """Runs the election, and starts and stops a `Leader` for each term that this server wins.

    The gRPC services, the health checks and the metrics ask it for the current leader.
    """

    def __init__(
        self, cluster: Cluster, name: str, dependencies: LeaderDependencies, timers: ElectionTimers
    ) -> None:
        self._cluster, self._dependencies = cluster, dependencies
        self._election = LeaderElection(cluster, name, timers)
        self._watchdog = Watchdog(cluster.clock, timers.stall)
        self._leader: Leader | None = None
        self._ticked_at = time.monotonic()
        self._event_loop = asyncio.get_running_loop()
        self._term_changed = asyncio.Event()
        # Set once the server first leads, stands by or finds the store down. Start-up waits for it.
        self._role_known = asyncio.Event()
        self.authorizer = Authorizer(self._token)
        self.service = ElectionService()

    def leader(self) -> Leader:
        """Raises StoreUnavailable, or its subclass NotLeader, if this server cannot act as one."""
        if self._leader and not self._leader.term.is_over:
            return self._leader
        if self._election.store_error:
            raise StoreUnavailable(STORE_IS_DOWN)
        raise NotLeader

    def has_store(self) -> bool:
        return not self._election.store_error

    def is_store_silent(self) -> bool:
        """Whether the store seems frozen. A call takes several seconds to time out and say so."""
        return not self.has_store() or time.monotonic() - self._ticked_at > _SILENT_SECONDS

    def is_serving(self) -> bool:
        return bool(self._leader and not self._leader.term.is_over and self.has_store())

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield this server's own gauges for a Prometheus scrape. It never waits."""
        yield gauge("leader", "Whether this server leads.", self.is_serving())
        yield gauge("store_up", "Whether this server can use the store.", self.has_store())

    def collect_fleet(self) -> Iterator[GaugeMetricFamily]:
        """Yield the gauges that only a leader has. This blocks, so call it from a thread."""
        with contextlib.suppress(StorageError):
            leader = self.leader()
            yield set_aside_gauge(leader.watcher.latest, leader.loop.set_aside)
            yield file_store_gauge(leader.trees.known_totals())
            autoscaled = leader.loop.autoscaler.services
            yield from autoscaling_gauges(leader.watcher.latest, autoscaled, leader.loop.gateways)
            yield from reading_gauges(leader.watcher.latest, leader.loop.readings)
            pressure = leader.queue_queries.pressure()
            yield from fleet_gauges(leader.watcher.latest, pressure, self._cluster.clock.time())

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[asyncio.Task[None]]:
        """Take part in the election for the length of the block, and resign after it.

        If this server can lead at once, it does so before the block starts. The task that is
        yielded ends only if something breaks.
        """
        self._election.tick()
        try:
            async with in_thread(self._run_election):
                task = asyncio.create_task(self._lead_when_elected())
                try:
                    await first_of(self._role_known.wait(), asyncio.shield(task))
                    yield task
                finally:
                    task.cancel()
                    await asyncio.wait([task])
        finally:
            with contextlib.suppress(StorageError):
                self._election.resign()

    async def _token(self, secret: str) -> Token | None:
        if self._leader:
            return await self._leader.token(secret)
        if not self.has_store():
            self.leader()  # This raises the error that says why.
        return await asyncio.to_thread(find_token_in_store, self._cluster, secret)

    def _run_election(self, stop: threading.Event) -> None:
        election, term, last_error = self._election, None, ""
        while not stop.wait(_TICK_SECONDS):
            election.tick()
            self._ticked_at = time.monotonic()
            self._step_aside_if_stalled()
            if election.store_error and not last_error:
                log.error("the store is unavailable: %s", election.store_error)
            elif last_error and not election.store_error:
                log.info("the store is back")
            last_error = election.store_error
            if term is not (term := election.term):
                self._event_loop.call_soon_threadsafe(self._term_changed.set)

    def _step_aside_if_stalled(self) -> None:
        """A standby may do better, and so may this server with a new loop and empty caches."""
        leader = self._leader if self.is_serving() else None
        if seconds := self._watchdog.stalled_for(leader.loop.progress if leader else None):
            log.error(
                "the control loop has made no progress for %s; giving up the lead",
                format_duration(seconds),
            )
            with contextlib.suppress(StorageError):  # The term is over here in any case.
                self._election.step_aside()

    async def _lead_when_elected(self) -> None:
        while True:
            term = self._election.term or await self._stand_by()
            try:
                leader = await asyncio.to_thread(Leader, term, self._dependencies, self._event_loop)
            except StorageError:
                self._role_known.set()
                await asyncio.sleep(_TICK_SECONDS)  # The election's thread reports it.
                continue
            await self._lead(leader)

    async def _stand_by(self) -> FencedStorage:
        log.info("standing by")
        self._role_known.set()
        # A standby follows the config file too. If it took over with the config that it started
        # with, it would terminate the machines of the pools that have been added since.
        async with in_thread(lambda stop: self._dependencies.reloader.follow(stop, lambda _: None)):
            while not (term := self._election.term):
                await self._next_change()
            return term

    async def _lead(self, leader: Leader) -> None:
        try:
            async with leader.running(self.authorizer) as background_tasks:
                self._leader = leader
                self.service.term_began()
                self._role_known.set()
                await first_of(asyncio.shield(background_tasks), self._end_of(leader.term))
                # Nothing can commit now. Callers are sent away first, because the leader's threads
                # may take long to stop if the store is frozen.
                self._end_calls()
        finally:
            # On shutdown the control loop stops before the agents' calls end. Otherwise it would
            # mark their nodes as not ready.
            self._end_calls()

    def _end_calls(self) -> None:
        self._leader = None
        self.service.term_ended()
        self.authorizer.end_calls(Interrupted("the server no longer leads"), lambda _: True)

    async def _end_of(self, term: FencedStorage) -> None:
        while not term.is_over:
            await self._next_change()

    async def _next_change(self) -> None:
        await self._term_changed.wait()
        self._term_changed.clear()
