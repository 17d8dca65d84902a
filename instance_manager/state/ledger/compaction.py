"""Keeping the ledger small and quick to read, a little at a time."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Final

from gim_storage import ABSENT, Storage, Write
from instance_manager.state.ledger.pages import (
    BEGAN,
    EXPIRED,
    PAGE_SPANS,
    SPAN_FORMAT,
    PageKey,
    Span,
    SubjectKey,
    decode_page,
    note_gap,
    pack,
    paginate,
    unique_name,
    unpack,
)
from instance_manager.state.tables import (
    HOUR_SECONDS,
    LEDGER_GAPS,
    LEDGER_INBOX,
    LEDGER_INDEX,
    LEDGER_PAGES,
    version_of,
)
from instance_manager.state.transactions import Transaction

_DAY_SECONDS: Final = 86_400
EXACT_SECONDS: Final = 120 * _DAY_SECONDS
KEPT_SECONDS: Final = 5 * 366 * _DAY_SECONDS
# These bound one round, for which the control loop waits.
_ROUND_SPANS: Final = 10_000
_ROUND_RECORDS: Final = 2_000
# The values of LEDGER_INDEX.
_EXACT: Final = "exact"
_HOURLY: Final = "hourly"


def compact_ledger(storage: Storage, now: float) -> list[Transaction]:
    """One round. Commit it and call again, until it returns nothing."""
    if not LEDGER_GAPS.get(storage, BEGAN):
        return [Transaction((note_gap(BEGAN, now),), (LEDGER_GAPS.at(BEGAN, ABSENT),))]
    return _merge_inbox(storage) or _age(storage, now)


def _merge_inbox(storage: Storage) -> list[Transaction]:
    """Once the inbox holds a page's worth of spans, move them into full pages."""
    entries, _ = storage.get_all(LEDGER_INBOX.name)
    if sum(len(entry.value) for entry in entries.values()) < PAGE_SPANS * SPAN_FORMAT.size:
        return []
    taken, spans = list[str](), list[Span]()
    for key in sorted(entries, key=lambda key: entries[key].version):
        if page := decode_page(entries[key].value):
            taken.append(key)
            spans += unpack(page)
        if len(spans) >= _ROUND_SPANS or len(taken) == _ROUND_RECORDS:
            break
    if len(spans) < PAGE_SPANS:
        return []
    writes = (*map(LEDGER_INBOX.delete, taken), *_new_pages(spans, _EXACT, taken[0]))
    return [Transaction(writes, tuple(LEDGER_INBOX.at(k, entries[k].version) for k in taken))]


def _age(storage: Storage, now: float) -> list[Transaction]:
    """Delete the pages that have expired, or else sum up the oldest exact ones by the hour."""
    index, _ = storage.get_all(LEDGER_INDEX.name)
    ends = {key: PageKey.parse(key).end for key in index}
    oldest = sorted(ends, key=ends.__getitem__)

    def replacing(keys: Sequence[str], writes: Iterable[Write]) -> Transaction:
        deleted = (table.delete(key) for key in keys for table in (LEDGER_INDEX, LEDGER_PAGES))
        unchanged = tuple(LEDGER_INDEX.at(key, index[key].version) for key in keys)
        return Transaction((*deleted, *writes), unchanged)

    if expired := [key for key in oldest[:_ROUND_RECORDS] if ends[key] < now - KEPT_SECONDS]:
        gap = LEDGER_GAPS.get(storage, EXPIRED)
        until = max(ends[expired[-1]], float(gap.value) if gap else 0)
        writes, unchanged = replacing(expired, [note_gap(EXPIRED, until)])
        return [Transaction(writes, (*unchanged, LEDGER_GAPS.at(EXPIRED, version_of(gap))))]
    due = [key for key in oldest if index[key].value == _EXACT and ends[key] < now - EXACT_SECONDS]
    # Waiting for a day lets pages that share hours be summed up together.
    if not due or ends[due[0]] > now - EXACT_SECONDS - _DAY_SECONDS:
        return []
    due = due[: _ROUND_SPANS // PAGE_SPANS]
    stored, _ = storage.get(LEDGER_PAGES.name, due)
    pages = {key: page for key in stored if (page := decode_page(stored[key].value))}
    spans = _by_hour(span for page in pages.values() for span in unpack(page))
    # A damaged page stays until it expires, so that reports go on saying what is missing.
    passed_over = (LEDGER_INDEX.put(key, _HOURLY) for key in due if key not in pages)
    return [replacing(list(pages), [*passed_over, *_new_pages(spans, _HOURLY, due[0])])]


def _by_hour(spans: Iterable[Span]) -> list[Span]:
    """The spans that are shorter than an hour become a sum for each subject and hour."""
    kept: list[Span] = []
    sums: defaultdict[tuple[SubjectKey, float], list[float]] = defaultdict(lambda: [0, 0, 0])
    for span in spans:
        subject, start, end, *amounts = span
        if end - start >= HOUR_SECONDS:
            kept.append(span)
            continue
        hour = start - start % HOUR_SECONDS
        within = min(1, (hour + HOUR_SECONDS - start) / (end - start))
        for at, fraction in ((hour, within), (hour + HOUR_SECONDS, 1 - within)):
            for position, amount in enumerate(amounts if fraction else ()):
                sums[subject, at][position] += amount * fraction
    return kept + [(who, at, at + HOUR_SECONDS, a, b, c) for (who, at), (a, b, c) in sums.items()]


def _new_pages(spans: Sequence[Span], detail: str, source: str) -> list[Write]:
    # One long span among short ones would make every report on its months read them all.
    short = [span for span in spans if span[2] - span[1] < _DAY_SECONDS]
    long = [span for span in spans if span[2] - span[1] >= _DAY_SECONDS]
    writes: list[Write] = []
    for number, some in enumerate(paginate(short) + paginate(long)):
        key = str(PageKey.covering(some, unique_name(source, str(number))))
        writes += LEDGER_INDEX.put(key, detail), LEDGER_PAGES.put(key, pack(some))
    return writes
