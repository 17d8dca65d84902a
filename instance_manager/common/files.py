"""Durable private files, and the lock on a data folder."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from instance_manager.common.errors import GimError


def write_private(path: Path, data: bytes) -> None:
    """Replace the file atomically and durably. Only its owner can read it."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(path)
    except OSError:
        with contextlib.suppress(OSError):  # Repeated tries on a full disk would use up its inodes.
            Path(draft).unlink()
        raise
    sync_folder(path.parent)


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
