"""How long work waits on a busy fleet under `pack`, beside our `fgd`.

Each seed draws 60 nodes and 4,000 requests from Alibaba's trace, gives the requests synthetic
times, and replays them under both strategies. A figure is the geometric mean, over the seeds, of
the mean wait plus one second. GIM_TRACE_DIR names the folder with the trace's CSV files.

Backfill has changed since the first release, so in the main case `fgd` also runs in that release.
"""

import argparse
import gc
import hashlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

from instance_manager.simulation.fleet import Spot, scheduler_for
from instance_manager.simulation.replay import ReplayStart, replay, waits_by_size, waits_of
from instance_manager.simulation.trace import Arrival, Stay, TraceNode
from tools.bench.deciding.packing import read_trace, trace_files
from tools.bench.report import Row, at_most, options, report, skipping
from tools.release import export_release, variables_to_run

SEEDS = range(100, 120)
QUICK_SEEDS = range(2)
NODES, REQUESTS = 60, 4000
# Added to each mean wait, as one of 0 has no logarithm. It is the step of the traces' clock, so a
# seed on which next to nothing waits counts as a tie, and not as a ratio of thousands.
SHIFT_SECONDS = 1

ROOT = Path(__file__).parents[3]
# A stored result is used again only while none of these has changed.
SOURCES = ("common", "controller", "scheduler", "simulation", "state")

RELEASED_FGD = "released-fgd"
# The release runs this. Its tuples lack the fields that have been added since.
_REPLAY_IN_RELEASE = """
import json, sys
from instance_manager.simulation.fleet import scheduler_for
from instance_manager.simulation.replay import replay
from instance_manager.simulation.trace import Arrival, Stay, TraceNode
nodes, arrivals, stays = json.load(sys.stdin)
nodes = [TraceNode(*node[:5]) for node in nodes]
arrivals = [Arrival(*one[:5], tuple(one[5])) for one in arrivals]
stays = [Stay(*stay[:2]) for stay in stays]
json.dump(list(replay(nodes, arrivals, stays, scheduler_for("fgd", nodes, arrivals))), sys.stdout)
"""


class Case(NamedTuple):
    """A list of requests, the share of the GPUs that it offers, and the target for all requests."""

    trace: str
    load: float
    most: float = 1
    peers: tuple[str, ...] = ("fgd",)


CASES = {
    f"{case.trace}-{case.load}": case
    for case in (
        Case("default", 0.95, most=0.8, peers=("fgd", RELEASED_FGD)),
        Case("default", 0.85),
        Case("cpu100", 0.95),
        Case("gpushare60", 0.95),
        Case("gpuspec10", 0.95),
        Case("multigpu30", 0.95),
    )
}
QUICK_CASES = ("default-0.95",)
# The strategies that `pack` is compared with, each with its name in the table.
PEERS = {"fgd": "our fgd", RELEASED_FGD: "our fgd, first release"}


class Run(NamedTuple):
    """One replay."""

    case: str
    seed: int
    strategy: str


# By size of request, and under "all": the fields of `Waits`.
Figures = Mapping[str, Mapping[str, Any]]


def busy_trace(
    nodes: Sequence[TraceNode], requests: Sequence[Arrival], seed: int, load: float
) -> tuple[list[TraceNode], list[Arrival], list[Stay]]:
    """Requests arrive as a Poisson process that offers `load` of the GPUs. Each runs for a
    log-normal time, with a median of half an hour and a cap of three hours."""
    draws = random.Random(seed)
    fleet, drawn = draws.sample(nodes, NODES), draws.choices(requests, k=REQUESTS)
    durations = [1 + int(min(draws.lognormvariate(7.5, 1), 3 * 3600)) for _ in drawn]
    gpu_seconds = sum(one.demand / 1000 * s for one, s in zip(drawn, durations, strict=True))
    mean_gap = gpu_seconds / (load * sum(node.gpus for node in fleet)) / REQUESTS
    now, stays = 0.0, []
    for seconds in durations:
        now += draws.expovariate(1 / mean_gap)
        stays.append(Stay(int(now), seconds))
    return fleet, [one._replace(name=f"w{row}") for row, one in enumerate(drawn)], stays


def replay_in_release(*trace: Sequence[Any]) -> list[ReplayStart]:
    with tempfile.TemporaryDirectory() as folder:
        export_release(code := Path(folder) / "released")
        starts = subprocess.check_output(
            [sys.executable, "-c", _REPLAY_IN_RELEASE],
            input=json.dumps(trace).encode(),
            env=os.environ | variables_to_run(code),
            cwd=code,
        )
    return [ReplayStart(row, at, Spot(*spot)) for row, at, spot in json.loads(starts)]


def figures_of(run: Run) -> Figures:
    gc.set_threshold(20_000)  # As the `gim` command does.
    case = CASES[run.case]
    fleet, arrivals, stays = busy_trace(*read_trace(case.trace), run.seed, case.load)
    if run.strategy == RELEASED_FGD:
        starts = replay_in_release(fleet, arrivals, stays)
    else:
        starts = list(replay(fleet, arrivals, stays, scheduler_for(run.strategy, fleet, arrivals)))
    waits = {"all": waits_of(stays, starts), **waits_by_size(arrivals, stays, starts)}
    return {size: each._asdict() for size, each in waits.items()}


def inputs_digest(traces: Sequence[Path]) -> str:
    code = (path for name in SOURCES for path in (ROOT / "instance_manager" / name).rglob("*.py"))
    files = [Path(__file__), *sorted(code), *traces]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]


def results_of(runs: Sequence[Run], folder: Path, jobs: int | None) -> dict[Run, Figures]:
    """Each result is stored as it comes, so a run that was interrupted goes on where it stopped."""
    folder.mkdir(parents=True, exist_ok=True)
    digests = {c: inputs_digest(trace_files(CASES[c].trace)) for c in {run.case for run in runs}}
    files = {r: folder / f"{r.case}-{r.seed}-{r.strategy}-{digests[r.case]}.json" for r in runs}
    missing, began = [run for run in runs if not files[run].exists()], time.monotonic()
    print(f"waiting: {len(runs) - len(missing)} of {len(runs)} are in {folder}", file=sys.stderr)
    pool = ProcessPoolExecutor(jobs)
    try:
        futures = {pool.submit(figures_of, run): run for run in missing}
        for count, future in enumerate(as_completed(futures), 1):
            run, figures = futures[future], future.result()
            (draft := files[run].with_suffix(".part")).write_text(json.dumps(figures))
            draft.replace(files[run])
            means = (
                f"{size}={each['mean_wait_seconds'] or 0:.1f}" for size, each in figures.items()
            )
            progress = f"[{count}/{len(missing)}, {time.monotonic() - began:.0f} s]"
            print(progress, *run, *means, file=sys.stderr)
    finally:
        pool.shutdown(cancel_futures=True)
    return {run: json.loads(file.read_text()) for run, file in files.items()}


def compared(
    name: str, ours: Sequence[float], peer: str, theirs: Sequence[float], most: float
) -> Row:
    """The ratio of the two geometric means is the geometric mean of the seeds' ratios."""
    means = [statistics.geometric_mean(w + SHIFT_SECONDS for w in each) for each in (ours, theirs)]
    return at_most(name, means[0], peer, means[1], "s", most)


def rows_of(
    case: str, peer: str, seeds: Sequence[int], results: Mapping[Run, Figures]
) -> list[Row]:
    def mean_waits(strategy: str, size: str) -> list[float]:
        each = (results[Run(case, seed, strategy)][size] for seed in seeds)
        return [waits["mean_wait_seconds"] for waits in each if waits["placed"]]

    trace, load, most, _ = CASES[case]
    sizes = ("all", "mean wait", most), ("several_gpus", "mean wait for several GPUs", 1)
    return [
        compared(f"{trace} at {load}, {what}", ours, PEERS[peer], mean_waits(peer, size), target)
        for size, what, target in sizes
        if (ours := mean_waits("pack", size))
    ]


def measure(flags: argparse.Namespace) -> list[Row]:
    cases = dict.fromkeys(flags.case or (QUICK_CASES if flags.quick else CASES))
    seeds = list(dict.fromkeys(flags.seeds or (QUICK_SEEDS if flags.quick else SEEDS)))
    rows: list[Row] = []
    for case in cases:
        for peer in CASES[case].peers:
            with skipping(f"waiting, {case} beside {PEERS[peer]}", rows):
                runs = [Run(case, seed, name) for seed in seeds for name in ("pack", peer)]
                rows += rows_of(case, peer, seeds, results_of(runs, flags.results, flags.jobs))
    return rows


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--case", nargs="+", choices=CASES, help="only these lists and loads")
    parser.add_argument("--seeds", nargs="+", type=int, metavar="N", help="default: 100 to 119")
    parser.add_argument("--jobs", type=int, metavar="N", help="replays at once; default: all cores")
    parser.add_argument(
        "--results",
        type=Path,
        default=ROOT / ".cache" / "waiting",
        metavar="DIR",
        help="where each replay's result is kept",
    )
    given = parser.parse_args()
    report(measure(given), given.json)
