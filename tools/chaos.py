"""Run the deterministic simulation of tests/chaos on a range of seeds.

python -m tools.chaos --seeds 0-9999
python -m tools.chaos --seeds 17 --trace
"""

import argparse
import gc
import sys
import time
from collections import Counter

from tests.chaos.coverage import missing
from tests.chaos.simulation import simulate

# A run of this many seeds fails unless every fault and outcome occurred in it.
_ENOUGH_TO_COVER = 300


def seed_range(text: str) -> range:
    first, _, last = text.partition("-")
    if not (seeds := range(int(first), int(last or first) + 1)):
        raise ValueError(text)
    return seeds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=seed_range, required=True, metavar="A-B")
    parser.add_argument("--trace", action="store_true", help="print all that happens")
    options = parser.parse_args()
    # Collecting less often, and never among the imports, saves a quarter of the time.
    gc.freeze()
    gc.set_threshold(50_000)
    counts, failed = Counter(), 0
    for seed in options.seeds:
        result = simulate(seed)
        counts += result.counts
        if options.trace:
            print(*result.lines(), sep="\n")
        if result.failure:
            failed += 1
            print(result.complaint(), flush=True)
        if seed % 500 == 499:
            print(f"up to seed {seed}: {failed} failed", file=sys.stderr, flush=True)
    if not options.trace:
        print(*(f"{count:11,}  {kind}" for kind, count in sorted(counts.items())), sep="\n")
    never = missing(counts) if len(options.seeds) >= _ENOUGH_TO_COVER else []
    if never:
        print(f"never occurred: {'; '.join(never)}")
    print(f"{len(options.seeds):,} seeds, {failed} failed, {time.process_time():.0f} s of CPU")
    return int(bool(failed or never))


if __name__ == "__main__":
    sys.exit(main())
