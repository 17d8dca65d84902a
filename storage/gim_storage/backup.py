"""Copying a store to a file and back, between any two back ends.

The file is a header (signature, format, the store's version), then for each commit that still
has entries its version, length and packed writes, then the SHA-256 of all that.
"""

import errno
import hashlib
import os
import struct
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Final, NamedTuple

from gim_storage._contract import Storage
from gim_storage._errors import StorageError, StoreFull, UnusableStore, newer_format_error
from gim_storage._limits import checked_writes
from gim_storage._packing import pack, unpack
from gim_storage._types import RawWrite, Tables, VersionedValue, Write
from gim_storage.formats import FORMATS_TABLE, NEWEST_FORMAT, format_of

__all__ = ["BackupSummary", "restore_backup", "write_backup"]

_SIGNATURE: Final = b"gim backup\n"
_HEADER: Final = struct.Struct(f">{len(_SIGNATURE)}sIQ")
_COMMIT: Final = struct.Struct(">QQ")
_DIGEST_SIZE: Final = hashlib.sha256().digest_size


class BackupSummary(NamedTuple):
    """What the file holds. After a restore, `version` is the restored store's new version."""

    version: int
    tables: int
    entries: int


def write_backup(storage: Storage, path: str | os.PathLike[str]) -> BackupSummary:
    """Write the store as of one version to a new file that only its owner can read.

    Others may go on committing. The file appears whole or not at all, and never replaces one.
    """
    path = Path(path)
    try:
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".gim-backup-") as file:
            tables, version = storage._read(None)
            digest = hashlib.sha256()
            for part in _encode(tables, version):
                digest.update(part)
                file.write(part)
            file.write(digest.digest())
            file.flush()
            os.fsync(file.fileno())
            os.link(file.name, path)  # Unlike a rename, this fails if the name is taken.
        _flush_folder(path.parent)
    except FileExistsError:
        raise StorageError(f"{str(path)!r} already exists; choose another name.") from None
    except OSError as error:
        kind = StoreFull if error.errno in (errno.ENOSPC, errno.EDQUOT) else StorageError
        raise kind(
            f"The backup {str(path)!r} cannot be written ({error.strerror}); choose another place."
        ) from None
    return _summary(tables, version)


def restore_backup(
    path: str | os.PathLike[str], storage: Storage, *, extra: Iterable[Write] = ()
) -> BackupSummary:
    """Fill an empty store from a backup, together with the `extra` writes, all or nothing.

    Entries keep their versions. The store's version jumps past any that the source can have
    issued, even after the backup, and its history counts as reset.
    """
    writes, _ = checked_writes(extra)
    tables, version = _load(Path(path))
    summary = _summary(tables, version)
    return summary._replace(version=storage._restore(tables, version, writes))


def _summary(tables: Tables, version: int) -> BackupSummary:
    sizes = [len(entries) for entries in tables.values() if entries]
    return BackupSummary(version, len(sizes), sum(sizes))


def _flush_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _encode(tables: Tables, version: int) -> Iterator[bytes]:
    commits: defaultdict[int, list[RawWrite]] = defaultdict(list)
    for table, entries in tables.items():
        for key, entry in entries.items():
            commits[entry.version].append((table, key, entry.value))
    yield _HEADER.pack(_SIGNATURE, format_of(tables.get(FORMATS_TABLE, ())), version)
    for written_at in sorted(commits):
        packed = pack(commits[written_at])
        yield _COMMIT.pack(written_at, len(packed))
        yield packed


def _load(path: Path) -> tuple[Tables, int]:
    name = f"The backup {str(path)!r}"
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size or not header.startswith(_SIGNATURE):
                raise UnusableStore(f"{str(path)!r} is not a gim backup; check the path.")
            _, found, version = _HEADER.unpack(header)
            if found > NEWEST_FORMAT:
                raise newer_format_error(name, found, NEWEST_FORMAT)
            rest = memoryview(file.read())
    except OSError as error:
        raise StorageError(f"{name} cannot be read ({error.strerror}); check the path.") from None
    body = rest[:-_DIGEST_SIZE]
    digest = hashlib.sha256(header)
    digest.update(body)
    damaged = UnusableStore(f"{name} is cut short or damaged; copy it again or use another.")
    if digest.digest() != rest[-_DIGEST_SIZE:]:
        raise damaged
    try:
        changes = unpack(_commits(body), None)
    except (struct.error, UnicodeDecodeError):  # It was damaged before its hash was taken.
        raise damaged from None
    tables: Tables = {}
    for written_at, table, key, value in changes:
        if value is not None:
            tables.setdefault(table, {})[key] = VersionedValue(value, written_at)
    return tables, version


def _commits(body: memoryview) -> Iterator[tuple[int, bytes]]:
    while body:
        version, size = _COMMIT.unpack_from(body)
        yield version, bytes(body[_COMMIT.size : _COMMIT.size + size])
        body = body[_COMMIT.size + size :]
