"""Blocking work beside the event loop."""

import asyncio
import contextlib
import logging
import sys
import threading
import traceback
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from typing import Final

log = logging.getLogger(__name__)

# A thread that is stuck, as in a plug-in, is then left behind. Its fenced store lets it do no harm.
_STOP_SECONDS: Final = 5.0


@contextlib.asynccontextmanager
async def in_thread(
    work: Callable[[threading.Event], None], wake: Callable[[], None] = lambda: None
) -> AsyncIterator[None]:
    """`work` runs until its event is set, at the end of the block. It has a thread of its own, as
    the shared ones may all be waiting for the store."""
    stop, done = threading.Event(), Future[None]()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work(stop)
        finally:
            done.set_result(None)

    (thread := threading.Thread(target=run, daemon=True)).start()
    try:
        yield
    finally:
        stop.set()
        wake()
        _, stuck = await asyncio.wait([asyncio.wrap_future(done)], timeout=_STOP_SECONDS)
        for future in stuck:
            future.cancel()
            log.warning("a thread did not stop in time, and is left behind%s", _stack_of(thread))


def _stack_of(thread: threading.Thread) -> str:
    frame = sys._current_frames().get(thread.ident or 0)
    return f" here:\n{''.join(traceback.format_stack(frame)).rstrip()}" if frame else ""
