"""Writing the trees of a replica's parts into one folder, with the newest of each file winning."""

import functools
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

from instance_manager.common.trees.folders import RootFolder
from instance_manager.common.trees.transfer import FileLink, Offload, Progress, receive_chunks
from instance_manager.common.trees.unpacking import Unpacker
from instance_manager.v1.files_pb2 import Chunk, FileTree


class Winner(NamedTuple):
    """Which tree a path was taken from, and its size and time there, as a scan would give them."""

    source: int
    size: int
    modified_ns: int


async def merge_trees(
    link: FileLink,
    trees: Sequence[FileTree],
    root: RootFolder,
    offload: Offload,
    progress: Progress,
    spare_newer: bool = False,
) -> dict[bytes, Winner]:
    """Of two files with one time, the earlier tree's wins. With `spare_newer`, a file that is in
    the folder already is replaced only by a newer one."""
    winners: dict[bytes, Winner] = {}
    before, total = 0, sum(map(stored_size, trees))

    def is_wanted(source: int, entry: Chunk.Entry) -> bool:
        path, time = entry.path, entry.modified_ns
        if (earlier := winners.get(path)) and earlier.modified_ns >= time:
            return False
        size = entry.offset + len(entry.data) if entry.kind == entry.FILE else 0
        winners[path] = Winner(source, size, time)
        return not spare_newer or _time_of(root, path) < time

    def tell(done: int, _: int) -> None:
        progress(before + done, total)

    # One unpacker serves all, as a folder that one tree makes read-only may get more from the next.
    unpacker = Unpacker(root)

    async def take(source: int, chunk: bytes) -> None:
        await offload(lambda: unpacker.add(chunk, functools.partial(is_wanted, source)))

    try:
        for source, tree in enumerate(trees):
            await receive_chunks(link, tree, functools.partial(take, source), progress=tell)
            before += stored_size(tree)
        await offload(unpacker.finish)
    finally:
        await offload(unpacker.close)
    return winners


def stored_size(tree: FileTree) -> int:
    return sum(chunk.size for chunk in tree.chunks)


def _time_of(root: RootFolder, path: bytes) -> float:
    try:
        folder, name = root.parent(path)
        return os.stat(name, dir_fd=folder, follow_symlinks=False).st_mtime_ns
    except FileNotFoundError:
        return -math.inf
