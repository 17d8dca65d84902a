"""Immutable views of the live records, kept current from the change feed."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, Final, NamedTuple

from google.protobuf.message import DecodeError
from rpds import HashTrieMap, HashTrieSet

from gim_storage import Storage, TooFarBehind
from instance_manager.state.change_feed import edits_since
from instance_manager.state.claims import ClaimEntry, update_claims
from instance_manager.state.kept.index import Owed, update_owed
from instance_manager.state.tables import (
    CHARGES,
    GATEWAYS,
    GUARDS,
    MIX_KEY,
    NODES,
    REQUEST_MIX,
    RESERVATIONS,
    SCALING,
    SCALING_KEY,
    SERVICE_NAMES,
    TOKENS,
    USAGE,
    WORKLOADS,
    InstanceTable,
    Record,
    Table,
)
from instance_manager.v1.cluster_pb2 import Token
from instance_manager.v1.gateway_service_pb2 import Gateway
from instance_manager.v1.instance_pb2 import Instance
from instance_manager.v1.ledger_pb2 import Charge, UsageAccount
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.pool_pb2 import Scaling
from instance_manager.v1.queue_pb2 import Reservation
from instance_manager.v1.request_mix_pb2 import RequestMix
from instance_manager.v1.workload_pb2 import Workload, WorkloadSpec

log = logging.getLogger(__name__)

# A consumer that skips more refreshes than this has every record compared.
_REMEMBERED_REFRESHES: Final = 256

_INTERNAL: Final[tuple[Table[Any], ...]] = (
    CHARGES,
    GATEWAYS,
    GUARDS,
    REQUEST_MIX,
    RESERVATIONS,
    SCALING,
    SERVICE_NAMES,
    TOKENS,
    USAGE,
)

# By table and key: the stored value (None if deleted) and its version.
_Edits = Mapping[str, Mapping[str, tuple[bytes | str | None, int]]]


class Changes(NamedTuple):
    """The keys that differ between two snapshots."""

    workloads: set[str]
    nodes: set[str]
    instances: set[str]
    # The nodes whose guard, any of whose replicas, or whose owed files changed.
    claimed: set[str]
    # Those of `workloads` that are special in either snapshot.
    special: set[str]


def _is_special(workload: Workload) -> bool:
    """Whether it is anything but a plain job. Few records are, and many caches need no others."""
    spec, is_marked = workload.spec, workload.awaits_dependencies or workload.gpus_idle_announced
    return is_marked or spec.kind != WorkloadSpec.JOB or bool(spec.keep)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The live records at one version. Its messages are shared: copy one before changing it."""

    cluster_id: str
    version: int = 0
    instances: Mapping[str, Record[Instance]] = field(default_factory=HashTrieMap)
    nodes: Mapping[str, Record[Node]] = field(default_factory=HashTrieMap)
    workloads: Mapping[str, Record[Workload]] = field(default_factory=HashTrieMap)
    # By name: the tables of _INTERNAL.
    _internal: Mapping[str, Mapping[str, Record[Any]]] = field(
        default_factory=lambda: {table.name: HashTrieMap() for table in _INTERNAL}, repr=False
    )
    _claims: HashTrieMap[str, tuple[ClaimEntry, ...]] = field(
        default_factory=HashTrieMap, repr=False
    )
    _unreadable: frozenset[tuple[str, str]] = frozenset()
    # Snapshots share a lineage if one was made from the other by following the feed.
    _lineage: object = field(default_factory=object, repr=False)
    _loaded_at: int = 0
    # The refreshes that changed anything after the horizon, each with the version that it reached.
    _horizon: int = 0
    _refreshes: tuple[tuple[int, Changes], ...] = field(default=(), repr=False)
    _owed: HashTrieMap[str, frozenset[Owed]] = field(default_factory=HashTrieMap, repr=False)
    # The ids of the special workloads.
    _special: HashTrieSet[str] = field(default_factory=HashTrieSet, repr=False)

    @cached_property
    def _frozen_nodes(self) -> frozenset[str]:
        ids = {key for table, key in self._unreadable if table == WORKLOADS.name}
        guards = self._internal[GUARDS.name].items() if ids else ()
        return frozenset(node for node, guard in guards if ids.intersection(guard.value.split()))


# What follows is for gim's own packages, and so is not offered as methods of the public class.


def claims_on(snapshot: Snapshot, node: str) -> tuple[ClaimEntry, ...]:
    return snapshot._claims.get(node, ())


def owed_by(snapshot: Snapshot, node: str) -> frozenset[Owed]:
    """The ended attempts whose kept files the node has yet to store."""
    return snapshot._owed.get(node, frozenset())


def owing_workloads(snapshot: Snapshot) -> dict[str, Record[Workload]]:
    ids = {each.workload_id for owed in snapshot._owed.values() for each in owed}
    return {key: snapshot.workloads[key] for key in sorted(ids)}


def guard_of(snapshot: Snapshot, node: str) -> Record[str] | None:
    return snapshot._internal[GUARDS.name].get(node)


def tokens_of(snapshot: Snapshot) -> Mapping[str, Record[Token]]:
    """By the hash of the secret. It is the same object for as long as no token changes."""
    return snapshot._internal[TOKENS.name]


def service_names_of(snapshot: Snapshot) -> Mapping[str, Record[str]]:
    """The live services' ids by name. It is the same object until a service begins or ends."""
    return snapshot._internal[SERVICE_NAMES.name]


def gateways_of(snapshot: Snapshot) -> Mapping[str, Record[Gateway]]:
    """The gateways that have joined, and have not left or been dropped."""
    return snapshot._internal[GATEWAYS.name]


def loaded_at(snapshot: Snapshot) -> int:
    """The version at which its cache last read the whole store. Commits from before then may have
    been lost in a restore or a failover."""
    return snapshot._loaded_at


def request_mix_of(snapshot: Snapshot) -> RequestMix | None:
    record = snapshot._internal[REQUEST_MIX.name].get(MIX_KEY)
    return record.value if record else None


def scaling_of(snapshot: Snapshot) -> Record[Scaling] | None:
    return snapshot._internal[SCALING.name].get(SCALING_KEY)


def reservations_of(snapshot: Snapshot) -> Mapping[str, Record[Reservation]]:
    return snapshot._internal[RESERVATIONS.name]


def usage_records(snapshot: Snapshot) -> Mapping[str, Record[UsageAccount]]:
    return snapshot._internal[USAGE.name]


def charges_of(snapshot: Snapshot) -> Mapping[str, Record[Charge]]:
    return snapshot._internal[CHARGES.name]


def is_unreadable(snapshot: Snapshot, table: Table[Any], key: str) -> bool:
    return (table.name, key) in snapshot._unreadable


def unreadable_records(snapshot: Snapshot) -> frozenset[tuple[str, str]]:
    """The table and key of each live record that cannot be decoded."""
    return snapshot._unreadable


def is_frozen(snapshot: Snapshot, node: str) -> bool:
    """Whether a workload that cannot be read may hold claims there. Such a node is left as is."""
    return node in snapshot._frozen_nodes


def follows(older: Snapshot | None, newer: Snapshot) -> bool:
    """Whether the feed led from one to the other, with no fresh load between."""
    return older is not None and older._lineage is newer._lineage


def no_changes() -> Changes:
    return Changes(set(), set(), set(), set(), set())


def changes_between(older: Snapshot | None, newer: Snapshot) -> Changes | None:
    """None if that is not known. Caches use a `Follower`, which also deals with that case."""
    if older is None or not follows(older, newer) or older.version > newer.version:
        return None
    if older._unreadable != newer._unreadable:
        return None
    if older.version < newer._horizon:
        return _compared(older, newer)
    total = no_changes()
    for reached, changes in reversed(newer._refreshes):
        if reached <= older.version:
            break
        for keys, more in zip(total, changes, strict=True):
            keys |= more
    return total


def _compared(older: Snapshot, newer: Snapshot) -> Changes:
    """Within a lineage, a record that has not changed is the very same object."""

    def differing(old: Mapping[str, object], new: Mapping[str, object]) -> set[str]:
        before = dict(old.items())
        return {key for key, now in new.items() if before.pop(key, None) is not now}.union(before)

    return Changes(
        workloads := differing(older.workloads, newer.workloads),
        differing(older.nodes, newer.nodes),
        differing(older.instances, newer.instances),
        differing(older._claims, newer._claims)
        | differing(older._owed, newer._owed)
        | differing(older._internal[GUARDS.name], newer._internal[GUARDS.name]),
        workloads.intersection([*older._special, *newer._special]),
    )


def _advance(old: Snapshot, instances: InstanceTable, edits: _Edits, version: int) -> Snapshot:
    unreadable = set(old._unreadable)

    def decoded(table: Table[Any]) -> dict[str, Record[Any]]:
        records = {}
        for key, (stored, entry_version) in edits.get(table.name, {}).items():
            if unreadable:
                unreadable.discard((table.name, key))
            try:
                if stored is not None:
                    records[key] = table.decode(stored, entry_version)
            except (DecodeError, TypeError):
                log.error("record %r of table %s cannot be read; leaving it be", key, table.name)
                unreadable.add((table.name, key))
        return records

    def edited(table: Table[Any], records: Any, new: Mapping[str, object] | None = None) -> Any:
        if table.name not in edits:
            return records
        new = decoded(table) if new is None else new
        for key in edits[table.name].keys() - new.keys():
            records = records.discard(key)
        return records.update(new) if new else records

    new_workloads = decoded(WORKLOADS)
    workloads = edited(WORKLOADS, old.workloads, new_workloads)
    keys = edits.get(WORKLOADS.name, ())
    was_special = {key for key in keys if key in old._special} if old._special else set()
    is_special = {key for key, record in new_workloads.items() if _is_special(record.value)}
    special = reduce(HashTrieSet.remove, was_special - is_special, old._special).update(is_special)

    def pairs(ids: Iterable[str]) -> list[tuple[Record[Workload] | None, Record[Workload] | None]]:
        return [(old.workloads.get(key), new_workloads.get(key)) for key in ids]

    claims, touched = update_claims(old._claims, pairs(keys))
    owed, owing = update_owed(old._owed, pairs(was_special | is_special))
    changes = Changes(
        set(keys),
        set(edits.get(NODES.name, ())),
        set(edits.get(instances.name, ())),
        touched.union(owing, edits.get(GUARDS.name, ())),
        was_special | is_special,
    )
    loaded, horizon, refreshes = old._loaded_at, old._horizon, old._refreshes
    if old.version < 0:
        # The first load lists every key, and nobody holds the empty snapshot before it.
        loaded = horizon = version
    elif any(changes):
        refreshes = (*refreshes, (version, changes))
        if len(refreshes) > _REMEMBERED_REFRESHES:
            horizon, refreshes = refreshes[0][0], refreshes[1:]
    return Snapshot(
        old.cluster_id,
        version,
        edited(instances, old.instances),
        edited(NODES, old.nodes),
        workloads,
        {
            **old._internal,
            **{t.name: edited(t, old._internal[t.name]) for t in _INTERNAL if t.name in edits},
        },
        claims,
        frozenset(unreadable),
        old._lineage,
        loaded,
        horizon,
        refreshes,
        owed,
        special,
    )


class SnapshotCache:
    """Hands out snapshots of one cluster. After the first, each costs only what has changed.

    Safe to share between threads.
    """

    def __init__(self, cluster_id: str, storage: Storage) -> None:
        self._cluster_id = cluster_id
        self._storage = storage
        self._instances = InstanceTable(cluster_id)
        tables: tuple[Table[Any], ...] = (self._instances, NODES, WORKLOADS, *_INTERNAL)
        self._tables = frozenset(table.name for table in tables)
        self._latest: Snapshot | None = None
        self._lock = threading.Lock()

    def get(self) -> Snapshot:
        """A snapshot that includes every commit acknowledged before the call."""
        with self._lock:
            try:
                self._latest = self._follow(self._latest) if self._latest else self._load()
            except TooFarBehind:
                self._latest = self._load()
            return self._latest

    def recent(self) -> Snapshot:
        """One that is no older than the last from `get`. It waits for neither the store nor another
        thread, so it suits a caller that has just had a fresh one."""
        return self._latest or self.get()

    def wait(self, version: int, timeout: float) -> Snapshot:
        """Like `get`, once the store has moved past the version or the seconds have passed."""
        with contextlib.suppress(TooFarBehind):
            self._storage.changes(version, tables=(), timeout=timeout)
        return self.get()

    def _load(self) -> Snapshot:
        tables, version = self._storage.read(dict.fromkeys(self._tables))
        return _advance(Snapshot(self._cluster_id, -1), self._instances, tables, version)

    def _follow(self, old: Snapshot) -> Snapshot:
        edits, reached = edits_since(self._storage, old.version, self._tables)
        return old if reached == old.version else _advance(old, self._instances, edits, reached)
