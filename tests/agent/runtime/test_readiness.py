import asyncio

from instance_manager.agent.runtime import readiness


def test_checks_are_frequent_until_the_replica_is_first_ready(monkeypatch):
    pauses, answers = [], iter(["refused"] * 40 + [""] * 40)

    async def check(*_):
        return next(answers)

    async def sleep(seconds):
        pauses.append(seconds)

    async def poll():
        async for _ in readiness.poll_readiness("", 1, "/"):
            if len(pauses) == 70:
                return

    monkeypatch.setattr(readiness, "_check", check)
    monkeypatch.setattr(asyncio, "sleep", sleep)
    asyncio.run(poll())
    assert (max(pauses[:40]), pauses[-1]) == (0.2, 1)
