"""A `gim` process on a pseudo-terminal, as a user at a keyboard runs it."""

import contextlib
import os
import re
import select
import termios
import time

from tests.support.fork_server import ForkedProcess
from tests.support.waiting import PATIENCE


class Terminal:
    """The keyboard and screen. `modes` are the terminal's settings before `gim` started."""

    def __init__(self, site, *arguments, size=(24, 80), **variables):
        self._master, slave = os.openpty()
        termios.tcsetwinsize(self._master, size)
        self.modes, self.shown, self._seen = termios.tcgetattr(self._master), b"", 0
        env = {k: v for k, v in site.env.items() if k not in ("COLUMNS", "LINES")} | variables
        with os.fdopen(slave, "r+b", 0) as file:
            self.process = ForkedProcess(arguments, file, file, env, site.folder, stdin=file)

    def type(self, text):
        os.write(self._master, text.encode())

    def expect(self, pattern):
        """Read until the pattern shows, after all that was expected before. Returns the match."""
        deadline = time.monotonic() + 30 * PATIENCE
        while not (match := re.compile(pattern.encode()).search(self.shown, self._seen)):
            assert self._read(deadline), (pattern, self.shown[self._seen :][-2000:])
        self._seen = match.end()
        return match

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._master, (rows, columns))

    def wait(self):
        """The exit code, once the terminal is seen to be as it was."""
        deadline = time.monotonic() + 30 * PATIENCE
        while self._read(deadline):
            pass
        code = self.process.wait(5 * PATIENCE)
        assert termios.tcgetattr(self._master) == self.modes
        return code

    def hang_up(self):
        master, self._master = self._master, None
        if master is not None:
            os.close(master)

    def close(self):
        self.process.kill()
        self.process.wait()
        self.hang_up()

    def _read(self, deadline):
        data = b""
        if select.select([self._master], [], [], max(0, deadline - time.monotonic()))[0]:
            with contextlib.suppress(OSError):  # Nothing has the other end open any more.
                data = os.read(self._master, 65_536)
        self.shown += data
        return data
