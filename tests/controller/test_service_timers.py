"""When a leaving replica is told to stop. The gateways are played by hand."""

import pytest

from instance_manager.controller.agents.delivery import Delivery
from instance_manager.state.snapshot import claims_on
from instance_manager.state.tables import GATEWAYS
from instance_manager.v1.agent_pb2 import Assignment
from instance_manager.v1.gateway_service_pb2 import Gateway, GatewayReport
from tests.support.world import ADMIN

SERVICE = {"gpus": 1, "port": True, "preemptible": True}
WAYS_TO_LEAVE = {
    "scale-down": lambda world: world.scale("web", 0),
    "roll-out": lambda world: world.serve(**SERVICE, command=["new"]),
    "drain": lambda world: world.loop.fleet.drain("a", 0),
    "preemption": lambda world: world.submit(gpus=1, priority=9),
    "cancel": lambda world: world.cancel("web"),
}


class Serving:
    """A service of one replica, with one gateway that has a request on it."""

    def __init__(self, world, **options):
        self.world = world
        for name in "ab"[: options.get("nodes", 1)]:
            world.add_node(name, 1)
        self.service = world.serve(**SERVICE | options)
        (self.attempt,) = world.attempts_of(self.service)
        self.connect()

    def connect(self):
        self.call = self.world.loop.gateways.join("gateway")
        self.world.storage.commit([GATEWAYS.put("gateway", Gateway(id="gateway"))])

    def seconds_until_stop(self, requests, most=100):
        """With `requests` of None, the gateway says nothing."""
        world, gateways = self.world, self.world.loop.gateways
        for second in range(most):
            if requests is not None:
                gateways.note_table(world.snapshot.version)
                report = GatewayReport(version=1, attempts={self.attempt: requests})
                gateways.report(self.call, report)
            world.settle()
            if self.attempt not in world.attempts_of(self.service):
                return second
            world.clock.now += 1
        return None


@pytest.mark.parametrize("way", WAYS_TO_LEAVE)
def test_a_leaving_replica_keeps_running_and_its_claim_until_its_requests_end(world, way):
    serving = Serving(world)
    WAYS_TO_LEAVE[way](world)

    assert serving.seconds_until_stop(requests=1, most=10) is None
    assert [claim.attempt_id for claim in claims_on(world.snapshot, "a")] == [serving.attempt]
    assert serving.seconds_until_stop(requests=0) == 0


@pytest.mark.parametrize(
    ("options", "max_grace", "requests", "seconds"),
    [
        ({}, "1h", 0, 2),
        ({}, "1h", 1, 60),
        ({}, "7s", 1, 7),
        ({"drain_timeout": "9s"}, "1h", 1, 9),
        ({"drain_timeout": "9s"}, "1h", None, 9),
        ({"drain_timeout": "0s"}, "1h", 1, 2),
    ],
)
def test_the_wait_is_from_2_s_to_the_deadline(world, options, max_grace, requests, seconds):
    world.configure(max_grace=max_grace)
    serving = Serving(world, **options)
    world.scale("web", 0)

    assert serving.seconds_until_stop(requests) == seconds


def test_backfill_plans_by_the_capped_deadline(world):
    world.configure(max_grace="7s")
    Serving(world)

    world.scale("web", 0)

    assert [claim.ends_by for claim in claims_on(world.snapshot, "a")] == [world.clock.now + 7]


@pytest.mark.parametrize("way", ["scale-down", "cancel"])
def test_a_new_leader_waits_for_the_gateway_to_report_again(world, way):
    serving = Serving(world)
    WAYS_TO_LEAVE[way](world)

    world.restart()

    assert serving.seconds_until_stop(requests=None, most=10) is None
    serving.connect()
    assert serving.seconds_until_stop(requests=0) == 0


def test_all_parts_are_sent_their_stop_together_and_linger_no_further(world):
    serving, world.obeys_stop = Serving(world, nodes=2), False
    delivery = Delivery(world.loop.cluster, world.loop.set_aside)
    delivery.connect("a")
    delivery.connect("b")
    config = world.loop.config

    def orders():
        sets = delivery.next_sets(config)[1].values()
        return [(each.action, each.linger_seconds) for one in sets for each in one.assignments]

    world.scale("web", 0)
    assert orders() == [(Assignment.KEEP, 0)] * 2
    serving.seconds_until_stop(requests=0, most=3)
    assert orders() == [(Assignment.STOP, 0)] * 2


def test_a_forced_cancel_ends_the_wait(world):
    world.add_node("a", 1, capabilities=["max-grace"])
    service = world.serve(**SERVICE)
    world.loop.gateways.join("gateway")
    world.cancel(service)
    assert world.attempts_of(service)

    world.loop.workloads.cancel(service, ADMIN, force=True)
    world.settle()

    assert not world.attempts_of(service)
