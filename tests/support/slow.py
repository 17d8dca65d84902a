"""Tests with costly cases run some in `make test`, and the rest in `make test-slow`."""

import pytest


def slow(*values):
    """One case of a parametrized test."""
    return pytest.param(*values, marks=pytest.mark.slow)


def seeds(count, quick):
    """Seeds from 0 up, of which all but those in `quick` are slow."""
    return [seed if seed in quick else slow(seed) for seed in range(count)]


# For tests of `storage` or `new_storage` that make thousands of calls.
slow_on_redis = pytest.mark.parametrize(
    "new_storage", ["memory", "sqlite", slow("redis")], indirect=True
)
