"""Connections to replicas.

They use aiohttp's parser without its `ClientSession`, which sends some requests again by itself,
rewrites headers, and cannot tell whether a request reached the replica.
"""

import asyncio
import fcntl
import socket
import sys
import termios
from typing import Final

from aiohttp import ClientError, StreamReader
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError, RawResponseMessage, StreamWriter
from aiohttp.streams import EofStream

from instance_manager.gateway.limits import MAX_HEAD_BYTES

BUFFER_BYTES: Final = 64 * 1024
# What reading from a replica raises when the connection breaks, or its bytes are not HTTP.
BROKEN: Final = (ClientError, HttpProcessingError, EofStream, OSError)

# Long enough for one lost SYN to be sent again.
_CONNECT_SECONDS: Final = 2.0
_CONNECT_STEPS: Final = 20
# A machine that loses power closes nothing. These probes notice that after a silent minute.
_PROBES: Final = (
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
)


class Upstream(ResponseHandler):
    """One connection to a replica, which carries one request at a time."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self.writer = StreamWriter(self, loop)
        # When its last reply ended, or 0 if it has had none.
        self.idle_since = 0.0
        # The replica closed it before any byte of the current request arrived there.
        self.closed_first = False
        self.was_reset = False
        self._sent = 0

    @property
    def is_reusable(self) -> bool:
        return self.is_connected() and not self.should_close

    def send(self, data: bytes, is_head: bool) -> None:
        """Begin a request, with as much of it as is at hand."""
        if self.transport is None or self.transport.is_closing():
            self.closed_first = True
            raise ConnectionResetError
        self.set_response_params(
            skip_payload=is_head,
            read_until_eof=True,
            auto_decompress=False,
            read_bufsize=BUFFER_BYTES,
            max_field_size=MAX_HEAD_BYTES,
        )
        self._sent = len(data)
        self.transport.write(data)

    async def reply(self) -> tuple[RawResponseMessage, StreamReader]:
        while True:
            message, content = await self.read()
            if message.code >= 200 or message.code == 101:
                return message, content

    def eof_received(self) -> None:
        # A FIN acknowledges all that its sender had received. So if the whole request is still
        # unacknowledged, the replica closed without seeing it, and it is safe to send again.
        if self.transport is not None:
            queued = fcntl.ioctl(
                self.transport.get_extra_info("socket"), termios.TIOCOUTQ, bytes(4)
            )
            unsent = self.transport.get_write_buffer_size()
            self.closed_first = int.from_bytes(queued, sys.byteorder) + unsent >= self._sent
        super().eof_received()

    def connection_lost(self, exc: BaseException | None) -> None:
        self.was_reset = exc is not None
        super().connection_lost(exc)

    def drop(self) -> None:
        """Close at once, which is how HTTP cancels a request."""
        if self.transport is not None:
            self.transport.abort()


async def connect(address: str) -> Upstream:
    """Raises OSError, which includes TimeoutError."""
    host, _, port = address.rpartition(":")
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    # The time is counted in steps, so that a slow turn of our own loop uses up only one. Otherwise
    # a burst of requests would time out together, and then be tried again together, without end.
    def count_down(steps: int) -> None:
        nonlocal timer
        if steps:
            timer = loop.call_later(_CONNECT_SECONDS / _CONNECT_STEPS, count_down, steps - 1)
        else:
            limit.reschedule(0)

    async with asyncio.timeout(None) as limit:
        count_down(_CONNECT_STEPS)
        try:
            transport, upstream = await loop.create_connection(
                lambda: Upstream(loop), host.strip("[]"), int(port)
            )
        finally:
            timer.cancel()
    for option in _PROBES:
        transport.get_extra_info("socket").setsockopt(*option)
    return upstream
