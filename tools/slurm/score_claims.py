"""Score sbatch's reading of resource options against a file of what Slurm made of them.

The file is a JSON list of cases. Each has `directives`, a list of #SBATCH lines, and `slurm`, the
job's totals: `nodes`, `gpus`, `cpus`, `memory_mib`, `minutes` and `jobs`, with null for none.
It fails if any case is misread, or if over 1% are refused.
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

from instance_manager import InvalidInput
from instance_manager.slurm import claims, units
from instance_manager.slurm.sbatch import job, timing


def totals(directives, fleet):
    options = job.options_of("\n".join(["#!/bin/sh", *directives]), [], {}, lambda _: None)
    claim = claims.claim_for(options, lambda _: fleet, lambda _: None)
    return {
        "nodes": claim.nodes,
        "gpus": claim.nodes * (fleet[0].gpus if claim.exclusive else claim.gpus),
        "cpus": claim.nodes * (claim.whole_cpus or claim.cpus),
        "memory_mib": claim.nodes * claim.memory_mib,
        "minutes": units.minutes(options.get("time", "0")),
        "jobs": len(timing.array_of(options.get("array", "0"))[0]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    for name, default in (("nodes", 4), ("cpus", 256), ("memory-mib", 2**21), ("gpus", 8)):
        parser.add_argument(f"--{name}", type=int, default=default, help="of Slurm's cluster")
    flags = parser.parse_args()
    fleet = [claims.NodeOffer(flags.cpus, flags.memory_mib, flags.gpus)] * flags.nodes
    counts = Counter(exact=0, refused=0, misread=0)
    for case in json.loads(flags.file.read_bytes()):
        expected = {name: value or 0 for name, value in case["slurm"].items()}
        try:
            found = totals(case["directives"], fleet)
            verdict = "exact" if found == expected else "misread"
        except InvalidInput as error:
            found, verdict = error, "refused"
        counts[verdict] += 1
        if verdict != "exact":
            print(f"{verdict}: {case['directives']}\n  Slurm: {expected}\n  gim: {found}")
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    sys.exit(bool(counts["misread"]) or counts["refused"] > counts.total() / 100)


if __name__ == "__main__":
    main()
