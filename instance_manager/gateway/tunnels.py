"""WebSockets. After the handshake the gateway copies bytes, and holds back no message."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, cast

from aiohttp import StreamReader
from aiohttp.base_protocol import BaseProtocol

from instance_manager.gateway.connections import CallerConnection
from instance_manager.gateway.upstream import BUFFER_BYTES, Upstream

Write = Callable[[bytes], Awaitable[None]]


class _Bytes:
    """Stands where aiohttp expects a WebSocket parser, and queues what arrives unparsed."""

    def __init__(self, protocol: BaseProtocol) -> None:
        self.queue = StreamReader(protocol, BUFFER_BYTES, loop=asyncio.get_running_loop())

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self.queue.feed_data(data)
        return False, b""

    def feed_eof(self) -> None:
        self.queue.feed_eof()

    async def copy(self, write: Write) -> None:
        while data := await self.queue.readany():
            await write(data)


async def tunnel(caller: CallerConnection, to_caller: Write, upstream: Upstream) -> None:
    """Copy both ways until the replica closes. A caller who closes cancels this."""
    from_caller, from_replica = _Bytes(caller), _Bytes(upstream)
    caller.set_parser(cast(Any, from_caller))
    upstream.set_parser(from_replica, from_replica.queue)
    if upstream.transport is None:
        from_replica.feed_eof()
    sending = asyncio.create_task(from_caller.copy(upstream.writer.write))
    try:
        await from_replica.copy(to_caller)
    finally:
        sending.cancel()
        await asyncio.gather(sending, return_exceptions=True)
        # A caller may close right after its last messages, such as the one with its close code.
        if upstream.transport and (rest := from_caller.queue.read_nowait()):
            upstream.transport.write(rest)
