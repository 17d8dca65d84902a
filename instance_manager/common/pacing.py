"""Keeping repeated work to a share of a core."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class CpuPacer:
    """Says how long to pause before each turn of some work. It belongs to one thread at a time."""

    share: float
    # After a quiet spell, this much CPU time may be used without a pause.
    burst_seconds: float
    # From one turn's start to the next. Work that takes longer than this is never slowed.
    longest_interval: float
    # The CPU time of the latest turn.
    last_cost: float = field(default=0.0, init=False)
    _next_turn: float = field(default=-math.inf, init=False)

    def pause(self) -> float:
        return max(0.0, self._next_turn - time.monotonic())

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        began, used = time.monotonic(), time.thread_time()
        try:
            yield
        finally:
            self.last_cost = time.thread_time() - used
            earned = max(self._next_turn, began - self.burst_seconds / self.share)
            due = earned + self.last_cost / self.share
            self._next_turn = min(due, began + self.longest_interval)
