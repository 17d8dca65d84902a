"""Finding where the last lines of a log begin, by reading it backwards."""

from typing import Final

# A progress bar redraws itself after carriage returns, and can make one line of a whole log. So a
# carriage return also ends a line, once the line is this long.
_LONG_LINE_BYTES: Final = 8 * 2**10


class LastLines:
    """Is fed a log's pieces from the last to the first, until it has seen `count` lines."""

    def __init__(self, count: int) -> None:
        self._left = count
        self._line_end: int | None = None

    def feed(self, offset: int, data: bytes) -> int | None:
        """Return the offset at which the lines begin, or None if that is before this piece."""
        end = len(data)
        if self._line_end is None:
            self._line_end = offset + end
            if not self._left:
                return self._line_end
            end -= data.endswith(b"\n")
        if b"\r" not in data and 0 < (lines := data.count(b"\n", 0, end)) < self._left:
            self._left -= lines
            self._line_end = offset + data.index(b"\n")
            return None
        while True:
            newline = data.rfind(b"\n", 0, end)
            long_from = min(end, max(0, self._line_end - _LONG_LINE_BYTES - offset))
            if (end := max(newline, data.rfind(b"\r", newline + 1, long_from))) < 0:
                return None
            self._left, self._line_end = self._left - 1, offset + end
            if not self._left:
                return offset + end + 1
