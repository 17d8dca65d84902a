import os
from collections import Counter

import pytest

from instance_manager.server.files import sweeper
from tests.chaos.coverage import missing
from tests.chaos.files import COVERAGE, simulate_files
from tests.chaos.timeline import Broken
from tests.support.slow import slow

SEEDS = int(os.environ.get("FILE_SEEDS", "2"))


def test_no_needed_file_is_deleted_and_all_others_are():
    counts = Counter()
    for seed in range(SEEDS + 30):
        if seed >= SEEDS and not missing(counts, COVERAGE):
            break
        counts += simulate_files(seed)
    assert missing(counts, COVERAGE) == []


@pytest.mark.parametrize(
    ("name", "bug", "complaint"),
    [
        ("_SURE_SECONDS", 1_000, "had been replaced|before `gim resume`|last needed"),
        slow("_REMEMBERED_SECONDS", -1, "last needed|which is gone"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, name, bug, complaint):
    monkeypatch.setattr(sweeper, name, bug)
    with pytest.raises(Broken, match=complaint):
        for seed in range(30):
            simulate_files(seed)
