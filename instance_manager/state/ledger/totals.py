"""Adding up pages of spans over a period, whole or by day."""

import bisect
import datetime
import zoneinfo
from typing import Final

import numpy as np

from instance_manager.common.errors import InvalidInput
from instance_manager.state.ledger.pages import SubjectKey, subjects_of
from instance_manager.v1.ledger_pb2 import LedgerPage
from instance_manager.v1.queue_service_pb2 import UsageReport

MAX_ROWS: Final = 100_000
# The same layout as SPAN_FORMAT.
_SPAN: Final = np.dtype(
    [("subject", "<u4"), ("start", "<f8"), ("end", "<f8"), ("amounts", "<f8", 3)]
)


def zone_named(name: str) -> datetime.tzinfo:
    if name in ("", "UTC"):
        return datetime.UTC
    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidInput(
            f"the server knows no time zone {name!r}; give a name such as Europe/Paris, or "
            "install tzdata on the server"
        ) from None


def day_starts(since: float, until: float, zone: datetime.tzinfo) -> dict[str, float]:
    """The days of a period, each with its midnight. The first begins with the period."""
    day = datetime.datetime.fromtimestamp(since, zone).date()
    starts, start = {}, since
    while start < until:
        starts[day.isoformat()] = start
        day += datetime.timedelta(days=1)
        start = datetime.datetime.combine(day, datetime.time(), zone).timestamp()
    return starts


class PeriodTotals:
    """Sums of spans by subject, for each of the consecutive parts of a period.

    A span's amounts are spread evenly over its time.
    """

    def __init__(self, starts: dict[str, float], until: float) -> None:
        """`starts` has the label and the start of each part."""
        self._labels, self._bounds = list(starts), [*starts.values(), until]
        self._sums: dict[tuple[str, SubjectKey], list[float]] = {}

    def add(self, page: LedgerPage) -> None:
        spans, subjects, bounds = np.frombuffer(page.spans, _SPAN), subjects_of(page), self._bounds
        starts, ends = spans["start"], spans["end"]
        first = max(0, bisect.bisect_right(bounds, starts.min()) - 1)
        for part in range(first, min(len(self._labels), bisect.bisect_left(bounds, ends.max()))):
            overlap = np.minimum(ends, bounds[part + 1]) - np.maximum(starts, bounds[part])
            fractions = np.maximum(overlap, 0) / (ends - starts)
            columns = (np.bincount(spans["subject"], c * fractions) for c in spans["amounts"].T)
            for subject, a, b, c in zip(subjects, *(c.tolist() for c in columns), strict=True):
                if a:
                    sums = self._sums.setdefault((self._labels[part], subject), [0, 0, 0])
                    sums[:] = sums[0] + a, sums[1] + b, sums[2] + c
            if len(self._sums) > MAX_ROWS:
                raise InvalidInput(
                    f"the report would have over {MAX_ROWS:,} rows; ask for a shorter period"
                )

    def write_to(self, report: UsageReport) -> None:
        for (day, subject), (seconds, known, amount) in sorted(self._sums.items()):
            user, project, model, pool, is_machines = subject
            if is_machines:
                report.machines.add(
                    day=day,
                    pool=pool,
                    machine_seconds=seconds,
                    priced_machine_seconds=known,
                    cost=amount if known else None,
                )
            else:
                report.gpus.add(
                    day=day,
                    user=user,
                    project=project,
                    model=model,
                    held_gpu_seconds=seconds,
                    measured_gpu_seconds=known,
                    busy_gpu_seconds=amount if known else None,
                )
