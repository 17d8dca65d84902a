"""Run the benchmarks, each in a process of its own, and print one table."""

import json
import subprocess
import sys
import time

from tools.bench.report import Row, main

NAMES = (
    "durable",
    "packing",
    "autoscaling",
    "scheduling",
    "long_queue",
    "listing",
    "async_waits",
    "heavy_calls",
    "cordon",
    "many_agents",
    "agent",
    "slurm_commands",
    "keystrokes",
    "gateway",
    "gateway_changes",
    "from_zero",
    "isolation",
    "containers",
    "kept_files",
    "uploads",
    "reconciling",
    "instances",
    "store_commits",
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
