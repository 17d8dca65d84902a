"""Checking trees and chunks, which anyone may have made."""

import hashlib
from typing import Final, NamedTuple

from google.protobuf.message import DecodeError

from instance_manager.common.errors import InvalidInput
from instance_manager.common.trees.chunking import MAX_CHUNK_BYTES
from instance_manager.common.trees.folders import MAX_PATH_BYTES
from instance_manager.common.units import format_size
from instance_manager.v1.files_pb2 import Chunk, FileTree

# An entry's path, a link's target and the fields around them.
_MOST_OVERHEAD: Final = 2 * MAX_PATH_BYTES + 64


class Contents(NamedTuple):
    """How much a chunk or tree holds, or may hold, counted as a FileTree counts it."""

    entries: int
    file_bytes: int


def check_tree(tree: FileTree, most: Contents, setting: str) -> None:
    """Check what a tree says of itself. `setting` is the config's key for its limit."""
    cure = "leave some out, or ask an admin to raise"
    if tree.file_bytes > most.file_bytes:
        raise InvalidInput(
            f"the files come to {format_size(tree.file_bytes)}, and the limit is "
            f"{format_size(most.file_bytes)}; {cure} `files.{setting}`"
        )
    if tree.entries > most.entries:
        raise InvalidInput(
            f"there are {tree.entries:,} files, and the limit is {most.entries:,}; "
            f"{cure} `files.{setting}_files`"
        )
    sizes: dict[bytes, int] = {}
    for ref in tree.chunks:
        is_sound = len(ref.sha256) == 32 and 0 < ref.size <= MAX_CHUNK_BYTES
        if not is_sound or sizes.setdefault(ref.sha256, ref.size) != ref.size:
            raise InvalidInput("a chunk's hash or size in the tree is impossible")
    # Each piece of a large file repeats its path, which adds under a hundredth.
    if (
        sum(ref.size for ref in tree.chunks)
        > tree.file_bytes * 1.01 + tree.entries * _MOST_OVERHEAD
    ):
        raise understated()


def understated() -> InvalidInput:
    return InvalidInput("the tree's chunks hold more than its `entries` and `file_bytes` say")


def contents_of(chunk: bytes, sha256: bytes) -> Contents:
    """Raises InvalidInput unless it is a Chunk with this hash."""
    if len(chunk) > MAX_CHUNK_BYTES:
        raise InvalidInput(f"a chunk may have at most {MAX_CHUNK_BYTES:,} bytes")
    if hashlib.sha256(chunk).digest() != sha256:
        raise InvalidInput("a chunk does not have the SHA-256 that was sent with it")
    try:
        entries = Chunk.FromString(chunk).entries
    except DecodeError:
        raise InvalidInput("a chunk is not an encoded Chunk message") from None
    return Contents(
        sum(not entry.continued for entry in entries),
        sum(len(entry.data) for entry in entries if entry.kind == entry.FILE),
    )
