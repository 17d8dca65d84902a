"""The user's own terminal, and the standard streams."""

import contextlib
import os
import select
import termios
import tty
from collections.abc import Iterator
from typing import Final

from instance_manager.common.errors import InvalidInput
from instance_manager.v1.workload_pb2 import TerminalSize

_READ_BYTES: Final = 128 * 2**10
# Ctrl-P and then Ctrl-Q, as in Docker. Programs use Ctrl-P too, so it is held back only briefly.
_DETACH_KEYS: Final = b"\x10\x11"
_SECOND_KEY_SECONDS: Final = 1.0
_ENTER_FULL_SCREEN: Final = b"\x1b[?1049h"
_LEAVE_FULL_SCREEN: Final = b"\x1b[?1049l"
# Plain text, a visible cursor, ordinary arrow keys, and no reports of the mouse or of pasting.
_PLAIN_MODES: Final = b"\x1b[0m\x1b[?25h\x1b[?1l\x1b[?1000l\x1b[?1002l\x1b[?1006l\x1b[?2004l"


class DetachKeys(Exception):
    """The user typed the keys that leave a terminal."""


def check_terminal(advice: str) -> None:
    if not os.isatty(0):
        raise InvalidInput(f"standard input is not a terminal; {advice}")


def size() -> TerminalSize:
    for descriptor in (0, 1, 2):
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(descriptor)
            if rows and columns:
                return TerminalSize(rows=rows, columns=columns)
    return TerminalSize(rows=24, columns=80)


@contextlib.contextmanager
def raw_mode() -> Iterator[None]:
    before = termios.tcgetattr(0)
    try:
        tty.setraw(0, termios.TCSANOW)  # What has been typed ahead is kept.
        yield
    finally:
        with contextlib.suppress(termios.error):  # The terminal may have been closed.
            termios.tcsetattr(0, termios.TCSANOW, before)


def write_all(descriptor: int, data: bytes) -> None:
    """It uses no buffer, so a thread that is stuck here does not keep the process from ending."""
    left = memoryview(data)
    while left:
        try:
            left = left[os.write(descriptor, left) :]
        except BlockingIOError:
            select.select((), [descriptor], ())


def chunks_of_input() -> Iterator[bytes]:
    while select.select([0], (), ()):
        with contextlib.suppress(BlockingIOError):
            if not (data := os.read(0, _READ_BYTES)):
                return
            yield data


def keys() -> Iterator[bytes]:
    """What the user types. Raises DetachKeys."""
    held = b""
    for typed in chunks_of_input():
        data, found, _ = (held + typed).partition(_DETACH_KEYS)
        held = b""
        if not found and data.endswith(_DETACH_KEYS[:1]):
            data, held = data[:-1], data[-1:]
        yield data
        if found:
            raise DetachKeys
        if held and not select.select([0], (), (), _SECOND_KEY_SECONDS)[0]:
            yield held
            held = b""


class Display:
    """Standard output. It can undo the modes of a program that had no chance to."""

    def __init__(self) -> None:
        self._is_full = False

    def write(self, data: bytes) -> None:
        entered, left = data.rfind(_ENTER_FULL_SCREEN), data.rfind(_LEAVE_FULL_SCREEN)
        self._is_full = self._is_full if entered == left else entered > left
        write_all(1, data)

    def reset(self) -> None:
        with contextlib.suppress(OSError):
            if os.isatty(1):
                write_all(1, _LEAVE_FULL_SCREEN * self._is_full + _PLAIN_MODES + b"\r\n")
        self._is_full = False
