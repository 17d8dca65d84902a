"""What passes between a caller and a replica, and what happens when either fails."""

import asyncio
import gzip
import json
import math
import os
import socket
import struct

import aiohttp
import pytest
from aiohttp import web

from instance_manager.controller.commands.job_tokens import job_token
from instance_manager.controller.commands.tokens import new_token
from instance_manager.gateway.table import hash_of
from instance_manager.v1.cluster_pb2 import Token
from instance_manager.v1.gateway_service_pb2 import RoutesUpdate
from instance_manager.v1.workload_pb2 import Workload
from tests.gateway.rig import Held, echo, head, until, with_rig

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


@with_rig()
async def test_the_method_path_query_and_body_arrive_unchanged(rig):
    await rig.serve(echo)
    targets = {
        "/a%2Fb/../%7e//c?x=%20+&x=&y": "/a%2Fb/../%7e//c?x=%20+&x=&y",
        "//other.invalid/@x": "//other.invalid/@x",
        "": "/",
        "?a=/b": "/?a=/b",
    }
    for sent, arrives in targets.items():
        reply = await rig.call(f"/services/chat{sent}", method="PROPFIND", data=b"\xff\x00")
        seen = await reply.json()
        assert (seen["method"], seen["target"], seen["body"]) == ("PROPFIND", arrives, "\xff\x00")


@with_rig()
async def test_no_host_or_absolute_url_steers_a_request(rig):
    reached = []
    other = await rig.raw_replica(lambda *_: reached.append(1))
    service = await rig.serve(echo)
    seen = await (await rig.call(headers=[("Host", other)])).json()
    assert seen["host"] == service.replicas[0].address
    for line in (f"GET http://{other}/services/chat/", f"GET http://{other}/", f"CONNECT {other}"):
        assert await rig.status_of(head(f"{line} HTTP/1.1")) in (200, 400, 404)
    assert not reached


@with_rig()
async def test_a_replica_sees_no_token_and_no_forged_or_hop_by_hop_header(rig):
    service = await rig.serve(echo)
    dropped = ["X-Forwarded-For", "X_Forwarded_For", "X-Forwarded-Port", "Forwarded", "X-Real-IP"]
    dropped += ["X-Api-Key", "Proxy-Authorization", "Keep-Alive", "TE", "Private"]
    sent = [*(f"{name}: forged" for name in dropped), "Connection: close, Private"]
    sent += ["Api-Key: secret-ann", "Twice: 1", "Twice: caf\xe9", "Cookie: a=1"]
    reader, _ = await rig.send(head("GET /services/chat/ HTTP/1.1", *sent))
    seen = json.loads((await reader.read()).split(b"\r\n\r\n")[1])
    assert sorted(seen["headers"]) == [
        ["cookie", "a=1"],
        ["host", service.replicas[0].address],
        ["twice", "1"],
        ["twice", "caf\xe9"],
        ["x-forwarded-for", "127.0.0.1"],
        ["x-forwarded-host", "gateway"],
        ["x-forwarded-prefix", "/services/chat"],
        ["x-forwarded-proto", "http"],
    ]


@with_rig()
async def test_a_public_service_sees_no_token_that_came_in_another_header(rig):
    await rig.serve(echo, public=True)
    _, token = new_token(Token(name="ann"), "root", 0)
    sent = {"Api-Key": token, "Sec-WebSocket-Protocol": f"key.{token}, b", "Job": "gim_demo"}
    sent["Own"] = own = job_token(b"secret", Workload(id="15_3"), "attempt")
    seen = await (await rig.call(who=None, headers=sent.items())).text()
    assert (token in seen, own in seen, "gim_demo" in seen) == (False, False, True)


@with_rig(proxies=["127.0.0.1"])
async def test_only_a_trusted_proxys_own_values_are_believed(rig):
    await rig.serve(echo)
    sent = [
        "X-Forwarded-For: 192.0.2.1, 192.0.2.2",
        "X-Forwarded-Proto: https",
        "Connection: close",
    ]
    for source, expected in (("127.0.0.1", b'"192.0.2.2"'), ("127.0.0.2", b'"127.0.0.2"')):
        reader, _ = await rig.send(head("GET /services/chat/ HTTP/1.1", *sent), source)
        reply = await reader.read()
        assert expected in reply
        assert (b'"https"' in reply) == (source == "127.0.0.1")


@with_rig()
async def test_compression_cookies_and_redirects_pass_untouched(rig):
    packed = gzip.compress(b"text")

    async def redirect(request):
        assert "Cookie" not in request.headers
        headers = [("Location", "/there"), ("Set-Cookie", "a=1"), ("Set-Cookie", "b=2")]
        headers += [("Content-Encoding", "gzip"), ("Keep-Alive", "timeout=1")]
        return web.Response(status=302, body=await request.read(), headers=headers)

    await rig.serve(redirect)
    for _ in range(2):
        reply = await rig.call(data=packed, headers=[("Content-Encoding", "gzip")])
        assert (reply.status, await reply.read()) == (302, packed)
        assert reply.headers.getall("Set-Cookie") == ["a=1", "b=2"]
        assert "Keep-Alive" not in reply.headers


@with_rig()
async def test_replies_without_a_body_leave_the_connection_usable(rig):
    async def answer(request):
        status = int(request.path[1:])
        return web.Response(status=status, text="four" if status == 200 else None)

    await rig.serve(answer)
    lines = ["HEAD /services/chat/200", "GET /services/chat/204", "GET /services/chat/304"]
    last = head("GET /services/chat/200 HTTP/1.1", "Connection: close")
    reader, _ = await rig.send(b"".join(head(f"{line} HTTP/1.1") for line in lines) + last)
    *heads, body = (await reader.read()).split(b"\r\n\r\n")
    assert [each[9:12] for each in heads] == [b"200", b"204", b"304", b"200"]
    assert b"Content-Length: 4" in heads[0]
    assert body == b"four"


@with_rig()
async def test_both_bodies_stream_at_once(rig):
    async def repeat(request):
        response = web.StreamResponse()
        await response.prepare(request)
        async for piece in request.content.iter_any():
            await response.write(piece)
        return response

    await rig.serve(repeat)
    opening = head(
        "PUT /services/chat/ HTTP/1.1", "Transfer-Encoding: chunked", "Expect: 100-continue"
    )
    reader, writer = await rig.send(opening)
    await reader.readuntil(b"100 Continue\r\n\r\n")
    for word in (b"one", b"two"):
        writer.write(b"3\r\n%b\r\n" % word)
        await reader.readuntil(word)
    writer.write(b"0\r\n\r\n")
    assert await reader.read() == b"\r\n0\r\n\r\n"

    large = os.urandom(1_000_000)
    assert await (await rig.call(data=large)).read() == large


@pytest.mark.parametrize("version", ["1.1", "1.0"])
@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: 9\r\n\r\npart",
        b"Transfer-Encoding: chunked\r\n\r\n4\r\npart\r\n",
        b"\r\npart",
    ],
)
@with_rig()
async def test_a_reply_that_breaks_off_looks_broken(rig, rest, version):
    seen = asyncio.Event()

    async def break_off(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\n" + rest)
        await seen.wait()
        if rest == b"\r\npart":  # With no framing, only a reset tells.
            linger = struct.pack("ii", 1, 0)
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        writer.close()

    service = rig.route(await rig.raw_replica(break_off))
    reader, _ = await rig.send(head(f"GET /services/chat/ HTTP/{version}"))
    await reader.readuntil(b"part")
    seen.set()
    with pytest.raises(ConnectionResetError):
        await reader.read()
    assert service.counts.errors == {"replica_failed": 1}


@with_rig()
async def test_a_reply_that_ends_with_its_connection_is_whole(rig):
    async def old_style(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.0 200 OK\r\n\r\nall of it")
        writer.close()

    rig.route(await rig.raw_replica(old_style))
    for _ in range(2):
        assert await (await rig.call()).read() == b"all of it"


@pytest.mark.parametrize("method", ["GET", "POST"])
@with_rig()
async def test_a_request_that_a_replica_read_is_never_sent_again(rig, method):
    read = []

    async def fail_the_second(reader, writer):
        read.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(OK)
        read.append(await reader.readuntil(b"\r\n\r\n"))
        writer.close()

    await rig.route_with_reuse(await rig.raw_replica(fail_the_second))
    read.clear()
    assert [(await rig.call(method=method)).status for _ in range(2)] == [200, 502]
    assert len(read) == 2


@with_rig()
async def test_a_request_that_crosses_the_close_of_a_kept_connection_is_sent_again(rig):
    writers = []

    async def answer_once(reader, writer):
        await reader.readuntil(b"body")
        writers.append(writer)
        writer.write(OK)

    replica = await rig.route_with_reuse(await rig.raw_replica(answer_once))
    writers.clear()
    assert (await rig.call(data=b"body")).status == 200
    take, lost = replica.idle_connection, []

    def take_and_lose_the_race():
        if (upstream := take()) is not None:
            lost.append(upstream)
            writers[0].get_extra_info("socket").shutdown(socket.SHUT_RDWR)
        return upstream

    replica.idle_connection = take_and_lose_the_race
    assert (await rig.call(data=b"body")).status == 200
    assert (len(lost), len(writers)) == (1, 2)


@pytest.mark.parametrize(("method", "status"), [("GET", b"200"), ("POST", b"404")])
@with_rig()
async def test_a_body_that_a_replica_ignored_is_not_put_before_the_next_request(
    rig, method, status
):
    lines = []

    async def ignore_odd_bodies(reader, writer):
        while line := await reader.readline():
            lines.append(line)
            await reader.readuntil(b"\r\n\r\n")
            if b"/odd" in line:
                writer.write(OK.replace(b"200", status))
            else:
                await reader.readexactly(4)
                writer.write(OK)

    await rig.route_with_reuse(await rig.raw_replica(ignore_odd_bodies))
    await rig.call("/services/chat/odd", method=method, data=b"POST /stolen?")
    await rig.call(data=b"body")
    assert lines[-1] == b"POST / HTTP/1.1\r\n"


@with_rig()
async def test_no_connection_is_reused_with_a_replica_that_closes_them_unannounced(rig):
    closing = asyncio.Event()

    async def answer_once(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(OK)
        await closing.wait()
        writer.close()

    [replica] = rig.route(await rig.raw_replica(answer_once)).replicas
    assert [(await rig.call()).status for _ in range(3)] == [200] * 3
    closing.set()
    await until(lambda: not replica._idle[0].is_connected())
    closing.clear()
    replica.close_idle(math.inf)
    assert [(await rig.call()).status for _ in range(3)] == [200] * 3


@with_rig()
async def test_a_caller_who_hangs_up_cancels_the_request(rig):
    service = await rig.serve(held := Held())
    reply = await rig.call()
    assert await reply.content.readline() == b"first\n"
    reply.close()
    await until(lambda: held.cancelled and not service.in_flight.value)


async def chatter(request):
    if "refuse" in request.query:
        return web.Response(status=403, text="no")
    socket = web.WebSocketResponse(protocols=["b"], max_msg_size=0)
    await socket.prepare(request)
    async for message in socket:
        if message.data == "bye":
            await socket.close(code=4321, message=b"done")
        else:
            await socket.send_bytes(message.data)
    chatter.close_code = socket.close_code
    return socket


@with_rig()
async def test_a_websocket_keeps_its_subprotocol_messages_and_close_codes(rig):
    service = await rig.serve(chatter)
    socket = await rig.websocket(protocols=["a", "b"])
    assert socket.protocol == "b"
    large = os.urandom(5_000_000)
    await socket.send_bytes(large)
    assert await socket.receive_bytes() == large
    assert service.in_flight.value == 1
    await socket.send_str("bye")
    closing = await socket.receive()
    assert (closing.data, closing.extra) == (4321, "done")

    await (await rig.websocket()).close(code=4001)
    await until(lambda: getattr(chatter, "close_code", 0) == 4001 and not service.in_flight.value)
    with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
        await rig.websocket(params={"refuse": "1"})


@with_rig()
async def test_withdrawn_access_cuts_a_websocket(rig):
    service = await rig.serve(chatter)
    socket = await rig.websocket()
    rig.router.apply(RoutesUpdate(removed_callers=[hash_of(b"secret-ann")]))
    await socket.receive()
    assert socket.close_code == aiohttp.WSCloseCode.ABNORMAL_CLOSURE
    assert service.in_flight.value == 0
