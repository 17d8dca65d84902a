"""Fuzzes a real server's RPCs: python -m tools.fuzz_rpcs --seeds 1 2 3 --minutes 6

Each seed gets a new server on loopback, and an equal share of the time. Requests are mostly valid,
with a field or two at or past a limit. After each accepted change, another user's small job must
run and every listing must be strict JSON. Each round ends with a restart, the same checks, a forced
cancel that must free every GPU, and `gim check`. No call may end with INTERNAL.
"""

import argparse
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tools.fuzz_rpcs.fuzzer import ACTIONS, Fuzzer

CALLS_PER_ROUND = 150
# An agent makes these when ReadLog or Open has it asked. Unasked, they are always refused.
ONLY_AS_ANSWERS = {"SendLog", "Stream"}


def run_seed(seed, seconds, check_every):
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder, Fuzzer(Path(folder), seed) as fuzzer:
        while time.monotonic() < deadline:
            fuzzer.round(CALLS_PER_ROUND, check_every)
    print(
        f"seed {seed}: {fuzzer.accepted.total():,} calls accepted, {fuzzer.refused.total():,} "
        f"refused; the slowest small job took {fuzzer.slowest_job:.2f} s",
        flush=True,
    )
    if unreached := sorted(set(ACTIONS) - set(fuzzer.accepted) - ONLY_AS_ANSWERS):
        print(f"seed {seed}: never accepted: {', '.join(unreached)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1], metavar="N")
    parser.add_argument("--minutes", type=float, default=1, help="for all of the seeds together")
    parser.add_argument(
        "--check-every", type=int, default=1, metavar="N", help="accepted changes between checks"
    )
    options, failed = parser.parse_args(), []
    for seed in options.seeds:
        try:
            run_seed(seed, options.minutes * 60 / len(options.seeds), options.check_every)
        except Exception:
            traceback.print_exc()
            failed.append(seed)
    return f"these seeds failed: {failed}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
