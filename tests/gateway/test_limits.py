"""What a caller gets past each limit."""

import asyncio
import math
import ssl
import time

import pytest
from aiohttp import web

from gim_storage import InMemoryStorage
from instance_manager.controller.cluster import Cluster
from instance_manager.gateway.tls import tls_context
from instance_manager.server.auth.tls import identity_from_cluster
from tests.gateway.rig import Held, echo, head, until, with_rig

POST = "POST /services/chat/ HTTP/1.1"
CHUNKED = head(POST, "Transfer-Encoding: chunked")


@with_rig(body_bytes=10)
async def test_a_large_body_gets_413_whether_or_not_it_states_its_length(rig):
    await rig.serve(echo)
    assert (await rig.call(data=bytes(10))).status == 200
    assert await rig.status_of(head(POST, "Content-Length: 11", "Expect: 100-continue")) == 413
    assert await rig.status_of(CHUNKED + b"b\r\n" + bytes(11)) == 413


@with_rig()
async def test_large_headers_get_431_and_nonsense_400(rig, caplog):
    await rig.serve(echo)
    many = [f"H{number}: {'x' * 8000}" for number in range(9)]
    assert await rig.status_of(head(POST, *many[:7])) == 200
    assert await rig.status_of(head(POST, *many)) == 431
    assert await rig.status_of(head(POST, *many)[:-2]) == 431
    assert await rig.status_of(head(POST, "H: " + "x" * 17_000)) == 431
    assert await rig.status_of(head(POST, "Content-Length: 1", "Transfer-Encoding: chunked")) == 400
    assert await rig.status_of(head(POST, "Authorization : secret-ann")) == 400
    assert "secret" not in caplog.text


@with_rig()
async def test_slow_headers_get_408_and_only_idle_connections_are_closed(rig):
    await rig.serve(held := Held())
    stream = await rig.call()
    slow, _ = await rig.send(b"GET /serv")
    idle, _ = await rig.send(b"")
    await until(lambda: [each.is_busy for each in rig.connections.open].count(True) == 2)
    await until(lambda: len(rig.connections.open) == 3)
    rig.connections.close_overdue(time.monotonic() + 21)
    assert b" 408 " in await slow.readline()
    assert await idle.read() == b""
    held.finish.set()
    assert await stream.read() == b"first\nlast\n"


@with_rig(caller_seconds=0.05)
async def test_a_body_that_stalls_or_trickles_gets_408(rig):
    await rig.serve(echo)
    assert await rig.status_of(CHUNKED + b"1\r\na\r\n") == 408
    reader, writer = await rig.send(head(POST, "Content-Length: 60000"))
    reply = asyncio.create_task(reader.readline())
    while not reply.done():
        writer.write(b"a")
        await asyncio.wait([reply], timeout=0.01)
    assert b" 408 " in reply.result()


@with_rig(caller_seconds=0.05)
async def test_a_caller_who_stops_reading_is_cut_off(rig):
    async def endless(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(bytes(2**18))

    service = await rig.serve(endless)
    await rig.send(head())
    await until(lambda: service.counts.errors)
    assert (service.counts.errors, service.in_flight.value) == ({"slow_caller": 1}, 0)


@pytest.mark.parametrize("size", [0, 100])
@with_rig(waiting=4, buffer_bytes=200)
async def test_one_caller_gets_half_of_the_room_for_waiting_requests(rig, size):
    """With bodies the bytes run out first, and without them the count."""
    service = rig.route(callers=["bob", "cat"])
    share = 1 if size else 2
    waiting = []
    for who in ("ann", "bob"):
        waiting += [rig.begin(who=who, data=bytes(size)) for _ in range(share)]
        await until(lambda: service.waiting.value == len(waiting))  # noqa: B023
        assert (await rig.call(who=who, data=bytes(size))).status == 429
    assert (await rig.call(who="cat", data=bytes(size))).status == 503
    await rig.serve(echo, callers=["bob", "cat"])
    assert {reply.status for reply in await asyncio.gather(*waiting)} == {200}
    assert (await rig.call(who="cat", data=bytes(size))).status == 200


@with_rig(waiting=2)
async def test_one_services_backlog_does_not_keep_another_from_waking(rig):
    crowded, asleep = rig.route(public=True), rig.route(name="other", callers=["cat"])
    for who in ("ann", None):
        rig.begin(who=who)
    await until(lambda: crowded.waiting.value == 2)
    first = rig.begin("/services/other/", who="cat")
    await until(lambda: asleep.waiting.value or first.done())
    assert (await rig.call("/services/other/", who="root")).status == 503
    await rig.serve(echo, name="other", callers=["cat"])
    assert (await first).status == 200


@with_rig(connections=2)
async def test_one_address_gets_half_of_the_connections(rig):
    health = head("GET /healthz HTTP/1.1")
    sources = ["127.0.0.1", "127.0.0.1", "127.0.0.2", "127.0.0.3"]
    assert [await rig.status_of(health, source) for source in sources] == [200, 429, 200, 503]
    rig.connections.close_overdue(math.inf)
    await until(lambda: not rig.connections.open)
    assert await rig.status_of(health) == 200


@with_rig()
async def test_the_sweep_survives_a_tls_connection_that_is_slow_to_close(rig, tmp_path):
    identity = identity_from_cluster(Cluster(InMemoryStorage()), ["127.0.0.1"])
    (pem := tmp_path / "tls.pem").write_bytes(identity.certificate + identity.key)
    address = await rig.listen(rig.connections, tls_context(pem, pem))
    trusting = ssl.create_default_context(cadata=identity.ca.decode())
    _, writer = await asyncio.open_connection(*address.split(":"), ssl=trusting)
    writer.transport.pause_reading()
    await until(lambda: rig.connections.open)
    [connection] = rig.connections.open
    # asyncio's transport is unusable after a second close, which aiohttp can make.
    connection.transport.close()
    connection.force_close()
    rig.connections.close_overdue(math.inf)
    assert connection.is_busy
    writer.transport.abort()
    await until(lambda: not rig.connections.open)
