"""The client for asyncio. Its methods are written in calls/, and are shared with `Client`."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Self, Unpack

# These are slow to load, and would otherwise hold up the event loop at a submit.
import instance_manager.client.request
import instance_manager.common.yaml_files.models  # noqa: F401
from instance_manager.client.async_driver import AsyncDriver
from instance_manager.client.calls.every import AllCalls
from instance_manager.client.connection import Connection
from instance_manager.client.gateway_link import GatewayLink
from instance_manager.client.options import WorkloadOptions
from instance_manager.common.credentials import client_credentials
from instance_manager.v1.gateway_service_pb2 import GatewayReport, RoutesUpdate


@dataclass(frozen=True)
class AsyncLease:
    """GPUs on one node that are held for the caller, as `AsyncClient.lease` yields them."""

    id: str
    node: str
    gpu_uuids: tuple[str, ...]
    # As in `Lease`: once it is set, stop using the GPUs.
    lost: asyncio.Event


class AsyncClient(AllCalls):
    """`Client` for asyncio: the same methods as coroutines, and its streams as async iterators.

    Use it in `async with`, from any number of tasks on one event loop. Cancelling a task ends its
    call. `credentials` is a file; the default is the one that GIM_CREDENTIALS names, or else the
    local server's.
    """

    def __init__(self, credentials: str | os.PathLike[str] | None = None) -> None:
        loaded = client_credentials(credentials)
        super().__init__(Connection(AsyncDriver(*loaded), *loaded))

    async def close(self) -> None:
        try:
            await self._driver.close()
        finally:
            await self._connection.stop_watching()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @contextlib.asynccontextmanager
    async def lease(
        self,
        *,
        timeout: float | None = None,
        expires_after: float = 30,
        **options: Unpack[WorkloadOptions],
    ) -> AsyncIterator[AsyncLease]:
        """Wait for GPUs, and hold them for the length of the `async with` block.

        Options are those of `submit` that say what to claim. A task renews the lease, which ends
        `expires_after` seconds after this process dies or its event loop is blocked. Raises
        TimeoutError after `timeout`.
        """
        renewal = await self._take_lease(timeout, expires_after, options)
        try:
            yield renewal.held_as(AsyncLease)
        finally:
            await self._end_lease(renewal)

    @contextlib.asynccontextmanager
    async def gateway_link(
        self,
        apply: Callable[[RoutesUpdate], None],
        measure: Callable[[], GatewayReport],
        *,
        url: str = "",
    ) -> AsyncIterator[GatewayLink]:
        """Act as a gateway for the length of the `async with` block, across failovers.

        `apply` is given the routing table and each change to it. `measure` is called about each
        second, and returns a new report with its `services` and `attempts` filled in. `url` is
        where callers reach the gateway. Leave the block only once no request is in flight.
        """
        link = GatewayLink(self._connection, apply, measure, url)
        try:
            yield link
        finally:
            await link._leave()
