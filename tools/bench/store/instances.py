"""Instance reads, writes and snapshots, beside Ray's InstanceStorage in the same process."""

import contextlib
import functools
import itertools
import multiprocessing
import random
import tempfile
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from instance_manager import Instance, InstanceStorage, SnapshotCache, open_storage
from tests.support.redis import DURABLE, RedisServer
from tools.bench.report import Row, at_most, faster, main, skipping
from tools.needs import need_programs, need_ray

FLEET = 10_000


def record(message, number):
    """About 280 bytes, as Ray's own are. One in a hundred is QUEUED."""
    instance = message(
        instance_id=str(uuid.UUID(int=number)),
        cloud_instance_id=f"i-{number:017x}",
        node_id=f"{number:056x}",
        status=Instance.RUNNING if number % 100 else Instance.QUEUED,
        instance_type="gpu-worker",
        launch_request_id=str(uuid.UUID(int=number + 1)),
    )
    for status in (Instance.QUEUED, Instance.REQUESTED, Instance.ALLOCATED, Instance.RUNNING):
        instance.status_history.add(
            instance_status=status, timestamp_ns=time.time_ns(), details="in one step"
        )
    return instance


def filled(instances, message, count):
    for first in range(0, count, 1000):
        instances.batch_upsert_instances([record(message, n) for n in range(first, first + 1000)])
    return instances


def best_ms(actions, rounds, before=lambda: None):
    """Each action's least wall time. They take turns, so a busy spell hits all of them."""
    best = [float("inf")] * len(actions)
    for _ in range(rounds):
        before()
        for position, action in enumerate(actions):
            start = time.perf_counter()
            action()
            best[position] = min(best[position], 1000 * (time.perf_counter() - start))
    return best


def upserting(instances, message, fleet, count):
    records = [record(message, number) for number in random.Random(0).sample(range(fleet), count)]
    return lambda: [instances.upsert_instance(instance) for instance in records]


@contextlib.contextmanager
def store_urls():
    """For each back end, a function that gives the URL of a new, durable store."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        numbers = itertools.count()

        @functools.cache
        def redis_url():
            need_programs("redis-server")
            stack.callback((redis := RedisServer(Path(folder, "redis"), *DURABLE)).kill)
            return redis.url

        yield {
            "memory": lambda: "memory://",
            "SQLite": lambda: f"sqlite://{folder}/{next(numbers)}.db",
            "Redis": lambda: f"{redis_url()}?prefix=bench{next(numbers)}",
        }


def peak_megabytes(url):
    """Runs in a fresh process, which holds 100,000 instances and a snapshot of them."""
    with open_storage(url) as storage:
        filled(InstanceStorage("bench", storage), Instance, 10 * FLEET)
        assert len(SnapshotCache("bench", storage).get().instances) == 10 * FLEET
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1000


def back_end_rows(name, new_url, rays, rounds):
    with open_storage(new_url()) as small, open_storage(new_url()) as large:
        ours = filled(InstanceStorage("bench", small), Instance, FLEET)
        snapshots = SnapshotCache("bench", small)
        snapshots.get()
        change_100 = upserting(ours, Instance, FLEET, 100)
        times = best_ms([snapshots.get, rays.get_instances], rounds, before=change_100)
        yield faster(f"Snapshot of 10,000 after 100 commits, {name}", *times, 30)

        many = filled(InstanceStorage("bench", large), Instance, 10 * FLEET)
        times = best_ms([upserting(many, Instance, 10 * FLEET, 100), change_100], rounds)
        each = [10 * ms for ms in times]
        yield at_most(f"A commit at 100,000, {name}", each[0], "at 10,000", each[1], "us", 1.5)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        peak = fresh.submit(peak_megabytes, new_url()).result()
    yield at_most(f"Peak memory, 100,000 and a snapshot, {name}", peak, "limit", 500, "MB")


def measure(quick: bool) -> list[Row]:
    need_ray()
    from ray.autoscaler.v2.instance_manager import instance_storage, storage
    from ray.core.generated.instance_manager_pb2 import Instance as RayInstance

    rounds = 7 if quick else 25
    rays = instance_storage.InstanceStorage("bench", storage.InMemoryStorage())
    both = [
        filled(InstanceStorage("bench", open_storage("memory://")), Instance, FLEET),
        filled(rays, RayInstance, FLEET),
    ]
    # A write before each read, so that ours has to catch up as it would in use.
    touch = upserting(both[0], Instance, FLEET, 1)
    everything = best_ms([side.get_instances for side in both], rounds, touch)
    few = [lambda side=side: side.get_instances(None, {Instance.QUEUED}) for side in both]
    upserts = [
        upserting(s, m, FLEET, 1000) for s, m in zip(both, (Instance, RayInstance), strict=True)
    ]
    our_upsert, rays_upsert = best_ms(upserts, rounds)
    rows = [
        faster("get_instances() of 10,000, memory", *everything, 2),
        faster("The same with a status matching 1%", *best_ms(few, rounds, touch), 20),
        at_most("One upsert, memory", our_upsert, "Ray", rays_upsert, "us", 2),
    ]
    with store_urls() as urls:
        for name, new_url in urls.items():
            with skipping(f"instances, on {name}", rows):
                rows += back_end_rows(name, new_url, rays, rounds)
    return rows


if __name__ == "__main__":
    main(measure)
