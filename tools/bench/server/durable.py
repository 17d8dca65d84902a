"""Durable placements a second, by the wall clock, beside those of the first release.

One client submits jobs over gRPC, a thousand to a call, to a real server with 1,000 simulated
agents of eight GPUs. The clock runs from the first call until the last job's assignment has
reached its agent. Meanwhile the agents report each job running, and the server stores that too.
Every commit is flushed to disk. The server, the store, the agents and the client share the machine.

A round fills the fleet with 8,000 jobs of one GPU. The release's server, which comes from git, and
this checkout's take turns, with the same client and agents. Each figure is the median of five
rounds, or with --quick of three. A last round has ten times the queue: 80,000 jobs of a tenth of a
GPU.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from instance_manager.client.request import submission_of
from tools.bench.report import Row, at_least, main, skipping
from tools.bench.server.swarm import GPUS, Swarm
from tools.bench.sites import cpu_seconds, scratch_site
from tools.release import RELEASE, ROOT, export_release, variables_to_run

AGENTS, BATCH, TARGET = 1_000, 1_000, 1.25


def placements_per_second(code: Path, store: str, per_gpu: int = 1) -> float:
    count = AGENTS * GPUS * per_gpu
    options = {"gpus": 1 / per_gpu, "cpus": 1, "memory": "4G", "time": "1h", "inherit_env": False}
    jobs = [submission_of({"command": ["train", f"--seed={n}"], **options}) for n in range(count)]
    with scratch_site(store) as site:
        site.env |= variables_to_run(code)
        server, client = site.server(), site.client()
        with Swarm(site.data / "agent.yaml", AGENTS) as swarm:
            swarm.wait_for("connected", AGENTS)
            time.sleep(2)  # The nodes' instances are still being recorded.
            began, cpu = time.monotonic(), cpu_seconds(server)
            for first in range(0, count, BATCH):
                client._submit(jobs[first : first + BATCH], False)
            rate = count / (swarm.wait_for("started", count)["last_start"] - began)
            each = 1e6 * (cpu_seconds(server) - cpu) / count
            print(
                f"{'ours' if code == ROOT else RELEASE}, {store}, {count:,} jobs: {rate:,.0f} a "
                f"second, {each:.0f} µs of the server's CPU each",
                file=sys.stderr,
            )
            if findings := client.check().findings:
                sys.exit(f"gim check: {findings[0]}")
    return rate


def beside_the_release(released: Path, store: str, rounds: int) -> tuple[float, float]:
    """Our median rate, and the release's. Each goes first in every other round."""
    rates: dict[Path, list[float]] = {ROOT: [], released: []}
    for number in range(rounds):
        for code in (ROOT, released) if number % 2 else (released, ROOT):
            rates[code].append(placements_per_second(code, store))
    return statistics.median(rates[ROOT]), statistics.median(rates[released])


def rows_on(store: str, name: str, released: Path, quick: bool) -> list[Row]:
    ours, theirs = beside_the_release(released, store, 3 if quick else 5)
    rows = [at_least(name, ours, f"commit {RELEASE}", theirs, "/s", TARGET)]
    if store == "sqlite" or not quick:
        longer = placements_per_second(ROOT, store, 10)
        rows.append(at_least("The same with 10x the queue", longer, "8,000 jobs", ours, "/s", 0.5))
    return rows


def measure(quick: bool) -> list[Row]:
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as scratch:
        export_release(released := Path(scratch) / "released")
        for store, title in (("sqlite", "SQLite"), ("redis", "Redis")):
            with skipping(name := f"Durable placements on {title}", rows):
                rows += rows_on(store, name, released, quick)
    return rows


if __name__ == "__main__":
    main(measure)
