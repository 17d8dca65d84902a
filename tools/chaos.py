"""Run the deterministic simulation of tests/chaos on a range of seeds.

python -m tools.chaos --seeds 0-9999 --tally tally.jsonl
python -m tools.chaos --seeds 17 --trace
"""

import argparse
import gc
import json
import signal
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from tests.chaos.coverage import missing
from tests.chaos.simulation import simulate

# So many seeds fail unless every fault and outcome occurred in them.
_ENOUGH_TO_COVER = 300
# A run that is killed loses at most so many.
_BATCH_SEEDS = 50
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM)


@dataclass
class Tally:
    """What some seeds gave. Only those that passed add to the counts, as the others run again."""

    passed: list[int] = field(default_factory=list)
    failed: list[int] = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)
    cpu_seconds: float = 0

    def add(self, other: "Tally") -> None:
        self.passed += other.passed
        self.failed = sorted({*self.failed, *other.failed}.difference(other.passed))
        self.counts.update(other.counts)
        self.cpu_seconds += other.cpu_seconds

    def __str__(self) -> str:
        seeds, which = len({*self.passed, *self.failed}), f" {self.failed}" * bool(self.failed)
        return f"{seeds:,} seeds, {len(self.failed)} failed{which}, {self.cpu_seconds:.0f} s of CPU"


def read_tally(path: Path | None) -> Tally:
    total = Tally()
    for line in path.read_text().splitlines() if path and path.exists() else ():
        total.add(Tally(**json.loads(line)))
    return total


def seed_range(text: str) -> range:
    first, _, last = text.partition("-")
    if not (seeds := range(int(first), int(last or first) + 1)):
        raise ValueError(text)
    return seeds


def catch_interrupts() -> list[int]:
    """The first signal is added to the list, so that the present seed can end. A second kills."""
    caught: list[int] = []

    def catch(number: int, frame: object) -> None:
        caught.append(number)
        signal.signal(number, signal.SIG_DFL)

    for number in _INTERRUPTS:
        signal.signal(number, catch)
    return caught


def run_batch(seeds: list[int], traces: bool, interrupts: list[int]) -> Tally:
    batch, began = Tally(), time.process_time()
    for seed in seeds:
        if interrupts:
            break
        result = simulate(seed)
        if traces:
            print(*result.lines(), sep="\n")
        if result.failure:
            print(result.complaint(), flush=True)
            batch.failed.append(seed)
        else:
            batch.add(Tally([seed], counts=result.counts))
    batch.cpu_seconds = time.process_time() - began
    return batch


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=seed_range, required=True, metavar="A-B")
    parser.add_argument("--trace", action="store_true", help="print all that happens")
    parser.add_argument(
        "--tally",
        type=Path,
        metavar="FILE",
        help="add the results to this file, skip the seeds that passed there, and report on it all",
    )
    options = parser.parse_args()
    # Collecting less often, and never among the imports, saves a quarter of the time.
    gc.freeze()
    gc.set_threshold(50_000)
    total, interrupts = read_tally(options.tally), catch_interrupts()
    due = sorted(set(options.seeds).difference(total.passed))
    while due and not interrupts:
        seeds, due = due[:_BATCH_SEEDS], due[_BATCH_SEEDS:]
        total.add(batch := run_batch(seeds, options.trace, interrupts))
        if options.tally:
            # One write appends a whole line, so several runs may share the file.
            with options.tally.open("ab", buffering=0) as file:
                file.write(f"{json.dumps(vars(batch))}\n".encode())
        if due:
            print(f"so far: {total}", file=sys.stderr, flush=True)
    if options.tally:
        total = read_tally(options.tally)
    if not options.trace:
        print(*(f"{count:11,}  {kind}" for kind, count in sorted(total.counts.items())), sep="\n")
    never = missing(total.counts) if len(total.passed + total.failed) >= _ENOUGH_TO_COVER else []
    if never:
        print(f"never occurred: {'; '.join(never)}")
    print(f"{'interrupted after ' * bool(interrupts)}{total}")
    return int(bool(total.failed or never or interrupts))


if __name__ == "__main__":
    sys.exit(main())
