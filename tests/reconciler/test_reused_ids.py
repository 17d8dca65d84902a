"""Providers whose machine ids come round again, as a rack's slots do."""

import pytest

from instance_manager import Machine
from tests.support.cloud import CloudWorld, pool


@pytest.fixture
def world():
    """Its one machine, m0, has been listed and has just gone."""
    world = CloudWorld(pool(min_machines=1))
    world.cloud.reuses_ids = True
    world.advance(11)
    world.cloud.machines.clear()
    world.advance(2)
    return world


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_machine_that_takes_a_gone_ones_id_is_not_terminated_for_it(world, is_listed):
    world.cloud.unlisted = set() if is_listed else {"m0"}

    job = world.submit(gpus=1)
    world.skip(900)

    assert (world.machine_of(job), len(world.starts)) == ("m0", 1)
    assert world.statuses() == {"RUNNING": 1, "TERMINATED": 1}
    assert world.cloud.calls["terminate"] == 0


def test_a_launch_waits_for_the_termination_of_an_id_that_it_could_be_given(world):
    held, provisioner = [], world.loop.provisioner

    def hold_terminations(call):
        return held.append(call) if provisioner._terminate in call.args else call()

    provisioner._spawn = hold_terminations
    world.advance(60)
    assert (len(held), world.statuses()) == (1, {"TERMINATING": 1, "REQUESTED": 1})

    held.pop()()
    world.advance(5)
    assert (world.statuses()["RUNNING"], list(world.cloud.machines)) == (1, ["m0"])


def test_an_unknown_machine_with_a_gone_ones_id_is_adopted(world):
    world.cloud.machines["m0"] = (world.loop.cluster.id, [], Machine("m0", "other", "burst"))

    world.advance(60)

    assert world.statuses() == {"ALLOCATED": 1, "TERMINATED": 1}
    assert list(world.cloud.machines) == ["m0"]
