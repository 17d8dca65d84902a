import gc

import pytest

from tests.chaos import settling


@pytest.fixture(autouse=True)
def rare_garbage_collection():
    """At its usual pace, it takes a quarter of a run's time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000)
    yield
    gc.set_threshold(*thresholds)


@pytest.fixture
def little_patience(monkeypatch):
    """For bugs that keep a run from coming to rest."""
    monkeypatch.setattr(settling, "PATIENCE", 120)
