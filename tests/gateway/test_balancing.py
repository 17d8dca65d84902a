"""Which replica gets a request, waiting for one, and what the leader is told."""

import pytest

from instance_manager.gateway import balancing
from instance_manager.v1.gateway_service_pb2 import RoutesUpdate
from tests.gateway.rig import Held, echo, head, until, with_rig


@with_rig()
async def test_the_replica_with_the_fewest_requests_is_picked_and_equals_take_turns(rig):
    busy = await rig.replica(Held())
    rig.route(busy)
    stream = await rig.call()
    idle = [await rig.replica(echo) for _ in range(2)]
    rig.route(busy, *idle)
    assert [(await (await rig.call()).json())["host"] for _ in range(4)] == idle * 2
    stream.close()


@with_rig()
async def test_a_replica_that_refuses_connections_costs_no_request_and_is_avoided(rig):
    service = rig.route(rig.refusing_replica(), await rig.replica(echo))
    large = "x" * 200_000
    assert (await (await rig.call(data=large)).json())["body"] == large
    tried = service.replicas[0].turn
    assert tried
    assert [(await rig.call()).status for _ in range(3)] == [200] * 3
    assert service.replicas[0].turn == tried


@pytest.mark.parametrize("restarting", [False, True])
@with_rig()
async def test_a_request_waits_with_its_body_until_a_replica_appears(rig, restarting):
    service = rig.route(*[rig.refusing_replica()] * restarting)
    reader, writer = await rig.send(
        head("POST /services/chat/ HTTP/1.1", "Transfer-Encoding: chunked") + b"2\r\nab\r\n"
    )
    await until(lambda: service.waiting.value)
    assert rig.table.take_report().services["id-chat"].waiting == 1
    assert rig.urgent_reports == (not restarting)
    await rig.serve(echo)
    await until(lambda: service.in_flight.value)
    writer.write(b"2\r\ncd\r\n0\r\n\r\n")
    await reader.readuntil(b'"body": "abcd"')


@with_rig()
async def test_a_caller_who_hangs_up_behind_a_large_body_stops_waiting(rig):
    service = rig.route()
    size = 3_000_000
    opening = head("POST /services/chat/ HTTP/1.1", f"Content-Length: {size}")
    _, writer = await rig.send(opening + bytes(size))
    await until(lambda: service.waiting.value)
    writer.close()
    await until(lambda: not service.waiting.value)
    assert service.counts.statuses == {499: 1}


@with_rig(wait_seconds=0.02)
async def test_a_wait_has_a_limit(rig):
    for addresses in ([], [rig.refusing_replica()]):
        rig.route(*addresses)
        reply = await rig.call()
        assert (reply.status, (await reply.json())["error"]["code"]) == (503, "no_replica")


@with_rig(wait_seconds=0)
async def test_only_the_owner_and_admins_learn_why_there_is_no_replica(rig):
    rig.route(public=True, callers=["bob"], reason="gpu-07 is full")
    told = [
        who
        for who in ("ann", "root", "bob", "cat", None)
        if "gpu-07" in await (await rig.call(who=who)).text()
    ]
    assert told == ["ann", "root"]


@with_rig(wait_seconds=600)
async def test_a_wait_ends_when_the_service_is_scaled_to_zero_or_ends(rig):
    removal = RoutesUpdate(removed_routes=["id-chat"])
    for change in (lambda: rig.route(stopped=True), lambda: rig.router.apply(removal)):
        rig.route()
        request = rig.begin()
        await until(lambda: rig.table.services["id-chat"].waiting.value)
        change()
        assert (await request).status == 503


@pytest.mark.parametrize("update", [RoutesUpdate(removed_routes=["id-chat"]), None])
@with_rig()
async def test_a_leaving_replica_is_reported_until_its_last_request_ends(rig, update):
    address = await rig.replica(held := Held())
    rig.route(address)
    reply = await rig.call()
    rig.router.apply(update) if update else rig.route()
    assert rig.table.take_report().attempts == {address: 1}
    assert rig.urgent_reports == 0
    held.finish.set()
    assert await reply.read() == b"first\nlast\n"
    assert rig.urgent_reports == 1
    assert not rig.table.take_report().attempts


def test_a_level_is_averaged_over_time(monkeypatch):
    moments = iter([0, 1, 2, 4, 6])
    monkeypatch.setattr(balancing, "time", type("Clock", (), {"monotonic": moments.__next__}))
    level = balancing.Level()
    level.add(3)
    level.add(-2)
    assert level.take_mean(4) == (3 + 2) / 4
    assert level.take_mean(2) == 1
