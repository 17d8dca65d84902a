import itertools

import pytest

from gim_storage import Write
from instance_manager import Machine, NoCapacity, ProviderError, Workload
from instance_manager.controller.commands.tokens import (
    find_token,
    find_token_in_store,
    instance_token,
)
from instance_manager.state import restore_pause
from instance_manager.state.tables import InstanceTable
from tests.support.cloud import CloudWorld, pool


class Crash(BaseException):
    """Nothing in the product catches it, as nothing catches SIGKILL."""


def crash_at(world, point):
    """Counts the moments before and after each store write and provider call."""
    moments, commit = itertools.count(), world.storage.commit

    def around(call):
        if next(moments) == point:
            raise Crash
        result = call()
        if next(moments) == point:
            raise Crash
        return result

    world.cloud.around_call = around
    world.storage.commit = lambda *arguments: around(lambda: commit(*arguments))


def survives(world, action):
    """Returns whether there was a crash on the way. A new server then carries on."""
    try:
        action()
    except Crash:
        world.restart()
        return True
    return False


def test_a_crash_at_any_point_of_a_scale_up_ends_with_the_right_machines_at_once():
    for point in itertools.count():
        world = CloudWorld(pool())
        job = world.queue(gpus=2, nodes=3)
        crash_at(world, point)

        if not survives(world, world.settle):
            break
        world.settle()

        assert (world.statuses(), len(world.cloud.launches)) == ({"RUNNING": 3}, 3), point
        assert world.get(job).state == Workload.RUNNING
    assert point > 25


def test_a_crash_at_any_point_of_a_scale_down_ends_with_the_right_machines_at_once():
    for point in itertools.count():
        world = CloudWorld(pool(min_machines=1, idle_timeout="1s"))
        job = world.submit(gpus=2, nodes=3)
        for attempt in world.attempts_of(job):
            world.end_attempt(attempt, 0)
        crash_at(world, point)

        if not survives(world, lambda world=world: world.advance(4)):
            break
        world.advance(4)

        assert world.statuses() == {"RUNNING": 1, "TERMINATED": 2}, point
        assert (len(world.cloud.machines), len(world.cloud.launches)) == (1, 3)
    assert point > 20


def test_a_spot_machine_that_vanishes_has_its_work_requeued():
    world = CloudWorld(pool())
    job = world.submit(gpus=2, nodes=2)
    world.advance(10)  # until they are listed

    world.cloud.machines.clear()
    world.advance(50)

    assert world.statuses() == {"RUNNING": 2, "TERMINATED": 2}
    assert (world.get(job).state, len(world.starts)) == (Workload.RUNNING, 4)


def test_a_machine_whose_agent_is_lost_for_good_is_terminated():
    world = CloudWorld(pool(), timeouts={"lost": "30s"})
    job = world.submit(gpus=1)

    world.silent.update(world.nodes_of(job))
    world.advance(155)

    assert list(world.cloud.machines) == [world.machine_of(job)] == ["m1"]


def test_a_failing_listing_is_never_read_as_the_machines_being_gone():
    world = CloudWorld(pool())
    job = world.submit(gpus=1)

    world.cloud.errors["list"] = [ProviderError("throttled")] * 1000
    world.silent.update(world.nodes_of(job))
    world.advance(400)

    assert (world.statuses(), world.cloud.calls["terminate"]) == ({"RUNNING": 1}, 0)


def test_a_listing_that_leaves_out_a_machine_whose_agent_answers_is_not_believed():
    world = CloudWorld(pool())
    world.submit(gpus=1)

    world.cloud.unlisted.add("m0")
    world.advance(400)

    assert (world.statuses(), world.cloud.calls["terminate"]) == ({"RUNNING": 1}, 0)


def test_a_new_machine_is_given_time_to_show_up_in_the_listing():
    world = CloudWorld(pool())
    world.boots = False
    world.cloud.unlisted.add("m0")

    world.submit(gpus=1)
    world.advance(250)

    assert world.statuses() == {"ALLOCATED": 1}


def test_a_machine_stays_terminating_until_the_provider_stops_listing_it():
    world = CloudWorld(pool(min_machines=1))
    world.settle()
    world.cloud.errors["terminate"] = [ProviderError("try later")] * 5

    world.reconfigure(pool(max_machines=0))
    world.advance(60)
    assert (world.statuses(), world.instances()[0].error) == (
        {"TERMINATION_FAILED": 1},
        "try later",
    )

    world.advance(6)
    assert (world.statuses(), world.cloud.machines) == ({"TERMINATED": 1}, {})


def test_a_machine_that_vanishes_after_failed_terminates_ends_and_holds_up_no_other():
    world = CloudWorld(pool(min_machines=3))
    world.advance(11)  # until they are listed
    world.cloud.errors["terminate"] = [ProviderError("no")]

    world.reconfigure(pool(max_machines=0))
    assert len(world.cloud.machines) == 1
    world.cloud.errors["terminate"] = [ProviderError("not found")] * 1000
    world.cloud.machines.clear()
    world.advance(40)

    assert world.statuses() == {"TERMINATED": 3}


def test_a_machine_with_our_tag_and_no_record_is_adopted_and_scales_down():
    world = CloudWorld(pool())
    world.boots = False
    world.cancel(world.submit(gpus=1))
    key = world.instances()[0].instance_id

    world.storage.commit([InstanceTable(world.loop.cluster.id).delete(key)])
    world.boots = False
    world.advance(11)
    world.boots = True
    world.advance(1)
    assert (world.statuses(), world.instances()[0].instance_id) == ({"RUNNING": 1}, key)
    assert world.instances()[0].status_history[0].details.startswith("adopted")

    world.advance(65)
    assert world.cloud.machines == {}


@pytest.mark.parametrize("tag", ["none", "a live instance's", "an ended instance's"])
def test_a_stray_machine_with_our_cluster_tag_does_not_stay(tag):
    world = CloudWorld(pool(), timeouts={"join": "20s"})
    world.cloud.errors["launch"] = [NoCapacity("none")]
    world.submit(gpus=1)
    world.advance(6)
    ended, live = world.instances()
    key = {"none": "", "a live instance's": live.instance_id}.get(tag, ended.instance_id)

    world.cloud.machines["stray"] = (world.loop.cluster.id, [], Machine("stray", key, "burst"))
    world.advance(40)

    assert (list(world.cloud.machines), world.statuses()["RUNNING"]) == (["m0"], 1)


def test_a_server_on_an_empty_store_leaves_an_earlier_fleet_alone():
    earlier = CloudWorld(pool(min_machines=2))
    earlier.settle()

    later = CloudWorld(pool(), cloud=earlier.cloud)
    later.boots = False
    later.advance(1000)

    assert (len(earlier.cloud.machines), later.statuses()) == (2, {})


def test_a_restored_store_calls_no_provider_until_it_is_resumed():
    world = CloudWorld(pool(min_machines=1))
    world.storage.commit(restore_pause.restoring_writes())

    world.advance(30)
    assert not world.cloud.calls

    restore_pause.resume(world.storage, "root", 0)
    world.advance(1)
    assert world.statuses() == {"RUNNING": 1}


def test_the_machine_of_an_unreadable_record_is_left_alone():
    world = CloudWorld(pool())
    job = world.submit(gpus=1)
    table = InstanceTable(world.loop.cluster.id).name

    world.storage.commit([Write(table, world.nodes_of(job)[0], b"\xff\xff")])
    world.advance(1000)

    assert (list(world.cloud.machines), world.get(job).state) == (["m0"], Workload.RUNNING)


def test_a_machines_token_is_good_for_its_instance_alone_and_dies_with_it():
    world = CloudWorld(pool(min_machines=2))
    world.settle()
    cluster, (first, second) = world.loop.cluster, (i.instance_id for i in world.instances())
    token = instance_token(cluster, first)

    assert token in world.cloud.launches[first][0].credentials
    assert find_token(cluster, world.snapshot, token).instance_id == first
    assert find_token_in_store(cluster, token).instance_id == first
    assert find_token(cluster, world.snapshot, token.replace(first, second)) is None
    world.reconfigure()
    world.advance(3)
    assert find_token(cluster, world.snapshot, token) is None
    assert find_token_in_store(cluster, token) is None
