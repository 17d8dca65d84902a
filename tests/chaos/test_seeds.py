import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.chaos.coverage import COMMON, missing
from tests.chaos.simulation import simulate

ROOT = Path(__file__).parents[2]
QUICK_SEEDS = 20


def test_the_promises_hold_under_every_common_fault():
    """It goes on past the quick seeds if a change has moved some fault out of their reach."""
    counts = Counter()
    for seed in range(300):
        result = simulate(seed)
        assert not result.failure, result.complaint()
        counts += result.counts
        if seed >= QUICK_SEEDS and not missing(counts, COMMON):
            break
    assert missing(counts, COMMON) == []


@pytest.mark.slow
def test_a_seed_gives_the_same_run_in_another_process():
    """Sets are ordered by the hash seed, and a snapshot's maps differently in each process."""
    replay = subprocess.run(
        [sys.executable, "-m", "tools.chaos", "--seeds", "0-2", "--trace"],
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": "1"},
        capture_output=True,
        text=True,
    )
    # In another order too, so that nothing carries over from one run to the next.
    traces = {seed: simulate(seed).lines() for seed in (2, 1, 0)}
    here = [*traces[0], *traces[1], *traces[2]]

    assert replay.stdout.splitlines()[:-1] == here
    assert len(here) > 100
