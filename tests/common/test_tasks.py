"""Steps that run behind their caller."""

import asyncio

import pytest

from instance_manager.common.tasks import WriteBehind


def test_steps_run_behind_the_caller_one_at_a_time_and_all_end_within_the_block():
    async def step(number):
        await asyncio.sleep(0)
        events.append(f"wrote {number}")

    async def main():
        async with WriteBehind() as writes:
            for number in range(2):
                await writes.start(step, number)
                events.append(f"started {number}")
        events.append("left")

    events = []
    asyncio.run(main())

    assert events == ["started 0", "wrote 0", "started 1", "wrote 1", "left"]


@pytest.mark.parametrize("steps", [1, 3])
def test_a_failed_step_is_raised_and_none_follows_it(steps):
    async def fail(number):
        began.append(number)
        raise OSError

    async def main():
        async with WriteBehind() as writes:
            for number in range(steps):
                await writes.start(fail, number)

    began = []
    with pytest.raises(OSError):
        asyncio.run(main())
    assert began == [0]


def test_an_error_in_the_block_leaves_no_step_running():
    async def main():
        with pytest.raises(KeyError):
            async with WriteBehind() as writes:
                await writes.start(asyncio.Event().wait)
                raise KeyError
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())
