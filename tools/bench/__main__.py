"""Run the benchmarks, each in a process of its own, and print one table."""

import json
import subprocess
import sys
import time

from tools.bench.report import Row, main

NAMES = (
    "server.durable",
    "deciding.packing",
    "deciding.waiting",
    "serving.autoscaling",
    "deciding.scheduling",
    "server.long_queue",
    "server.listing",
    "server.usage_report",
    "server.web_lists",
    "server.async_waits",
    "server.heavy_calls",
    "deciding.cordon",
    "server.many_agents",
    "server.failover",
    "server.readings",
    "jobs.agent",
    "jobs.sampling",
    "jobs.start_up",
    "jobs.slurm_commands",
    "jobs.keystrokes",
    "serving.gateway",
    "serving.gateway_changes",
    "serving.from_zero",
    "jobs.isolation",
    "jobs.containers",
    "jobs.kept_files",
    "jobs.uploads",
    "deciding.reconciling",
    "store.instances",
    "store.store_commits",
)


def rows_of(name: str, quick: bool) -> list[Row]:
    command, began = [sys.executable, "-m", f"tools.bench.{name}", "--json"], time.monotonic()
    output = subprocess.run(command + ["--quick"] * quick, stdout=subprocess.PIPE).stdout
    print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    if not output:
        return [Row(f"{name} did not run; see above", 0, "-", 0, "", 0, "-", False)]
    return [Row(**row) for row in json.loads(output.splitlines()[-1])]


def measure(quick: bool) -> list[Row]:
    return [row for name in NAMES for row in rows_of(name, quick)]


if __name__ == "__main__":
    main(measure)
