import pytest

from instance_manager import Unavailable
from instance_manager.controller.gateways import DROP_SECONDS, MAX_GATEWAYS, STALE_SECONDS, Gateways
from instance_manager.state.snapshot import gateways_of
from instance_manager.state.tables import GATEWAYS
from instance_manager.v1.gateway_service_pb2 import Gateway, GatewayReport, ServiceLoad


@pytest.fixture
def wakes():
    return []


@pytest.fixture
def gateways(world, wakes):
    """The service 1 has the attempt `a` in version 2 of the table, and the service 2 has none."""
    gateways = Gateways(world.clock, lambda: wakes.append(1))
    gateways.sweep(world.snapshot)
    gateways.note_route("1", ["a"], 2)
    gateways.note_route("2", [], 2)
    gateways.note_table(10)
    return gateways


def test_load_is_summed_over_the_gateways_that_are_reporting(world, gateways):
    one, two = gateways.join("one"), gateways.join("two")
    assert not gateways.is_reporting()
    gateways.report(one, GatewayReport(services={"1": ServiceLoad(in_flight=2, mean_waiting=0.5)}))
    world.clock.now += STALE_SECONDS - 1
    gateways.report(two, GatewayReport(services={"1": ServiceLoad(in_flight=3, waiting=1)}))

    assert (gateways.load("1"), gateways.load("2")) == ((5, 1, 0, 0.5), (0, 0, 0, 0))
    world.clock.now += 1
    assert (gateways.load("1"), gateways.is_reporting()) == ((3, 1, 0, 0), True)
    world.clock.now += STALE_SECONDS
    assert not gateways.is_reporting()


def test_an_attempt_is_drained_once_every_gateway_has_dropped_it_and_has_no_request(gateways):
    one, two = gateways.join("one"), gateways.join("two")
    for call in (one, two):
        gateways.report(call, GatewayReport(version=2))
    assert not gateways.is_drained("a", 10)
    assert not gateways.is_drained("not yet in the table", 11)

    gateways.note_route("1", [], 3)
    gateways.note_table(11)
    gateways.report(one, GatewayReport(version=3))
    assert not gateways.is_drained("a", 11)
    gateways.report(two, GatewayReport(version=3, attempts={"a": 1}))
    assert not gateways.is_drained("a", 11)
    gateways.report(two, GatewayReport(version=3))
    assert gateways.is_drained("a", 11)


def test_only_reports_that_matter_wake_the_loop(gateways, wakes):
    call = gateways.join("one")

    def wakes_for(**fields):
        wakes.clear()
        gateways.report(call, GatewayReport(**fields))
        return bool(wakes)

    assert not wakes_for(version=2, services={"1": ServiceLoad(in_flight=9)}, attempts={"a": 9})
    assert not wakes_for(
        version=2, services={"1": ServiceLoad(waiting=1), "unknown": ServiceLoad(waiting=1)}
    )
    assert wakes_for(version=2, services={"2": ServiceLoad(waiting=1)})
    assert not wakes_for(version=2, services={"2": ServiceLoad(waiting=2)}, attempts={"a": 2})
    gateways.note_route("1", [], 3)
    assert wakes_for(version=3, attempts={"a": 2})
    assert not wakes_for(version=4, attempts={"a": 1})
    assert wakes_for(version=4)
    assert not wakes_for(version=4)


def test_a_new_leader_waits_for_the_stored_gateways_and_then_drops_the_silent_one(world):
    world.storage.commit([GATEWAYS.put(key, Gateway(id=key)) for key in ("back", "dead")])
    world.restart()
    gateways = world.loop.gateways
    assert not gateways.is_drained("a", 0)
    world.settle()
    back = gateways.join("back")

    for _ in range(int(DROP_SECONDS)):
        gateways.report(back, GatewayReport(version=1))
        assert not gateways.is_drained("a", 0)
        world.advance(1)
    assert gateways.is_drained("a", 0)
    assert set(gateways_of(world.snapshot)) == {"back"}

    gateways.report(back, GatewayReport(leaving=True))
    world.advance(1)
    assert not gateways_of(world.snapshot)


def test_a_leader_that_was_frozen_drops_no_gateway_for_it(world, gateways):
    call = gateways.join("one")
    world.clock.now += 10 * DROP_SECONDS
    gateways.sweep(world.snapshot)

    gateways.report(call, GatewayReport())
    assert gateways.is_reporting()


def test_a_gateways_earlier_call_is_refused_and_so_is_one_gateway_too_many(gateways):
    calls = [gateways.join(str(n)) for n in range(MAX_GATEWAYS)]
    gateways.join("0")

    with pytest.raises(Unavailable, match="connect again"):
        gateways.report(calls[0], GatewayReport())
    with pytest.raises(Unavailable, match="stop one"):
        gateways.join("another")
