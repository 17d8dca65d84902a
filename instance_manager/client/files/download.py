"""Writing the kept files of a job, or of an array's members, into a folder."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final, NamedTuple

from instance_manager.client.connection import Connection
from instance_manager.client.files.link import ClientLink, offload_whole
from instance_manager.client.files.progress import ProgressLine
from instance_manager.common.errors import GimError, InvalidInput, NotFound
from instance_manager.common.trees.folders import RootFolder
from instance_manager.common.trees.merging import merge_trees, stored_size
from instance_manager.common.trees.transfer import fetch_tree
from instance_manager.v1.workload_pb2 import Workload

log = logging.getLogger(__name__)

_MOST_WARNINGS: Final = 10


class _Source(NamedTuple):
    """The trees of one replica's parts, and the subfolder that they go to."""

    workload_id: str
    subfolder: Path
    tree_ids: list[str]


async def download(
    connection: Connection,
    whole: Workload,
    members: Sequence[Workload],
    folder: str | os.PathLike[str],
    progress: ProgressLine,
) -> list[Path]:
    if not os.fspath(folder):
        raise InvalidInput("the folder's name is empty; write . for the current one")
    if not whole.spec.keep:
        raise NotFound(f"workload {whole.id} keeps no files, as it was submitted without --keep")
    if not (sources := [each for member in members for each in _sources(whole, member)]):
        raise NotFound(_why_nothing(members[0]) + "; nor has any other member" * (len(members) > 1))
    links = [ClientLink(connection, source.workload_id) for source in sources]
    trees = [
        [await fetch_tree(link, tree_id) for tree_id in source.tree_ids]
        for link, source in zip(links, sources, strict=True)
    ]
    before, total = 0, sum(stored_size(tree) for own in trees for tree in own)

    show = progress.stage("downloading")

    def tell(done: int, _: int) -> None:
        show(before + done, total)

    offload = functools.partial(offload_whole, connection.driver)
    for link, source, own in zip(links, sources, trees, strict=True):
        try:
            root = await offload(functools.partial(_open, Path(folder), source.subfolder))
            with contextlib.closing(root):
                await merge_trees(link, own, root, offload, tell)
        except OSError as error:
            place = Path(folder, source.subfolder)
            raise GimError(f"cannot write to {place}: {error.strerror}") from None
        before += sum(map(stored_size, own))
    progress.clear()
    warnings = list(dict.fromkeys(text for member in members for text in _warnings(member)))
    for warning in warnings[:_MOST_WARNINGS]:
        log.warning("%s", warning)
    if warnings[_MOST_WARNINGS:]:
        log.warning("and %d more like these", len(warnings) - _MOST_WARNINGS)
    return [Path(folder, source.subfolder) for source in sources]


def _sources(whole: Workload, member: Workload) -> list[_Source]:
    by_index: dict[int, list[str]] = {}
    for kept in sorted(member.kept, key=lambda kept: (kept.index, kept.rank)):
        if kept.tree_id:
            by_index.setdefault(kept.index, []).append(kept.tree_id)
    top = Path(member.id if whole.members else "")
    return [
        _Source(member.id, top / f"replica-{index}" if member.spec.replicas > 1 else top, trees)
        for index, trees in by_index.items()
    ]


def _open(folder: Path, subfolder: Path) -> RootFolder:
    """An earlier download may have left a link in the subfolder's place, which is not followed."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(RootFolder(folder)) as top:
        return RootFolder(".", top.folder(os.fsencode("/".join(subfolder.parts)), create=True))


def _why_nothing(job: Workload) -> str:
    if job.owed:
        return f"job {job.id} has stored no files yet; they are still on {job.owed[0].node}"
    if not job.finished_at:
        return f"job {job.id} has stored no files yet; they are stored when an attempt ends"
    cause = next((kept.detail for kept in job.kept), "no attempt ran to an end on a node")
    return f"job {job.id} has finished and stored no files: {cause}"


def _warnings(job: Workload) -> Iterator[str]:
    if not any(kept.tree_id for kept in job.kept):
        yield _why_nothing(job)
    elif job.owed or not job.finished_at:
        yield f"job {job.id} may yet store newer files"
    else:
        # Usually one part of a replica writes the files, and the others have nothing.
        has_own = {kept.index for kept in job.kept if kept.tree_id and not kept.detail}
        for kept in job.kept:
            is_usual = kept.index in has_own and kept.detail.startswith("there was nothing")
            if kept.detail and not is_usual:
                yield f"job {job.id}: {kept.detail}"
