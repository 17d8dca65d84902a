"""One request's way to a replica, and the way of its reply back."""

import asyncio
import time
from typing import Final, cast

from aiohttp import StreamReader, web
from aiohttp.http import RawResponseMessage

from instance_manager.gateway import headers
from instance_manager.gateway.balancing import Replica, Service
from instance_manager.gateway.bodies import RequestBody
from instance_manager.gateway.connections import CallerConnection
from instance_manager.gateway.headers import as_sent, chunk
from instance_manager.gateway.limits import Limits, Shares
from instance_manager.gateway.refusals import Refusal
from instance_manager.gateway.table import owns
from instance_manager.gateway.tunnels import tunnel
from instance_manager.gateway.upstream import BROKEN, BUFFER_BYTES, Upstream, connect
from instance_manager.v1.gateway_service_pb2 import Caller

_UPGRADE: Final = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"
_CHUNKED: Final = b"Transfer-Encoding: chunked\r\n"
_READ_BODY: Final = ("POST", "PUT", "PATCH")


class Exchange:
    """One request, from when its headers have come until its reply has ended."""

    # Set before `forward` is called.
    body: RequestBody

    def __init__(self, request: web.BaseRequest, limits: Limits, waiting: Shares) -> None:
        self.request = request
        self.connection = cast(CallerConnection, request.protocol)
        self.caller: Caller | None = None
        self.secret = b""
        self.service: Service | None = None
        # The status that the caller has been sent, or 0.
        self.status = 0
        self.keep_alive = request.keep_alive
        self.interruption: Refusal | None = None
        self.address = self._from_proxy("X-Forwarded-For") or self.connection.address
        # Whose share of the limits it uses. No name has a space.
        self.account = f"from {self.address}"
        self._task = cast(asyncio.Task[object], asyncio.current_task())
        self._limits = limits
        self._waiting = waiting
        self._began = time.monotonic()
        self._is_websocket = (
            request.headers.get("Upgrade", "").lower() == "websocket"
            and "upgrade" in request.headers.get("Connection", "").lower()
            and not request.body_exists
        )

    def interrupt(self, refusal: Refusal) -> None:
        """End it from another task, wherever it is."""
        if self.interruption is None:
            self.interruption = refusal
            self._task.cancel()

    async def forward(self, service: Service, target: str, prefix: str) -> None:
        """Send the request to a replica, and its reply to the caller. Raises Refusal."""
        if (self.body.length or BUFFER_BYTES) < BUFFER_BYTES:
            await self.body.hold()
        head = self._head(target, prefix)
        deadline = time.monotonic() + self._limits.wait_seconds
        while True:
            replica = service.acquire() or await self._wait(service, deadline)
            try:
                if await self._try(service, replica, head):
                    return
            finally:
                service.release(replica)
            # Connections that time out can keep a request going round without ever waiting.
            if time.monotonic() > deadline + self._limits.caller_seconds:
                raise _no_replica(service, "has no replica that accepts connections")

    def _from_proxy(self, name: str) -> str:
        """Only the last value is the proxy's own. A caller may have written those before it."""
        if not self.connection.is_proxy:
            return ""
        return self.request.headers.getall(name, [""])[-1].rpartition(",")[2].strip()

    def _head(self, target: str, prefix: str) -> bytes:
        """The request's line and headers, except those that depend on the replica and the body."""
        request = self.request
        scheme = "https" if self.connection.is_tls else "http"
        host = self._from_proxy("X-Forwarded-Host") or request.headers.get("Host", "")
        own = (
            f"{request.method} {target} HTTP/1.1\r\n"
            f"X-Forwarded-For: {self.address}\r\n"
            f"X-Forwarded-Proto: {self._from_proxy('X-Forwarded-Proto') or scheme}\r\n"
            f"X-Forwarded-Host: {host}\r\n"
        )
        if prefix:
            own += f"X-Forwarded-Prefix: {prefix}\r\n"
        passed = headers.for_replica(request.raw_headers, self.secret)
        return as_sent(own) + passed + _UPGRADE * self._is_websocket

    async def _wait(self, service: Service, deadline: float) -> Replica:
        self._check_worth_waiting(service, deadline)
        # Others' backlogs must not keep a service from waking, so its first request always waits.
        self._waiting.take(self.account, even_if_full=not service.waiting.value)
        # A hang-up is seen only once the bytes before it have been read.
        reading = None if self.body.is_read else asyncio.create_task(self._hold_body())
        try:
            while True:
                await service.wait(deadline - time.monotonic())
                if service.replicas and reading:
                    reading.cancel()
                    await asyncio.wait([reading])
                    reading = None
                if replica := service.acquire():
                    return replica
                self._check_worth_waiting(service, deadline)
        finally:
            self._waiting.give_back(self.account)
            if reading:
                reading.cancel()

    def _check_worth_waiting(self, service: Service, deadline: float) -> None:
        if service.has_ended:
            raise _no_replica(service, "has ended")
        route = service.route
        if route.stopped and not service.replicas:
            raise _no_replica(service, "is scaled to zero")
        if time.monotonic() >= deadline:
            # The scheduler's reason can name nodes, quotas and other people's work.
            may_know = (
                route.reason and self.caller and (self.caller.admin or owns(self.caller, route))
            )
            why = f": {route.reason}" if may_know else ""
            raise _no_replica(service, f"had no ready replica in time{why}")

    async def _hold_body(self) -> None:
        try:
            await self.body.hold()
        except Refusal as refusal:
            self.interrupt(refusal)

    async def _try(self, service: Service, replica: Replica, head: bytes) -> bool:
        """Returns False if the replica cannot have seen the request."""
        body = self.body
        # A body that streams cannot be sent twice, so it does not risk an old connection.
        is_whole = body.is_read
        upstream = replica.idle_connection() if is_whole else None
        try:
            if upstream is None:
                upstream = await connect(replica.address)
        except OSError:
            replica.refused_at = time.monotonic()
            return False
        sending, is_clean = None, False
        try:
            try:
                upstream.send(self._opening(head, replica), self.request.method == "HEAD")
                if not is_whole:
                    sending = asyncio.create_task(self._send_rest(upstream))
                message, content = await upstream.reply()
            except BROKEN:
                if sending or not upstream.closed_first:
                    raise Refusal(
                        "replica_failed",
                        "the replica gave no valid reply; it may have acted on the request",
                    ) from None
                if not upstream.idle_since:
                    replica.refused_at = time.monotonic()
                return False
            body.release()
            await self._relay(service, upstream, message, content)
            # A replica that left the body unread would take it for the start of the next request,
            # which may be another caller's.
            was_read = not body.exists or (self.request.method in _READ_BODY and message.code < 300)
            is_unsent = upstream.transport and upstream.transport.get_write_buffer_size()
            is_clean = is_whole and was_read and not is_unsent
            return True
        finally:
            if is_clean:
                replica.keep(upstream)
            else:
                upstream.drop()
            if sending:
                sending.cancel()
                # aiohttp will read what is left of the body, and allows only one reader.
                await asyncio.wait([sending])

    def _opening(self, head: bytes, replica: Replica) -> bytes:
        body = self.body
        held: bytes | bytearray = body.held
        length = len(held) if body.is_read and body.exists else body.length
        if length is not None:
            framing = b"Content-Length: %d\r\n" % length
        elif body.exists:
            framing, held = _CHUNKED, chunk(bytes(held)) if held else b""
        else:
            framing = b""
        return b"%bHost: %b\r\n%b\r\n" % (head, replica.address.encode(), framing) + held

    async def _send_rest(self, upstream: Upstream) -> None:
        body, is_chunked = self.body, self.body.length is None
        try:
            while not body.is_read:
                if piece := await body.read():
                    await upstream.writer.write(chunk(piece) if is_chunked else piece)
            if is_chunked:
                await upstream.writer.write(chunk(b""))
        except Refusal as refusal:
            self.interrupt(refusal)
        except BROKEN:
            pass  # The replica may have answered already. Reading its reply tells.

    async def _relay(
        self,
        service: Service,
        upstream: Upstream,
        message: RawResponseMessage,
        content: StreamReader,
    ) -> None:
        if message.code == 101:
            if not (self._is_websocket and upstream.upgraded):
                raise Refusal("replica_failed", "the replica switched to another protocol")
            self.keep_alive = False
            await self._write(self._begin_reply(message, _UPGRADE))
            service.counts.first_byte(time.monotonic() - self._began)
            await tunnel(self.connection, self._write, upstream)
            return
        length = None if message.chunked else message.headers.get("Content-Length")
        has_body = self.request.method != "HEAD" and message.code not in (204, 304)
        is_unsized = has_body and length is None
        is_chunked = is_unsized and self.request.version >= (1, 1)
        if (is_unsized and not is_chunked) or not self.request.content.is_eof():
            self.keep_alive = False
        framing = b"Content-Length: %b\r\n" % as_sent(length) if length else _CHUNKED * is_chunked
        framing += b"Connection: keep-alive\r\n" if self.keep_alive else b"Connection: close\r\n"
        try:
            data, is_first = content.read_nowait(), True
            # The headers go at once, with whatever came with them.
            out = self._begin_reply(message, framing)
            while True:
                has_ended = content.at_eof()
                if is_first and (data or has_ended):
                    service.counts.first_byte(time.monotonic() - self._began)
                    is_first = False
                if data:
                    out += chunk(data) if is_chunked else data
                if has_ended:
                    break
                await self._write(out)
                data, out = await content.readany(), b""
            if is_unsized and not message.chunked and upstream.was_reset:
                await self._write(out)
                raise ConnectionResetError
        except BROKEN:
            raise Refusal("replica_failed", "the replica's reply broke off") from None
        await self._write(out + chunk(b"") if is_chunked else out)

    def _begin_reply(self, message: RawResponseMessage, own: bytes) -> bytes:
        self.status = message.code
        passed = headers.for_caller(message.raw_headers)
        return b"HTTP/1.1 %d %b\r\n%b%b\r\n" % (message.code, as_sent(message.reason), passed, own)

    async def _write(self, data: bytes) -> None:
        transport = self.connection.transport
        if transport is None or transport.is_closing():
            raise asyncio.CancelledError  # As aiohttp is about to do, since the caller has gone.
        transport.write(data)
        if transport.get_write_buffer_size() > BUFFER_BYTES:
            try:
                async with asyncio.timeout(self._limits.caller_seconds):
                    await self.request.writer.drain()
            except TimeoutError:
                raise Refusal("slow_caller", "the reply was read too slowly") from None
            except ConnectionError:
                raise asyncio.CancelledError from None


def _no_replica(service: Service, what: str) -> Refusal:
    return Refusal("no_replica", f"the service {service.route.name or service.route.id} {what}")
