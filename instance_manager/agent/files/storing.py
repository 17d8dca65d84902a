"""Sending an ended attempt's kept files to the file store."""

import asyncio
import contextlib
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Final

from instance_manager import syscalls
from instance_manager.agent.files.account import AccountThread
from instance_manager.agent.files.keep_record import KeepRecord, load_keep_record, save_keep_record
from instance_manager.agent.files.link import LeaderAddress
from instance_manager.agent.files.scratch import ScratchFolders
from instance_manager.agent.node_health import describe
from instance_manager.agent.runtime.state_dir import StateDir
from instance_manager.common.errors import GimError, InvalidInput
from instance_manager.common.trees import transfer
from instance_manager.common.trees.folders import RootFolder, shown
from instance_manager.common.trees.scanning import FileInfo, scan
from instance_manager.common.trees.unpacking import DRAFT_PREFIX
from instance_manager.v1.agent_pb2 import Assignment, CollectStatus
from instance_manager.v1.files_pb2 import Chunk

# Each has a thread, a connection and a few chunks in memory, and an array's members end together.
_AT_ONCE: Final = 8
# Each piece of news costs the server a commit.
_NEWS_SECONDS: Final = 1.0
_WAITING_NEWS_SECONDS: Final = 10.0
# A file may vanish or shrink during one try, as other jobs can share the folder.
_TRIES_AFTER_REFUSAL: Final = 3
_FIRST_PAUSE_SECONDS: Final = 0.25
_LONGEST_PAUSE_SECONDS: Final = 60.0


class _Progress:
    """Tells the server how one attempt's files stand, at a bounded rate."""

    def __init__(
        self, folder: str, tell: Callable[[CollectStatus], None], waiting: "set[_Progress]"
    ) -> None:
        self._folder, self._tell, self._waiting = folder, tell, waiting
        self._due = time.monotonic() + _NEWS_SECONDS
        self._done = self.total = 0

    def advance(self, fraction: float) -> None:
        if (done := int(fraction * self.total)) > self._done and time.monotonic() >= self._due:
            self._done = done
            self.say("")
            for other in self._waiting:
                other._move_up()

    def _move_up(self) -> None:
        """Others' progress counts for one that waits for its turn, or its deadline could pass."""
        if time.monotonic() >= self._due + _WAITING_NEWS_SECONDS:
            self._done += 1
            self.say("waiting for other jobs' files to be stored")

    def say(self, detail: str) -> None:
        self._due = time.monotonic() + _NEWS_SECONDS
        self._tell(
            CollectStatus(
                folder=self._folder, file_bytes=self.total, sent_bytes=self._done, detail=detail
            )
        )


class KeptFilesSender:
    """The agent's `CollectStep`. It keeps trying until it is cancelled, as the deadline is the
    server's to judge."""

    def __init__(self, state_dir: StateDir, leader: LeaderAddress, folders: ScratchFolders) -> None:
        self._state_dir, self._leader, self._folders = state_dir, leader, folders
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._waiting: set[_Progress] = set()

    def release(self, attempt_id: str, is_safe: bool) -> None:
        if is_safe:
            self._folders.discard(attempt_id)
        self._folders.release(attempt_id)

    async def run(
        self, assignment: Assignment, tell: Callable[[CollectStatus], None]
    ) -> CollectStatus:
        record = await asyncio.to_thread(load_keep_record, self._state_dir, assignment.attempt_id)
        if not record:
            return CollectStatus(state=CollectStatus.GONE, detail="its agent has no record of them")
        if record.tree_id:  # The store has lost the commit that named it, or never heard of it.
            return _stored(record.tree_id, record.file_bytes, record.remarks)
        result = await self._keep_trying(assignment, record, tell)
        if result.tree_id:
            record = record._replace(
                borrowed={},
                tree_id=result.tree_id,
                file_bytes=result.file_bytes,
                remarks=result.detail,
            )
            with contextlib.suppress(OSError):
                await asyncio.to_thread(
                    save_keep_record, self._state_dir, assignment.attempt_id, record
                )
        return result

    async def _keep_trying(
        self, assignment: Assignment, record: KeepRecord, tell: Callable[[CollectStatus], None]
    ) -> CollectStatus:
        progress = _Progress(record.folder, tell, self._waiting)
        pause, refusals = _FIRST_PAUSE_SECONDS, 0
        while True:
            self._waiting.add(progress)
            try:
                async with self._turns:
                    self._waiting.remove(progress)
                    return await self._try(assignment, record, progress)
            except InvalidInput as error:
                if (refusals := refusals + 1) == _TRIES_AFTER_REFUSAL:
                    failed = CollectStatus.FAILED
                    return CollectStatus(state=failed, detail=str(error), folder=record.folder)
            except (GimError, OSError) as error:
                progress.say(str(error) if isinstance(error, GimError) else describe(error))
            finally:
                self._waiting.discard(progress)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def _try(
        self, assignment: Assignment, record: KeepRecord, progress: _Progress
    ) -> CollectStatus:
        ids = assignment.workload_id, assignment.attempt_id
        root = None
        try:
            async with (
                self._leader.link(*ids, progress.say, math.inf) as link,
                AccountThread(record.account) as thread,
            ):
                try:
                    root = await thread.run(record.open_folder)
                except FileNotFoundError:
                    detail = f"the job's folder, {record.folder}, is gone"
                    return CollectStatus(state=CollectStatus.GONE, detail=detail)
                except (NotADirectoryError, PermissionError) as error:
                    raise InvalidInput(f"cannot open the job's folder: {error.strerror}") from None
                return await _store(link, root, record, thread.run, progress)
        finally:
            if root:
                root.close()


async def _store(
    link: transfer.FileLink,
    root: RootFolder,
    record: KeepRecord,
    offload: transfer.Offload,
    progress: _Progress,
) -> CollectStatus:
    limits = await transfer.fetch_limits(link)
    limit = transfer.Limit(limits.keep_bytes, limits.keep_entries, "what it keeps", "keep less")
    tops: dict[str, FileInfo | None] = {}
    files = await transfer.list_within(_own_files(root, record, tops), limit, offload)
    result = _stored("", 0, _remarks(tops))
    if any(tops.values()):
        syscalls.reuse_large_buffers()
        # Each byte is read twice, and each reading counts as half of the work.
        progress.total = result.file_bytes = sum(file.size for file in files)
        local = await transfer.hash_files(
            root, files, True, offload, lambda done, of: progress.advance(done / (of or 1) / 2)
        )
        result.tree_id = await transfer.send_tree(
            link, local, offload, lambda done, of: progress.advance((1 + done / (of or 1)) / 2)
        )
    return result


def _stored(tree_id: str, file_bytes: int, remarks: str) -> CollectStatus:
    return CollectStatus(
        state=CollectStatus.STORED, tree_id=tree_id, file_bytes=file_bytes, detail=remarks
    )


def _own_files(
    root: RootFolder, record: KeepRecord, tops: dict[str, FileInfo | None]
) -> Iterator[FileInfo]:
    """What this part must store. `tops` is given the first entry at each kept path, if any."""
    for path in record.paths:
        found = scan(root, b"" if path == "." else path.encode(), _is_draft)
        tops[path] = top = next(found, None)
        for file in itertools.chain([top], found) if top else ():
            before: Sequence[int] = record.borrowed.get(os.fsdecode(file.path), ())
            if list(before) != [file.size, file.modified_ns]:
                yield file


def _is_draft(path: bytes, is_folder: bool) -> bool:
    """Another job in the same folder may be putting its files back, or have been cut short."""
    return path.rpartition(b"/")[2].startswith(DRAFT_PREFIX)


def _remarks(tops: dict[str, FileInfo | None]) -> str:
    missing = [repr(path) for path, top in tops.items() if not top]
    links = [
        shown(t.path) for p, t in tops.items() if t and p != "." and t.kind == Chunk.Entry.LINK
    ]
    remarks = [f"there was nothing at {', '.join(missing)}"] * bool(missing)
    remarks += (f"{link} is a link, and what it leads to is not stored" for link in links)
    return "; ".join(remarks)
