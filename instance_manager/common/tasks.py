"""Running several things at once on an event loop."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Self


async def first_of(*awaitables: Awaitable[object]) -> None:
    """Cancel the rest once one has finished, and raise what it raised."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


class WriteBehind:
    """Runs one step at a time in the background, so that the next can be received meanwhile.

    Leaving its `async with` block waits for the last step, or after an error cancels it.
    """

    def __init__(self) -> None:
        self._running: asyncio.Future[object] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error: object, *_: object) -> None:
        if self._running and error:
            self._running.cancel()
            await asyncio.gather(self._running, return_exceptions=True)
        elif self._running:
            await self._running

    async def start(self, step: Callable[..., Awaitable[object]], *arguments: object) -> None:
        """Wait for the step before, and raise what that raised. Then start this one."""
        if self._running:
            await self._running
        self._running = asyncio.ensure_future(step(*arguments))
