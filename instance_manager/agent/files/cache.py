"""The node's cache of uploads' chunks."""

import contextlib
import hashlib
import shutil
import threading
from pathlib import Path
from typing import Final

from instance_manager.common.units import GIB

# The cache shares its disk with attempts' records and logs, so it leaves this much of it free.
_SPARE_BYTES: Final = GIB
_BLOCK_BYTES: Final = 4096


class ChunkCache:
    """Holds content by its owner and its SHA-256, and drops what was used least recently.

    Nothing depends on it: what is missing or damaged is fetched again, and what does not fit is not
    kept. `in` aside, its methods block, and are safe from any thread.
    """

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder, self._most_bytes = folder, most_bytes
        # The least recently used comes first.
        self._sizes: dict[tuple[str, bytes], int] = {}
        self._bytes = 0
        self._lock = threading.Lock()

    def __contains__(self, key: tuple[str, bytes]) -> bool:
        return key in self._sizes

    def clear(self) -> None:
        """Delete everything, along with whatever an earlier run of the agent left."""
        with self._lock:
            self._sizes, self._bytes = {}, 0
            shutil.rmtree(self._folder, ignore_errors=True)

    def clear_if_beside(self, place: str, lacking_bytes: int) -> None:
        """Clear the cache if that would make this much room on the disk of `place`."""
        with contextlib.suppress(OSError):
            is_beside = self._folder.stat().st_dev == Path(place).stat().st_dev
            if is_beside and self._bytes >= lacking_bytes:
                self.clear()

    def get(self, owner: str, sha256: bytes) -> bytes | None:
        key = owner, sha256
        with self._lock:
            if key not in self._sizes:
                return None
            self._sizes[key] = self._sizes.pop(key)
        with contextlib.suppress(OSError):
            if hashlib.sha256(content := self._path(key).read_bytes()).digest() == sha256:
                return content
        with self._lock:
            self._drop(key)
        return None

    def put(self, owner: str, sha256: bytes, content: bytes) -> None:
        key, size = (owner, sha256), len(content) + _BLOCK_BYTES
        with self._lock:
            self._drop(key)
            try:
                self._folder.mkdir(0o700, exist_ok=True)
                disk = shutil.disk_usage(self._folder)
                spare = min(_SPARE_BYTES, disk.total // 10)
                room = min(self._most_bytes, self._bytes + disk.free - spare)
                while self._sizes and self._bytes + size > room:
                    self._drop(next(iter(self._sizes)))
                if size <= room:
                    self._sizes[key], self._bytes = size, self._bytes + size
                    self._path(key).write_bytes(content)
            except OSError:
                self._drop(key)

    def _drop(self, key: tuple[str, bytes]) -> None:
        if size := self._sizes.pop(key, 0):
            self._bytes -= size
            with contextlib.suppress(OSError):
                self._path(key).unlink()

    def _path(self, key: tuple[str, bytes]) -> Path:
        return self._folder / hashlib.sha256(key[1] + key[0].encode()).hexdigest()
