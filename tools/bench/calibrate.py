"""Find STANDARD_SECONDS for reference.py: its workload's time on a machine where the first
release's `pack` runs at its normal rate. It needs the git history, and GIM_TRACE_DIR."""

import statistics

from tools.bench.deciding.packing import trace_files
from tools.bench.deciding.released_pack import NORMAL_RATE, released_pack
from tools.bench.reference import Reference

SEEDS = range(43, 58)


def main() -> None:
    trace_files("default")  # This says how to get it.
    found = []
    with released_pack() as release:
        for seed in SEEDS:
            release.start(1, seed)
            reference = Reference()
            while not release.rate:
                reference.sample()
                release.step()
            ms = 1000 * statistics.fmean(reference.samples)
            found.append(ms * release.rate / NORMAL_RATE)
            print(
                f"{release.rate:,.0f} a second beside {ms:.2f} ms, which gives {found[-1]:.2f} ms"
            )
    print(f"STANDARD_SECONDS = {statistics.median(found) / 1000:.5f}")


if __name__ == "__main__":
    main()
