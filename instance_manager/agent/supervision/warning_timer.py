"""When an attempt's warning signal is due. Times are those of the monotonic clock."""

import math
from typing import Final

# A warning that is due from the start waits this long, for the command to install its handler.
_SETTLING_SECONDS: Final = 30.0
# A part believes that its lead started at most this much earlier, as a node's clock may be wrong.
_MOST_HEAD_START_SECONDS: Final = 60.0


class WarningTimer:
    """It is due once, and once more each time that the limit is extended after that."""

    def __init__(self, warning_seconds: float | None) -> None:
        """`warning_seconds` is how long before the limit it is due, or None for never."""
        self._warning_seconds = warning_seconds
        self._started, self._limit = 0.0, math.inf
        self._is_sent = self._follows_lead = False

    @property
    def due(self) -> float:
        if self._warning_seconds is None or self._is_sent:
            return math.inf
        if self._warning_seconds < self._limit:
            return self._started + self._limit - self._warning_seconds
        return self._started + min(_SETTLING_SECONDS, self._limit / 2)

    def start(self, now: float, limit: float) -> None:
        self._started = now
        self.set_limit(limit)

    def set_limit(self, seconds: float) -> None:
        if not self._follows_lead:
            self._change_limit(seconds)

    def follow_lead(self, now: float, age: float, limit: float) -> None:
        """Count from the start of the lead part, which was `age` ago if the nodes' clocks agree."""
        if not self._follows_lead:
            self._follows_lead = True
            self._started = max(now - max(0, age), self._started - _MOST_HEAD_START_SECONDS)
        self._change_limit(limit)

    def note_sent(self) -> None:
        self._is_sent = True

    def cancel(self) -> None:
        self._warning_seconds = None

    def _change_limit(self, seconds: float) -> None:
        """0 means none. A restarted agent gives the same limit again."""
        limit = seconds or math.inf
        self._is_sent &= limit <= self._limit
        self._limit = limit
