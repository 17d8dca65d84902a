"""The file store's part in `gim check`."""

from collections.abc import Iterator
from typing import Final

from instance_manager.common.errors import GimError
from instance_manager.common.units import format_duration, plural
from instance_manager.controller.cluster import Cluster
from instance_manager.server.files.keys import CHUNKS, chunk_key, tree_key
from instance_manager.server.files.references import ReferenceReader, References
from instance_manager.server.files.store import FileStore
from instance_manager.server.files.sweeper import Sweeper
from instance_manager.server.files.verifying import read_trees
from instance_manager.state.snapshot import Snapshot, owing_workloads
from instance_manager.v1.cluster_service_pb2 import Finding

# The control loop acts on a deadline well within this.
_SLACK_SECONDS: Final = 10
_STORE: Final = "the file store"


def file_findings(
    cluster: Cluster, store: FileStore, reader: ReferenceReader, sweeper: Sweeper
) -> list[Finding]:
    """It blocks. Files are stored before the records that name them, so one look is enough."""
    snapshot = cluster.snapshots.get()
    found = list(overdue(snapshot, cluster.clock.time()))
    references = reader.read(snapshot)
    try:
        found.extend(_missing(store, references))
    except GimError:
        detail = "it cannot be read; the server's log says why"
        found.append(Finding(kind=Finding.UNVERIFIED, subject=_STORE, detail=detail))
    if sweeper.obstacle:
        detail = f"no unused files are being deleted: {sweeper.obstacle}"
        found.append(Finding(kind=Finding.SET_ASIDE, subject=_STORE, detail=detail))
    return found


def overdue(snapshot: Snapshot, now: float) -> Iterator[Finding]:
    for workload, _ in owing_workloads(snapshot).values():
        for owed in workload.owed:
            if now > owed.deadline + _SLACK_SECONDS:
                detail = (
                    f"{owed.node} should have stored the kept files of workload {workload.id} "
                    f"{format_duration(now - owed.deadline)} ago"
                )
                yield Finding(kind=Finding.OVERDUE_FILES, subject=owed.attempt_id, detail=detail)


def _missing(store: FileStore, references: References) -> Iterator[Finding]:
    """Chunks are judged by their sizes. Only a backup reads them all."""
    for owner, named in references.trees.items():
        sizes = {one.key: one.size for one in store.list(f"{CHUNKS}/{owner}")}
        by_key = {tree_key(owner, tree_id): one for tree_id, one in named.items()}
        for key, tree in read_trees(store, list(by_key)):
            if tree is None:
                if references.may_be_pruned(by_key[key]) and store.size(key) is None:
                    continue
                problem = f"{key} is missing or damaged"
            else:
                wanted = {chunk_key(owner, ref.sha256): ref.size for ref in tree.chunks}
                if not (lost := [chunk for chunk in wanted if sizes.get(chunk) != wanted[chunk]]):
                    continue
                problem = f"{key} lacks {plural(len(lost), 'chunk')}, such as {lost[0]}"
            yield Finding(
                kind=Finding.RECORD_WITHOUT_FILES,
                subject=f"workload {by_key[key].workload_id}",
                detail=f"{problem}; copy it into {store.location} from a backup",
            )
