"""An attempt's output on disk: a few segment files, each named for its first offset."""

import contextlib
import os
from pathlib import Path
from typing import Final

from instance_manager.common.workloads.last_lines import LastLines

_PREFIX: Final = "output."
# At the cap the oldest segment goes, so at least three quarters of the cap are always kept.
_SEGMENTS: Final = 4
_HEADROOM_BYTES: Final = 32 * 2**20
# A writer looks at the disk's free room each time that it has written this much.
_STRIDE_BYTES: Final = 128 * 2**10
_DROPPING: Final = b"\ngim: this node's disk is nearly full, so output is being dropped\n"


def headroom(folder: Path) -> int:
    """Return the bytes of the folder's disk that output leaves free for the agent's records.
    Otherwise a job could close one node after another just by printing."""
    disk = os.statvfs(folder)
    return min(_HEADROOM_BYTES, disk.f_blocks * disk.f_frsize // 16)


def free_bytes(folder: Path) -> int:
    disk = os.statvfs(folder)
    return (disk.f_bavail if os.geteuid() else disk.f_bfree) * disk.f_frsize


def segments(folder: Path) -> list[tuple[int, Path]]:
    try:
        names = os.listdir(folder)  # noqa: PTH208 (this makes no Path of the other files)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    ours = (name for name in names if name.startswith(_PREFIX))
    return sorted((int(name.removeprefix(_PREFIX)), folder / name) for name in ours)


def read(folder: Path, offset: int, limit: int) -> tuple[int, bytes]:
    """Return an offset and up to `limit` bytes from there. The offset is later than the one asked
    for if that part of the output has been deleted."""
    for start, path in segments(folder):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as segment:
            position = max(start, offset)
            if position - start < path.stat().st_size:
                segment.seek(position - start)
                return position, segment.read(limit)
    return offset, b""


def size(folder: Path) -> int:
    """Return the offset at which the output ends so far."""
    for start, path in segments(folder)[-1:]:
        with contextlib.suppress(FileNotFoundError):
            return start + path.stat().st_size
        return size(folder)  # It has been deleted since the listing.
    return 0


def start_of_last(folder: Path, count: int) -> int | None:
    """Return the offset at which the last `count` lines begin, or None if that has been deleted."""
    lines, end = LastLines(count), size(folder)
    for first, _ in reversed(segments(folder)):
        while end > first:
            wanted = max(first, end - _STRIDE_BYTES)
            start, data = read(folder, wanted, end - wanted)
            if start != wanted:
                return None
            if (found := lines.feed(start, data)) is not None:
                return found
            end = start
    return None if end else 0


def tail(folder: Path, limit: int) -> tuple[int, bytes]:
    """Return the offset and the content of the last `limit` bytes of an output that has ended."""
    end = size(folder)
    start, data = read(folder, max(0, end - limit), limit) if end else (0, b"")
    while start + len(data) < end and (more := read(folder, start + len(data), limit)[1]):
        data += more
    return start, data


class OutputWriter:
    """Appends an attempt's output to its segment files, and deletes the oldest at the size cap."""

    def __init__(self, folder: Path, cap_bytes: int) -> None:
        self._folder = folder
        self._segment_bytes = max(1, cap_bytes // _SEGMENTS)
        self._offset = 0
        self._next_look = _STRIDE_BYTES
        self._is_dropping = False
        self._segment = (folder / f"{_PREFIX}0").open("wb", buffering=0)

    def write(self, data: bytes) -> None:
        # On a full disk the output is lost, but the attempt goes on.
        with contextlib.suppress(OSError):
            if self._offset >= self._next_look:
                was_dropping = self._is_dropping
                self._is_dropping = free_bytes(self._folder) < headroom(self._folder)
                if self._is_dropping:
                    data = b"" if was_dropping else _DROPPING
                else:
                    self._next_look = self._offset + _STRIDE_BYTES
            while data:
                if self._segment.tell() == self._segment_bytes:
                    self._start_segment()
                written = self._segment.write(data[: self._segment_bytes - self._segment.tell()])
                self._offset += written
                data = data[written:]

    def _start_segment(self) -> None:
        full = self._segment
        self._segment = (self._folder / f"{_PREFIX}{self._offset}").open("wb", buffering=0)
        full.close()
        for _, path in segments(self._folder)[:-_SEGMENTS]:
            path.unlink()
