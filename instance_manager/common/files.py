"""Reading small files, writing durable private ones, and the lock on a data folder.

Supervisors load this module. After a fork, each page of Python's own objects that a call touches
has to be copied, so writing uses descriptors, and neither file objects nor `tempfile`.
"""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from instance_manager.common.errors import GimError

_SMALL_FILE_BYTES = 4 * 2**20


def read_small_file(path: Path) -> bytes:
    """Like `Path.read_bytes`, but a huge file or an endless device also raises OSError."""
    with path.open("rb") as file:
        content = file.read(_SMALL_FILE_BYTES + 1)
    if len(content) > _SMALL_FILE_BYTES:
        raise OSError(errno.EFBIG, f"it is over {_SMALL_FILE_BYTES >> 20} MiB", str(path))
    return content


def write_private(path: Path, data: bytes) -> None:
    """Replace the file atomically and durably. Only its owner can read it."""
    folder = path.parent
    draft = f"{folder}/.{os.urandom(8).hex()}"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        try:
            while data:
                data = data[os.write(descriptor, data) :]
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        os.replace(draft, path)  # noqa: PTH105
    except OSError:
        with contextlib.suppress(OSError):  # Repeated tries on a full disk would use up its inodes.
            Path(draft).unlink()
        raise
    sync_folder(folder)


def sync_folder(path: Path) -> None:
    """Make durable the names that were added to the folder."""
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


@contextlib.contextmanager
def lock_data_dir(folder: Path, role: str) -> Iterator[None]:
    """Create the folder and keep others of this role out. The lock dies with the process."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / f"{role}.lock").open("a+")
    except OSError as error:
        raise GimError(
            f"cannot use the data folder {folder}: {error.strerror}; choose another with --data-dir"
        ) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            raise GimError(
                f"another {role} (process {lock.read()}) is using {folder}; "
                "stop it, or choose another folder with --data-dir"
            ) from None
        lock.truncate(0)
        lock.write(str(os.getpid()))
        lock.flush()
        yield
