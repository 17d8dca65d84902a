"""The step of the prepare phase that puts a job's kept files back."""

import asyncio
import errno
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

from instance_manager import syscalls
from instance_manager.agent.containers import mounts
from instance_manager.agent.files.account import AccountThread, account_for
from instance_manager.agent.files.keep_record import KeepRecord, save_keep_record
from instance_manager.agent.files.link import LeaderAddress
from instance_manager.agent.files.scratch import ScratchFolders
from instance_manager.agent.files.upload import Tell
from instance_manager.agent.runtime import exec_spec
from instance_manager.agent.runtime.state_dir import SHORTAGES, StateDir
from instance_manager.agent.settings import AgentSettings
from instance_manager.common.errors import GimError, NotFound, PermanentFailure
from instance_manager.common.trees.folders import RootFolder
from instance_manager.common.trees.merging import Winner, merge_trees
from instance_manager.common.trees.transfer import fetch_tree
from instance_manager.common.units import format_size
from instance_manager.v1.agent_pb2 import Assignment, AttemptStatus

# Each detail that is reported costs the server a commit.
_TELL_SECONDS: Final = 2.0


class RestoreStep:
    """Finds the folder of a job that keeps files, writes in what its earlier attempts stored, and
    saves where that is. For a job with an upload, the UploadStep calls `overlay` instead."""

    def __init__(
        self,
        settings: AgentSettings,
        leader: LeaderAddress,
        state_dir: StateDir,
        folders: ScratchFolders,
    ) -> None:
        self._settings, self._leader = settings, leader
        self._state_dir, self._folders = state_dir, folders

    def wanted_by(self, assignment: Assignment) -> str:
        return "kept files" if assignment.keep and not assignment.upload else ""

    def release(self, attempt_id: str) -> None:
        self._folders.release(attempt_id)

    async def run(self, assignment: Assignment, tell: Tell) -> Mapping[str, Any]:
        exec_spec.check_owner(assignment, self._settings)
        account, settings = await account_for(assignment), self._settings
        private = (settings.data_dir, settings.credentials, *settings.private_paths)
        hidden = await asyncio.to_thread(lambda: [os.path.realpath(path) for path in private])
        async with AccountThread(account) as thread:
            if own := await thread.run(_working_folder, assignment, hidden):
                await self._restore(assignment, own, "", thread, tell, is_shared=True)
                return {}
        async with self._folders.filling(assignment.attempt_id, account) as (folder, thread):
            await self._restore(assignment, str(folder), "", thread, tell)
        return {"scratch_dir": str(folder)}

    async def overlay(
        self, assignment: Assignment, copy: Path, thread: AccountThread, tell: Tell
    ) -> None:
        if assignment.keep:
            inside = exec_spec.folder_in_upload(assignment)
            await self._restore(assignment, str(copy), inside, thread, tell)

    async def _restore(
        self,
        assignment: Assignment,
        top: str,
        inside: str,
        thread: AccountThread,
        tell: Tell,
        is_shared: bool = False,
    ) -> None:
        """The job's folder is `inside` `top`."""
        record = KeepRecord(top, assignment.keep[:], await account_for(assignment), {}, inside)
        if not is_shared:
            record = record._replace(folder_owner=(await thread.run(os.lstat, top)).st_uid)
        if sources := [rank for rank, tree_id in enumerate(assignment.kept_trees) if tree_id]:
            try:
                winners = await self._write(assignment, record, thread, tell, is_shared)
            except NotFound as error:
                advice = "`gim submit` starts afresh"
                raise PermanentFailure(f"cannot fetch its kept files: {error}; {advice}") from None
            except GimError as error:
                raise GimError(f"cannot put its kept files back: {error}") from None
            except OSError as error:
                if error.errno in (*SHORTAGES, errno.EAGAIN):
                    raise
                # The folder may be on any disk, so this is no reason to close the node.
                raise GimError(f"cannot put its kept files in {top}: {error.strerror}") from None
            borrowed = {
                os.fsdecode(path): (winner.size, winner.modified_ns)
                for path, winner in winners.items()
                if sources[winner.source] != assignment.rank
            }
            record = record._replace(borrowed=borrowed)
        await asyncio.to_thread(save_keep_record, self._state_dir, assignment.attempt_id, record)

    async def _write(
        self,
        assignment: Assignment,
        record: KeepRecord,
        thread: AccountThread,
        tell: Tell,
        is_shared: bool,
    ) -> dict[bytes, Winner]:
        told_at = time.monotonic()

        def say(detail: str = "") -> None:
            tell(AttemptStatus(detail="putting its kept files back" + f": {detail}" * bool(detail)))

        def progress(done: int, total: int) -> None:
            nonlocal told_at
            if time.monotonic() > told_at + _TELL_SECONDS:
                told_at = time.monotonic()
                say(f"{format_size(done)} of {format_size(total)}")

        say()
        async with self._leader.link(assignment.workload_id, assignment.attempt_id, say) as link:
            trees = [await fetch_tree(link, each) for each in assignment.kept_trees if each]
            root: RootFolder = await thread.run(record.open_folder)
            try:
                winners = await merge_trees(link, trees, root, thread.run, progress, is_shared)
                # Or a power cut could leave them empty, to be stored in place of the good ones.
                await thread.run(lambda: syscalls.syncfs(root.folder(b"")))
            finally:
                thread.run_later(root.close)
        return winners


def _working_folder(assignment: Assignment, hidden: list[str]) -> str:
    """The node's own path of the folder that the job will start in, or "" if it will be given a
    scratch folder. This runs as the job's account."""
    environment = assignment.environment
    wanted = folder = environment.working_dir
    is_usable = bool(wanted)
    if assignment.image and wanted:
        wanted, real = os.path.normpath(wanted), os.path.realpath(wanted)
        binds = ((mount.target or mount.source, mount.source) for mount in assignment.mounts)
        if bind := max((b for b in binds if mounts.is_within(wanted, b[0])), default=None):
            folder = str(Path(bind[1], Path(wanted).relative_to(bind[0])))
            is_usable = environment.working_dir_required or mounts.is_within(
                real, os.path.realpath(bind[1])
            )
        else:
            is_usable = not (mounts.hides_image(wanted, {}) or mounts.hides_image(real, {}))
        is_usable = is_usable and not mounts.is_within(os.path.realpath(folder), *hidden)
    if is_usable and _can_enter(folder):
        return folder
    if environment.working_dir_required:
        raise GimError(
            f"cannot keep files of {wanted!r}, as the job cannot have that folder of this node; to "
            "send a folder along with the job, use --upload DIR"
        )
    return ""


def _can_enter(folder: str) -> bool:
    try:
        os.stat(f"{folder}/.")  # noqa: PTH116
    except OSError:
        return False
    return True
