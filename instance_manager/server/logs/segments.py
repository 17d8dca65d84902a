"""How a log lies in the file store: as objects that are each named for the offsets that they hold.

logs/WORKLOAD.ATTEMPT.RANK/START-END[.KIND]

The names say everything, so storing output needs no commit, and a new leader needs only a listing.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

from instance_manager.server.files.keys import LOGS
from instance_manager.server.files.store import StoredObject

# The kind of the segment with which an ended attempt's log ends. It may be empty.
LAST: Final = ".last"
# The kind of an empty segment that stands where a log ended when it was deleted to make room.
DELETED: Final = ".deleted"

_KEY: Final = re.compile(rf"({LOGS}/\w+\.[\w-]+\.\d+)/(\d+)-(\d+)(\.last|\.deleted|)", re.ASCII)
# A segment of this size is never written again.
_SEALED_BYTES: Final = 2**20
# An object takes a block of a disk, however small it is.
_BLOCK_BYTES: Final = 4_096


class Segment(NamedTuple):
    """One object of a log. `log` is the prefix that all of them share."""

    log: str
    start: int
    end: int
    kind: str = ""

    @property
    def key(self) -> str:
        return f"{self.log}/{self.start}-{self.end}{self.kind}"

    @property
    def size(self) -> int:
        return self.end - self.start


def log_of(workload_id: str, attempt_id: str, rank: int) -> str:
    return f"{LOGS}/{workload_id}.{attempt_id}.{rank}"


def workload_of(log: str) -> str:
    return log.removeprefix(f"{LOGS}/").partition(".")[0]


def segment_of(stored: StoredObject) -> Segment | None:
    found = _KEY.fullmatch(stored.key)
    segment = found and Segment(found[1], int(found[2]), int(found[3]), found[4])
    return segment if segment and segment.size == stored.size else None


def weight(segments: Iterable[Segment]) -> int:
    """What these count for against the total."""
    return sum(max(segment.size, _BLOCK_BYTES) for segment in segments if segment.size)


def in_order(segments: Iterable[Segment]) -> list[Segment]:
    """Without those that another covers, as a merge leaves them until it has deleted them."""
    kept, covered = [], 0
    for segment in sorted(segments, key=lambda each: (each.start, -each.end, not each.kind)):
        if segment.end > covered or (segment.end == covered and segment.kind):
            kept.append(segment)
            covered = segment.end
    return kept


def to_merge(segments: Sequence[Segment], new: Segment, cap: int) -> list[Segment]:
    """The last segments, which are to be rewritten together with the new one.

    Each unsealed segment stays at least twice the size of the next. So a log has about twenty at
    most, and a byte is rewritten about as often, however slowly the log grows.
    """
    merged: list[Segment] = []
    start, sealed = new.start, min(_SEALED_BYTES, cap // 8)
    for segment in reversed(segments):
        if segment.end != start or not 0 < segment.size < min(sealed, 2 * (new.end - start)):
            break
        merged.insert(0, segment)
        start = segment.start
    return merged


def within_cap(segments: Sequence[Segment], cap: int) -> list[Segment]:
    """The last segments that fit. Their number is capped too, as those with gaps never merge."""
    kept, room = list[Segment](), cap
    for segment in reversed(segments[-(64 + cap // _SEALED_BYTES) :]):
        if (room := room - segment.size) < 0 and kept:
            break
        kept.insert(0, segment)
    return kept
