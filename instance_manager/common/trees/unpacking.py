"""Writing chunks out as files."""

import contextlib
import math
import os
import secrets
from collections.abc import Callable
from typing import Final, NamedTuple

from google.protobuf.message import DecodeError

from instance_manager.common.errors import InvalidInput
from instance_manager.common.trees.folders import RootFolder, shown
from instance_manager.v1.files_pb2 import Chunk

DRAFT_PREFIX: Final = b".gim-partial-"
_FILE, _FOLDER, _LINK = Chunk.Entry.FILE, Chunk.Entry.FOLDER, Chunk.Entry.LINK
_NEW_FILE: Final = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC


class _Draft(NamedTuple):
    """A file that is written under another name, and takes its own only once it is whole."""

    path: bytes
    name: bytes
    descriptor: int


class Unpacker:
    """Writes a tree's chunks into a folder, in order. Call `finish` after the last, and `close` in
    any case.

    Anyone may have made the chunks. Bad ones raise InvalidInput, and the disk's errors are OSError.
    A file or link that is already there is replaced, never written through, so nothing outside the
    folder can change. Whatever the tree does not name is left alone.
    """

    def __init__(
        self,
        root: RootFolder,
        is_empty: bool = False,
        most: tuple[float, float] = (math.inf, math.inf),
    ) -> None:
        """`is_empty` says that the folder is new, and is thrown away after an error. Small files
        then need no draft. `most` is the bytes and entries that the tree says it has."""
        self._bytes_left, self._entries_left = most
        self._root, self._is_empty = root, is_empty
        self._draft: _Draft | None = None
        self._folder_modes: dict[bytes, int] = {}

    def add(self, chunk: bytes, is_wanted: Callable[[Chunk.Entry], bool] | None = None) -> None:
        """`is_wanted` can leave entries out. Of a file, it is asked about the last piece."""
        try:
            entries = Chunk.FromString(chunk).entries
        except DecodeError:
            raise InvalidInput("the stored files are not in gim's format") from None
        for entry in entries:
            data = entry.data  # Each use of the field would copy it.
            self._bytes_left -= len(data) * (entry.kind == _FILE)
            self._entries_left -= not entry.continued
            if self._bytes_left < 0 or self._entries_left < 0:
                raise InvalidInput("the stored files are more than their list says")
            try:
                self._write(entry, data, entry.continued or not is_wanted or is_wanted(entry))
            except (NotADirectoryError, IsADirectoryError):
                raise InvalidInput(
                    f"cannot write {shown(entry.path)}: a link, file or folder of another kind is "
                    "in its way, and links are not followed; move that away"
                ) from None

    def finish(self) -> None:
        if self._draft:
            raise InvalidInput(f"the stored files end in the middle of {shown(self._draft.path)}")
        # These come last, and the innermost first, as a mode may forbid writing or entering.
        for path in sorted(self._folder_modes, reverse=True):
            with contextlib.suppress(PermissionError):  # It was there before, and is another's.
                os.fchmod(self._root.folder(path), self._folder_modes[path])

    def close(self) -> None:
        """Delete the draft of an unfinished file."""
        if draft := self._draft:
            self._draft = None
            os.close(draft.descriptor)
            with contextlib.suppress(OSError):
                os.unlink(draft.name, dir_fd=self._root.parent(draft.path)[0])

    def _write(self, entry: Chunk.Entry, data: bytes, is_wanted: bool) -> None:
        path, kind, draft = entry.path, entry.kind, self._draft
        follows = (draft.path, os.fstat(draft.descriptor).st_size) if draft else (path, 0)
        if (path, entry.offset) != follows or (draft and kind != _FILE):
            raise InvalidInput(f"the stored pieces of {shown(path)} are out of order")
        if not is_wanted:
            self.close()
            return
        folder, name = self._root.parent(path, create=True)
        if kind == _FILE:
            self._write_file(folder, name, entry, memoryview(data))
        elif kind == _FOLDER:
            self._make_folder(path, entry.mode & 0o777)
        elif kind == _LINK and entry.data and b"\0" not in entry.data:
            _write_link(folder, name, entry.data, entry.modified_ns)
        else:
            raise InvalidInput(f"{shown(path)} is not a file, a folder or a link")

    def _make_folder(self, path: bytes, mode: int) -> None:
        descriptor = self._root.folder(path, create=True)
        # Others are kept out from the start, and an earlier unpacking may have made it read-only.
        with contextlib.suppress(PermissionError):
            os.fchmod(descriptor, mode | 0o700)
        if mode & 0o700 != 0o700:
            self._folder_modes[path] = mode

    def _write_file(self, folder: int, name: bytes, entry: Chunk.Entry, data: memoryview) -> None:
        if not self._draft:
            self._draft = self._create(folder, name, entry)
        draft = self._draft
        while data:
            data = data[os.write(draft.descriptor, data) :]
        if entry.continued:
            return
        os.fchmod(draft.descriptor, entry.mode & 0o777)
        if time := entry.modified_ns:
            os.utime(draft.descriptor, ns=(time, time))
        if draft.name != name:
            os.rename(draft.name, name, src_dir_fd=folder, dst_dir_fd=folder)
        self._draft = None
        os.close(draft.descriptor)

    def _create(self, folder: int, name: bytes, entry: Chunk.Entry) -> _Draft:
        if self._is_empty and not entry.continued:
            with contextlib.suppress(FileExistsError):
                return _Draft(entry.path, name, os.open(name, _NEW_FILE, 0o600, dir_fd=folder))
        name = _draft_name()
        return _Draft(entry.path, name, os.open(name, _NEW_FILE, 0o600, dir_fd=folder))


def _write_link(folder: int, name: bytes, target: bytes, time: int) -> None:
    os.symlink(target, draft := _draft_name(), dir_fd=folder)
    try:
        if time:
            os.utime(draft, ns=(time, time), dir_fd=folder, follow_symlinks=False)
        os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except OSError:
        os.unlink(draft, dir_fd=folder)
        raise


def _draft_name() -> bytes:
    return DRAFT_PREFIX + secrets.token_hex(8).encode()
