"""Cutting a folder's entries into chunks, and reading them."""

import hashlib
import os
import stat
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Final, NamedTuple

from instance_manager.common.errors import InvalidInput
from instance_manager.common.trees.folders import RootFolder, shown
from instance_manager.common.trees.scanning import FileInfo, cannot_read
from instance_manager.v1.files_pb2 import Chunk, FileTree

# No chunk is larger, so each fits gRPC's default limit on a message.
MAX_CHUNK_BYTES: Final = 3 * 2**20
_PIECE_BYTES: Final = 2 * 2**20
# Small entries share a chunk, as each chunk costs a write to a disk or a request to a bucket.
_SMALL_FILE_BYTES: Final = 256 * 2**10
_MEAN_SHARED_BYTES: Final = 192 * 2**10
_MOST_SHARED_BYTES: Final = 512 * 2**10
# What an entry counts for besides its path and content. A link's target is at most 4,096 bytes.
_ENTRY_BYTES: Final = {Chunk.Entry.FILE: 64, Chunk.Entry.FOLDER: 64, Chunk.Entry.LINK: 1024}


class ChunkPlan(NamedTuple):
    """What goes into one chunk: small entries, or the piece of one file that starts at `offset`."""

    files: Sequence[FileInfo]
    offset: int = 0


def plan_chunks(files: Iterable[FileInfo]) -> Iterator[ChunkPlan]:
    """Whether a chunk ends after an entry depends on that entry alone, unless the chunk is full.
    So adding, changing or removing a file leaves the chunks of distant files as they were."""
    shared: list[FileInfo] = []
    total = 0
    for file in files:
        weight = file.size + len(file.path) + _ENTRY_BYTES[file.kind]
        is_large = file.size > _SMALL_FILE_BYTES
        if shared and (is_large or total + weight > _MOST_SHARED_BYTES):
            yield ChunkPlan(shared)
            shared, total = [], 0
        if is_large:
            yield from (ChunkPlan([file], start) for start in range(0, file.size, _PIECE_BYTES))
            continue
        shared.append(file)
        total += weight
        if zlib.crc32(file.path) % _MEAN_SHARED_BYTES < weight:
            yield ChunkPlan(shared)
            shared, total = [], 0
    if shared:
        yield ChunkPlan(shared)


def read_chunk(root: RootFolder, plan: ChunkPlan, with_times: bool) -> bytes:
    """Encode a chunk. Without times, the same content gives the same bytes in any checkout.

    Of a file that has grown since the scan, such as a log, it reads only what was there then.
    """
    chunk = Chunk()
    for file in plan.files:
        try:
            data = _read(root, file, plan.offset)
        except OSError as error:
            raise cannot_read(file.path, error) from None
        entry = chunk.entries.add(path=file.path, kind=file.kind, data=data, offset=plan.offset)
        if plan.offset + len(data) < file.size:
            entry.continued = True
        else:
            entry.mode = 0 if file.kind == Chunk.Entry.LINK else file.mode
            entry.modified_ns = file.modified_ns * with_times
    return chunk.SerializeToString()


def chunk_ref(chunk: bytes) -> FileTree.ChunkRef:
    return FileTree.ChunkRef(sha256=hashlib.sha256(chunk).digest(), size=len(chunk))


def tree_id(tree: FileTree) -> str:
    return hashlib.sha256(tree.SerializeToString()).hexdigest()


def _read(root: RootFolder, file: FileInfo, offset: int) -> bytes:
    if file.kind == Chunk.Entry.FOLDER:
        return b""
    folder, name = root.parent(file.path)
    if file.kind == Chunk.Entry.LINK:
        return os.readlink(name, dir_fd=folder)
    # Without O_NONBLOCK, a pipe that has taken the file's place would block for ever.
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        wanted = min(_PIECE_BYTES, file.size - offset)
        is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        if is_file and len(data := os.pread(descriptor, wanted, offset)) == wanted:
            return data
    finally:
        os.close(descriptor)
    raise InvalidInput(f"{shown(file.path)} changed while it was being read; try again")
