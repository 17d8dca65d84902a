import asyncio

import pytest

from instance_manager.agent.runtime import readiness


@pytest.mark.parametrize(
    ("answers", "quick"),
    [(["refused"] * 200 + [""] * 40, 200), (["not ready: GET / answered 503"] * 240, 150)],
)
def test_checks_are_frequent_until_the_replica_is_ready_or_has_answered_many(
    monkeypatch, answers, quick
):
    pauses, answers = [], iter(answers)

    async def check(*_):
        return next(answers)

    async def sleep(seconds):
        pauses.append(seconds)

    async def poll():
        async for _ in readiness.poll_readiness("", 1, "/"):
            if len(pauses) == 230:
                return

    monkeypatch.setattr(readiness, "_check", check)
    monkeypatch.setattr(asyncio, "sleep", sleep)
    asyncio.run(poll())
    assert (max(pauses[:quick]), pauses[-1]) == (0.2, 1)
