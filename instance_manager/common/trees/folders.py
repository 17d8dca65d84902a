"""Reaching what is inside a folder, and nothing outside it."""

import contextlib
import os
from typing import Final

from instance_manager.common.errors import InvalidInput

MAX_PATH_BYTES: Final = 4096
_FOLDER: Final = os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC


def shown(path: bytes) -> str:
    """The path as a message quotes it."""
    return repr(os.fsdecode(path[:300]))


def check_path(path: bytes) -> None:
    parts = path.split(b"/")
    if len(path) > MAX_PATH_BYTES:
        raise InvalidInput(f"the path {shown(path)} is longer than {MAX_PATH_BYTES:,} bytes")
    if b"\0" in path or b"" in parts or b"." in parts or b".." in parts:
        raise InvalidInput(f"{shown(path)} is not a plain path inside the folder")


class RootFolder:
    """An open folder, from which paths are opened one part at a time with no link followed.

    Another process may swap a part for a link at any moment, so checking a path and then opening it
    would not do. Use it from one thread at a time.
    """

    def __init__(self, path: str | os.PathLike[str], dir_fd: int | None = None) -> None:
        self._root = os.open(path, _FOLDER, dir_fd=dir_fd)
        # Paths come in order, so the next is mostly in the same folder as the last.
        self._last_path, self._last = b"", os.dup(self._root)

    def close(self) -> None:
        os.close(self._last)
        os.close(self._root)

    def folder(self, path: bytes, create: bool = False) -> int:
        """A descriptor of this folder, valid until the next call. A link on the way raises
        NotADirectoryError."""
        if path != self._last_path:
            current = os.dup(self._root)
            for name in path.split(b"/") if path else ():
                try:
                    if create:
                        with contextlib.suppress(FileExistsError):
                            os.mkdir(name, dir_fd=current)
                    inner = os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=current)
                finally:
                    os.close(current)
                current = inner
            os.close(self._last)
            self._last_path, self._last = path, current
        return self._last

    def parent(self, path: bytes, create: bool = False) -> tuple[int, bytes]:
        """The folder that holds this path, as `folder` gives it, and the path's last part."""
        check_path(path)
        folder, _, name = path.rpartition(b"/")
        return self.folder(folder, create), name
