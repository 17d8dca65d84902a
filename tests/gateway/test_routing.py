"""Who may call what, and what they may learn."""

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from instance_manager.gateway.table import may_call
from instance_manager.v1.gateway_service_pb2 import Caller, Route, RoutesUpdate
from tests.gateway.rig import CALLERS, Held, echo, until, with_rig


@with_rig()
async def test_a_forbidden_service_or_model_looks_like_a_missing_one(rig):
    async def answers():
        replies = [
            await rig.call(path, who, **options)
            for who in ("cat", "unknown", None)
            for path, options in (
                ("/services/chat/", {}),
                ("/v1/models/m", {}),
                ("/v1/completions", {"json": {"model": "m"}}),
            )
        ]
        return [(reply.status, await reply.read()) for reply in replies]

    missing = await answers()
    assert [status for status, _ in missing] == [404] * 3 + [401] * 6
    await rig.serve(echo, models=["m"], callers=["bob"])
    assert await answers() == missing
    for who in ("ann", "bob", "root"):
        assert (await rig.call("/v1/completions", who, json={"model": "m"})).status == 200
    assert (await rig.call("/services/id-chat/", None, headers=[("X-Api-Key", "secret-bob")])).ok


@with_rig()
async def test_anyone_may_use_a_public_model_and_sees_no_other(rig):
    await rig.serve(echo, models=["private"])
    await rig.serve(echo, name="open", models=["open"], public=True)
    for who in (None, "unknown", "cat"):
        listed = await (await rig.call("/v1/models", who)).json()
        assert [model["id"] for model in listed["data"]] == ["open"]
        reply = await rig.call("/v1/realtime?model=open", who)
        assert reply.status == 200
        assert "secret" not in await reply.text()


def test_a_user_with_an_admins_name_does_not_own_the_admins_service():
    route = Route(owner="ann", owner_is_admin=True)
    assert not may_call(Caller(name="ann"), route)
    assert may_call(Caller(name="ann", of_admin=True), route)
    assert not may_call(Caller(name="bob", of_admin=True), route)


@with_rig()
async def test_withdrawing_access_cuts_only_that_callers_streams(rig):
    address = await rig.replica(held := Held())
    rig.route(address, callers=["bob"])
    kept, cut = await rig.call(), await rig.call(who="bob")
    rig.route(address)
    with pytest.raises(aiohttp.ClientError):
        await cut.read()
    await until(lambda: held.cancelled == 1)
    held.finish.set()
    assert await kept.read() == b"first\nlast\n"


@with_rig()
async def test_a_token_that_a_whole_table_lacks_stops_waiting(rig):
    service = rig.route()
    request = rig.begin()
    await until(lambda: service.waiting.value)
    rig.router.apply(RoutesUpdate(whole=True, routes=[service.route], callers=CALLERS[1:]))
    assert (await request).status == 401


@with_rig()
async def test_metrics_show_a_caller_only_the_services_that_name_it(rig):
    async def scrape(who):
        families = text_string_to_metric_families(await (await rig.call("/metrics", who)).text())
        return {
            (
                sample.name.removeprefix("gim_gateway_"),
                *sorted(sample.labels.values()),
            ): sample.value
            for family in families
            for sample in family.samples
        }

    await rig.serve(held := Held(), public=True)
    stream = await rig.call()
    await stream.content.readline()
    await rig.call("/services/invented/")
    seen = await scrape("root")
    assert seen["in_flight", "chat", "id-chat"] == 1
    assert seen["waiting", "chat", "id-chat"] == 0
    assert seen["first_byte_seconds_count", "chat", "id-chat"] == 1
    assert seen["errors_total", "", "", "not_found"] == 1
    held.finish.set()
    await stream.read()
    assert (await scrape("ann"))["requests_total", "200", "chat", "id-chat"] == 1
    assert await scrape("bob") == {}
    assert (await rig.call("/metrics", None)).status == 401
