"""Which trees the store's records name."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Final, NamedTuple

from google.protobuf.message import DecodeError

from gim_storage import Storage
from instance_manager.common.cancellation import check_cancelled
from instance_manager.server.files.access import trees_of
from instance_manager.server.files.keys import Owner, owner_of
from instance_manager.state.history import written_hours
from instance_manager.state.restore_pause import PRUNES
from instance_manager.state.snapshot import Snapshot, owing_workloads, unreadable_records
from instance_manager.state.tables import ARRAYS, FINISHED, WORKLOADS, Record, finished_in
from instance_manager.v1.workload_pb2 import Workload

# Few, as one record may be megabytes.
_READ_AT_ONCE: Final = 50


class Reference(NamedTuple):
    """A workload that names a tree, with the version of its record."""

    owner: Owner
    tree_id: str
    workload_id: str
    is_live: bool
    version: int


class References(NamedTuple):
    """All that the records say of files."""

    # By owner and tree: a live workload that names it, or else the latest to finish.
    trees: Mapping[Owner, Mapping[str, Reference]]
    # By owner: the attempts whose nodes may have stored a tree that they have yet to report.
    debts: Mapping[Owner, frozenset[str]]
    # By owner: the store's version at their latest `gim prune`.
    prunes: Mapping[str, int]
    # The records that cannot be read, and so might name anything.
    unreadable: list[str]

    def may_be_pruned(self, reference: Reference) -> bool:
        return not reference.is_live and reference.version < self.prunes.get(reference.owner, 0)


class ReferenceReader:
    """Reads the references a page at a time. Finished records never change, so it reads an hour's
    again only when some have come or gone. It is safe from any thread."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._hours: dict[tuple[int, int, int], list[Reference]] = {}

    def read(self, snapshot: Snapshot) -> References:
        """The snapshot is older than what is read here, so a workload that finishes meanwhile is
        seen in one of the two."""
        unreadable = [
            f"{t}/{key}" for t, key in unreadable_records(snapshot) if t == WORKLOADS.name
        ]
        live = _named_by(snapshot.workloads.values(), is_live=True)
        trees = defaultdict[Owner, dict[str, Reference]](dict)
        for one in (*_latest(self._finished(snapshot, unreadable)), *live):
            trees[one.owner][one.tree_id] = one
        debts = defaultdict[Owner, frozenset[str]](frozenset)
        for workload, _ in owing_workloads(snapshot).values():
            debts[owner_of(workload)] |= {f"{o.attempt_id}.{o.rank}" for o in workload.owed}
        prunes = {
            key: entry.version for key, entry in self._storage.get_all(PRUNES.name)[0].items()
        }
        return References(dict(trees), dict(debts), prunes, sorted(unreadable))

    def _finished(self, snapshot: Snapshot, unreadable: list[str]) -> Iterator[Reference]:
        # An array's failed members leave the hours' lists before their records go.
        unlisted: set[str] = set()
        for key, entry in self._storage.get_all(ARRAYS.name)[0].items():
            try:
                unlisted.update(ARRAYS.decode(*entry).value.ids)
            except (DecodeError, TypeError):
                unreadable.append(f"{ARRAYS.name}/{key}")
        hours = {}
        for hour, version in written_hours(self._storage).items():
            ids, damaged = self._storage.get_all(finished_in(hour).name)[0], list[str]()
            unlisted.difference_update(ids)
            listing = hour, version, hash(frozenset(ids))
            if (found := self._hours.get(listing)) is None:
                found = _latest(_named_by(self._records(ids, damaged), is_live=False))
            if not damaged:
                hours[listing] = found
            unreadable += damaged
            yield from found
        self._hours = hours
        rest = (key for key in unlisted if key not in snapshot.workloads)
        yield from _named_by(self._records(rest, unreadable), is_live=False)

    def _records(self, ids: Iterable[str], unreadable: list[str]) -> Iterator[Record[Workload]]:
        remaining = iter(ids)
        while page := list(itertools.islice(remaining, _READ_AT_ONCE)):
            check_cancelled()
            for key, entry in self._storage.get(FINISHED.name, page)[0].items():
                try:
                    yield FINISHED.decode(*entry)
                except (DecodeError, TypeError):
                    unreadable.append(f"{FINISHED.name}/{key}")


def _named_by(records: Iterable[Record[Workload]], is_live: bool) -> Iterator[Reference]:
    for workload, version in records:
        if workload.spec.upload or workload.kept or workload.revision:
            for tree_id in trees_of(workload):
                yield Reference(owner_of(workload), tree_id, workload.id, is_live, version)


def _latest(references: Iterable[Reference]) -> list[Reference]:
    in_order = sorted(references, key=lambda one: one.version)
    return list({(one.owner, one.tree_id): one for one in in_order}.values())
