"""Reading trees and chunks straight from a file store, trusting none that fails its hash."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Final

from instance_manager.server.files.store import FileStore
from instance_manager.v1.files_pb2 import FileTree

_READ_AT_ONCE: Final = 16


def read_verified(store: FileStore, keys: Sequence[str]) -> Iterator[tuple[str, bytes | None]]:
    """Each key with its object, or with None if that is missing or damaged."""
    for first in range(0, len(keys), _READ_AT_ONCE):
        some = keys[first : first + _READ_AT_ONCE]
        for key, data in zip(some, store.get_many(some), strict=True):
            is_sound = data is not None and key.endswith(f"/{hashlib.sha256(data).hexdigest()}")
            yield key, data if is_sound else None


def read_trees(store: FileStore, keys: Sequence[str]) -> Iterator[tuple[str, FileTree | None]]:
    for key, data in read_verified(store, keys):
        yield key, None if data is None else FileTree.FromString(data)
