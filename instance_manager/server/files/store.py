"""Objects by key, in a folder or an S3-compatible bucket."""

import contextlib
import datetime
import errno
import functools
import logging
import math
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING, Final, NamedTuple, TypeVar

from instance_manager.common.cancellation import check_cancelled
from instance_manager.common.errors import Unavailable, WrongState
from instance_manager.common.files import sync_folder
from instance_manager.server.config.files import DEFAULT_MIN_FREE

if TYPE_CHECKING:
    from obstore.store import LocalStore, S3Store

log = logging.getLogger(__name__)

A = TypeVar("A")
T = TypeVar("T")

# A folder's objects are written under this prefix, and take their own keys once they are whole.
_DRAFTS: Final = "drafts"
_ABANDONED_SECONDS: Final = 30
# Requests that run side by side share the disk's syncs, or the bucket's latency.
_AT_ONCE: Final = 16
# After a bucket has failed, calls are refused for this long rather than each waiting in turn.
_REST_SECONDS: Final = 2
_LOG_EVERY_SECONDS: Final = 30
_UNREACHABLE: Final = (
    "the server cannot use its file store; try again, or ask an admin to look in the server's log"
)


class FileStoreFull(WrongState):
    """The file store's disk, or the owner's share of the store, has no more room."""


class StoredObject(NamedTuple):
    """An object as a listing gives it. `modified` is by the clock of whatever holds it."""

    key: str
    size: int
    modified: float


class FileStore:
    """One cluster's objects. Every method blocks, and is safe from any thread.

    Keys are relative paths of letters, digits, `-`, `_` and `.`. A failure raises Unavailable or
    FileStoreFull. Nothing is opened or created before the first use.
    """

    def __init__(
        self,
        location: str | Path,
        cluster_id: str,
        min_free: int = DEFAULT_MIN_FREE,
        on_error: Callable[[], object] = lambda: None,
    ) -> None:
        """`location` is a folder or an s3:// URL. Each cluster has a prefix of its own there, so
        that none deletes another's objects."""
        self.location = f"{str(location).rstrip('/')}/{cluster_id}"
        self._folder = None if self.location.startswith("s3://") else Path(self.location)
        self._min_free, self._on_error = min_free, on_error
        self._threads = ThreadPoolExecutor(2 * _AT_ONCE, "gim-files")
        self._resting_until = self._quiet_until = 0.0

    def put(self, key: str, data: bytes) -> None:
        """Store or replace an object. It is durable on return, and is never seen half written."""
        self.put_many({key: data})

    def put_many(self, objects: Mapping[str, bytes]) -> None:
        """As `put` for each, but quicker. After an error, any of them may have been stored."""
        self.check_room(sum(map(len, objects.values())))
        items = list(objects.items())
        if not self._folder:
            self._map(self._put_in_bucket, items)
            return
        for first in range(0, len(items), _AT_ONCE):
            check_cancelled()
            with self._errors():
                _put_in_folder(self._folder, items[first : first + _AT_ONCE])
        for prefix in {key.rpartition("/")[0] for key in objects}:
            self.sync(prefix)

    def sync(self, prefix: str) -> None:
        """Make durable the objects that an interrupted `put` left directly under this prefix."""
        if self._folder:
            with self._errors():
                sync_folder(self._folder / prefix)

    def get(self, key: str) -> bytes | None:
        with self._errors(), contextlib.suppress(FileNotFoundError):
            if self._folder:  # obstore would copy it, in threads that each keep their memory.
                return (self._folder / key).read_bytes()
            return bytes(self._objects.get(key).bytes())
        return None

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        return [self.get(key) for key in keys] if self._folder else self._map(self.get, keys)

    def size(self, key: str) -> int | None:
        """None if there is no such object."""
        with self._errors(), contextlib.suppress(FileNotFoundError):
            if self._folder:
                return (self._folder / key).stat().st_size
            return self._objects.head(key)["size"]
        return None

    def sizes(self, keys: Sequence[str]) -> Sequence[int | None]:
        return [self.size(key) for key in keys] if self._folder else self._map(self.size, keys)

    def delete(self, keys: Iterable[str], guard: Callable[[], None] = lambda: None) -> None:
        """Keys that name nothing are ignored. `guard` is called just before each, and may raise."""
        self._map(functools.partial(self._delete, guard), list(keys))

    def folders(self, prefix: str) -> Sequence[str]:
        """The parts that follow this prefix in longer keys."""
        with self._errors(), contextlib.suppress(FileNotFoundError):
            if self._folder:
                return [one.name for one in (self._folder / prefix).iterdir() if one.is_dir()]
            found = self._objects.list_with_delimiter(prefix)["common_prefixes"]
            return [one.rstrip("/").rpartition("/")[2] for one in found]
        return []

    def check_room(self, size: int) -> None:
        """Raise FileStoreFull unless this much more leaves the disk its reserve, which SQLite may
        be relying on."""
        if self._folder:
            with self._errors():
                make_folder(self._folder)
                free = shutil.disk_usage(self._folder).free
            if free - size < self._min_free:
                self._report("its disk is down to `files.min_free`")
                raise _disk_is_full()

    def room(self) -> float:
        """How much more fits above the disk's reserve. A bucket has no limit."""
        if not self._folder:
            return math.inf
        with self._errors():
            make_folder(self._folder)
            return shutil.disk_usage(self._folder).free - self._min_free

    def remove_prefix(self, prefix: str) -> None:
        """Remove the folder that a prefix has left behind, if it is empty."""
        if self._folder:
            with contextlib.suppress(OSError):
                (self._folder / prefix).rmdir()

    def remove_drafts(self, older_than: float) -> None:
        """Delete what a server left half written when it was killed."""
        if self._folder and (self._folder / _DRAFTS).exists():
            cutoff = time.time() - max(older_than, _ABANDONED_SECONDS)
            self.delete(draft.key for draft in self.list(_DRAFTS) if draft.modified < cutoff)

    def _put_in_bucket(self, item: tuple[str, bytes]) -> None:
        with self._errors():
            self._objects.put(*item, use_multipart=False)

    def _delete(self, guard: Callable[[], None], key: str) -> None:
        with self._errors(), contextlib.suppress(FileNotFoundError):
            guard()
            self._objects.delete(key)

    def _map(self, work: Callable[[A], T], items: Sequence[A]) -> list[T]:
        """A few at a time, so that a long list does not keep other callers waiting."""
        if len(items) == 1:
            return [work(items[0])]
        results: list[T] = []
        for first in range(0, len(items), _AT_ONCE):
            check_cancelled()
            running = [self._threads.submit(work, item) for item in items[first : first + _AT_ONCE]]
            wait(running)
            results += (future.result() for future in running)
        return results

    @functools.cached_property
    def _objects(self) -> "LocalStore | S3Store":
        # A server that stores no files should not carry obstore in its memory.
        from obstore.store import LocalStore, S3Store

        if self._folder:
            make_folder(self._folder)
            return LocalStore(self._folder)
        return S3Store.from_url(
            self.location,
            client_options={"allow_http": True, "connect_timeout": "3s", "timeout": "15s"},
            retry_config={"max_retries": 2, "retry_timeout": datetime.timedelta(seconds=5)},
        )

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        """Callers are not told the cause, which describes the site. The log has it."""
        if time.monotonic() < self._resting_until:
            raise Unavailable(_UNREACHABLE)
        try:
            yield
        except (Unavailable, FileStoreFull):
            raise
        except Exception as error:  # obstore raises built-in errors as well as its own.
            # A bucket's answer follows the status, and may quote the request's credentials.
            self._report(str(error).partition("\n")[0].partition("<")[0])
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise _disk_is_full() from None
            if not self._folder:
                self._resting_until = time.monotonic() + _REST_SECONDS
            raise Unavailable(_UNREACHABLE) from None

    def _report(self, cause: str) -> None:
        self._on_error()
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _LOG_EVERY_SECONDS
            log.error("the file store %s failed: %s", self.location, cause)

    def list(self, prefix: str) -> Iterator[StoredObject]:
        """Yield every object beneath a prefix of whole parts, in no particular order."""
        with self._errors():
            pages = iter(self._objects.list(prefix or None, chunk_size=1_000))
        while True:
            with self._errors():
                page = next(pages, None)
            if page is None:
                return
            for item in page:
                yield StoredObject(item["path"], item["size"], item["last_modified"].timestamp())


def _put_in_folder(folder: Path, items: Sequence[tuple[str, bytes]]) -> None:
    """obstore neither syncs a file nor makes it private."""
    make_folder(drafts := folder / _DRAFTS)
    moves = {drafts / secrets.token_hex(16): folder / key for key, _ in items}
    try:
        with contextlib.ExitStack() as stack:
            files = []
            for draft, (_, data) in zip(moves, items, strict=True):
                descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600)
                files.append(file := stack.enter_context(os.fdopen(descriptor, "wb")))
                file.write(data)
                file.flush()
                # This starts the disk's work without waiting, so the syncs share one wait.
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            for file in files:
                os.fsync(file)
        for parent in {path.parent for path in moves.values()}:
            make_folder(parent)
        for draft, path in moves.items():
            draft.replace(path)
    except OSError:
        for draft in moves:
            draft.unlink(missing_ok=True)
        raise


def _disk_is_full() -> FileStoreFull:
    return FileStoreFull(
        "the disk of the server's file store is full; ask an admin to make room there, or to move "
        "it with `files.store`"
    )


def make_folder(path: Path) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        sync_folder(path.parent)
