"""Random work, faults and edits. Once they end the fleet must come to rest, and leak nothing."""

import random

import pytest

from instance_manager import Instance, NoCapacity, ProviderError
from tests.support.cloud import CloudWorld, pool
from tests.support.slow import seeds

TIMEOUTS = dict.fromkeys(("launch", "join", "listing_lag", "lost", "move", "terminate"), "20s")
TIMEOUTS |= {"gpus": "10s", "vanished": "10s", "drain": "100s"}
ENDED = {"TERMINATED", "ALLOCATION_FAILED"}


def live(world):
    records = world.snapshot.workloads.items()
    return sorted(key for key, record in records if not record.value.HasField("outcome"))


def edit(world, dice):
    pools = [
        pool(
            name,
            dice.choice([None, "west"]),
            gpus=f"H100:{dice.choice([1, 2, 4])}",
            min_machines=dice.randint(0, 1),
            max_machines=dice.randint(1, 4),
            idle_timeout="10s",
            price_per_hour=dice.randint(0, 3),
        )
        for name in dice.sample("abc", dice.randint(1, 3))
    ]
    world.reconfigure(*pools, limits=dice.choice([{}, {"gpus": 8}]), timeouts=TIMEOUTS)


def submit(world, dice):
    service = {"kind": "service", "name": f"s{dice.getrandbits(32)}"}
    world.queue(
        gpus=dice.choice([0.5, 1, 2]), nodes=dice.randint(1, 2), **dice.choice([{}, service])
    )


def cancel(world, dice):
    if keys := live(world):
        world.cancel(dice.choice(keys))


def fail_calls(world, dice):
    call = dice.choice(["launch", "list", "terminate"])
    kind = dice.choice([ProviderError, NoCapacity]) if call == "launch" else ProviderError
    world.cloud.errors[call] = [kind("failed")] * dice.randint(1, 4)


def lag(world, dice):
    world.cloud.unlisted ^= {world.cloud.next_id()}


def vanish(world, dice):
    if machines := world.cloud.machines:
        del machines[dice.choice(sorted(machines))]


def restart(world, dice):
    world.restart()


@pytest.mark.parametrize("seed", seeds(6, quick={1}))
def test_the_fleet_comes_to_rest_as_configured_and_then_empties(seed):
    dice, world = random.Random(seed), CloudWorld()
    cloud = world.cloud
    cloud.reuses_ids = bool(seed % 2)
    edit(world, dice)
    for _ in range(25):
        dice.choice([submit, submit, edit, cancel, fail_calls, lag, vanish, restart])(world, dice)
        world.skip(dice.randint(1, 12), step=4)

    cloud.errors.clear()
    cloud.unlisted.clear()
    world.skip(800)
    running = [i for i in world.instances() if i.status == Instance.RUNNING]
    assert cloud.launches and set(world.statuses()) <= {"RUNNING", *ENDED}
    assert sorted(i.instance_id for i in running) == sorted(
        machine.instance_id for _, _, machine in cloud.machines.values()
    )
    pools = world.config.pools
    assert all(i.launch_config_hash == pools[i.instance_type].launch_hash for i in running)
    assert all(count <= pools[name].max_machines for name, count in cloud.pools().items())

    for key in live(world):
        world.cancel(key)
    world.reconfigure(timeouts=TIMEOUTS)
    world.skip(60)
    assert (cloud.machines, dict(world.snapshot.nodes)) == ({}, {})
    assert set(world.statuses()) <= ENDED
