"""A gateway's call to the leader: routes come down, and reports of its requests go up."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any, Final

from instance_manager.client.calls.base import new_key
from instance_manager.client.connection import Backoff, Connection
from instance_manager.client.rpc import Rpc
from instance_manager.common.errors import Unavailable
from instance_manager.v1 import gateway_service_pb2 as api
from instance_manager.v1.gateway_service_pb2 import GatewayReport, RoutesUpdate

log = logging.getLogger(__name__)

_REPORT_SECONDS: Final = 1.0
# Reports that are asked for in quick succession are sent as one.
_PAUSE_SECONDS: Final = 0.01
# The leader sends something each second.
_SILENT_SECONDS: Final = 4.0
_RETRY_SECONDS: Final = 0.5
_LEAVE_SECONDS: Final = 1.0


class GatewayLink:
    """A gateway's link to whichever server leads, as `AsyncClient.gateway_link` yields it."""

    def __init__(
        self,
        connection: Connection,
        apply: Callable[[RoutesUpdate], None],
        measure: Callable[[], GatewayReport],
        url: str,
    ) -> None:
        self._connection, self._apply, self._measure = connection, apply, measure
        self._id, self._url = new_key(), url
        self._version = 0  # of the present call
        self._is_leaving = False
        self._error: Exception | None = None
        self._is_due = asyncio.Event()
        self._task = asyncio.create_task(self._hold(), name="gim-gateway-link")

    @property
    def connected(self) -> bool:
        """Whether a leader is answering, so that the table is up to date."""
        return self._version > 0

    def report_now(self) -> None:
        """Send a report without waiting for the next second."""
        self._is_due.set()

    async def failure(self) -> None:
        """Wait until the link ends for good, and raise the cause: a revoked token, say."""
        await asyncio.shield(self._task)

    async def _leave(self) -> None:
        self._is_leaving = True
        self.report_now()
        try:
            await asyncio.wait([self._task], timeout=_LEAVE_SECONDS * self.connected)
        finally:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)

    async def _hold(self) -> None:
        backoff, may_warn = Backoff(self._connection.driver, _RETRY_SECONDS), True
        while not self._is_leaving:
            try:
                await self._follow_leader()
            except Unavailable as error:
                if may_warn or self.connected:
                    log.warning("the routes are not being updated: %s", error)
                may_warn = False
            finally:
                if self.connected:
                    backoff.reset()
                self._version = 0
                if self._error:
                    raise self._error
            if not self._is_leaving:
                await backoff.wait()

    async def _follow_leader(self) -> None:
        # gRPC goes on reading the reports of a call that has ended, so each is told to stop.
        latest = [asyncio.Event()]

        def reports() -> AsyncIterator[GatewayReport]:
            latest[0].set()
            latest[0] = asyncio.Event()
            return self._reports(latest[0])

        call: Any = None
        try:
            call, update = await self._connection.open_two_way(Rpc(api, "WatchRoutes"), reports)
            while update is not None:
                if update.version != self._version:
                    self._apply(update)
                    self._version = update.version
                    self.report_now()  # A leaving replica may be waiting for this.
                update = await self._read(call)
        finally:
            latest[0].set()
            if call is not None:
                call.cancel()

    async def _read(self, call: Any) -> RoutesUpdate | None:
        try:
            async with asyncio.timeout(_SILENT_SECONDS):
                update: RoutesUpdate | None = await self._connection.read(call)
                return update
        except TimeoutError:
            self._connection.forget_leader()
            raise Unavailable("the leader has gone silent") from None

    async def _reports(self, has_ended: asyncio.Event) -> AsyncIterator[GatewayReport]:
        while not has_ended.is_set():
            self._is_due.clear()
            try:
                report = self._measure()
            except Exception as error:  # gRPC would only cancel the call.
                self._error = error
                return
            report.gateway_id, report.url = self._id, self._url
            report.version, report.leaving = self._version, self._is_leaving
            yield report
            await asyncio.sleep(_PAUSE_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_REPORT_SECONDS):
                    await self._is_due.wait()
