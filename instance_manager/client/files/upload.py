"""Taking snapshots of the folders that submissions name, and storing them."""

import contextlib
import functools
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from instance_manager.client.connection import Connection
from instance_manager.client.files.ignoring import IgnoreRules
from instance_manager.client.files.link import ClientLink, offload_whole
from instance_manager.client.files.progress import ProgressLine
from instance_manager.common.errors import InvalidInput
from instance_manager.common.trees import transfer
from instance_manager.common.trees.folders import RootFolder, shown
from instance_manager.common.trees.scanning import FileInfo, scan
from instance_manager.common.units import MIB, format_file_size, plural
from instance_manager.v1.file_service_pb2 import GetFileLimitsRequest
from instance_manager.v1.files_pb2 import Chunk
from instance_manager.v1.workload_service_pb2 import Submission

log = logging.getLogger(__name__)

_MOST_NAMED: Final = 3
# So much of a folder is read only once, and an edit made meanwhile cannot fail its upload.
_HOLD_BYTES: Final = 128 * MIB


async def store_uploads(
    connection: Connection, submissions: Sequence[Submission], dry_run: bool = False
) -> None:
    """Each submission's `spec.upload` names a folder of this machine. Put the id of its stored
    snapshot there instead. Every folder is checked before any is sent, and a dry run sends none."""
    link, offload = ClientLink(connection), functools.partial(offload_whole, connection.driver)
    await connection.check_capabilities(submissions[0])
    limits = await link.call("GetFileLimits", GetFileLimitsRequest())
    advice = "leave some out in a .gimignore file, or upload a smaller folder"
    limit = transfer.Limit(limits.upload_bytes, limits.upload_entries, "the upload", advice)
    with contextlib.ExitStack() as stack:
        line = stack.enter_context(ProgressLine())
        snapshots: dict[str, transfer.LocalTree] = {}
        for folder in dict.fromkeys(submission.spec.upload for submission in submissions):
            root, rules = await offload(functools.partial(_open, folder))
            stack.callback(root.close)
            files = await transfer.list_within(scan(root, b"", rules.is_ignored), limit, offload)
            users = [each for each in submissions if each.spec.upload == folder]
            await offload(functools.partial(_check, folder, files, rules, users))
            # Without times, a fresh checkout of the same code is the same upload.
            hold = 0 if snapshots or dry_run else _HOLD_BYTES
            reading = line.stage("reading")
            snapshots[folder] = await transfer.hash_files(
                root, files, False, offload, reading, hold
            )
            line.clear()
        for folder, local in snapshots.items():
            if not dry_run:
                await transfer.send_tree(link, local, offload, line.stage("uploading"))
            size = (
                f"{plural(local.tree.entries, 'file')}, {format_file_size(local.tree.file_bytes)}"
            )
            line.finish(f"{'would upload' if dry_run else 'uploaded'} {folder!r}: {size}")
    ids = {folder: local.id for folder, local in snapshots.items()}
    for submission in submissions:
        submission.spec.upload = ids[submission.spec.upload]


def _open(folder: str) -> tuple[RootFolder, IgnoreRules]:
    rules = IgnoreRules(Path(os.path.realpath(folder)))
    try:
        return RootFolder(folder), rules
    except OSError as error:
        raise InvalidInput(f"cannot upload {folder!r}: {error.strerror}; name a folder") from None


def _check(
    folder: str, files: Sequence[FileInfo], rules: IgnoreRules, users: Sequence[Submission]
) -> None:
    """Refuse a working folder that the snapshot lacks, and warn of what may surprise."""
    for inside in {each.environment.working_dir for each in users} - {""}:
        wanted = os.fsencode(inside), Chunk.Entry.FOLDER
        if not any((file.path, file.kind) == wanted for file in files):
            raise InvalidInput(
                f"the upload has no folder {inside!r} to start in; check `working_dir`, and that "
                "no ignore file leaves it out"
            )
    if not files:
        log.warning("the upload of %r is empty; check the folder and its ignore files", folder)
    top = os.fsencode(os.path.realpath(folder))
    if leaving := [f.path for f in files if f.kind == Chunk.Entry.LINK and _leaves(top, f.path)]:
        log.warning(
            "links are uploaded as links, and these lead outside the job's copy: %s", _some(leaving)
        )
    if tracked := rules.tracked_but_left_out():
        log.warning(
            "git tracks %s, which .gitignore leaves out; in .gimignore, write !PATH to upload "
            "one, or PATH to end this warning",
            _some(tracked),
        )


def _some(paths: Sequence[bytes]) -> str:
    rest = len(paths) - _MOST_NAMED
    return ", ".join(map(shown, paths[:_MOST_NAMED])) + f" and {rest:,} more" * (rest > 0)


def _leaves(top: bytes, link: bytes) -> bool:
    """An absolute target leads out of a copy, even if it is inside the original."""
    with contextlib.suppress(OSError):
        target = os.readlink(path := top + b"/" + link)  # noqa: PTH115
        written = os.path.normpath(os.path.join(os.path.dirname(link), target))  # noqa: PTH118, PTH120
        is_inside = os.path.commonpath([top, os.path.realpath(path)]) == top
        return written.partition(b"/")[0] in (b"", b"..") or not is_inside
    return False
