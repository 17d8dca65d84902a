"""A short run of the fuzzer, and proof that it notices a missing limit."""

import pytest

from instance_manager.controller import agent_connections
from tools.fuzz_rpcs.fuzzer import Fuzzer
from tools.fuzz_rpcs.oracle import Broken


def test_hostile_calls_harm_nobody_else(tmp_path):
    with Fuzzer(tmp_path, seed=1, most_entries=300) as run:
        run.round(200, check_every=50)
        # What the seed draws depends on timing, and on which RPCs and fields there are.
        for _ in range(20):
            if run.accepted["Submit"] <= 10:
                run.round(50, check_every=50)
    assert run.accepted.total() > 100 and run.refused.total() > 20
    assert run.accepted["Submit"] > 10


@pytest.mark.slow
def test_readings_that_are_not_held_to_their_limits_are_found(tmp_path, monkeypatch):
    monkeypatch.setattr(agent_connections, "within_limits", lambda message: message)
    with pytest.raises(Broken, match="not valid JSON"), Fuzzer(tmp_path, seed=26) as run:
        run.round(100, actions=["heartbeat"])
