"""A full-screen view that keeps itself up to date until the user quits."""

import os
import queue
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

from instance_manager.cli.output.render import printable
from instance_manager.cli.streams import terminal
from instance_manager.common.errors import Unavailable
from instance_manager.common.units import format_duration

# The other screen, with no cursor. Long lines are cut off by the terminal, and not wrapped.
_ENTER: Final = "\x1b[?1049h\x1b[?25l\x1b[?7l"
_LEAVE: Final = "\x1b[?7h\x1b[?25h\x1b[?1049l"
_QUIT_KEYS: Final = frozenset(b"qQ\x03\x04")  # with Ctrl-C and Ctrl-D
_LOOK_SECONDS: Final = 0.1
_REFRESH_SECONDS: Final = 2.0
_LATE_SECONDS: Final = 5.0


class Screenful(NamedTuple):
    """What a live view shows: one line about the whole, and a table with its header."""

    title: str
    table: Sequence[str]


def show_live(fetch: Callable[[], Screenful]) -> None:
    """While no server answers, the last table stays, with its age. Other errors are raised.

    `fetch` runs in a thread, so that keys work while it waits. Its first call must succeed.
    """
    shown, fetched_at = fetch(), time.monotonic()
    results: queue.SimpleQueue[Screenful | Exception] = queue.SimpleQueue()
    threading.Thread(target=_fetch_forever, args=(fetch, results), daemon=True).start()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    drawn = None
    with terminal.raw_mode():
        try:
            _write(_ENTER)
            while not _has_quit():
                while not results.empty():
                    if isinstance(result := results.get(), Exception):
                        raise result
                    shown, fetched_at = result, time.monotonic()
                size = terminal.size()
                frame = _frame(shown, time.monotonic() - fetched_at, size.rows, size.columns)
                if (frame, size) != drawn:
                    _write(frame)
                    drawn = frame, size
        finally:
            _write(_LEAVE)


def _fetch_forever(
    fetch: Callable[[], Screenful], results: "queue.SimpleQueue[Screenful | Exception]"
) -> None:
    took = 0.0
    while True:
        time.sleep(max(_REFRESH_SECONDS, 4 * took))  # A large fleet is asked less often.
        began, took = time.monotonic(), 0.0
        try:
            results.put(fetch())
            took = min(time.monotonic() - began, _LATE_SECONDS)
        except Unavailable:
            continue
        except Exception as error:
            results.put(error)
            return


def _has_quit() -> bool:
    if not select.select([0], (), (), _LOOK_SECONDS)[0]:
        return False
    typed = os.read(0, 1024)
    return not typed or not _QUIT_KEYS.isdisjoint(typed)


def _frame(shown: Screenful, age: float, rows: int, columns: int) -> str:
    late = f"{format_duration(age)} old, waiting for the server; " * (age >= _LATE_SECONDS)
    lines = [printable(f"{late}{shown.title}; q quits"), *shown.table[:rows]]
    if len(lines) > rows > 2:
        lines[rows - 1 :] = [f"and {len(shown.table) - rows + 2:,} more; --once prints them all"]
    return (
        "\x1b[H"
        + "\r\n".join(f"\x1b[K{line[:columns]}" for line in lines[:rows])
        + ("\r\n\x1b[J" * (len(lines) < rows))
    )


def _write(text: str) -> None:
    print(text, end="", flush=True)
