"""The logs in the file store."""

import contextlib
import threading
from collections.abc import Collection, Iterator, Mapping
from typing import Final, NamedTuple

from instance_manager.common.errors import Unavailable
from instance_manager.server.config.logs import LogsSection
from instance_manager.server.files.keys import LOGS
from instance_manager.server.files.store import FileStore
from instance_manager.server.logs.segments import (
    DELETED,
    LAST,
    Segment,
    in_order,
    segment_of,
    to_merge,
    weight,
    within_cap,
)
from instance_manager.v1.agent_pb2 import StoreLogsRequest

# Of the room on the store's disk that is free or theirs. The rest is for uploads and kept files.
_SHARE_OF_DISK: Final = 0.25
_REMEMBERED_LOGS: Final = 20_000


class LogSummary(NamedTuple):
    """One log, as a listing of them all gives it."""

    modified: float
    weight: int


class LogArchive:
    """Appends to logs, lists them and deletes them. Every method blocks, and is safe from any
    thread. A failure raises GimError."""

    def __init__(self, store: FileStore, limits: LogsSection) -> None:
        self.store, self._max_total = store, limits.max_total
        self.cap = min(limits.max_per_attempt, limits.max_total // 2)
        # It is exact after `survey`, and close enough in between.
        self.used = 0
        self._lock = threading.Lock()
        self._busy: set[str] = set()
        # The segments of the logs that are growing, which spares each append a listing.
        self._growing: dict[str, list[Segment]] = {}

    def allowance(self) -> float:
        """The most that logs may take now. It shrinks as other files fill the disk."""
        return min(self._max_total, _SHARE_OF_DISK * (self.store.room() + self.used))

    def segments(self, log: str) -> list[Segment]:
        return in_order(self._list(log))

    def append(self, pieces: Mapping[str, StoreLogsRequest.Piece]) -> dict[str, int]:
        """Store a piece of each of these logs, and return where each now ends."""
        if self.used > self.allowance():
            raise Unavailable("the file store has no room for more logs")
        with self._claimed(pieces):
            before = {log: self._known(log, piece) for log, piece in pieces.items()}
            after: dict[str, list[Segment]] = {}
            writes: dict[Segment, tuple[list[Segment], bytes]] = {}
            for log, piece in pieces.items():
                after[log] = segments = in_order(before[log])
                if new := _news(log, segments, piece, self.cap):
                    merged = to_merge(segments, new, self.cap)
                    whole = new._replace(start=merged[0].start) if merged else new
                    writes[whole] = merged, piece.data[new.start - piece.offset :]
                    left = segments[: len(segments) - len(merged)]
                    after[log] = within_cap([*left, whole], self.cap)
            self._write(writes)
            old, kept = ({s for each in logs.values() for s in each} for logs in (before, after))
            self.store.delete(segment.key for segment in old - kept)
            with self._lock:
                self.used += weight(kept) - weight(old)
                self._growing |= {log: after[log] for log in pieces if not pieces[log].last}
                while len(self._growing) > _REMEMBERED_LOGS:
                    del self._growing[next(iter(self._growing))]
        return {log: segments[-1].end if segments else 0 for log, segments in after.items()}

    def survey(self) -> dict[str, LogSummary]:
        """List every log, and count what they take."""
        logs: dict[str, LogSummary] = {}
        for stored in self.store.list(LOGS):
            if segment := segment_of(stored):
                modified, taken = logs.get(segment.log, (0.0, 0))
                logs[segment.log] = LogSummary(
                    max(modified, stored.modified), taken + weight([segment])
                )
        self.used = sum(log.weight for log in logs.values())
        return logs

    def delete(self, log: str, leave_mark: bool) -> None:
        """The mark tells readers why the log has gone, and its agent not to send it again."""
        with self._claimed([log]):
            self._growing.pop(log, None)
            segments = self._list(log)
            end = max((segment.end for segment in segments), default=0)
            marks = {Segment(log, end, end, DELETED)} if leave_mark else set()
            self.store.delete(segment.key for segment in set(segments) - marks)
            with self._lock:
                self.used -= weight(segments)
            if marks:  # It comes second, as the disk may be full.
                self.store.put(marks.pop().key, b"")
            else:
                self.store.remove_prefix(log)

    def _list(self, log: str) -> list[Segment]:
        return list(filter(None, map(segment_of, self.store.list(log))))

    def _known(self, log: str, piece: StoreLogsRequest.Piece) -> list[Segment]:
        """The log is forgotten until the append has succeeded, as one that fails may half land."""
        with self._lock:
            if log in self._growing:
                return self._growing.pop(log)
        # Most logs arrive whole, and then it does not matter what was there.
        return [] if piece.last and not piece.offset else self._list(log)

    def _write(self, writes: Mapping[Segment, tuple[list[Segment], bytes]]) -> None:
        """Each segment is made of some earlier ones and new data."""
        keys = [segment.key for merged, _ in writes.values() for segment in merged]
        earlier = dict(zip(keys, self.store.get_many(keys), strict=True))
        if None in earlier.values():
            raise Unavailable("a log has changed in the file store; send it again")
        objects = {
            whole.key: b"".join([*(earlier[segment.key] or b"" for segment in merged), data])
            for whole, (merged, data) in writes.items()
        }
        self.store.put_many(objects)

    @contextlib.contextmanager
    def _claimed(self, logs: Collection[str]) -> Iterator[None]:
        with self._lock:
            if not self._busy.isdisjoint(logs):
                raise Unavailable("the log is being written; try again")
            self._busy.update(logs)
        try:
            yield
        finally:
            with self._lock:
                self._busy.difference_update(logs)


def _news(
    log: str, segments: list[Segment], piece: StoreLogsRequest.Piece, cap: int
) -> Segment | None:
    """The part of the piece that is to be stored."""
    stored, end = segments[-1].end if segments else 0, piece.offset + len(piece.data)
    if piece.stored > stored or end < stored:
        return None
    new = Segment(log, max(stored, piece.offset, end - cap), end, LAST * piece.last)
    is_end_news = piece.last and segments and segments[-1].kind != LAST
    return new if new.size or is_end_news else None
