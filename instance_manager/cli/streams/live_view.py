"""A full-screen view that keeps itself up to date until the user quits."""

import functools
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
_LATE_SECONDS: Final = 3.0


class Screenful(NamedTuple):
    """What a live view shows: one line about the whole, and a table with its header."""

    title: str
    # Gives the table's lines for a terminal of so many columns.
    table: Callable[[int], Sequence[str]]
    # How many rows there are, counting those that were not fetched.
    total: int


class _Fetched(NamedTuple):
    shown: Screenful
    at: float
    # When the next one will be overdue.
    late_at: float


def show_live(fetch_rows: Callable[[int], Screenful]) -> None:
    """While no server answers, the last table stays, with its age. Other errors are raised.

    `fetch_rows` is told how many rows fit. It runs in a thread, so that keys work while it waits.
    Its first call must succeed.
    """

    def fetch() -> Screenful:
        shown = fetch_rows(terminal.size().rows)
        return shown._replace(table=functools.cache(shown.table))

    began, shown = time.monotonic(), fetch()
    latest = _fetched(shown, took := time.monotonic() - began)
    results: queue.SimpleQueue[_Fetched | Exception] = queue.SimpleQueue()
    threading.Thread(target=_fetch_forever, args=(fetch, took, results), daemon=True).start()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    drawn = None
    with terminal.raw_mode():
        try:
            _write(_ENTER)
            while not _has_quit():
                while not results.empty():
                    if isinstance(result := results.get(), Exception):
                        raise result
                    latest = result
                size = terminal.size()
                frame = _frame(latest, time.monotonic(), size.rows, size.columns)
                if (frame, size) != drawn:
                    _write(frame)
                    drawn = frame, size
        finally:
            _write(_LEAVE)


def _fetch_forever(
    fetch: Callable[[], Screenful], took: float, results: "queue.SimpleQueue[_Fetched | Exception]"
) -> None:
    pause = _pause_after(took)
    while True:
        time.sleep(pause)
        began = time.monotonic()
        try:
            shown = fetch()
        except Unavailable:
            pause = _REFRESH_SECONDS
            continue
        except Exception as error:
            results.put(error)
            return
        # One slow call may only have waited for a failover.
        before, took = took, time.monotonic() - began
        pause = _pause_after(min(before, took))
        results.put(_fetched(shown, min(before, took)))


def _pause_after(took: float) -> float:
    """A view keeps the server busy for at most a tenth of the time, however large the fleet."""
    return max(_REFRESH_SECONDS, 9 * took)


def _fetched(shown: Screenful, took: float) -> _Fetched:
    now = time.monotonic()
    return _Fetched(shown, now, now + _pause_after(took) + took + _LATE_SECONDS)


def _has_quit() -> bool:
    if not select.select([0], (), (), _LOOK_SECONDS)[0]:
        return False
    typed = os.read(0, 1024)
    return not typed or not _QUIT_KEYS.isdisjoint(typed)


def _frame(latest: _Fetched, now: float, rows: int, columns: int) -> str:
    shown, age = latest.shown, now - latest.at
    why = ", waiting for the server" * (now >= latest.late_at)
    old = f"{format_duration(age)} old{why}; " * (age >= _REFRESH_SECONDS + _LATE_SECONDS)
    lines = [printable(f"{old}{shown.title}; q quits"), *shown.table(columns)]
    if shown.total + 2 > min(rows, len(lines)) and rows > 2:
        del lines[rows - 1 :]
        lines.append(f"and {shown.total + 2 - len(lines):,} more; --once prints them all")
    return (
        "\x1b[H"
        + "\r\n".join(f"\x1b[K{line[:columns]}" for line in lines[:rows])
        + ("\r\n\x1b[J" * (len(lines) < rows))
    )


def _write(text: str) -> None:
    print(text, end="", flush=True)
