"""What edits of the config, and mistakes in them, do to machines that have work."""

import pytest

from instance_manager import NoCapacity
from instance_manager.providers.base import LaunchRefused
from tests.support.cloud import CloudWorld, pool
from tests.support.slow import slow


@pytest.mark.parametrize(("maximum", "left"), [slow(3, 2), (2, 1)])
def test_settings_that_cannot_launch_cost_a_service_at_most_one_machine(maximum, left):
    world = CloudWorld(pool(max_machines=maximum))
    service = world.serve(gpus=2, replicas=2, min_replicas=1)
    world.cloud.errors["launch"] = [LaunchRefused("no such image")] * 999

    world.reconfigure(pool(region="typo", max_machines=maximum))
    world.skip(1500)

    assert world.get(service).ready_replicas == left


def test_a_service_stays_while_its_successors_machine_boots():
    world = CloudWorld(pool(max_machines=2))
    service = world.serve(gpus=2)
    world.boots = False

    world.reconfigure(pool(region="new", max_machines=2))
    world.skip(700)

    assert world.machine_of(service) == "m0"


def test_a_service_is_not_stopped_for_a_machine_that_could_not_hold_it():
    world = CloudWorld(pool(max_machines=1))
    service = world.serve(gpus=2)

    world.reconfigure(pool(gpus="H100:1", max_machines=1))
    world.skip(700)

    assert world.machine_of(service) == "m0"


@pytest.mark.parametrize(
    ("pools", "limits", "left"),
    [([], {}, 0), ([pool(max_machines=1)], {}, 1), ([pool()], {"gpus": 2}, 1)],
)
def test_a_service_does_not_keep_machines_that_the_config_forbids(pools, limits, left):
    world = CloudWorld(pool())
    world.serve(gpus=2, replicas=3, min_replicas=1)

    world.reconfigure(*pools, limits=limits)
    world.skip(700)

    assert len(world.cloud.machines) == left


def test_undoing_an_edit_opens_its_machines_again():
    world = CloudWorld(pool())
    world.serve(gpus=1)
    world.reconfigure()
    world.skip(60)

    world.reconfigure(pool())
    job = world.submit(gpus=1)
    world.skip(700)

    assert (world.machine_of(job), len(world.starts)) == ("m0", 2)


def test_undoing_an_edit_does_not_open_a_node_that_an_operator_had_closed():
    world = CloudWorld(pool())
    (node,) = world.nodes_of(world.submit(gpus=1))
    world.loop.fleet.cordon(node, True)

    world.reconfigure()
    world.reconfigure(pool())

    assert world.snapshot.nodes[node].value.cordoned


def test_replacement_goes_on_when_the_rest_after_a_failure_has_ended():
    limits = {"replacements_at_once": 1}
    world = CloudWorld(pool(), limits=limits)
    job, service = world.submit(gpus=2), world.serve(gpus=2)
    world.cloud.errors["launch"] = [NoCapacity("full")]
    outdated = {*world.nodes_of(job), *world.nodes_of(service)}

    world.reconfigure(pool(region="new"), limits=limits)
    world.cancel(world.submit(gpus=2))
    world.exit(job)
    world.skip(60)

    assert world.cloud.errors["launch"] == []
    assert outdated.isdisjoint(world.snapshot.nodes)


def test_a_drain_with_no_deadline_keeps_that_of_a_leaving_machine():
    world = CloudWorld(pool())
    (node,) = world.nodes_of(world.submit(gpus=1))
    world.reconfigure(timeouts={"drain": "60s"})

    world.loop.fleet.drain(node, None)
    world.skip(80)

    assert world.cloud.machines == {}
