"""How much of Alibaba's GPU fleet `pack` allocates, beside FGD's published figures.

Each trace runs for ten seeds by the protocol in docs/simulator.md, one arrival at a time through
the control loop and a store. GIM_TRACE_DIR names the folder with the trace's CSV files. FGD's
allocations are those of Weng et al. (USENIX ATC 2023); on the default trace our own `fgd` runs
too, which checks the protocol and counts its multi-GPU requests.
"""

import functools
import os
import random
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from instance_manager.simulation.fleet import scheduler_for, shuffled
from instance_manager.simulation.packing import pack_in_order, summarise_packing
from instance_manager.simulation.trace import (
    Arrival,
    TraceNode,
    capacity_of,
    read_arrivals,
    read_nodes,
)
from tools.bench.report import Row, main, skipping
from tools.needs import Missing

SEEDS = range(42, 52)
# Percent allocated, at 100% and at 130% arrived.
PAPER_FGD = {
    "default": (95.23, 95.39),
    "cpu100": (95.21, 95.35),
    "gpushare60": (91.25, 91.40),
    "gpuspec10": (94.66, 94.95),
    "multigpu30": (96.36, 96.46),
}


def trace_files(name: str) -> tuple[Path, Path]:
    folder = Path(os.environ.get("GIM_TRACE_DIR", ""))
    files = folder / "openb_node_list_gpu_node.csv", folder / f"openb_pod_list_{name}.csv"
    if absent := [file.name for file in files if not file.is_file()]:
        raise Missing(
            f"Download {' and '.join(absent)} from the folder cluster-trace-gpu-v2023/csv of "
            "https://github.com/alibaba/clusterdata, and set GIM_TRACE_DIR to your copy's folder."
        )
    return files


@functools.cache
def read_trace(name: str) -> tuple[list[TraceNode], list[Arrival]]:
    files = trace_files(name)
    return read_nodes(files[0]), read_arrivals(files[1])


def arrival_sequence(trace: Sequence[Arrival], seed: int, target: int) -> list[Arrival]:
    """The trace shuffled, then thinned or padded at random until its demand meets the target."""
    draws, population = random.Random(seed), sorted(trace)
    sequence = draws.sample(population, len(population))
    room = target - sum(arrival.demand for arrival in sequence)
    if room <= 0:
        while room < 0:
            room += sequence.pop(draws.randrange(len(sequence))).demand
        return sequence
    # The paper's test for the end counts only one GPU of the draw.
    while (drawn := draws.choice(population)).gpu_milli <= room:
        sequence.append(drawn)
        room -= drawn.demand
    return sequence


def mean_figures(name: str, strategy: str, seeds: Sequence[int]) -> dict[str, float]:
    nodes, trace = read_trace(name)
    runs = []
    for seed in seeds:
        fleet = shuffled(nodes, seed)
        arrivals = arrival_sequence(trace, seed, capacity_of(nodes) * 13 // 10)
        spots = list(pack_in_order(fleet, arrivals, scheduler_for(strategy, fleet, trace)))
        runs.append(summarise_packing(fleet, arrivals, spots)._asdict())
    means = {key: statistics.fmean(run[key] for run in runs) for key in runs[0]}
    print(name, strategy, *(f"{key}={mean:.2f}" for key, mean in means.items()), file=sys.stderr)
    return means


def row(name: str, ours: float, peer: str, theirs: float, unit: str, *goal: str | bool) -> Row:
    return Row(name, ours, peer, theirs, unit, ours / theirs, *goal)


def rows_of(name: str, seeds: Sequence[int]) -> Iterator[Row]:
    pack = mean_figures(name, "pack", seeds)
    for level, theirs in zip((100, 130), PAPER_FGD[name], strict=True):
        ours = pack[f"at_{level}_percent"]
        goal = "0.5 points more", ours >= theirs + 0.5
        yield row(f"{name} at {level}%", ours, "FGD, paper", theirs, "%", *goal)
    if name != "default":
        return
    fgd = mean_figures(name, "fgd", seeds)
    paper, top, check = PAPER_FGD[name][1], pack["at_130_percent"], fgd["at_130_percent"]
    yield row("default at 130%", top, "FGD, paper", paper, "%", "at least 96.1%", top >= 96.1)
    ours, theirs = pack["multi_gpu_placed"], fgd["multi_gpu_placed"]
    goal = "at least 0.9x", ours >= 0.9 * theirs
    yield row("default, multi-GPU placed", ours, "our fgd", theirs, "requests", *goal)
    goal = "within 0.2 points", abs(check - paper) <= 0.2
    yield row("our fgd, default at 130%", check, "FGD, paper", paper, "%", *goal)


def measure(quick: bool) -> list[Row]:
    rows: list[Row] = []
    for name in PAPER_FGD:
        with skipping(f"packing, {name}", rows):
            rows += rows_of(name, SEEDS[:1] if quick else SEEDS)
    return rows


if __name__ == "__main__":
    main(measure)
