"""A gateway's listener and real back ends on one event loop, with routes that the test sets."""

import asyncio
import contextlib
import dataclasses
import functools
import inspect
import ipaddress
import math
import socket

import aiohttp
from aiohttp import web
from yarl import URL

from instance_manager.gateway.connections import Connections
from instance_manager.gateway.limits import Limits
from instance_manager.gateway.routing import Router
from instance_manager.gateway.table import KnownRoutes, hash_of
from instance_manager.v1.gateway_service_pb2 import Caller, Endpoint, Route, RoutesUpdate

LIMITS = Limits(2**25, 2**26, 100, 10, wait_seconds=20, caller_seconds=20, shutdown_seconds=1)
CALLERS = [
    Caller(token_hash=hash_of(f"secret-{name}".encode()), name=name, admin=name == "root")
    for name in ("ann", "bob", "cat", "root")
]


def with_rig(proxies=(), **limits):
    """Runs an async test, which takes the rig as its first argument."""

    def decorate(test):
        async def run(**arguments):
            async with asyncio.timeout(30), contextlib.AsyncExitStack() as stack:
                rig = Rig(stack, dataclasses.replace(LIMITS, **limits))
                await rig.start([ipaddress.ip_network(proxy) for proxy in proxies])
                await test(rig, **arguments)

        @functools.wraps(test)
        def wrapper(**arguments):
            asyncio.run(run(**arguments))

        _, *rest = inspect.signature(test).parameters.values()
        wrapper.__signature__ = inspect.Signature(rest)
        return wrapper

    return decorate


async def until(check):
    while not check():
        await asyncio.sleep(0.002)


class Rig:
    def __init__(self, stack, limits):
        self.stack, self.limits = stack, limits
        self.urgent_reports = 0
        self.table = KnownRoutes(self._report_now)
        self.router = Router(self.table, limits)

    def _report_now(self):
        self.urgent_reports += 1

    async def start(self, proxies):
        self.connections = Connections(
            self.router.handle, self.limits, proxies, self.router.unrouted
        )
        self.address = await self.listen(self.connections)
        self.router.apply(RoutesUpdate(whole=True, callers=CALLERS))
        session = aiohttp.ClientSession(auto_decompress=False, cookie_jar=aiohttp.DummyCookieJar())
        self.session = await self.stack.enter_async_context(session)

    async def listen(self, protocol, tls=None):
        server = await asyncio.get_running_loop().create_server(protocol, "127.0.0.1", 0, ssl=tls)
        self.stack.callback(server.close)
        return f"127.0.0.1:{server.sockets[0].getsockname()[1]}"

    async def replica(self, handler):
        return await self.listen(
            web.Server(handler, handler_cancellation=True, auto_decompress=False)
        )

    async def raw_replica(self, handler):
        """`handler` takes a stream's reader and writer."""
        return await self.listen(
            lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader(), handler)
        )

    def refusing_replica(self):
        bound = self.stack.enter_context(socket.socket())
        bound.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{bound.getsockname()[1]}"

    def route(self, *addresses, name="chat", **fields):
        """Set a route of ann's. Each attempt's id is its address."""
        endpoints = [Endpoint(attempt_id=address, address=address) for address in addresses]
        route = Route(id=f"id-{name}", name=name, owner="ann", endpoints=endpoints, **fields)
        self.router.apply(RoutesUpdate(routes=[route]))
        return self.table.services[route.id]

    async def route_with_reuse(self, address):
        """Returns the replica, once it has been seen to keep a connection open."""
        [replica] = self.route(address).replicas
        await self.call(data=b"body")
        replica.close_idle(math.inf)
        return replica

    async def serve(self, handler, **fields):
        return self.route(await self.replica(handler), **fields)

    async def call(self, path="/services/chat/", who="ann", method=None, headers=(), **options):
        method = method or ("POST" if options.keys() & {"data", "json"} else "GET")
        headers = [*headers, *([("Authorization", f"Bearer secret-{who}")] if who else [])]
        url = URL(f"http://{self.address}{path}", encoded=True)
        return await self.session.request(
            method, url, headers=headers, allow_redirects=False, **options
        )

    def begin(self, *arguments, **options):
        task = asyncio.create_task(self.call(*arguments, **options))
        self.stack.callback(task.cancel)
        return task

    async def websocket(self, **options):
        headers = {"Authorization": "Bearer secret-ann"}
        url = f"http://{self.address}/services/chat/"
        return await self.session.ws_connect(url, headers=headers, max_msg_size=0, **options)

    async def send(self, data, source="127.0.0.1"):
        """Send bytes on a new connection, and return its reader and writer."""
        host, port = self.address.split(":")
        reader, writer = await asyncio.open_connection(host, port, local_addr=(source, 0))
        self.stack.callback(lambda: writer.transport.abort())
        writer.write(data)
        return reader, writer

    async def status_of(self, data, source="127.0.0.1"):
        reader, _ = await self.send(data, source)
        return int((await reader.readline()).split()[1])


def head(line="GET /services/chat/ HTTP/1.1", *headers):
    lines = [line, "Host: gateway", "Authorization: Bearer secret-ann", *headers, "", ""]
    return "\r\n".join(lines).encode("latin-1")


async def echo(request):
    body = await request.content.read()
    headers = [
        [name.decode().lower(), value.decode("latin-1")] for name, value in request.raw_headers
    ]
    seen = {"method": request.method, "target": request.raw_path, "headers": headers}
    return web.json_response({**seen, "body": body.decode("latin-1"), "host": request.host})


class Held:
    """A handler that sends one event, and ends when the test says so."""

    def __init__(self):
        self.open, self.cancelled, self.finish = 0, 0, asyncio.Event()

    async def __call__(self, request):
        self.open += 1
        try:
            response = web.StreamResponse(headers={"Replica": request.host})
            await response.prepare(request)
            await response.write(b"first\n")
            await self.finish.wait()
            await response.write(b"last\n")
            return response
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        finally:
            self.open -= 1
