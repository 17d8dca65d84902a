"""Threads for the blocking work of calls, shared out so that no caller can take them all."""

import asyncio
import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from typing import Final, NamedTuple, ParamSpec, TypeVar

from instance_manager.common.cancellation import CANCELLED

P = ParamSpec("P")
T = TypeVar("T")


class Traffic(Enum):
    """The kinds of work that have threads of their own, and so never wait for each other's."""

    USERS = auto()
    ADMINS = auto()
    AGENTS = auto()
    RENEWALS = auto()
    TOKEN_LOOKUPS = auto()
    LOGS = auto()
    FILES = auto()
    # Submits that wait for the file store.
    FILE_SUBMITS = auto()
    # The web page's lists.
    LISTS = auto()


class _Threads(NamedTuple):
    for_one_name: int
    in_all: int


# Python runs one thread at a time, so each busy thread of one caller slows everyone else.
THREADS: Final = {
    Traffic.USERS: _Threads(2, 16),
    Traffic.ADMINS: _Threads(4, 16),
    Traffic.AGENTS: _Threads(4, 8),
    Traffic.RENEWALS: _Threads(2, 8),
    Traffic.TOKEN_LOOKUPS: _Threads(2, 2),
    Traffic.LOGS: _Threads(6, 8),
    Traffic.FILES: _Threads(3, 12),
    Traffic.FILE_SUBMITS: _Threads(2, 16),
    Traffic.LISTS: _Threads(1, 1),
}


class _Lane(NamedTuple):
    executor: ThreadPoolExecutor
    # A thread needs a place in each: its name's, and then that of its kind of traffic.
    limits: tuple[asyncio.Semaphore, ...]


_LANE: Final[contextvars.ContextVar[_Lane]] = contextvars.ContextVar("lane")


class Lanes:
    """Gives each caller a lane: a few threads, for which its calls queue behind each other.

    The server's own work, such as sending assignments, stays on asyncio's default executor, which
    no call uses.
    """

    def __init__(self) -> None:
        # It starts threads only as they are needed, and the lanes limit how many are.
        self._executor = ThreadPoolExecutor(sys.maxsize, "gim-call")
        self._totals = {kind: asyncio.Semaphore(limit.in_all) for kind, limit in THREADS.items()}
        self._lanes: dict[tuple[Traffic, str], _Lane] = {}

    @contextlib.contextmanager
    def use(self, traffic: Traffic, name: str = "") -> Iterator[None]:
        """Within the block, `in_lane` uses this name's threads."""
        if not (lane := self._lanes.get((traffic, name))):
            limits = asyncio.Semaphore(THREADS[traffic].for_one_name), self._totals[traffic]
            lane = self._lanes[traffic, name] = _Lane(self._executor, limits)
        outer = _LANE.set(lane)
        try:
            yield
        finally:
            _LANE.reset(outer)


async def in_lane(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run blocking work in a thread of the current call's lane.

    If the call is cancelled, work that has not begun is dropped, and work that has begun stops at
    its next `check_cancelled`.
    """
    lane, cancelled, context = _LANE.get(), threading.Event(), contextvars.Context()
    context.run(CANCELLED.set, cancelled)
    with contextlib.ExitStack() as taken:
        for limit in lane.limits:
            await limit.acquire()
            taken.callback(limit.release)
        running = asyncio.get_running_loop().run_in_executor(
            lane.executor, lambda: context.run(work, *args, **kwargs)
        )
        places = taken.pop_all()
    # They are freed when the thread is, or a caller could get more threads by hanging up.
    running.add_done_callback(lambda _: places.close())
    # If the caller has left, nobody else reads the error, and asyncio would log it as lost.
    running.add_done_callback(lambda done: done.cancelled() or done.exception())
    try:
        return await asyncio.shield(running)
    finally:
        cancelled.set()
