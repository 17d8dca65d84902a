"""Durable placements a second, by the wall clock.

One client submits jobs over gRPC, a thousand to a call, to a real server with 1,000 simulated
agents of eight GPUs. The clock runs from the first call until the last job's assignment has
reached its agent. Meanwhile the agents report each job running, and the server stores that too.
Every commit is flushed to disk. The server, the store, the agents and the client share the machine.

The first figure is the median of five runs, or with --quick of three, that each fill the fleet with
8,000 jobs of one GPU. The second has ten times the queue: 80,000 jobs of a tenth of a GPU.
"""

import sys
import time

from instance_manager.client.request import submission_of
from tools.bench.report import Row, main, median_rate
from tools.bench.server.swarm import GPUS, Swarm
from tools.bench.sites import cpu_seconds, scratch_site

AGENTS, BATCH, GOAL = 1_000, 1_000, 2_000


def placements_per_second(store: str, per_gpu: int) -> float:
    count = AGENTS * GPUS * per_gpu
    options = {"gpus": 1 / per_gpu, "cpus": 1, "memory": "4G", "time": "1h", "inherit_env": False}
    jobs = [submission_of({"command": ["train", f"--seed={n}"], **options}) for n in range(count)]
    with scratch_site(store) as site:
        server, client = site.server(), site.client()
        with Swarm(site.data / "agent.yaml", AGENTS) as swarm:
            swarm.wait_for("connected", AGENTS)
            time.sleep(2)  # The nodes' instances are still being recorded.
            began, cpu = time.monotonic(), cpu_seconds(server)
            for first in range(0, count, BATCH):
                client._submit(jobs[first : first + BATCH], False)
            seconds = swarm.wait_for("started", count)["last_start"] - began
            each = 1e6 * (cpu_seconds(server) - cpu) / count
            print(
                f"{store}, {count:,} jobs: {each:.0f} µs of the server's CPU each", file=sys.stderr
            )
            if findings := client.check().findings:
                sys.exit(f"gim check: {findings[0]}")
    return count / seconds


def measure(quick: bool) -> list[Row]:
    rows = []
    for store, name in (("sqlite", "SQLite"), ("redis", "Redis")):
        rates = [placements_per_second(store, 1) for _ in range(3 if quick else 5)]
        rows.append(median_rate(f"Durable placements on {name}", rates, GOAL))
        if store == "sqlite" or not quick:
            longer = [placements_per_second(store, 10)]
            rows.append(median_rate("The same with 10x the queue", longer, GOAL, 0.5))
    return rows


if __name__ == "__main__":
    main(measure)
