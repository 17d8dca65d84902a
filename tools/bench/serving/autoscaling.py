"""GPU-hours and waits of a service under Azure's LLM traces, beside Ray Serve's default rule.

The rules run on a fake clock, in the model of serving_model.py. GIM_AZURE_TRACE_DIR names the
folder with the traces' CSV files. docs/benchmarks.md gives the method.
"""

import csv
import math
import os
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from instance_manager.controller.autoscaling.rule import History, decide, growth_limit, observe
from instance_manager.v1.workload_pb2 import Autoscale, WorkloadSpec
from tools.bench.report import Row, main, skipping
from tools.bench.serving.serving_model import RayServeRule, Request, Result, replay
from tools.needs import Missing

# The target and the minimum are Ray Serve's defaults.
POLICY = Autoscale(min=1, max=32, target=2, idle_after_seconds=600)
START_UPS = (30, 120)
SECONDS_PER_PROMPT_TOKEN = 0.0002
SECONDS_PER_GENERATED_TOKEN = 0.03
SOURCE = "https://github.com/Azure/AzurePublicDataset/blob/master/AzureLLMInferenceDataset2023.md"


class OurRule:
    """The controller's rule, with the history that the controller would keep for it."""

    def __init__(self) -> None:
        self._history = History(known_since=0)

    def __call__(self, now: float, load: float, count: int, ready: int) -> int:
        limit = growth_limit(ready, count)
        self._history = observe(self._history, now, load, POLICY.target, limit)
        change = decide(WorkloadSpec(replicas=count, autoscale=POLICY), self._history, now)
        return change.replicas if change else count


def read_requests(file: Path) -> list[Request]:
    with file.open(newline="") as lines:
        rows = sorted(csv.DictReader(lines), key=lambda row: row["TIMESTAMP"])
    times = [datetime.fromisoformat(row["TIMESTAMP"]) for row in rows]
    return [
        Request(
            (at - times[0]).total_seconds(),
            int(row["ContextTokens"]) * SECONDS_PER_PROMPT_TOKEN
            + int(row["GeneratedTokens"]) * SECONDS_PER_GENERATED_TOKEN,
        )
        for at, row in zip(times, rows, strict=True)
    ]


def fixed_for_peak(requests: Sequence[Request]) -> Result:
    """A fleet that meets the target in the busiest 30 s, if no request waits."""
    loads = []

    def ample(now: float, load: float, count: int, ready: int) -> int:
        loads.append(load)
        return count

    replay(requests, ample, 0, 4 * POLICY.max)
    peak = max(sum(loads[first : first + 30]) / 30 for first in range(len(loads)))
    return replay(
        requests, lambda now, load, count, ready: count, 0, math.ceil(peak / POLICY.target)
    )


def compared(name: str, ours: float, peer: str, theirs: float, unit: str, *goal: str | bool) -> Row:
    ratio = ours / theirs if theirs else math.inf if ours else 1.0
    return Row(name, ours, peer, theirs, unit, ratio, *goal)


def rows_of(trace: str, requests: Sequence[Request]) -> list[Row]:
    fixed, rows = fixed_for_peak(requests), []
    print(trace, "fixed", fixed, file=sys.stderr)
    for start_up in START_UPS:
        ours = replay(requests, OurRule(), start_up, POLICY.min)
        ray = replay(
            requests, RayServeRule(POLICY.min, POLICY.max, POLICY.target), start_up, POLICY.min
        )
        print(trace, start_up, "ours", ours, "Ray", ray, file=sys.stderr)
        name = f"autoscaling, {trace}, {start_up} s start-up"
        hours, wait = (f"{name}: GPU time", ours.gpu_hours), (f"{name}: p95 wait", ours.p95_wait)
        rows += [
            compared(*hours, "Ray", ray.gpu_hours, "h", "below 1x", ours.gpu_hours < ray.gpu_hours),
            compared(*wait, "Ray", ray.p95_wait, "s", "at most 1x", ours.p95_wait <= ray.p95_wait),
            compared(*hours, "fixed fleet", fixed.gpu_hours, "h", "none", True),
            compared(*wait, "fixed fleet", fixed.p95_wait, "s", "none", True),
        ]
    return rows


def trace_file(trace: str) -> Path:
    folder = Path(os.environ.get("GIM_AZURE_TRACE_DIR", ""))
    if not (files := sorted(folder.glob(f"*{trace}.csv"))):
        raise Missing(f"Download it from {SOURCE}, and set GIM_AZURE_TRACE_DIR to its folder.")
    return files[0]


def measure(quick: bool) -> list[Row]:
    rows: list[Row] = []
    for trace in ("code", "conv"):
        with skipping(f"autoscaling, the {trace} trace", rows):
            rows += rows_of(trace, read_requests(trace_file(trace)))
    return rows


if __name__ == "__main__":
    main(measure)
