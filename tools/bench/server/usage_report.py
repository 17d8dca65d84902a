"""The CPU time of a month's usage report, and of the longest round of compacting the ledger.

A million attempts, or with --quick a fifth of them and of the report's limit, end over 30 days.
They belong to 100 users with two models each, and last up to an hour, or for one in a thousand up
to a week. They are posted to a ledger in SQLite and compacted as the control loop does it. The
report has a row for each day, and must add up to what was posted. Then the ledger ages for a year.
"""

import math
import random
import sys
import tempfile
import time

from gim_storage import Storage, open_storage
from instance_manager.state.ledger.compaction import compact_ledger
from instance_manager.state.ledger.pages import post
from instance_manager.state.ledger.report import usage_report
from instance_manager.state.snapshot import SnapshotCache
from instance_manager.state.tables import LEDGER_PAGES
from instance_manager.state.transactions import commit_transactions
from instance_manager.v1.queue_service_pb2 import GetUsageReportRequest
from tools.bench.report import Row, at_most, main

ATTEMPTS, BATCH, DAY, START = 1_000_000, 10_000, 86_400, 1_900_000_000


def compact(storage: Storage, now: float) -> float:
    """Returns the CPU time of the longest round."""
    snapshot, longest = SnapshotCache("bench", storage).get(), 0.0
    while True:
        began = time.process_time()
        if not commit_transactions(storage, snapshot, compact_ledger(storage, now)):
            return longest
        longest = max(longest, time.process_time() - began)


def fill(storage: Storage, attempts: int) -> tuple[float, float]:
    """Returns the GPU-seconds that were posted, and the longest round."""
    draw, total, longest = random.Random(0), 0.0, 0.0
    for first in range(0, attempts, BATCH):
        spans = []
        for number in range(first, first + BATCH):
            end = START + 30 * DAY * number / attempts
            seconds = draw.uniform(1, 3_600 if number % 1_000 else 7 * DAY)
            subject = (f"user{draw.randrange(100)}", "", draw.choice(("A100", "H100")), "", False)
            spans.append((subject, end - seconds, end, seconds, seconds, seconds / 2))
            total += seconds
        storage.commit(post(spans, str(first)))
        longest = max(longest, compact(storage, end))
    return total, longest


def print_size(storage: Storage, when: str) -> None:
    size = sum(len(entry.value) for entry in storage.get_all(LEDGER_PAGES.name)[0].values())
    print(f"the pages take {size / 1e6:.1f} MB {when}", file=sys.stderr)


def measure(quick: bool) -> list[Row]:
    attempts, now = ATTEMPTS // 5 if quick else ATTEMPTS, START + 30 * DAY
    request = GetUsageReportRequest(by_day=True, time_zone="Europe/Paris")
    with tempfile.TemporaryDirectory() as folder, open_storage(f"sqlite:///{folder}/db") as storage:
        total, longest = fill(storage, attempts)
        print_size(storage, "at first")
        began = time.process_time()
        report = usage_report(storage, SnapshotCache("bench", storage).get, now, request)
        seconds = time.process_time() - began
        if not math.isclose(sum(row.held_gpu_seconds for row in report.gpus), total):
            sys.exit("the report does not add up to what was posted")
        longest = max(longest, compact(storage, now + 365 * DAY))
        print_size(storage, "after a year")
    limit = 3 * attempts / ATTEMPTS
    return [
        at_most(f"A month's usage of {attempts:,} attempts, CPU", seconds, "limit", limit, "s"),
        at_most("The longest round of compacting usage, CPU", longest, "limit", 0.2, "s"),
    ]


if __name__ == "__main__":
    main(measure)
