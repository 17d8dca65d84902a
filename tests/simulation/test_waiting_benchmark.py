import pytest

from tools.bench.deciding.waiting import Run, rows_of


def test_seeds_with_no_wait_or_no_large_request_leave_the_ratio_defined():
    # By seed and strategy: the mean wait of all requests, and of those for several GPUs.
    means = {(0, "pack"): (0, None), (0, "fgd"): (0, None), (1, "pack"): (0, 2), (1, "fgd"): (3, 0)}
    results = {
        Run("default-0.85", *key): {
            size: {"placed": int(mean is not None), "mean_wait_seconds": mean}
            for size, mean in zip(("all", "several_gpus"), pair, strict=True)
        }
        for key, pair in means.items()
    }

    rows = rows_of("default-0.85", "fgd", [0, 1], results)

    assert [(row.ratio, row.met) for row in rows] == [
        (pytest.approx(0.5), True),
        (pytest.approx(3), False),
    ]
