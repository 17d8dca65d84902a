"""Spans of usage, and the pages in which they are stored.

A new page is written to the inbox, in the commit that deletes the charge or instance which it
replaces. Small pages are later merged into full ones, which an index lists by the time that they
cover. A page never changes once it is written.
"""

import hashlib
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

from google.protobuf.message import DecodeError

from gim_storage import Write
from instance_manager.state.tables import LEDGER_GAPS, LEDGER_INBOX
from instance_manager.v1.ledger_pb2 import LedgerPage

SPAN_FORMAT: Final = struct.Struct("<I5d")
PAGE_SPANS: Final = 1_000
# Keys of LEDGER_GAPS.
BEGAN: Final = "began"
EXPIRED: Final = "expired"
EARLIER_RELEASE: Final = "earlier release"

# A user, project, model and pool, and whether it stands for that pool's machines.
SubjectKey = tuple[str, str, str, str, bool]
# A subject, a start, an end, and the three amounts that LedgerPage describes. It is a plain tuple,
# as one is made for every attempt.
Span = tuple[SubjectKey, float, float, float, float, float]


class PageKey(NamedTuple):
    """A page's key in the store. It tells which times the page covers without reading it."""

    start: int
    end: int
    name: str

    def __str__(self) -> str:
        return f"{self.start}:{self.end}:{self.name}"

    @classmethod
    def parse(cls, key: str) -> "PageKey":
        start, end, name = key.split(":", 2)
        return cls(int(start), int(end), name)

    @classmethod
    def covering(cls, spans: Sequence[Span], name: str) -> "PageKey":
        _, starts, ends, *_ = zip(*spans, strict=True)
        return cls(int(min(starts)), int(max(ends)) + 1, name)


def pack(spans: Iterable[Span]) -> LedgerPage:
    page, positions, packed = LedgerPage(), dict[SubjectKey, int](), []
    for subject, *numbers in spans:
        if subject not in positions:
            positions[subject] = len(positions)
            new = page.subjects.add()
            new.user, new.project, new.model, new.pool, new.is_machines = subject
        packed.append(SPAN_FORMAT.pack(positions[subject], *numbers))
    page.spans = joined = b"".join(packed)
    page.checksum = zlib.crc32(joined)
    return page


def subjects_of(page: LedgerPage) -> list[SubjectKey]:
    return [(s.user, s.project, s.model, s.pool, s.is_machines) for s in page.subjects[:]]


def unpack(page: LedgerPage) -> list[Span]:
    subjects = subjects_of(page)
    return [(subjects[row[0]], *row[1:]) for row in SPAN_FORMAT.iter_unpack(page.spans)]


def decode_page(stored: bytes | str) -> LedgerPage | None:
    """None if it is damaged."""
    try:
        page = LEDGER_INBOX.decode(stored, 0).value
    except (DecodeError, TypeError):
        return None
    return page if page.subjects and page.checksum == zlib.crc32(page.spans) else None


def paginate(spans: Sequence[Span]) -> list[Sequence[Span]]:
    return [spans[first : first + PAGE_SPANS] for first in range(0, len(spans), PAGE_SPANS)]


def unique_name(*sources: str) -> str:
    return hashlib.blake2b(" ".join(sources).encode(), digest_size=8).hexdigest()


def post(spans: Sequence[Span], source: str) -> list[Write]:
    """The writes that add spans to the ledger. `source` is an id that no other post uses."""
    return [
        LEDGER_INBOX.put(str(PageKey.covering(some, f"{source}/{number}")), pack(some))
        for number, some in enumerate(paginate(spans))
    ]


def note_gap(cause: str, until: float) -> Write:
    """The write that says that usage before this time may be missing."""
    return LEDGER_GAPS.put(cause, repr(until))
