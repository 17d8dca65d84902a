"""Sending a folder to the file store and fetching one back, for clients and agents alike.

Only a bounded part is in memory at a time, and a transfer that breaks goes on where it stopped.
These coroutines await nothing but their arguments, so a blocking client can run them too.
"""

import functools
import hashlib
import heapq
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Final, NamedTuple, Protocol, TypeVar

from instance_manager.common.errors import InvalidInput, NotFound, Unavailable, WrongState
from instance_manager.common.trees.chunking import (
    ChunkPlan,
    chunk_ref,
    plan_chunks,
    read_chunk,
    tree_id,
)
from instance_manager.common.trees.folders import RootFolder, shown
from instance_manager.common.trees.scanning import FileInfo
from instance_manager.common.units import format_file_size
from instance_manager.v1 import file_service_pb2 as api
from instance_manager.v1.files_pb2 import FileTree

# How much is done in one visit to a thread. A cancellation waits for that visit to end.
_ENTRIES_AT_ONCE: Final = 2_000
_CHUNKS_AT_ONCE: Final = 8
# Past a limit, a scan goes on for this long, so as to name the largest files of the whole folder.
_LOOK_ON_SECONDS: Final = 0.5
_MOST_NAMED: Final = 5
# How often a tree is sent again if its chunks are deleted before it is stored.
_MOST_ROUNDS: Final = 3

_Result = TypeVar("_Result")
# Runs a function that blocks on the disk, and returns its result.
Offload = Callable[[Callable[[], Any]], Awaitable[Any]]
# Is told how many bytes are done, and of how many.
Progress = Callable[[int, int], None]


class FileLink(Protocol):
    """A way to FileService. Its calls raise gim's errors, and Unavailable if a retry may help."""

    scope: api.FileScope

    async def call(self, name: str, request: Any) -> Any:
        """Make a unary call."""

    async def put_chunks(
        self, next_message: Callable[[], Awaitable[api.PutChunksRequest | None]]
    ) -> None:
        """Send messages until there is none."""

    async def get_chunks(
        self, request: api.GetChunksRequest, take: Callable[[bytes], Awaitable[None]]
    ) -> None: ...

    async def wait_to_retry(self, error: Unavailable, stalled_seconds: float) -> None:
        """Pause, or raise to give up. The time counts from the first error since any progress."""


class Limit(NamedTuple):
    """The most that a tree may hold, with words for the message that refuses more."""

    file_bytes: int
    entries: int
    # Such as "the upload", and "leave some out in .gimignore".
    subject: str
    advice: str


class LocalTree(NamedTuple):
    """A folder that has been hashed, with what is needed to read any of its chunks again."""

    root: RootFolder
    plans: Sequence[ChunkPlan]
    with_times: bool
    tree: FileTree
    # Its first chunks, which need not be read again.
    held: Sequence[bytes] = ()

    @property
    def id(self) -> str:
        return tree_id(self.tree)


def _unwatched(done: int, total: int) -> None:
    pass


async def list_within(found: Iterator[FileInfo], limit: Limit, offload: Offload) -> list[FileInfo]:
    """Run a scan to its end. Past the limit it raises InvalidInput, however much is left."""
    files: list[FileInfo] = []
    size = 0
    while batch := await offload(lambda: list(islice(found, _ENTRIES_AT_ONCE))):
        files += batch
        size += sum(file.size for file in batch)
        if size > limit.file_bytes or len(files) > limit.entries:
            raise await offload(functools.partial(_refusal, files, found, limit))
    return files


async def hash_files(
    root: RootFolder,
    files: Sequence[FileInfo],
    with_times: bool,
    offload: Offload,
    progress: Progress = _unwatched,
    hold_bytes: int = 0,
) -> LocalTree:
    """`hold_bytes` is how much of the content may stay in memory until it is sent."""
    plans: list[ChunkPlan] = await offload(lambda: list(plan_chunks(files)))
    tree = FileTree(entries=len(files), file_bytes=sum(file.size for file in files))
    held: list[bytes] = []
    done = 0

    def hash_some(first: int) -> None:
        nonlocal done
        for plan in plans[first : first + _CHUNKS_AT_ONCE]:
            tree.chunks.append(chunk_ref(chunk := read_chunk(root, plan, with_times)))
            if (done := done + len(chunk)) <= hold_bytes:
                held.append(chunk)

    for first in range(0, len(plans), _CHUNKS_AT_ONCE):
        await offload(functools.partial(hash_some, first))
        progress(min(done, tree.file_bytes), tree.file_bytes)
    return LocalTree(root, plans, with_times, tree, held)


async def send_tree(
    link: FileLink, local: LocalTree, offload: Offload, progress: Progress = _unwatched
) -> str:
    """Send the chunks that the store lacks, and return the tree's id once it is durable."""
    request, chunks = api.TreeRequest(scope=link.scope, tree=local.tree), local.tree.chunks
    total, left = 0, 0

    async def send() -> str:
        nonlocal total, left
        missing = (await link.call("FindMissingChunks", request)).indexes
        left = sum(chunks[index].size for index in missing)
        total = max(total, left)
        if missing:
            await _put(link, local, missing, offload, total - left, total, progress)
        stored: str = (await link.call("PutTree", request)).tree_id
        return stored

    for _ in range(_MOST_ROUNDS - 1):
        try:
            return await patiently(link, send, lambda: total - left)
        except NotFound:
            continue
    return await patiently(link, send, lambda: total - left)


async def fetch_limits(link: FileLink) -> api.FileLimits:
    request = api.GetFileLimitsRequest(scope=link.scope)
    limits: api.FileLimits = await patiently(link, lambda: link.call("GetFileLimits", request))
    return limits


async def fetch_tree(link: FileLink, wanted_id: str) -> FileTree:
    """Raises NotFound if the tree is missing or damaged."""
    request = api.GetTreeRequest(scope=link.scope, tree_id=wanted_id)
    tree: FileTree = await patiently(link, lambda: link.call("GetTree", request))
    if tree_id(tree) != wanted_id:
        raise NotFound("the file store's list of these files is damaged")
    return tree


async def receive_chunks(
    link: FileLink,
    tree: FileTree,
    take: Callable[[bytes], Awaitable[None]],
    indexes: Sequence[int] | None = None,
    progress: Progress = _unwatched,
) -> None:
    """Pass these chunks, or else all, to `take`, each once and in order. Raises NotFound if one is
    missing or damaged."""
    wanted = range(len(tree.chunks)) if indexes is None else indexes
    total, count, done = sum(tree.chunks[index].size for index in wanted), 0, 0

    async def check_and_take(chunk: bytes) -> None:
        nonlocal count, done
        digest = hashlib.sha256(chunk).digest()
        if count == len(wanted) or digest != tree.chunks[wanted[count]].sha256:
            raise NotFound("a piece of these files is damaged in the file store")
        await take(chunk)
        count, done = count + 1, done + len(chunk)
        progress(done, total)

    async def receive() -> None:
        if rest := wanted[count:]:
            request = api.GetChunksRequest(scope=link.scope, tree_id=tree_id(tree), indexes=rest)
            await link.get_chunks(request, check_and_take)
        if count < len(wanted):
            raise Unavailable("the server broke off the transfer")

    await patiently(link, receive, lambda: count)


async def patiently(
    link: FileLink, work: Callable[[], Awaitable[_Result]], advance: Callable[[], int] = lambda: 0
) -> _Result:
    """Try the work until the link gives up. Its patience is renewed whenever `advance` rises."""
    stalled_at, furthest = 0.0, -1
    while True:
        try:
            return await work()
        except Unavailable as error:
            if advance() > furthest:
                stalled_at, furthest = time.monotonic(), advance()
            await link.wait_to_retry(error, time.monotonic() - stalled_at)


async def _put(
    link: FileLink,
    local: LocalTree,
    indexes: Iterable[int],
    offload: Offload,
    done: int,
    total: int,
    progress: Progress,
) -> None:
    pending, failures = iter(indexes), list[Exception]()

    async def next_message() -> api.PutChunksRequest | None:
        nonlocal done
        # gRPC may call this in a thread of its own, where an error would only be logged.
        try:
            progress(done, total)
            if (index := next(pending, None)) is None:
                return None
            chunk = await offload(functools.partial(_read_again, local, index))
        except Exception as error:
            failures.append(error)
            return None
        done += len(chunk)
        digest = local.tree.chunks[index].sha256
        return api.PutChunksRequest(scope=link.scope, chunk=chunk, sha256=digest)

    await link.put_chunks(next_message)
    if failures:
        raise failures[0]


def _read_again(local: LocalTree, index: int) -> bytes:
    if index < len(local.held):
        return local.held[index]
    plan = local.plans[index]
    chunk = read_chunk(local.root, plan, local.with_times)
    if chunk_ref(chunk) != local.tree.chunks[index]:
        which = shown(plan.files[0].path) + " or a file near it" * (len(plan.files) > 1)
        raise WrongState(f"{which} changed while it was being sent; try again")
    return chunk


def _refusal(files: list[FileInfo], rest: Iterator[FileInfo], limit: Limit) -> InvalidInput:
    is_whole, stop_at = False, time.monotonic() + _LOOK_ON_SECONDS
    try:
        for file in rest:
            files.append(file)
            if time.monotonic() > stop_at:
                break
        else:
            is_whole = True
    except InvalidInput:  # The limit is the news, not a folder that cannot be read.
        pass
    least, size = "" if is_whole else "at least ", sum(file.size for file in files)
    largest = heapq.nlargest(_MOST_NAMED, (f for f in files if f.size), key=lambda f: f.size)
    named = ", ".join(f"{shown(file.path)} ({format_file_size(file.size)})" for file in largest)
    notes = [f"its largest files are {named}"] * bool(named)
    if size > limit.file_bytes:
        most = format_file_size(limit.file_bytes)
        excess = f"{least}{format_file_size(size)}, and the limit is {most}"
    else:
        excess = f"{least}{len(files):,} files and folders, and the limit is {limit.entries:,}"
        notes = [*_fullest_folder(files), *notes]
    return InvalidInput("; ".join([f"{limit.subject} has {excess}", *notes, limit.advice]))


def _fullest_folder(files: Iterable[FileInfo]) -> list[str]:
    counts = Counter(file.path.partition(b"/")[0] for file in files if b"/" in file.path)
    return [f"{count:,} are in {shown(folder)}" for folder, count in counts.most_common(1)]
