"""The step of the prepare phase that gives an attempt a private copy of its upload."""

import asyncio
import contextlib
import errno
import itertools
import math
import os
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, Final

from instance_manager import syscalls
from instance_manager.agent.files.account import AccountThread, account_for
from instance_manager.agent.files.cache import ChunkCache
from instance_manager.agent.files.link import AgentLink, LeaderAddress
from instance_manager.agent.files.scratch import ScratchFolders
from instance_manager.agent.runtime import exec_spec
from instance_manager.agent.runtime.state_dir import SHORTAGES
from instance_manager.agent.settings import AgentSettings
from instance_manager.common.errors import (
    GimError,
    InvalidInput,
    NotFound,
    PermanentFailure,
    Unavailable,
)
from instance_manager.common.tasks import WriteBehind
from instance_manager.common.trees import transfer
from instance_manager.common.trees.folders import RootFolder
from instance_manager.common.trees.unpacking import Unpacker
from instance_manager.common.units import MIB, format_size
from instance_manager.v1.agent_pb2 import Assignment, AttemptStatus
from instance_manager.v1.files_pb2 import FileTree

# No upload can cause these. Any other error in writing one is the job's, lest it close every node.
_NODE_FAULTS: Final = (*SHORTAGES, errno.EIO, errno.EROFS, errno.EAGAIN)
# A disk with less free than this, or than a hundredth of its size, is full for any job.
_FULL_BELOW_BYTES: Final = 256 * MIB
_BLOCK_BYTES: Final = 4096
# Chunks go to a thread in batches, as each visit costs more than a small chunk does.
_BATCH_BYTES: Final = 2 * MIB
_BATCH_CHUNKS: Final = 64
# Each detail that is reported costs the server a commit.
_TELL_SECONDS: Final = 2.0
# Copies share a disk, so more at once would only make the first of them later.
_COPIES_AT_ONCE: Final = 4

Tell = Callable[[AttemptStatus], None]
# Writes more stored files into a copy, as its account, before the attempt starts.
Overlay = Callable[[Assignment, Path, AccountThread, Tell], Awaitable[None]]


class UploadStep:
    """Fetches each upload once, through the cache, and writes a copy of it for each attempt."""

    def __init__(
        self,
        settings: AgentSettings,
        leader: LeaderAddress,
        cache: ChunkCache,
        folders: ScratchFolders,
        overlay: Overlay | None = None,
    ) -> None:
        self._settings, self._leader, self._cache = settings, leader, cache
        self._folders, self._overlay = folders, overlay
        # By owner and tree. One attempt fetches, and the others then find its chunks in the cache.
        self._fetching = weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock]()
        # By owner, so that one user's array delays no other user.
        self._turns = weakref.WeakValueDictionary[str, asyncio.Semaphore]()
        # When a fetch of an owner's was last given up, and why.
        self._given_up: dict[str, tuple[float, str]] = {}

    def wanted_by(self, assignment: Assignment) -> str:
        return assignment.upload

    def release(self, attempt_id: str) -> None:
        self._folders.release(attempt_id)

    async def run(self, assignment: Assignment, tell: Tell) -> Mapping[str, Any]:
        exec_spec.check_owner(assignment, self._settings)
        _check_working_dir(assignment)
        account, attempt_id = await account_for(assignment), assignment.attempt_id

        def say(detail: str = "") -> None:
            tell(AttemptStatus(detail="fetching its upload" + f": {detail}" * bool(detail)))

        say()
        turn = self._turns.setdefault(assignment.owner, asyncio.Semaphore(_COPIES_AT_ONCE))
        async with self._leader.link(assignment.workload_id, attempt_id, say) as link:
            with _as_failure_of_upload():
                tree = await self._tree(assignment, link)
            async with turn:
                await self._check_room(tree)
                try:
                    async with self._folders.filling(attempt_id, account) as (folder, thread):
                        with _as_failure_of_upload():
                            await self._copy(assignment, tree, link, folder, thread, say)
                        if self._overlay:
                            await self._overlay(assignment, folder, thread, tell)
                except OSError as error:
                    if error.errno == errno.ENOSPC:
                        await self._check_room(tree, has_run_out=True)
                    raise
        return {"scratch_dir": str(folder)}

    @contextlib.asynccontextmanager
    async def _fetch(self, assignment: Assignment, link: AgentLink) -> AsyncIterator[None]:
        """Be the one attempt that fetches this upload. If it gives up, so do those that have waited
        behind it, or each in turn would hold its GPUs for as long again."""
        owner = assignment.owner
        async with self._fetching.setdefault((owner, assignment.upload), asyncio.Lock()):
            given_up_at, cause = self._given_up.get(owner, (-math.inf, ""))
            if given_up_at > link.made_at:
                raise Unavailable(cause)
            try:
                yield
            except Unavailable as error:
                self._given_up[owner] = time.monotonic(), str(error)
                raise

    async def _tree(self, assignment: Assignment, link: AgentLink) -> FileTree:
        key = assignment.owner, bytes.fromhex(assignment.upload)
        async with (
            contextlib.nullcontext() if key in self._cache else self._fetch(assignment, link)
        ):
            if (cached := await asyncio.to_thread(self._cache.get, *key)) is not None:
                return FileTree.FromString(cached)
            tree = await transfer.fetch_tree(link, assignment.upload)
            await asyncio.to_thread(self._cache.put, *key, tree.SerializeToString())
            return tree

    async def _copy(
        self,
        assignment: Assignment,
        tree: FileTree,
        link: AgentLink,
        folder: Path,
        thread: AccountThread,
        say: Callable[[str], None],
    ) -> None:
        owner, chunks, count = assignment.owner, tree.chunks, 0
        done, total, told_at = 0, sum(ref.size for ref in chunks), time.monotonic()

        arrived: list[bytes] = []

        def unpack(batch: list[bytes]) -> None:
            for chunk in batch:
                unpacker.add(chunk)

        async def write(batch: list[bytes]) -> None:
            nonlocal done, told_at
            await thread.run(unpack, batch)
            done += sum(map(len, batch))
            if time.monotonic() > told_at + _TELL_SECONDS:
                told_at = time.monotonic()
                say(f"{format_size(done)} of {format_size(total)}")

        def keep(batch: list[bytes], first: int) -> None:
            for index, chunk in enumerate(batch, first):
                self._cache.put(owner, chunks[index].sha256, chunk)

        async def keep_and_write(batch: list[bytes], first: int) -> None:
            await asyncio.gather(asyncio.to_thread(keep, batch, first), write(batch))

        async def take(chunk: bytes) -> None:
            nonlocal count
            arrived.append(chunk)
            if _is_batch(arrived) or count + len(arrived) > missing[-1]:
                await writes.start(keep_and_write, arrived[:], count)
                count += len(arrived)
                arrived.clear()

        def is_missing(index: int) -> bool:
            return (owner, chunks[index].sha256) not in self._cache

        syscalls.reuse_large_buffers()
        root = await thread.run(RootFolder, folder)
        unpacker = Unpacker(root, is_empty=True, most=(tree.file_bytes, tree.entries))
        try:
            while count < len(chunks):
                if batch := await asyncio.to_thread(self._cached, owner, tree, count):
                    await write(batch)
                    count += len(batch)
                    continue
                async with self._fetch(assignment, link), WriteBehind() as writes:
                    missing = list(itertools.takewhile(is_missing, range(count, len(chunks))))
                    await transfer.receive_chunks(link, tree, take, missing)
            await thread.run(unpacker.finish)
        finally:
            thread.run_later(unpacker.close)
            thread.run_later(root.close)

    def _cached(self, owner: str, tree: FileTree, first: int) -> list[bytes]:
        """A batch of chunks from this one on, as far as the cache has them."""
        batch: list[bytes] = []
        for index in range(first, len(tree.chunks)):
            if _is_batch(batch) or not (chunk := self._cache.get(owner, tree.chunks[index].sha256)):
                break
            batch.append(chunk)
        return batch

    async def _check_room(self, tree: FileTree, has_run_out: bool = False) -> None:
        """Raise OSError if the disk is full whatever the job, and GimError if the copy would make
        it so. Only the first closes the node, or one large upload would close them all in turn."""
        place = exec_spec.scratch_place(self._settings.scratch_dir)
        needed = tree.file_bytes + tree.entries * _BLOCK_BYTES
        room, files = await asyncio.to_thread(_room_in, place)
        if room < needed:  # The cache may be on the same disk.
            await asyncio.to_thread(self._cache.clear_if_beside, place, needed - room)
            room, files = await asyncio.to_thread(_room_in, place)
        if room < 0 or not files:
            raise OSError(errno.ENOSPC, f"the disk of {place} is full")
        if has_run_out or room < needed or files <= tree.entries:
            raise GimError(
                f"its upload ({format_size(needed)} in {tree.entries:,} files) does not fit in "
                f"{place} on this node, which has room for {format_size(room)}; upload less, or "
                "run fewer copies on a node"
            )


def _is_batch(chunks: list[bytes]) -> bool:
    return len(chunks) >= _BATCH_CHUNKS or sum(map(len, chunks)) >= _BATCH_BYTES


def _room_in(place: str) -> tuple[int, float]:
    """How many bytes can be written before the disk counts as full, and how many files."""
    disk = os.statvfs(place)
    spare = min(_FULL_BELOW_BYTES, disk.f_blocks * disk.f_frsize // 100)
    # Some file systems make their inodes as they need them, and count none.
    return disk.f_bavail * disk.f_frsize - spare, disk.f_favail if disk.f_files else float("inf")


def _check_working_dir(assignment: Assignment) -> None:
    inside = PurePosixPath(exec_spec.folder_in_upload(assignment))
    if inside.is_absolute() or ".." in inside.parts:
        raise PermanentFailure("beside an upload, `working_dir` must be a relative path inside it")


@contextlib.contextmanager
def _as_failure_of_upload() -> Iterator[None]:
    try:
        yield
    except NotFound as error:
        raise GimError(f"cannot fetch its upload: {error}; submit it again with --upload") from None
    except InvalidInput as error:
        raise PermanentFailure(f"cannot unpack its upload: {error}") from None
    except GimError as error:
        raise GimError(f"cannot fetch its upload: {error}") from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, *_NODE_FAULTS):
            raise
        raise GimError(f"cannot write its upload on this node: {error.strerror}") from None
