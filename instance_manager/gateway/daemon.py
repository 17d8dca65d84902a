"""Starting and stopping the whole gateway."""

import asyncio
import asyncio.sslproto
import contextlib
import logging
import socket
import ssl
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from instance_manager import AsyncClient
from instance_manager.gateway.connections import Connections, Network
from instance_manager.gateway.limits import Limits
from instance_manager.gateway.refusals import Refusal
from instance_manager.gateway.routing import Router
from instance_manager.gateway.table import KnownRoutes
from instance_manager.v1.gateway_service_pb2 import RoutesUpdate

log = logging.getLogger(__name__)

_BACKLOG: Final = 4096
_UNSENT_BYTES: Final = 128 * 1024
# Linux's number for the option. conda's Python has no name for it.
_TCP_NOTSENT_LOWAT: Final = 25
_SWEEP_SECONDS: Final = 0.5
_FIRST_TABLE_SECONDS: Final = 2.0
_STOPPING_POLL_SECONDS: Final = 0.02
# asyncio's default is a buffer of 256 KiB for each TLS connection. A TLS record has at most 16.
_TLS_BUFFER_BYTES: Final = 17 * 1024


@dataclass(frozen=True)
class GatewaySettings:
    """Where and how a gateway listens."""

    listener: socket.socket
    url: str
    tls: ssl.SSLContext | None
    # The proxies in front, whose X-Forwarded-* headers are believed.
    proxies: Sequence[Network]
    limits: Limits


async def run_gateway(
    client: AsyncClient, settings: GatewaySettings, stop: asyncio.Event, hurry: asyncio.Event
) -> None:
    """Serve until `stop` is set. Open requests may then finish, unless `hurry` is set too.

    Raises GimError if the leader refuses the gateway, which could then learn of no revocation.
    """
    asyncio.sslproto.SSLProtocol.max_size = _TLS_BUFFER_BYTES
    # Otherwise the kernel takes megabytes for a slow reader, who then seems to have stalled.
    settings.listener.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    table = KnownRoutes(lambda: link.report_now())
    router = Router(table, settings.limits)
    connections = Connections(router.handle, settings.limits, settings.proxies, router.unrouted)
    loaded = asyncio.Event()

    def apply(update: RoutesUpdate) -> None:
        router.apply(update)
        loaded.set()

    async def serve() -> None:
        # Early callers wait in the socket's backlog, instead of being refused for a moment.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(loaded.wait(), _FIRST_TABLE_SECONDS)
        server = await asyncio.get_running_loop().create_server(
            connections,
            sock=settings.listener,
            backlog=_BACKLOG,
            ssl=settings.tls,
            ssl_handshake_timeout=settings.limits.caller_seconds if settings.tls else None,
        )
        log.info("the gateway is at %s", settings.url)
        try:
            await stop.wait()
        finally:
            server.close()
        await _drain(router, connections, hurry)

    async with client.gateway_link(apply, table.take_report, url=settings.url) as link:
        tasks = [
            asyncio.create_task(job)
            for job in (serve(), link.failure(), _sweep(table, connections))
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await _cut_off(router, connections)


async def _sweep(table: KnownRoutes, connections: Connections) -> None:
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        now = time.monotonic()
        connections.close_overdue(now)
        for service in table.services.values():
            for replica in service.replicas:
                replica.close_idle(now)


async def _drain(router: Router, connections: Connections, hurry: asyncio.Event) -> None:
    router.is_stopping = True
    seconds = connections.limits.shutdown_seconds
    deadline = time.monotonic() + seconds
    if router.exchanges:
        log.info("stopping; open requests have %g s to finish", seconds)
    while not hurry.is_set() and time.monotonic() < deadline:
        await asyncio.sleep(_STOPPING_POLL_SECONDS)
        if not any(connection.is_busy for connection in connections.open):
            return


async def _cut_off(router: Router, connections: Connections) -> None:
    for exchange in router.exchanges:
        exchange.interrupt(Refusal("unavailable", "the gateway is stopping"))
    while router.exchanges:
        await asyncio.sleep(_STOPPING_POLL_SECONDS)
    for connection in list(connections.open):
        connection.force_close()
