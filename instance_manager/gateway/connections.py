"""Callers' connections, and the limits that apply before there is a request to answer."""

import asyncio
import ipaddress
import math
import socket
import struct
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, cast

from aiohttp import web
from aiohttp.http_exceptions import LineTooLong

from instance_manager.gateway.limits import (
    IDLE_SECONDS,
    MAX_HEAD_BYTES,
    MAX_LINE_BYTES,
    Limits,
    Shares,
)
from instance_manager.gateway.metrics import Counts
from instance_manager.gateway.refusals import Refusal
from instance_manager.gateway.upstream import BUFFER_BYTES

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def headers_too_large() -> Refusal:
    return Refusal(
        "headers_too_large",
        f"a request's line and each header may have {MAX_LINE_BYTES:,} bytes, "
        f"and all of them {MAX_HEAD_BYTES:,}",
    )


class Connections:
    """All callers' connections. Calling it makes the protocol for a new one."""

    def __init__(
        self,
        handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        limits: Limits,
        proxies: Sequence[Network],
        counts: Counts,
    ) -> None:
        self.limits = limits
        self.proxies = proxies
        self.counts = counts
        self.open: set[CallerConnection] = set()
        self.shares = Shares("connections", limits.connections)
        self.loop = asyncio.get_running_loop()
        self.server = web.Server(handler, request_factory=self._request, handler_cancellation=True)

    def __call__(self) -> "CallerConnection":
        return CallerConnection(self)

    def _request(self, message: Any, payload: Any, protocol: Any, *rest: Any) -> web.BaseRequest:
        protocol.begin_request()
        writer, task = rest
        return web.BaseRequest(message, payload, protocol, writer, task, self.loop)

    def close_overdue(self, now: float) -> None:
        """One sweep costs less than a timer for each request."""
        for connection in [each for each in self.open if each.deadline <= now]:
            connection.expire()


class CallerConnection(web.RequestHandler):
    """One caller's connection."""

    def __init__(self, everyone: Connections) -> None:
        super().__init__(
            everyone.server,
            loop=everyone.loop,
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            keepalive_timeout=2 * IDLE_SECONDS,
            max_line_size=MAX_LINE_BYTES,
            max_field_size=MAX_LINE_BYTES,
            read_bufsize=BUFFER_BYTES,
        )
        self.address = ""
        self.is_proxy = False
        self.is_tls = False
        self.deadline = time.monotonic() + everyone.limits.caller_seconds
        self._everyone = everyone
        self._account = ""
        self._is_refused = False
        # How much of the next request's head has come, or None if no request is awaited.
        self._head_bytes: int | None = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        # aiohttp forgets its transport when it closes it, though unsent bytes can keep it open.
        self._wire = cast(asyncio.Transport, transport)
        self.address = (transport.get_extra_info("peername") or ("::",))[0]
        self.is_tls = transport.get_extra_info("sslcontext") is not None
        self._everyone.open.add(self)
        peer, proxies = ipaddress.ip_address(self.address), self._everyone.proxies
        self.is_proxy = any(peer in network for network in proxies)
        try:
            if proxies and not (self.is_proxy or self.is_tls or peer.is_loopback):
                raise Refusal("bad_request", "this gateway takes plain HTTP only from its proxy")
            # A proxy speaks for many callers, so it is not held to one caller's share.
            account = str(id(self)) if self.is_proxy else self.address
            self._everyone.shares.take(account)
            self._account = account
        except Refusal as refusal:
            self._refuse(refusal)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._everyone.open.discard(self)
        if self._account:
            self._everyone.shares.give_back(self._account)

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        super().data_received(data)
        if data and self._head_bytes is not None:
            if not self._head_bytes:
                self.deadline = time.monotonic() + self._everyone.limits.caller_seconds
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                # These bytes may be mostly a body, in which case the request begins first.
                self._everyone.loop.call_soon(self._check_head)

    def _check_head(self) -> None:
        if (self._head_bytes or 0) > MAX_HEAD_BYTES:
            self._refuse(headers_too_large())

    @property
    def is_busy(self) -> bool:
        """Whether closing it now would lose a request or a part of a reply."""
        if self.deadline == math.inf or self._is_ending_tls:
            return True
        return bool(self._head_bytes or self._wire.get_write_buffer_size())

    @property
    def _is_ending_tls(self) -> bool:
        """asyncio puts its own limit on this, and meanwhile the transport's methods can raise."""
        return self.is_tls and self._wire.is_closing()

    def begin_request(self) -> None:
        self._head_bytes, self.deadline = None, math.inf

    def end_request(self, keep_alive: bool) -> None:
        self._head_bytes = 0 if keep_alive else None
        seconds = IDLE_SECONDS if keep_alive else self._everyone.limits.caller_seconds
        self.deadline = time.monotonic() + seconds

    def expire(self) -> None:
        if self._is_ending_tls:
            return
        if self._head_bytes:
            self._refuse(Refusal("slow_caller", "the request's headers came too slowly"))
        else:
            self._wire.abort()

    def break_off(self) -> None:
        """Reset the connection. After a plain close, a reply with no length would look whole."""
        if self._is_ending_tls:
            return
        if not self._wire.is_closing():
            at_once = struct.pack("ii", 1, 0)
            sock = self._wire.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, at_once)
        self._wire.abort()

    def _refuse(self, refusal: Refusal) -> None:
        self._count(refusal)
        if not self._wire.is_closing():
            self._wire.write(refusal.last_reply())
        # Closing now, with the request unread, would reset the connection and lose the reply. So
        # ignore what comes, until the caller closes or the next sweep does.
        self._is_refused = True
        self._head_bytes, self.deadline = None, time.monotonic() + 0.1

    def _count(self, refusal: Refusal) -> None:
        self._everyone.counts.statuses[refusal.status] += 1
        self._everyone.counts.errors[refusal.code] += 1

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp's own answer to a malformed request logs it, and so perhaps a token."""
        self.end_request(keep_alive=False)
        if status != 400:
            return super().handle_error(request, status, exc, message)
        if isinstance(exc, LineTooLong) or "Too many headers" in (message or ""):
            refusal = headers_too_large()
        else:
            refusal = Refusal("bad_request", "the request is not valid HTTP")
        self._count(refusal)
        response = response_to(refusal)
        response.force_close()
        return response


def response_to(refusal: Refusal) -> web.Response:
    return web.Response(status=refusal.status, body=refusal.body(), headers=refusal.headers())
