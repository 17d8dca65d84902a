"""What the agent saves before a job with kept paths starts, to store them afterwards."""

import contextlib
import errno
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Final, NamedTuple

from instance_manager.agent.files.account import Account
from instance_manager.agent.runtime import supervisor_protocol
from instance_manager.agent.runtime.state_dir import StateDir
from instance_manager.common.trees.folders import RootFolder

_STEP: Final = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC


class KeepRecord(NamedTuple):
    """Says where an attempt's kept files are. The field names are stored on disk."""

    folder: str
    paths: Sequence[str]
    account: Account
    # The size and time of each file that was put back from another part's tree. While it is
    # unchanged, only that part stores it. Otherwise a file that one part has deleted would come
    # back from the others for ever.
    borrowed: Mapping[str, Sequence[int]]
    # The subfolder of an upload's copy that the job starts in, and that the paths are relative to.
    inside: str = ""
    # The result, once they are stored. The folder may be deleted after that.
    tree_id: str = ""
    file_bytes: int = 0
    remarks: str = ""
    # Who owned the folder, if gim made it. Anyone can see its name, and once a reboot has emptied
    # the temporary directory, anyone can put files of their own there to be taken for the job's.
    folder_owner: int | None = None

    def open_folder(self) -> RootFolder:
        """Call it as the account. The job may have made `inside` a link, which is not followed."""
        if self.folder_owner not in (None, os.lstat(self.folder).st_uid):
            raise FileNotFoundError(errno.ENOENT, "the folder is now another account's")
        with contextlib.closing(_open_by_real_path(self.folder)) as top:
            return RootFolder(".", top.folder(os.fsencode("/".join(Path(self.inside).parts))))


def save_keep_record(state_dir: StateDir, attempt_id: str, record: KeepRecord) -> None:
    path = _path(state_dir, attempt_id)
    for folder in (path.parent.parent, path.parent):
        folder.mkdir(0o700, exist_ok=True)
    supervisor_protocol.save(path, record)


def load_keep_record(state_dir: StateDir, attempt_id: str) -> KeepRecord | None:
    return supervisor_protocol.load(_path(state_dir, attempt_id), KeepRecord)


def has_keep_record(state_dir: StateDir, attempt_id: str) -> bool:
    return os.path.lexists(_path(state_dir, attempt_id))


def _open_by_real_path(folder: str) -> RootFolder:
    """A thread with a job's account may still use the agent's /proc/self. The links there lead to
    folders that are open for other jobs, past every permission on the way. So the kernel is given
    no link to follow."""
    real = Path(os.path.realpath(folder, strict=True))
    if real.is_relative_to("/proc"):
        raise PermissionError(errno.EACCES, "it is in /proc")
    with contextlib.ExitStack() as opened:
        current = None
        for name in real.parts:
            opened.callback(os.close, current := os.open(name, _STEP, dir_fd=current))
        return RootFolder(".", current)


def _path(state_dir: StateDir, attempt_id: str) -> Path:
    return state_dir.folder(attempt_id).path / "keep.json"
