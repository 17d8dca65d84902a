"""Copying the files that a backup's records name, to a folder beside it and back."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from gim_storage import InMemoryStorage, Storage
from gim_storage.backup import restore_backup
from instance_manager.common.errors import GimError, Unavailable, WrongState
from instance_manager.common.paths import full_path
from instance_manager.common.yaml_files.models import validated
from instance_manager.controller.cluster import IDENTITY_KEY
from instance_manager.server.config.files import FilesSection
from instance_manager.server.files.keys import LOGS, chunk_key, tree_key
from instance_manager.server.files.references import Reference, ReferenceReader, References
from instance_manager.server.files.store import FileStore, FileStoreFull, make_folder
from instance_manager.server.files.verifying import read_trees, read_verified
from instance_manager.state.restore_pause import FILE_STORE, LOCATION
from instance_manager.state.snapshot import SnapshotCache
from instance_manager.state.tables import CLUSTER

_SUFFIX: Final = ".files"
_BATCH: Final = 16
# The disk may be SQLite's too.
_MIN_FREE: Final = 64 * 2**20


@dataclass
class Copied:
    """What a copy came to."""

    source: str
    target: str
    trees: int = 0
    new_bytes: int = 0
    log_objects: int = 0
    has_all_logs: bool = True
    # The workloads whose files are missing or damaged in both places.
    incomplete: list[str] = field(default_factory=list)
    # The damaged records, whose files cannot be known.
    unreadable: list[str] = field(default_factory=list)


def check_location(given: str) -> None:
    if "://" in given:
        validated(FilesSection, {"store": given}, "--files")


def has_cluster(storage: Storage) -> bool:
    return bool(storage.get(CLUSTER.name, [IDENTITY_KEY])[0])


def copy_files(backup: Path, given: str, data_dir: Path, is_restore: bool) -> Copied | None:
    """`given` is the file store's location, if the user named one. Returns None for a backup of
    something other than a cluster."""
    with InMemoryStorage() as records:
        restore_backup(backup, records)
        if not (identity := CLUSTER.get(records, IDENTITY_KEY)):
            return None
        cluster_id, recorded = identity.value.id, FILE_STORE.get(records, LOCATION)
        references = ReferenceReader(records).read(SnapshotCache(cluster_id, records).get())
    location = str(full_path(Path(given))) if given and "://" not in given else given
    location = location or (recorded and recorded.value) or FilesSection().location(data_dir)
    folder = Path(f"{backup.absolute()}{_SUFFIX}")
    live, beside = (FileStore(place, cluster_id, _MIN_FREE) for place in (location, folder))
    if is_restore:
        copy = _Copy(beside, live, None)
    else:
        copy = _Copy(live, beside, _latest_copy(folder, cluster_id))
    try:
        copy.trees(references)
    except FileStoreFull:
        raise WrongState(f"the disk of {copy.done.target} is full; make room there") from None
    except Unavailable:
        raise GimError(
            f"the files cannot be copied from {copy.done.source} to {copy.done.target}; check "
            "both, and the bucket's credentials if there is one"
        ) from None
    try:
        copy.logs()
    except GimError:
        copy.done.has_all_logs = False
    return copy.done


def _latest_copy(folder: Path, cluster_id: str) -> Path | None:
    others = [one for one in folder.parent.glob(f"*{_SUFFIX}/{cluster_id}") if one.parent != folder]
    return max(others, key=lambda one: one.stat().st_mtime, default=None)


class _Copy:
    def __init__(self, source: FileStore, target: FileStore, earlier: Path | None) -> None:
        """What the `earlier` backup's folder has is linked from there instead of being copied."""
        self._source, self._target, self._earlier = source, target, earlier
        self.done = Copied(source.location, target.location)
        self._sound: set[str] = set()

    def trees(self, references: References) -> None:
        self.done.unreadable = references.unreadable
        every = [one for named in references.trees.values() for one in named.values()]
        # A running job's checkpoint is the likeliest to be replaced, and then deleted.
        for one in sorted(every, key=lambda one: not one.is_live):
            if self._tree(one):
                self.done.trees += 1
            elif not references.may_be_pruned(one):
                self.done.incomplete.append(one.workload_id)
        for prefix in {key.rpartition("/")[0] for key in self._sound}:
            self._target.sync(prefix)

    def logs(self) -> None:
        """A log's object is never changed, so its key and size are enough to know it by."""
        if not self._source.folders(LOGS):
            return
        sizes = {one.key: one.size for one in self._source.list(LOGS)}
        for keys in _batches(list(sizes)):
            self._link(keys)
            there = zip(keys, self._target.sizes(keys), strict=True)
            new = [key for key, size in there if size != sizes[key]]
            read = dict(zip(new, self._source.get_many(new), strict=True))
            self._put({key: data for key, data in read.items() if data is not None})
            self.done.log_objects += len(keys)

    def _tree(self, reference: Reference) -> bool:
        """The chunks go first, so that a tree is never there without them."""
        key = tree_key(reference.owner, reference.tree_id)
        self._link([key])
        found = (read_trees(store, [key]) for store in (self._target, self._source))
        tree = next((tree for each in found for _, tree in each if tree is not None), None)
        if tree is None:
            return False
        chunks = self._objects([chunk_key(reference.owner, ref.sha256) for ref in tree.chunks])
        return self._objects([key]) and chunks

    def _objects(self, keys: Sequence[str]) -> bool:
        """Returns whether the target now has them all."""
        for some in _batches([key for key in dict.fromkeys(keys) if key not in self._sound]):
            self._link(some)
            lacking = [key for key, data in read_verified(self._target, some) if data is None]
            read = {k: data for k, data in read_verified(self._source, lacking) if data is not None}
            self._put(read)
            self._sound.update(key for key in some if key in read or key not in lacking)
        return self._sound.issuperset(keys)

    def _put(self, objects: dict[str, bytes]) -> None:
        if objects:
            self._target.put_many(objects)
            self.done.new_bytes += sum(map(len, objects.values()))

    def _link(self, keys: Sequence[str]) -> None:
        for key in keys:
            if self._earlier and (self._earlier / key).exists():
                path = Path(self._target.location, key)
                with contextlib.suppress(OSError):  # It is copied instead.
                    make_folder(path.parent)
                    os.link(self._earlier / key, path)


def _batches(keys: list[str]) -> Iterator[list[str]]:
    return (keys[first : first + _BATCH] for first in range(0, len(keys), _BATCH))
