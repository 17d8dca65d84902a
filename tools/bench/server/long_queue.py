"""100,000 waiting jobs on 1,000 full nodes of eight GPUs.

The jobs are of 90 shapes, from 50 users, with three time limits. A job's end is timed in CPU, in
the control loop on SQLite, from its report to the commit of the next placement. The rest is
measured on a real server on the same store, over gRPC.
"""

import compileall
import itertools
import random
import statistics
import subprocess
import time
from pathlib import Path

import psutil

import instance_manager
from instance_manager import open_storage
from instance_manager.common.paths import default_store
from instance_manager.controller.agents.registration import Join
from instance_manager.controller.commands.auth import Caller
from instance_manager.state.snapshot import claims_on
from instance_manager.v1.agent_pb2 import AttemptStatus, Report
from instance_manager.v1.workload_pb2 import Exit, Part
from tests.support.processes import GIM
from tests.support.world import KEY, World, inventory, submission
from tools.bench.report import Row, at_most, main
from tools.bench.sites import scratch_site

NODES, WAITING, USERS = 1_000, 100_000, 50


def fill(world, waiting=WAITING, nodes=NODES):
    world.clock.now = time.time()
    world.loop.join_all([Join(f"n{n:04}", KEY, inventory(f"n{n:04}", 8)) for n in range(nodes)])
    draw, limits = random.Random(0), ("1h", "4h", "1d")
    kinds = itertools.product((0.25, 0.5, 1, 2, 4, 8), (1, 2, 4), range(1, 6), limits)
    specs = [submission(gpus=g, cpus=c, memory=f"{m}G", time=t) for g, c, m, t in kinds]
    running = [submission(gpus=1, cpus=1, time=limit) for limit in limits]
    for choices, count in ((running, 8 * nodes), (specs, waiting)):
        for user in range(USERS):
            batch = draw.choices(choices, k=count // USERS)
            world.loop.workloads.submit(batch, Caller(f"user{user}", is_admin=False))
        while world.loop.run_once():
            pass


def job_end_ms(world, node):
    """Ends one job there. None if what it frees is held for a larger one."""
    snapshot = world.snapshot
    held = claims_on(snapshot, node)
    statuses = [AttemptStatus(attempt_id=booking.attempt_id) for booking in held]
    statuses[0].MergeFrom(AttemptStatus(state=Part.ENDED, exit=Exit(code=0)))
    world.loop.report(node, Report(applied_version=snapshot.version, attempts=statuses))
    start = time.process_time()
    world.loop.run_once()
    spent = 1000 * (time.process_time() - start)
    is_refilled = len(claims_on(world.snapshot, node)) >= len(held)
    world.loop.run_once()
    return spent if is_refilled else None


def median_ms(action, rounds):
    def once():
        start = time.perf_counter()
        action()
        return 1000 * (time.perf_counter() - start)

    return statistics.median(once() for _ in range(rounds))


def measure(quick: bool) -> list[Row]:
    rounds = 15 if quick else 60
    with scratch_site() as site:
        site.data.mkdir()
        with open_storage(default_store(site.data)) as storage:
            fill(world := World(storage))
            ends = [
                job_end_ms(world, f"n{number:04}") for number in range(0, NODES, NODES // rounds)
            ]
        (site.folder / "gim.yaml").write_text("{not_ready_after: 1h, lost_after: 1h}")
        server, client = site.server("--config", site.folder / "gim.yaml"), site.client()
        assert client.pressure().queued_jobs > 0.99 * WAITING
        ids = iter(random.Random(1).sample(range(20_000, WAITING), rounds))
        pressure = median_ms(client.pressure, rounds)
        why = median_ms(lambda: client.why(next(ids)), rounds)
        memory = psutil.Process(server.pid).memory_info().rss / 1e6
    compileall.compile_dir(Path(instance_manager.__file__).parent, quiet=1)  # as an install does
    helping = median_ms(lambda: subprocess.check_output([*GIM, "--help"]), rounds)
    end = statistics.median(filter(None, ends))
    return [
        at_most("A job's end to the next placement, median CPU", end, "limit", 20, "ms"),
        at_most("pressure, median", pressure, "limit", 200, "ms"),
        at_most("why, median", why, "limit", 200, "ms"),
        at_most("The server's memory", memory, "limit", 1000, "MB"),
        at_most("gim --help, median", helping, "limit", 200, "ms"),
    ]


if __name__ == "__main__":
    main(measure)
