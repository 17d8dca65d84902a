"""The store in one SQLite file, which several processes on one machine may share."""

import os
import sqlite3
import threading
from collections.abc import Collection, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Final, NamedTuple

from gim_storage._contract import Storage
from gim_storage._errors import StoreUnavailable, behind_error, not_empty_error
from gim_storage._history import failed_conditions, version_after_reset
from gim_storage._limits import FEED_BYTES, FEED_COMMITS, PAGE_BYTES, PAGE_COMMITS
from gim_storage._packing import pack, unpack
from gim_storage._sqlite_entries import apply_writes, entry_versions, put_entries, read_entries
from gim_storage._sqlite_file import SqliteFile, save_format
from gim_storage._types import (
    ABSENT,
    Change,
    CommitResult,
    Condition,
    EntryAt,
    RawWrite,
    Tables,
    Wanted,
)
from gim_storage.formats import FORMATS_TABLE, format_of

# Commits made through this object wake a watcher at once; all others are found by polling.
_POLL_SECONDS: Final = 0.05
_SET_HEAD: Final = "UPDATE head SET version = ?, reset_at = ?, feed_start = ?, feed_bytes = ?"


class _Head(NamedTuple):
    """The single row of the `head` table, which every commit rewrites."""

    version: int
    reset_at: int
    feed_start: int  # The feed holds every commit after this version.
    feed_bytes: int


class SqliteStorage(Storage):
    """A store whose commits are on disk before they are acknowledged.

    The file is created if missing. A commit waits up to `timeout` seconds for other writers.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        timeout: float = 30,
        feed_commits: int = FEED_COMMITS,
        feed_bytes: int = FEED_BYTES,
    ) -> None:
        self._file = SqliteFile(Path(path), timeout)
        self._timeout = timeout
        self._max_feed_commits = feed_commits
        self._max_feed_bytes = feed_bytes
        # Threads queue here, since SQLite's own lock makes them sleep and retry.
        self._write_lock = threading.Lock()
        self._moved = threading.Condition()
        self._announced = 0

    def get_version(self) -> int:
        with self._file.connection() as db:
            return _head(db).version

    def close(self) -> None:
        self._file.close()

    def _commit(
        self, writes: Sequence[RawWrite], size: int, conditions: Sequence[Condition]
    ) -> CommitResult:
        packed = pack(writes)
        if not self._write_lock.acquire(timeout=self._timeout):
            raise StoreUnavailable("The store is busy with earlier commits; try again.")
        try:
            with self._file.transaction(write=True) as db:
                head = _head(db)
                if failed := _failed(db, head, conditions):
                    return CommitResult(False, head.version, failed)
                version = head.version + 1
                if FORMATS_TABLE in apply_writes(db, writes, version):
                    _follow_format(db)
                db.execute("INSERT INTO feed VALUES (?, ?, ?)", (version, size, packed))
                start, held = self._trim(db, version, head.feed_start, head.feed_bytes + size)
                db.execute(_SET_HEAD, _Head(version, head.reset_at, start, held))
        finally:
            self._write_lock.release()
        with self._moved:
            self._announced = max(self._announced, version)
            self._moved.notify_all()
        return CommitResult(True, version)

    def _trim(self, db: sqlite3.Connection, version: int, start: int, held: int) -> tuple[int, int]:
        """Drop the oldest commits until the feed fits, and return its new start and size."""
        while version - start > 1 and (
            version - start > self._max_feed_commits or held > self._max_feed_bytes
        ):
            start += 1
            held -= db.execute("SELECT size FROM feed WHERE version = ?", (start,)).fetchone()[0]
            db.execute("DELETE FROM feed WHERE version = ?", (start,))
        return start, held

    def _read(self, wanted: Wanted | None) -> tuple[Tables, int]:
        with self._file.transaction() as db:
            if wanted is None:
                wanted = {name: None for (name,) in db.execute("SELECT DISTINCT tbl FROM entries")}
            found = {table: read_entries(db, table, keys) for table, keys in wanted.items()}
            return found, _head(db).version

    def _changes(self, since: int, tables: Collection[str] | None) -> tuple[list[Change], int]:
        with self._file.transaction() as db:
            head = _head(db)
            if not head.feed_start <= since <= head.version:
                raise behind_error(since, head.version)
            if since == head.version:
                return [], since
            commits, page_bytes = [], 0
            query = "SELECT version, size, writes FROM feed WHERE version > ? ORDER BY 1 LIMIT ?"
            with closing(db.execute(query, (since, PAGE_COMMITS))) as rows:
                for version, size, packed in rows:
                    commits.append((version, packed))
                    page_bytes += size
                    if page_bytes >= PAGE_BYTES:
                        break
        return unpack(commits, tables), since + len(commits)

    def _wait(self, since: int, timeout: float) -> None:
        with self._moved:
            if self._announced <= since:
                self._moved.wait(min(timeout, _POLL_SECONDS))

    def _restore(self, tables: Tables, version: int, extra: Sequence[RawWrite]) -> int:
        with self._file.transaction(write=True) as db:
            if db.execute("SELECT 1 FROM entries LIMIT 1").fetchall():
                raise not_empty_error()
            version = version_after_reset(max(version, _head(db).version))
            for table, entries in tables.items():
                put_entries(db, [(table, k, e.version, e.value) for k, e in entries.items()])
            apply_writes(db, extra, version)
            _follow_format(db)
            db.execute("DELETE FROM feed")
            db.execute(_SET_HEAD, _Head(version, version, version, 0))
        return version


def _head(db: sqlite3.Connection) -> _Head:
    query = "SELECT version, reset_at, feed_start, feed_bytes FROM head"
    return _Head._make(db.execute(query).fetchone())


def _follow_format(db: sqlite3.Connection) -> None:
    save_format(db, format_of(read_entries(db, FORMATS_TABLE, None)))


def _failed(
    db: sqlite3.Connection, head: _Head, conditions: Sequence[Condition]
) -> tuple[Condition, ...]:
    found = entry_versions(db, [(c.table, c.key) for c in conditions if isinstance(c, EntryAt)])
    return failed_conditions(
        conditions,
        head.version,
        head.reset_at,
        lambda table, key: found.get((table, key), ABSENT),
        partial(_table_version, db),
    )


def _table_version(db: sqlite3.Connection, table: str) -> int:
    row = db.execute("SELECT version FROM tables WHERE name = ?", (table,)).fetchone()
    return int(row[0]) if row else 0
