"""A pass over 5,000 running machines, beside Ray's Reconciler.reconcile, in CPU time.

Ours is a whole pass of the control loop with a new listing: it also judges every node's liveness
and schedules. A change is a machine that has appeared at the provider and is adopted.
"""

import logging
import statistics
import time

from instance_manager import Instance, Machine
from tests.support.cloud import CloudWorld, pool
from tools.bench.report import Row, faster, main
from tools.needs import need_ray

CHANGES = 50


def cpu_ms(action):
    start = time.process_time()
    action()
    return 1000 * (time.process_time() - start)


def ours(machines, rounds):
    size = {"min_machines": machines, "max_machines": 2 * machines, "idle_timeout": "1d"}
    world = CloudWorld(pool(gpus="H100:8", **size), limits={"launches_at_once": 1000})
    world.settle()
    assert world.statuses() == {"RUNNING": machines}
    world.boots = False

    def timed_pass():
        """Ten seconds on, one call lists the machines and the next takes the listing in."""
        world.clock.now += 10
        for name in world.attempts:
            world.loop.heard(name)
        listings = world.cloud.calls["list"]
        spent = cpu_ms(lambda: [world.loop.run_once() for _ in range(2)])
        assert world.cloud.calls["list"] == listings + 1
        return spent

    timed_pass()
    idle, busy = [timed_pass() for _ in range(rounds)], []
    for turn in range(rounds):
        for number in range(CHANGES):
            name = f"new-{turn}-{number}"
            world.cloud.machines[name] = (world.loop.cluster.id, [], Machine(name, name, "burst"))
        busy.append(timed_pass())
        assert world.statuses()["ALLOCATED"] == CHANGES * (turn + 1)
        world.loop.run_once()
    return statistics.median(idle), statistics.median(busy)


def rays(machines, rounds):
    from ray.autoscaler.v2.instance_manager import instance_manager, instance_storage, storage
    from ray.autoscaler.v2.instance_manager.subscribers import cloud_instance_updater

    from tests.support import ray

    logging.getLogger("ray").setLevel(logging.ERROR)
    cloud, config = ray.Cloud(), ray.config(machines, most=2 * machines)
    manager = instance_manager.InstanceManager(
        instance_storage.InstanceStorage("bench", storage.InMemoryStorage()),
        [cloud_instance_updater.CloudInstanceUpdater(cloud)],
    )

    def timed_pass():
        state = ray.cluster_state(cloud)
        return cpu_ms(lambda: ray.reconcile(manager, cloud, config, state))

    def running():
        state = manager.get_instance_manager_state(None).state
        return sum(instance.status == Instance.RUNNING for instance in state.instances)

    cloud.launch({"worker": machines}, "first")
    timed_pass()
    assert running() == machines + 1
    idle, busy = [timed_pass() for _ in range(rounds)], []
    for turn in range(rounds):
        cloud.launch({"worker": CHANGES}, "more")
        busy.append(timed_pass())
        assert running() == machines + 1 + CHANGES * (turn + 1)
    return statistics.median(idle), statistics.median(busy)


def measure(quick: bool) -> list[Row]:
    need_ray()
    (our_idle, our_busy), (rays_idle, rays_busy) = ours(5_000, 9), rays(5_000, 1 if quick else 3)
    return [
        faster("A pass over 5,000 machines with nothing to do", our_idle, rays_idle, 100),
        faster(f"The same with {CHANGES} changes", our_busy, rays_busy, 50),
    ]


if __name__ == "__main__":
    main(measure)
