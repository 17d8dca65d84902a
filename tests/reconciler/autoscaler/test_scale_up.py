import pytest

from instance_manager import NoCapacity, ProviderError, Workload, WrongState
from instance_manager.reconciler.autoscaler.status import PoolStatusReader
from tests.support.cloud import CloudWorld, pool
from tests.support.slow import slow
from tests.support.world import ADMIN, KEY, inventory, submission


def outlook(world, job):
    return PoolStatusReader().outlooks(
        world.snapshot, world.config, [world.get(job)], world.clock.now, world.loop.filters
    )[0]


def test_waiting_work_gets_a_machine_and_each_step_has_its_reason():
    world = CloudWorld(pool())

    job = world.submit(gpus=2)

    (instance,) = world.instances()
    assert world.get(job).state == Workload.RUNNING
    assert [entry.details for entry in instance.status_history] == [
        "waiting work fits no machine that there is",
        "asked of command",
        "the provider made machine m0",
        "its agent has joined",
    ]


def test_machines_on_their_way_are_counted():
    world = CloudWorld(pool())
    world.boots = False

    jobs = [world.submit(gpus=1) for _ in range(3)]
    world.advance(30)

    assert world.cloud.pools() == {"burst": 2}
    assert outlook(world, jobs[0]) == "pool burst: 2 machines on the way"


def test_each_exclusive_job_gets_a_machine_unless_that_would_exceed_its_quota():
    world = CloudWorld(pool(), queue={"user_quotas": {"*": {"gpus": 5}}})

    world.submit(exclusive=True, array="0-1")
    world.submit(exclusive=True)
    world.advance(30)

    assert world.cloud.pools() == {"burst": 2}
    assert world.get("1").reason == "2 running"


def test_shares_are_fitted_gpu_by_gpu():
    world = CloudWorld(pool(gpus="H100:8"))
    world.boots = False

    world.loop.workloads.submit([submission(gpus=0.6)] * 13, ADMIN)
    world.settle()

    assert world.cloud.pools() == {"burst": 2}


def test_work_that_fits_the_fleet_launches_nothing():
    world = CloudWorld(pool())
    world.add_node("fixed", cpus=256)

    world.loop.workloads.submit([submission(cpus=1)] * 256, ADMIN)
    world.settle()

    assert world.cloud.calls["launch"] == 0


@pytest.mark.parametrize(
    "request_", [{"gpus": 4}, {"gpus": "A100:1"}, {"cpus": 9}, {"node_labels": {"a": "b"}}]
)
def test_work_that_fits_no_machine_launches_nothing_and_says_so(request_):
    world = CloudWorld(pool(cpus=8))

    job = world.submit(**request_)

    assert (world.cloud.calls["launch"], outlook(world, job)[:22]) == (0, "no pool's machines fit")


def test_a_gang_is_launched_whole_or_not_at_all():
    world = CloudWorld(pool())

    world.submit(gpus=2, nodes=5)
    assert world.cloud.calls["launch"] == 0

    world.add_node("fixed", 2)
    assert (world.cloud.pools(), len(world.starts)) == ({"burst": 4}, 5)


def test_a_partly_placed_service_gets_machines_for_what_is_missing_up_to_the_maximum():
    world = CloudWorld(pool(max_machines=2))
    world.add_node("fixed", 1)

    service = world.serve(gpus=1, replicas=3, min_replicas=1)
    assert world.cloud.pools() == {"burst": 1}

    world.scale(service, 9)
    assert (world.get(service).ready_replicas, outlook(world, service)) == (
        5,
        "pool burst: at its maximum of 2",
    )


def test_the_cheapest_pool_that_fits_is_taken():
    world = CloudWorld(
        pool("dear", gpus="H100:8", price_per_hour=30),
        pool("cheap", price_per_hour=8),
        pool("cpu", gpus="none", price_per_hour=1),
    )

    world.submit(gpus=1)
    world.submit(gpus=4)

    assert world.cloud.pools() == {"cheap": 1, "dear": 1}


@pytest.mark.parametrize("limit", [{"machines": 3}, {"gpus": 7}, {"cost_per_hour": "0.3"}])
def test_the_fleets_limits_hold_across_pools(limit):
    pools = [pool(name, max_machines=2, price_per_hour="0.1") for name in "abc"]
    world = CloudWorld(*pools, limits=limit)

    service = world.serve(gpus=2, replicas=6, min_replicas=1)

    assert sum(world.cloud.pools().values()) == 3
    assert "at the fleet's limits" in outlook(world, service)


def test_two_servers_cannot_pass_a_maximum_together():
    first = CloudWorld(pool(max_machines=1, min_machines=1))
    second = CloudWorld(
        pool(max_machines=1, min_machines=1), storage=first.storage, cloud=first.cloud
    )
    commit = first.storage.commit

    def let_the_other_go_first(*arguments):
        first.storage.commit = commit
        second.loop.run_once()
        return commit(*arguments)

    first.storage.commit = let_the_other_go_first
    first.settle()

    assert first.statuses() == {"RUNNING": 1}


def test_launches_are_paced():
    world = CloudWorld(pool(max_machines=50), limits={"launches_at_once": 3})
    world.boots = False

    world.serve(gpus=2, replicas=20)
    assert world.statuses() == {"ALLOCATED": 3, "QUEUED": 17}

    world.boots = True
    world.settle()
    assert world.statuses() == {"RUNNING": 20}


def test_a_pool_with_no_capacity_falls_back_to_the_next():
    world = CloudWorld(pool("cheap", price_per_hour=1), pool("dear", price_per_hour=2))
    world.cloud.errors["launch cheap"] = [NoCapacity("none left")] * 100

    job = world.submit(gpus=1)

    assert (world.get(job).state, world.cloud.pools()) == (Workload.RUNNING, {"dear": 1})


def test_refusals_back_off_and_show_the_error_and_the_job_runs_in_the_end():
    world = CloudWorld(pool())
    world.cloud.errors["launch"] = [NoCapacity("none left")] * 2

    job = world.submit(gpus=1)
    world.advance(5)
    assert outlook(world, job) == "pool burst: the last launch failed (none left), next try in 10s"
    world.restart()
    world.advance(9)
    assert world.cloud.calls["launch"] == 2

    world.advance(1)
    assert (world.get(job).state, world.cloud.pools()) == (Workload.RUNNING, {"burst": 1})


def test_correcting_the_config_ends_the_back_off_at_once():
    world = CloudWorld(pool(region="typo"))
    world.cloud.errors["launch"] = [NoCapacity("no such type")]
    job = world.submit(gpus=1)

    world.reconfigure(pool(region="east"))

    assert world.get(job).state == Workload.RUNNING


def test_a_launch_with_an_unknown_outcome_is_repeated_under_the_same_key():
    world = CloudWorld(pool())
    world.cloud.unlisted.add("m0")

    def lose_the_reply(call):
        if (result := call()) and not isinstance(result, list) and world.cloud.calls["launch"] < 3:
            raise ProviderError("timed out")
        return result

    world.cloud.around_call, world.boots = lose_the_reply, False
    world.submit(gpus=1)
    world.advance(10)

    assert (world.statuses(), world.cloud.calls["launch"]) == ({"ALLOCATED": 1}, 3)


def test_a_launch_that_creates_nothing_is_replaced_by_exactly_one_machine():
    world = CloudWorld(pool(), timeouts={"listing_lag": "20s"})
    world.cloud.creates_nothing = 1

    job = world.submit(gpus=1)
    world.advance(90)

    assert (world.get(job).state, world.cloud.pools()) == (Workload.RUNNING, {"burst": 1})


@pytest.mark.parametrize(("seconds", "times"), [(200, [1, 70, 200]), slow(500, [1, 70, 200, 450])])
def test_a_broken_image_is_tried_one_machine_at_a_time_and_ever_more_rarely(seconds, times):
    world = CloudWorld(pool(), timeouts={"join": "10s"})
    world.boots, launched = False, []
    world.serve(gpus=2, replicas=4)

    for _ in range(seconds):
        world.advance(1)
        launched.append(world.cloud.calls["launch"])

    assert [launched.index(count) + 1 for count in range(4, 4 + len(times))] == times


def test_a_machine_short_of_gpus_gets_no_work_and_is_replaced():
    world = CloudWorld(pool())
    world.reported = {"gpus": 1}
    job = world.submit(gpus=1)

    world.advance(90)
    assert (world.starts, "reports 1 of the 2 GPUs" in outlook(world, job)) == ([], True)
    world.reported = {}
    world.advance(60)

    assert (world.machine_of(job), list(world.cloud.machines)) == ("m1", ["m1"])


def test_a_machine_that_joins_closed_is_replaced():
    world = CloudWorld(pool(max_machines=1))
    world.reported = {"trouble": "its disk is full"}
    job = world.submit(gpus=1)

    world.advance(90)
    assert "its disk is full" in outlook(world, job)
    world.reported = {}
    world.advance(60)

    assert (world.machine_of(job), list(world.cloud.machines)) == ("m1", ["m1"])


def test_a_machine_that_stays_closed_is_replaced_once_it_is_empty():
    world = CloudWorld(pool(min_machines=1, max_machines=1))
    running = world.submit(gpus=1)
    (name,) = world.nodes_of(running)
    world.loop.join(name, KEY, inventory(name, 2, trouble="its disk is full"))
    waiting = world.submit(gpus=1)

    world.skip(120)
    assert (world.machine_of(running), world.nodes_of(waiting)) == ("m0", [])
    world.exit(running)
    world.skip(60)

    assert (world.machine_of(waiting), list(world.cloud.machines)) == ("m1", ["m1"])


def test_a_shape_that_turns_out_too_small_is_not_launched_again():
    world = CloudWorld(pool())

    world.submit(cpus=1000)
    world.advance(200)

    assert (world.cloud.calls["launch"], world.cloud.machines) == (1, {})


def test_a_program_can_ask_for_machines_and_withdraw():
    world = CloudWorld(pool())

    world.loop.fleet.request_capacity("burst", 3)
    world.advance(100)
    assert world.cloud.pools() == {"burst": 3}

    world.loop.fleet.request_capacity("burst", 0)
    world.advance(5)
    assert world.cloud.machines == {}


def with_a_starting_machine():
    world = CloudWorld(pool(max_machines=1))
    world.boots = False
    job = world.submit(gpus=1)
    (name,) = world.cloud.launches
    world.loop.join(name, KEY, inventory(name, 2))
    world.attempts[name] = {}
    return world, name, job


def test_a_starting_machine_cannot_be_cordoned_as_that_would_not_last():
    world, name, _ = with_a_starting_machine()

    with pytest.raises(WrongState, match="starting"):
        world.loop.fleet.cordon(name, True)


def test_a_machine_drained_while_it_starts_stays_closed():
    """Opened with its drain, it would be given work and evict it again without end."""
    world, name, job = with_a_starting_machine()

    world.loop.fleet.drain(name, 0)
    world.advance(3)

    assert world.statuses() == {"RUNNING": 1}
    assert world.snapshot.nodes[name].value.cordoned and not world.get(job).ended
