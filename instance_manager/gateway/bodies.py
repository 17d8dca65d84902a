"""Reading a request's body within the limits on its size, its pace and the gateway's memory."""

import asyncio
import time

from aiohttp import web
from aiohttp.http import HttpProcessingError

from instance_manager.gateway.limits import MIN_BYTES_PER_SECOND, Limits, Shares
from instance_manager.gateway.refusals import Refusal


class RequestBody:
    """A request's body, of which the beginning may be held in memory."""

    def __init__(
        self, request: web.BaseRequest, limits: Limits, memory: Shares, account: str
    ) -> None:
        self.held = bytearray()
        self.length = request.content_length
        self.exists = request.body_exists
        # Nothing is left to read from the caller.
        self.is_read = not self.exists
        self._request = request
        self._limits = limits
        self._memory = memory
        self._account = account
        self._size = 0
        self._patience = limits.caller_seconds
        self._check_size(self.length or 0)
        awaits_leave = request.headers.get("Expect", "").lower() == "100-continue"
        if awaits_leave and self.exists and request.transport and request.version >= (1, 1):
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    async def read(self) -> bytes:
        """The next piece from the caller, which is empty at the end."""
        content = self._request.content
        try:
            piece = content.read_nowait()
            if not piece and not content.at_eof():
                began = time.monotonic()
                async with asyncio.timeout(self._patience):
                    piece = await content.readany()
                self._patience -= time.monotonic() - began
        except TimeoutError:
            raise Refusal("slow_caller", "the request's body came too slowly") from None
        except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
            raise Refusal("bad_request", "the request's body is malformed or cut short") from None
        earned = len(piece) / MIN_BYTES_PER_SECOND
        self._patience = min(self._patience + earned, self._limits.caller_seconds)
        self._size += len(piece)
        self._check_size(self._size)
        self.is_read = content.at_eof()
        return piece

    async def hold(self) -> None:
        """Read the rest into memory. Cancelling this loses nothing."""
        while not self.is_read:
            if piece := await self.read():
                self._memory.take(self._account, len(piece))
                self.held += piece

    def release(self) -> None:
        if self.held:
            self._memory.give_back(self._account, len(self.held))
            self.held = bytearray()

    def _check_size(self, size: int) -> None:
        if size > self._limits.body_bytes:
            most = self._limits.body_bytes
            raise Refusal("body_too_large", f"a request's body may have at most {most:,} bytes")
