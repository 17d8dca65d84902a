"""Listing what a folder holds."""

import os
import stat
from collections.abc import Callable, Iterator
from typing import Final, NamedTuple

from instance_manager.common.errors import InvalidInput
from instance_manager.common.trees.folders import RootFolder, shown
from instance_manager.v1.files_pb2 import Chunk

_KINDS: Final = {
    stat.S_IFREG: Chunk.Entry.FILE,
    stat.S_IFDIR: Chunk.Entry.FOLDER,
    stat.S_IFLNK: Chunk.Entry.LINK,
}


class FileInfo(NamedTuple):
    """A file, folder or link, as a scan found it. Only files have sizes. Folders have no time."""

    path: bytes
    kind: Chunk.Entry.Kind.ValueType
    mode: int
    size: int
    modified_ns: int


def scan(
    root: RootFolder,
    top: bytes = b"",
    is_ignored: Callable[[bytes, bool], bool] = lambda path, is_folder: False,
) -> Iterator[FileInfo]:
    """Yield `top` and all that is beneath it, in order, with each folder before its content.

    The root itself is not yielded. Sockets, pipes and devices hold no data, and are left out, as is
    whatever vanishes meanwhile. It is lazy, so that a caller can stop at a limit.
    """
    pending = [top] if top else _children(root, top)
    while pending:
        path = pending.pop()
        try:
            folder, name = root.parent(path)
            found = os.stat(name, dir_fd=folder, follow_symlinks=False)
            kind = _KINDS.get(stat.S_IFMT(found.st_mode))
            if kind is None or is_ignored(path, kind == Chunk.Entry.FOLDER):
                continue
            if kind == Chunk.Entry.FOLDER:
                pending += _children(root, path)
        except FileNotFoundError:
            continue
        except OSError as error:
            raise cannot_read(path, error) from None
        size = found.st_size if kind == Chunk.Entry.FILE else 0
        time = 0 if kind == Chunk.Entry.FOLDER else found.st_mtime_ns
        yield FileInfo(path, kind, found.st_mode & 0o777, size, time)


def cannot_read(path: bytes, error: OSError) -> InvalidInput:
    is_link = isinstance(error, NotADirectoryError)
    cause = "a link or a file is on its way, and links are not followed" if is_link else ""
    return InvalidInput(f"cannot read {shown(path)}: {cause or error.strerror}")


def _children(root: RootFolder, path: bytes) -> list[bytes]:
    """The last comes first, as they are taken from the end."""
    prefix = path + b"/" if path else b""
    return sorted(
        (prefix + os.fsencode(name) for name in os.listdir(root.folder(path))),  # noqa: PTH208
        reverse=True,
    )
