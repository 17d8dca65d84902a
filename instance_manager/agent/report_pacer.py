"""Choosing when to send a report."""

import math
from typing import Final

from instance_manager.v1.agent_pb2 import Report
from instance_manager.v1.workload_pb2 import Part

HOLD_SECONDS: Final = 0.1


class ReportPacer:
    """Saves the server a commit and several passes for each job, on a node whose jobs are short.

    An attempt's end frees GPUs, so it is reported at once. For a moment after that, other news
    waits to go with the next end. At any other time, all news is reported at once.
    """

    def __init__(self) -> None:
        # When to ask again, if a report is being held back.
        self.due = math.inf
        self._sent: Report | None = None
        self._ends: set[str] = set()
        self._hold_until = -math.inf

    def should_send(self, report: Report, now: float) -> bool:
        self.due = math.inf
        if report == self._sent:
            return False
        ends = {status.attempt_id for status in report.attempts if status.state == Part.ENDED}
        if not ends <= self._ends:
            self._hold_until = now + HOLD_SECONDS
        elif now < self._hold_until:
            self.due = self._hold_until
            return False
        self._sent, self._ends = report, ends
        return True
