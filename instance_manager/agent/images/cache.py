"""The images that a node holds, and who has shown that they may use them.

store/KEY/image.sif      the image
store/KEY/owner-HASH     the registry has let this owner pull it
store/KEY/tag-KEY        this tag stood for it when the node last resolved the tag
work/*                   pulls under way, and what is being deleted
"""

import asyncio
import contextlib
import errno
import hashlib
import logging
import os
import secrets
import subprocess
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from instance_manager.agent.runtime import log_files

_log: Final = logging.getLogger(__name__)
IMAGE_FILE: Final = "image.sif"
_TAG: Final = "tag-"


@dataclass
class _Entry:
    size: int
    # The names of the empty files beside the image.
    marks: set[str]


class ImageCache:
    """Keeps images by the key of their repository and digest, within a limit on their total size.

    The same digest in another repository is another image here, and images share no layers: anyone
    can make a registry of their own claim to hold a digest. Use it only from the event loop.
    """

    def __init__(self, folder: Path, limit: int, on_change: Callable[[list[str]], None]) -> None:
        self.folder, self.limit, self._on_change = folder, limit, on_change
        self._store, self._work = folder / "store", folder / "work"
        self._entries: dict[str, _Entry] = {}  # the least recently used first
        self._held: dict[str, str] = {}  # by attempt
        self._deletions: set[asyncio.Future[None]] = set()
        self._was_full = False

    def load(self, image_files: Iterable[tuple[str, str]]) -> None:
        """Take up what an earlier run left, given the file of each attempt that is unfinished."""
        self._held = {
            attempt_id: Path(file).parent.name for attempt_id, file in image_files if file
        }
        found = []
        with contextlib.suppress(OSError):  # A pull will meet the same error, and report it.
            for leftover in list(self._work.glob("*")):
                self.delete(leftover)
            for folder in list(self._store.glob("*")):
                if (folder / IMAGE_FILE).exists():
                    found.append((folder.stat().st_mtime_ns, folder.name, _read_entry(folder)))
                else:
                    self.delete(folder)
        self._entries = {key: entry for _, key, entry in sorted(found)}
        self._announce()
        self.trim()

    def __contains__(self, key: str) -> bool:
        if key in self._entries and not (self._store / key / IMAGE_FILE).exists():
            self._evict(key)  # An operator has deleted it.
        return key in self._entries

    def hold(self, attempt_id: str, key: str) -> None:
        """Keep the image, once it is here, until `release`."""
        self._held[attempt_id] = key

    def release(self, attempt_id: str) -> None:
        if key := self._held.pop(attempt_id, ""):
            self._touch(key)
            self.trim()

    def new_work_folder(self) -> Path:
        """A folder on the cache's disk. Pass it to `delete` afterwards."""
        for folder in (self.folder, self._store, self._work):
            folder.mkdir(0o700, exist_ok=True)
        (folder := self._work / secrets.token_hex(8)).mkdir(0o700)
        return folder

    def add(self, key: str, folder: Path) -> None:
        """Take over a work folder that holds only IMAGE_FILE."""
        self._entries[key] = _read_entry(folder.rename(self._store / key))
        self._announce()
        self.trim()

    def use(self, key: str) -> Path:
        self._touch(key)
        return self._store / key / IMAGE_FILE

    def has_proof(self, key: str, owner: str) -> bool:
        return key in self._entries and _owner_mark(owner) in self._entries[key].marks

    def set_proof(self, key: str, owner: str, is_allowed: bool) -> None:
        self._mark(key, _owner_mark(owner), is_allowed)

    def set_tag(self, key: str, tag_key: str) -> None:
        if _TAG + tag_key not in self._entries[key].marks:
            for each in self._entries:
                self._mark(each, _TAG + tag_key, each == key)
            self._announce()

    def spare_bytes(self) -> int:
        """What is free on the disk, less the room that is kept for attempts' records and logs."""
        return log_files.free_bytes(self.folder) - log_files.headroom(self.folder)

    def found_full(self) -> OSError:
        """Return the error for a pull that met a full disk. `check_room` then waits for room."""
        self._was_full = True
        return OSError(errno.ENOSPC, "the disk of its image cache is full")

    def check_room(self) -> None:
        """Raise OSError if the disk that a pull found full still is."""
        if self._was_full and self.spare_bytes() <= 0:
            raise self.found_full()
        self._was_full = False

    def trim(self, at_least: int = 0) -> None:
        """Evict idle images until the cache is within its limit, and this many bytes are freed."""
        excess = max(at_least, sum(entry.size for entry in self._entries.values()) - self.limit)
        held = set(self._held.values())
        for key in [key for key in self._entries if key not in held]:
            if excess > 0:
                excess -= self._evict(key)

    async def make_room(self, size: int) -> None:
        """Try to have this many bytes to spare on the disk."""
        await self.until_deleted()
        self.trim(size - self.spare_bytes())
        await self.until_deleted()

    def delete(self, path: Path) -> None:
        """Delete a tree in the background."""
        deletion = asyncio.get_running_loop().run_in_executor(None, _delete_tree, path)
        self._deletions.add(deletion)
        deletion.add_done_callback(self._deletions.discard)

    async def until_deleted(self) -> None:
        if self._deletions:
            await asyncio.wait(self._deletions)

    def _evict(self, key: str) -> int:
        size = self._entries.pop(key).size
        with contextlib.suppress(OSError):
            self.delete((self._store / key).rename(self._work / secrets.token_hex(8)))
        self._announce()
        return size

    def _touch(self, key: str) -> None:
        if key in self._entries:
            self._entries[key] = self._entries.pop(key)
            with contextlib.suppress(OSError):
                os.utime(self._store / key)

    def _mark(self, key: str, name: str, is_set: bool) -> None:
        if (entry := self._entries.get(key)) and (name in entry.marks) != is_set:
            entry.marks ^= {name}
            path = self._store / key / name
            with contextlib.suppress(OSError):  # It then lasts only for this run.
                path.touch() if is_set else path.unlink()

    def _announce(self) -> None:
        marks = (mark for entry in self._entries.values() for mark in entry.marks)
        tags = (mark.removeprefix(_TAG) for mark in marks if mark.startswith(_TAG))
        self._on_change(sorted({*self._entries, *tags}))


def _owner_mark(owner: str) -> str:
    return f"owner-{hashlib.sha256(owner.encode()).hexdigest()}"


def _read_entry(folder: Path) -> _Entry:
    marks = {path.name for path in folder.iterdir()} - {IMAGE_FILE}
    return _Entry((folder / IMAGE_FILE).stat().st_size, marks)


def _delete_tree(path: Path) -> None:
    """An unpacked image may hold folders that are read-only, or too deep for Python to walk."""
    try:
        if os.geteuid() != 0 and not path.is_symlink():
            subprocess.run(["chmod", "-Rf", "u+rwX", path], check=False)
        subprocess.run(["rm", "-rf", path], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        _log.warning("cannot delete %s; the agent will try again when it restarts", path)
