"""What was used in a period: the ledger, and the live records that have yet to join it."""

from collections.abc import Callable
from typing import Final

from gim_storage import Storage
from instance_manager.common.cancellation import check_cancelled
from instance_manager.common.errors import InvalidInput, Unavailable
from instance_manager.state.ledger.charges import LiveSummary, spans_of
from instance_manager.state.ledger.machines import machine_spans
from instance_manager.state.ledger.pages import BEGAN, PageKey, Span, decode_page, pack, paginate
from instance_manager.state.ledger.totals import PeriodTotals, day_starts, zone_named
from instance_manager.state.snapshot import Snapshot, usage_records
from instance_manager.state.tables import LEDGER_GAPS, LEDGER_INBOX, LEDGER_INDEX, LEDGER_PAGES
from instance_manager.state.usage import has_missed_charges, open_charges
from instance_manager.v1.queue_service_pb2 import GetUsageReportRequest, UsageReport

_TRIES: Final = 10
# Few, so that other users of the store never wait long.
_READ_AT_ONCE: Final = 20


def usage_report(
    storage: Storage,
    get_snapshot: Callable[[], Snapshot],
    now: float,
    request: GetUsageReportRequest,
    live_summary: LiveSummary | None = None,
) -> UsageReport:
    if request.until and request.until <= request.since:
        raise InvalidInput("the period must end after it begins")
    for _ in range(_TRIES):
        if report := _report_at(storage, get_snapshot(), now, request, live_summary):
            return report
    raise Unavailable("the records of usage kept changing while they were read; try again")


def _report_at(
    storage: Storage,
    snapshot: Snapshot,
    now: float,
    request: GetUsageReportRequest,
    live_summary: LiveSummary | None,
) -> UsageReport | None:
    """The report as of the snapshot, or None if pages have been compacted since."""
    zone, names = zone_named(request.time_zone), (LEDGER_INBOX, LEDGER_INDEX, LEDGER_GAPS)
    tables, _ = storage.read({table.name: None for table in names})
    inbox, index, gaps = (tables[table.name] for table in names)
    if any(entry.version > snapshot.version for entry in index.values()):
        return None
    # What was posted later is still among the snapshot's live records.
    inbox = {key: entry for key, entry in inbox.items() if entry.version <= snapshot.version}
    live = _live_spans(snapshot, now, live_summary)
    covers = {key: PageKey.parse(key) for key in (*inbox, *index)}

    missing_until = [float(entry.value) for entry in gaps.values()] + [now] * (BEGAN not in gaps)
    accounts = (record.value for record in usage_records(snapshot).values())
    missing_until += (account.recent_at for account in accounts if has_missed_charges(account))
    until = min(request.until or now, now)
    starts = [*(span[1] for span in live), *(key.start for key in covers.values())]
    first = max(0, min(*starts, *missing_until, until))
    since = request.since or first
    until = max(since, until)

    parts = day_starts(max(since, first), until, zone) if request.by_day else {"": since}
    totals = PeriodTotals(parts, until)
    for spans in paginate(live):
        totals.add(pack(spans))
    wanted = [key for key, cover in covers.items() if cover.start < until and cover.end > since]
    for position in range(0, len(wanted), _READ_AT_ONCE):
        check_cancelled()
        keys = wanted[position : position + _READ_AT_ONCE]
        filed = [key for key in keys if key in index]
        pages = storage.get(LEDGER_PAGES.name, filed)[0] if filed else {}
        for key in keys:
            entry = inbox.get(key) or pages.get(key)
            if entry and (page := decode_page(entry.value)):
                totals.add(page)
            elif entry or LEDGER_INDEX.get(storage, key):
                missing_until.append(covers[key].end)  # It is damaged.
            else:
                return None
    report = UsageReport(since=since, until=until, complete_since=max(missing_until))
    totals.write_to(report)
    return report


def _live_spans(snapshot: Snapshot, now: float, live_summary: LiveSummary | None) -> list[Span]:
    charges = open_charges(snapshot, now, live_summary)
    spans = [span for charge in charges for span in spans_of(charge, snapshot.nodes)]
    for instance, _ in snapshot.instances.values():
        spans += machine_spans(instance, now)
    return spans
