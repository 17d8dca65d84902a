"""The pipes or the pseudo-terminal between a supervisor and one task."""

import contextlib
import fcntl
import os
import struct
import termios
from typing import Final

from instance_manager.agent.runtime.supervisor_protocol import Interactive
from instance_manager.agent.supervision.exec import Stdio

_SIZE: Final = struct.Struct("HHHH")
_DEFAULT_SIZE: Final = (24, 80)
_LARGEST_SIDE: Final = 0xFFFF


class Wiring:
    """Both ends of a task's standard streams. The supervisor's ends never block.

    The supervisor keeps the task's ends of the outputs open too, so reading never meets an end.
    What tells that a task is over is the exit of its process.
    """

    def __init__(self, interactive: Interactive, has_error_apart: bool) -> None:
        self._open: list[int] = []
        self.terminal: int | None = None
        self.input: int | None = None
        self.size = _DEFAULT_SIZE
        try:
            if interactive.tty:
                self.terminal, theirs = self._own(os.openpty())
                self.input = self.terminal if interactive.stdin else None
                self.outputs = [self.terminal]
                self.stdio = Stdio(theirs, theirs, theirs, is_terminal=True)
                self.choose_size(interactive.rows, interactive.columns)
                self.show_size(*self.size)
            else:
                their_input, self.input = self._own(os.pipe()) if interactive.stdin else (0, None)
                pipes = [self._own(os.pipe()) for _ in range(1 + has_error_apart)]
                self.outputs = [ours for ours, _ in pipes]
                self.stdio = Stdio(their_input, pipes[0][1], pipes[-1][1])
        except OSError:
            self.close()
            raise
        for ours in filter(None, (self.input, *self.outputs)):
            os.set_blocking(ours, False)

    def after_fork(self) -> None:
        """Let go of the task's end of the input, so that writing fails once the task closes it."""
        if not self.terminal:
            self._close(self.stdio.input)

    def end_input(self) -> None:
        if not self.terminal:
            self._close(self.input)
        self.input = None

    def end_of_file_key(self) -> bytes:
        """What to type to end a terminal's input; nothing if there is no terminal."""
        with contextlib.suppress(termios.error):
            if self.terminal:
                return bytes(termios.tcgetattr(self.terminal)[6][termios.VEOF])
        return b""

    def choose_size(self, rows: int, columns: int) -> None:
        """A side of 0 means that the client does not know it."""
        rows, columns = rows or self.size[0], columns or self.size[1]
        self.size = min(rows, _LARGEST_SIDE), min(columns, _LARGEST_SIDE)

    def show_size(self, rows: int, columns: int) -> None:
        if self.terminal:
            fcntl.ioctl(self.terminal, termios.TIOCSWINSZ, _SIZE.pack(rows, columns, 0, 0))

    def foreground(self) -> int:
        """The process group that has the terminal, or 0."""
        with contextlib.suppress(OSError):
            return os.tcgetpgrp(self.terminal) if self.terminal else 0
        return 0

    def close(self) -> None:
        """This hangs a terminal up."""
        for descriptor in list(self._open):
            self._close(descriptor)
        self.terminal = self.input = None
        self.outputs = []

    def _own(self, pair: tuple[int, int]) -> tuple[int, int]:
        self._open += pair
        return pair

    def _close(self, descriptor: int | None) -> None:
        if descriptor is not None and descriptor in self._open:
            self._open.remove(descriptor)
            os.close(descriptor)


def read_ready(descriptor: int, limit: int) -> bytes:
    """Read what is there now, up to the limit. A terminal gives only 4 KiB at a time."""
    data = bytearray()
    with contextlib.suppress(OSError):
        while len(data) < limit and (more := os.read(descriptor, limit - len(data))):
            data += more
    return bytes(data)
