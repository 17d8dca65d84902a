"""Agents that wait to join. Those that arrive together are stored together."""

import asyncio
from collections import deque
from typing import Final

from instance_manager.controller.joining import Join
from instance_manager.controller.loop import ControlLoop

_AT_ONCE: Final = 500


class Joins:
    def __init__(self, loop: ControlLoop) -> None:
        self._loop = loop
        self._waiting: deque[tuple[Join, asyncio.Future[Exception | None]]] = deque()
        self._worker: asyncio.Task[None] | None = None

    async def join(self, join: Join) -> None:
        self._waiting.append((join, answer := asyncio.get_running_loop().create_future()))
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        if refusal := await answer:
            raise refusal

    async def _work(self) -> None:
        while self._waiting:
            taken = [self._waiting.popleft() for _ in range(min(len(self._waiting), _AT_ONCE))]
            # An agent that has given up will ask again.
            batch = [(join, answer) for join, answer in taken if not answer.done()]
            refusals: list[Exception | None] = []
            try:
                refusals += await asyncio.to_thread(self._loop.join_all, [j for j, _ in batch])
            except Exception as error:
                refusals += [error] * len(batch)
            for (_, answer), refusal in zip(batch, refusals, strict=True):
                if not answer.done():
                    answer.set_result(refusal)
