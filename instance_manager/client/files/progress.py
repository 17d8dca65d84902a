"""Showing a transfer's progress on a terminal."""

import contextlib
import sys
import time
from typing import Final, Self

from instance_manager.common.trees.transfer import Progress
from instance_manager.common.units import format_file_size

_REDRAW_SECONDS: Final = 0.1


class ProgressLine:
    """One line of standard error, which is rewritten in place. It is silent off a terminal."""

    def __init__(self) -> None:
        self._is_on = sys.stderr is not None and sys.stderr.isatty()
        self._drawn_at = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def clear(self) -> None:
        if self._drawn_at:
            self._write("")
        self._drawn_at = 0.0

    def stage(self, doing: str) -> Progress:
        """The callback for one stage, such as "uploading"."""

        def show(done: int, total: int) -> None:
            if time.monotonic() > self._drawn_at + _REDRAW_SECONDS:
                self._drawn_at, percent = time.monotonic(), 100 * done // max(total, 1)
                share = f"{format_file_size(done)} of {format_file_size(total)}"
                self._write(f"gim: {doing} {share}, {percent}%")

        return show

    def finish(self, summary: str) -> None:
        self._write(f"gim: {summary}\n")
        self._drawn_at = 0.0

    def _write(self, text: str) -> None:
        if self._is_on:
            with contextlib.suppress(OSError):
                print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
