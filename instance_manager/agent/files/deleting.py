"""Deleting what is in a folder that a job has had its hands on."""

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Final, NamedTuple

_FOLDER: Final = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC


class _Level(NamedTuple):
    name: str
    found: os.stat_result
    # What is still to be looked at in it.
    names: list[str]


def delete_within(top: Path, is_unwanted: Callable[[str, os.stat_result], bool]) -> Iterator[None]:
    """Delete the unwanted files and links, and then each folder that is empty, `top` included.

    `is_unwanted` gets the name of a file's folder and the file's status. No link is followed, no
    other file system is entered, and whatever cannot be deleted is left. It holds one descriptor at
    any depth, and yields after each entry, so that its caller can stop.
    """
    current = os.open(top.parent, _FOLDER & ~os.O_NOFOLLOW | os.O_PATH)
    try:
        levels = [_Level("", os.fstat(current), [top.name])]
        while (level := levels[-1]).names or len(levels) > 1:
            if not level.names:
                current = _move(current, "..", os.O_PATH)
                levels.pop()
                if not os.path.samestat(os.fstat(current), levels[-1].found):
                    return  # The folder was moved meanwhile.
                with contextlib.suppress(OSError):
                    os.rmdir(level.name, dir_fd=current)
                continue
            name = level.names.pop()
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                found = os.stat(name, dir_fd=current, follow_symlinks=False)
                if not stat.S_ISDIR(found.st_mode):
                    if is_unwanted(level.name, found):
                        os.unlink(name, dir_fd=current)
                elif len(levels) == 1 or found.st_dev == level.found.st_dev:
                    if found.st_mode & 0o700 != 0o700:
                        os.chmod(name, found.st_mode | 0o700, dir_fd=current)
                    current = _move(current, name)
                    levels.append(inner := _Level(name, found, []))
                    inner.names.extend(os.listdir(current))  # noqa: PTH208
            yield
    finally:
        os.close(current)


def _move(current: int, name: str, flags: int = 0) -> int:
    moved = os.open(name, _FOLDER | flags, dir_fd=current)
    os.close(current)
    return moved
