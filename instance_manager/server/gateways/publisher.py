"""Sending the routing table, and then its changes, to each connected gateway."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator
from typing import Final

from gim_storage import StorageError
from instance_manager.common.clock import Clock
from instance_manager.common.tasks import first_of
from instance_manager.controller.gateways import Gateways
from instance_manager.server.gateways.table import Changed, RoutingTable
from instance_manager.server.queries.queue import QueueQueries
from instance_manager.server.snapshot_watcher import SnapshotWatcher
from instance_manager.state.tables import MAX_TEXT, Record, copy_of
from instance_manager.v1.gateway_service_pb2 import RoutesUpdate
from instance_manager.v1.workload_pb2 import Workload

log = logging.getLogger(__name__)

# A gateway gets an update at least this often, so that it soon notices a frozen leader.
_HEARTBEAT_SECONDS: Final = 1.0
# A busy store's commits are taken in together.
_PAUSE_SECONDS: Final = 0.02
# Finding out why a service waits takes a scheduling cycle.
_EXPLAIN_SECONDS: Final = 3.0


class Publisher:
    """Follows the store while any gateway is connected. A slow gateway holds up no other: it gets
    the net change once it reads again."""

    def __init__(
        self, watcher: SnapshotWatcher, gateways: Gateways, queries: QueueQueries, clock: Clock
    ) -> None:
        self._watcher, self._gateways, self._queries = watcher, gateways, queries
        self._clock, self._table = clock, RoutingTable()
        # For each connected gateway: what it has yet to be sent, and the event that tells it so.
        self._unsent: dict[asyncio.Event, Changed] = {}
        self._is_wanted = asyncio.Event()

    async def updates(self, until: asyncio.Task[None]) -> AsyncGenerator[RoutesUpdate]:
        """The whole table, and then its changes for as long as the task runs."""
        self._advance()
        self._unsent[changed := asyncio.Event()] = Changed(set(), set())
        self._is_wanted.set()
        until.add_done_callback(lambda _: changed.set())
        try:
            yield self._table.update_for(None)
            while not until.done():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_HEARTBEAT_SECONDS):
                        await changed.wait()
                changed.clear()
                keys, self._unsent[changed] = self._unsent[changed], Changed(set(), set())
                yield self._table.update_for(keys)
        finally:
            del self._unsent[changed]
            if not self._unsent:
                self._is_wanted.clear()
                self._table.pause()

    async def run_forever(self) -> None:
        await first_of(self._follow_store(), self._explain_waiting_services())

    async def _follow_store(self) -> None:
        while await self._is_wanted.wait():
            version = self._advance()
            await asyncio.sleep(_PAUSE_SECONDS)
            # Time alone changes the table, while a node is silent.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_HEARTBEAT_SECONDS):
                    await self._watcher.after(version)

    def _advance(self) -> int:
        snapshot, table = self._watcher.latest, self._table
        changed = table.advance(snapshot, self._clock.monotonic())
        for key in changed.routes:
            route = table.routes.get(key)
            attempts = [endpoint.attempt_id for endpoint in route.endpoints] if route else None
            self._gateways.note_route(key, attempts, table.version)
        self._gateways.note_table(snapshot.version)
        for event, unsent in self._unsent.items() if any(changed) else ():
            unsent.routes.update(changed.routes)
            unsent.callers.update(changed.callers)
            event.set()
        return snapshot.version

    async def _explain_waiting_services(self) -> None:
        while await self._is_wanted.wait():
            since = self._clock.monotonic()
            await asyncio.sleep(_EXPLAIN_SECONDS)
            called = {k for k in self._table.routes if self._gateways.last_request_at(k) >= since}
            if records := self._table.unexplained(called):
                try:
                    reasons = await asyncio.to_thread(self._reasons, records)
                except StorageError:
                    continue  # The election loop reports it.
                except Exception:  # Routing must go on without them.
                    log.exception("could not work out why services have no replica")
                    reasons = {each.value.id: Record("", each.version) for each in records}
                for key, reason in reasons.items():
                    self._table.explain(key, reason)
                if self._unsent:
                    self._advance()

    def _reasons(self, records: list[Record[Workload]]) -> dict[str, Record[str]]:
        with self._queries.locked_snapshot() as snapshot:
            current = list(filter(None, (snapshot.workloads.get(r.value.id) for r in records)))
            services = [copy_of(record.value) for record in current]
            self._queries.add_reasons(snapshot, services)
        return {
            service.id: Record(service.reason[:MAX_TEXT], record.version)
            for service, record in zip(services, current, strict=True)
        }
