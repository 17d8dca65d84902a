"""The pass after one node is cordoned, in CPU time, in a small fleet and a large one.

A job arrives with each cordon and is placed in that pass, so that every cache of the scheduler
has to catch up. A larger job waits throughout, and backfill keeps a node for it.
"""

import statistics
import time

from instance_manager.controller.agents.registration import Join
from tests.support.world import ADMIN, KEY, World, inventory, submission
from tools.bench.report import Row, at_most, main


def pass_ms(nodes, rounds):
    world, names = World(), [f"n{n:04}" for n in range(nodes)]
    world.loop.join_all([Join(name, KEY, inventory(name, 8)) for name in names])
    running = [submission(gpus=5, time="1h")] * nodes
    world.loop.workloads.submit([*running, submission(gpus=8)], ADMIN)
    while world.loop.run_once():
        pass

    def once(name):
        job = world.queue(gpus=1)
        world.loop.fleet.cordon(name, True)
        start = time.process_time()
        world.loop.run_once()
        spent = 1000 * (time.process_time() - start)
        assert world.nodes_of(job) not in ([], [name])
        return spent

    return statistics.median(map(once, names[:rounds]))


def measure(quick: bool) -> list[Row]:
    rounds = 15 if quick else 60
    return [
        at_most(f"Pass after a cordon, {nodes:,} nodes", pass_ms(nodes, rounds), "target", 10, "ms")
        for nodes in (500, 5_000)
    ]


if __name__ == "__main__":
    main(measure)
