"""Creating, checking and connecting to the SQLite file, and naming what goes wrong with it."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Final

from gim_storage._errors import (
    OutcomeUnknown,
    StorageError,
    StoreFull,
    StoreUnavailable,
    UnusableStore,
    closed_error,
    newer_format_error,
)
from gim_storage.formats import FIRST_FORMAT, NEWEST_FORMAT

_APPLICATION_ID: Final = int.from_bytes(b"gim\0")
_SCHEMA: Final = (
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FIRST_FORMAT}",
    "CREATE TABLE head (version INTEGER, reset_at INTEGER, feed_start INTEGER, feed_bytes INTEGER)",
    "INSERT INTO head VALUES (0, 0, 0, 0)",
    "CREATE TABLE tables (name TEXT PRIMARY KEY, version INTEGER) WITHOUT ROWID",
    # `value` has no declared type, so bytes and text each come back as they were put.
    "CREATE TABLE entries (tbl TEXT, key TEXT, version INTEGER, value, PRIMARY KEY (tbl, key))",
    "CREATE TABLE feed (version INTEGER PRIMARY KEY, size INTEGER, writes BLOB)",
)
# A journal that one large commit has stretched shrinks back to this size.
_JOURNAL_BYTES: Final = 16 * 2**20

_FULL = (StoreFull, "cannot grow", "free some disk space and try again")
_BUSY = (StoreUnavailable, "is locked by another process", "try again, or end that process")
_DENIED = (UnusableStore, "cannot be opened for writing", "check the path and its permissions")
_DAMAGED = (UnusableStore, "is damaged", "restore a backup into a new store")
_ERRORS: Final[dict[int, tuple[type[StorageError], str, str]]] = {
    sqlite3.SQLITE_FULL: _FULL,
    sqlite3.SQLITE_IOERR_WRITE: _FULL,  # How a quota or a file size limit shows.
    sqlite3.SQLITE_IOERR_SHMSIZE: _FULL,
    sqlite3.SQLITE_IOERR_FSYNC: (OutcomeUnknown, "could not be flushed", "check the disk"),
    sqlite3.SQLITE_IOERR: (StoreUnavailable, "cannot be read or written", "check the disk"),
    sqlite3.SQLITE_BUSY: _BUSY,
    sqlite3.SQLITE_PROTOCOL: _BUSY,
    sqlite3.SQLITE_CANTOPEN: _DENIED,
    sqlite3.SQLITE_READONLY: _DENIED,
    sqlite3.SQLITE_NOTADB: (UnusableStore, "is not a gim store", "check the path"),
}

# A release reads the format only when it opens the file, and an older standby may have it open
# already. So a trigger makes each commit call this function, which that release does not define.
_FENCE: Final = "upgrade_gim_to_use_format_{}"


def save_format(db: sqlite3.Connection, number: int) -> None:
    """Raise the file's format to this number, as part of the open transaction."""
    if number > db.execute("PRAGMA user_version").fetchone()[0]:
        db.execute(f"PRAGMA user_version = {number}")
        call = f"SELECT {_FENCE.format(number)}()"
        db.execute(f"CREATE TRIGGER format_{number} BEFORE UPDATE ON head BEGIN {call}; END")


class SqliteFile:
    """Lends each caller a connection of its own, so that readers wait for nobody."""

    def __init__(self, path: Path, timeout: float) -> None:
        self._path = path.absolute()
        self._name = f"The file {str(self._path)!r}"
        self._timeout = timeout
        self._idle: list[sqlite3.Connection] = []
        self._closed = False
        try:
            with suppress(FileExistsError):
                self._path.touch(mode=0o600, exist_ok=False)
            self._prepare()
        except OSError as error:
            raise UnusableStore(
                f"{self._name} cannot be created ({error.strerror}); check its folder."
            ) from None
        except sqlite3.Error as error:
            raise self._explain(error) from error

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        with self.connection() as db:
            # A writer takes the lock at once: upgrading a read would fail without waiting.
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield db
            db.execute("COMMIT")

    @contextmanager
    def connection(self) -> Iterator[sqlite3.Connection]:
        """Enough for a single statement, which is a transaction by itself."""
        if self._closed:
            raise closed_error()
        try:
            try:
                db = self._idle.pop()
            except IndexError:
                db = self._connect()
            try:
                yield db
            finally:
                db.rollback()
                self._idle.append(db)
                if self._closed:
                    self.close()
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def close(self) -> None:
        self._closed = True
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _connect(self, mode: str = "rw") -> sqlite3.Connection:
        db = sqlite3.connect(
            f"{self._path.as_uri()}?mode={mode}",
            uri=True,
            timeout=self._timeout,
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            for number in range(FIRST_FORMAT + 1, NEWEST_FORMAT + 1):
                db.create_function(_FENCE.format(number), 0, lambda: None)
            db.execute("PRAGMA trusted_schema = ON")  # Some builds let no trigger call it.
            db.execute("PRAGMA synchronous = FULL")
            db.execute(f"PRAGMA journal_size_limit = {_JOURNAL_BYTES}")
        except sqlite3.Error:
            db.close()
            raise
        return db

    def _prepare(self) -> None:
        # Closing a writable connection would fold a leftover journal into a file that we refuse.
        has_journal = Path(f"{self._path}-wal").exists()
        with closing(self._connect("ro" if has_journal else "rw")) as db:
            db.execute("BEGIN")
            is_new = self._is_new(db)
            if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise sqlite3.DatabaseError("it fails SQLite's integrity check")
            if not is_new:
                db.execute("SELECT 1 FROM head, tables, entries, feed LIMIT 0")
        with closing(self._connect()) as db:
            if is_new:
                db.execute("BEGIN IMMEDIATE")
                if self._is_new(db):  # Another process may have come first.
                    for statement in _SCHEMA:
                        db.execute(statement)
                db.execute("COMMIT")
            self._switch_to_wal(db)

    def _is_new(self, db: sqlite3.Connection) -> bool:
        """Tell an empty database from a store of ours, and refuse anything else."""
        [application] = db.execute("PRAGMA application_id").fetchone()
        [found] = db.execute("PRAGMA user_version").fetchone()
        if application == _APPLICATION_ID:
            if found > NEWEST_FORMAT:
                raise newer_format_error(self._name, found, NEWEST_FORMAT)
            return False
        if application or found or db.execute("SELECT 1 FROM sqlite_master").fetchall():
            raise UnusableStore(f"{self._name} is another program's database; check the path.")
        return True

    def _switch_to_wal(self, db: sqlite3.Connection) -> None:
        # SQLite does not apply its busy timeout to this pragma.
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                db.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.OperationalError as error:
                busy = error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY
                if not busy or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def _explain(self, error: sqlite3.Error) -> StorageError:
        if found := str(error).partition(_FENCE.format(""))[2]:
            return newer_format_error(self._name, found, NEWEST_FORMAT)
        code = getattr(error, "sqlite_errorcode", 0)
        kind, problem, remedy = _ERRORS.get(code) or _ERRORS.get(code & 0xFF, _DAMAGED)
        return kind(f"{self._name} {problem} ({error}); {remedy}.")
