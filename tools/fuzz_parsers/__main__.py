"""Fuzz the parsers that gim has of its own.

docs/proof.md says what is checked. The exit code is 1 on any finding.
"""

import argparse
import logging
import os
import re
import resource
import sys

from tools.fuzz_parsers import archives, gateway, slurm, values
from tools.fuzz_parsers.engine import fuzz

PARSERS = values.PARSERS | slurm.PARSERS | archives.PARSERS | gateway.PARSERS
_LIMIT_SECONDS = 2
_ADDRESS_SPACE = 3 * 2**30


def shortened(text):
    """As Python, with a piece that is repeated many times written once."""
    if len(text) > 200 and (run := re.search(r"(.{1,40}?)\1{20,}", text, re.DOTALL)):
        before, after = text[: run.start()], text[run.end() :]
        return f"{before!a} + {run[1]!a} * {len(run[0]) // len(run[1])} + {after!a}"
    return ascii(text)


def for_cpu_seconds(seconds):
    """Those of its child processes count too."""
    end = sum(os.times()[:4]) + seconds
    return lambda _: sum(os.times()[:4]) > end


def main():
    options = argparse.ArgumentParser("python -m tools.fuzz_parsers", description=__doc__)
    options.add_argument("names", nargs="*", help=f"by default, all: {', '.join(PARSERS)}")
    options.add_argument("--seed", type=int, default=1)
    options.add_argument("--seconds", type=float, default=30, help="of CPU time, for each parser")
    given = options.parse_args()
    if unknown := set(given.names) - PARSERS.keys():
        options.error(f"there is no parser {min(unknown)}")
    resource.setrlimit(resource.RLIMIT_AS, (_ADDRESS_SPACE, _ADDRESS_SPACE))
    logging.disable(logging.WARNING)
    found = 0
    for name in given.names or PARSERS:
        outcome = fuzz(PARSERS[name], given.seed, for_cpu_seconds(given.seconds), _LIMIT_SECONDS)
        print(f"{name:18} {outcome.accepted:9,} accepted {outcome.refused:9,} refused", flush=True)
        for kind, text in outcome.findings.items():
            print(f"  {kind}: {shortened(text)}", flush=True)
        found += len(outcome.findings)
    print(f"{found} findings")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
