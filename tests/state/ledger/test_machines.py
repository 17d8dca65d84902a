import pytest

from instance_manager import ProviderError
from instance_manager.state.instances.lifecycle import HISTORY_LENGTH
from tests.support.cloud import CloudWorld, pool
from tests.support.usage import jump, report_of


def machines(world, **request):
    return {
        row.pool: pytest.approx((row.machine_seconds, row.cost if row.HasField("cost") else None))
        for row in report_of(world, **request).machines
    }


def test_a_machine_costs_the_same_while_it_lives_and_once_its_record_and_pool_are_gone():
    world = CloudWorld(pool(price_per_hour=3.6, min_machines=1), pool("free", min_machines=1))
    world.add_node("fixed", 1)
    start = world.clock.now
    world.skip(100)
    period = {"since": start + 10, "until": start + 60}
    assert machines(world) == {"burst": (100, 0.1), "free": (100, None)}

    world.reconfigure()
    world.skip(60)
    assert world.statuses() == {"TERMINATED": 2, "RUNNING": 1}
    whole = machines(world)
    jump(world, 2 * 86_400)

    assert world.statuses() == {"RUNNING": 1}
    assert machines(world, **period) == {"burst": (50, 0.05), "free": (50, None)}
    assert {
        row.pool: (row.machine_seconds, row.cost or None) for row in report_of(world).machines
    } == whole


def test_a_launch_that_made_no_machine_costs_nothing():
    world = CloudWorld(pool(price_per_hour=1))
    world.cloud.capacity = 0
    world.submit(gpus=1)
    world.skip(30)

    assert world.statuses()["ALLOCATION_FAILED"]
    assert machines(world) == {}


def test_a_machine_whose_history_has_overflowed_still_counts_from_its_launch():
    world = CloudWorld(pool(price_per_hour=1, min_machines=1))
    world.settle()
    start = world.clock.now
    world.cloud.errors["terminate"] = [ProviderError("no")] * 1_000
    world.reconfigure()
    world.skip(400 * HISTORY_LENGTH // 2 + 4_000, step=400)

    (instance,) = world.instances()
    assert instance.status_history[0].timestamp_ns / 1e9 > start
    assert report_of(world).machines[0].machine_seconds == pytest.approx(world.clock.now - start)
