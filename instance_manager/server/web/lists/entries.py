"""What the filter needs of each workload, as plain strings that are quick to search."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Final

from instance_manager.common.gpu_state import gpu_states
from instance_manager.common.nodes import pool_of
from instance_manager.server.queries.titles import title
from instance_manager.server.web.formatting import node_states
from instance_manager.state.follower import Follower
from instance_manager.state.gpus import reserved_gpus
from instance_manager.state.snapshot import Snapshot, claims_on
from instance_manager.state.workload_lifecycle import FINAL_STATES
from instance_manager.v1.node_pb2 import Gpu, Node
from instance_manager.v1.workload_pb2 import GpuClaim, Part, Workload, WorkloadSpec

# Between the words of an entry. No word of a filter holds one.
SEPARATOR: Final = "\n"
# An age is an id's number times this, plus its index in an array.
MEMBERS: Final = 2**32
STATE_NAMES: Final = {number: name.lower() for name, number in Workload.State.items()}
KIND_NAMES: Final = {number: name.lower() for name, number in WorkloadSpec.Kind.items()}
_QUEUED: Final = frozenset({Workload.QUEUED, Workload.HELD})

Reserved = Mapping[str, Mapping[str, str]]


@dataclass(slots=True)
class ListEntry:
    """One workload, as the lists search and sort it. What is searched is case-folded."""

    id: str
    array_id: str
    owner: str
    age: int  # Lower is older.
    is_queued: bool
    has_replicas: bool
    is_flagged_idle: bool
    name: str
    # What else a plain word may be part of.
    text: str
    # Words such as `owner:eve`, each with a separator on both sides.
    tags: str
    models: tuple[str, ...]


def age_of(workload_id: str) -> int:
    number, _, index = workload_id.partition("_")
    return int(number) * MEMBERS + int(index or 0)


def parts_of(workload: Workload) -> list[Part]:
    """Where it runs or, once it has finished, where it ran last."""
    replicas = workload.replicas or (workload.ended if workload.state in FINAL_STATES else ())
    return [part for replica in replicas[:] for part in replica.parts[:]]


def held_gpus(snapshot: Snapshot, parts: list[Part]) -> Iterator[tuple[Node, Gpu, GpuClaim]]:
    for part in parts:
        claims = {claim.uuid: claim for claim in part.claim.gpus[:]}
        if claims and (record := snapshot.nodes.get(part.node)):
            for gpu in record.value.inventory.gpus[:]:
                if claim := claims.get(gpu.uuid):
                    yield record.value, gpu, claim


def entry_of(snapshot: Snapshot, workload: Workload, reserved: Reserved) -> ListEntry:
    """Nodes, pools and models are both those that it asks for and those that it has."""
    spec, state, key = workload.spec, workload.state, workload.id
    nodes, pools, models = {*spec.node_names[:]}, {spec.pool}, {*spec.resources.gpu_models[:]}
    states = {STATE_NAMES[state], KIND_NAMES[spec.kind], "idle" * bool(workload.gpus_idle_since)}
    if parts := parts_of(workload):
        placed = {part.node for part in parts}
        nodes |= placed
        for node, _ in filter(None, map(snapshot.nodes.get, placed)):
            pools.add(pool_of(node.inventory))
            states.update(node_states(node) if state not in FINAL_STATES else ())
        for node, gpu, claim in held_gpus(snapshot, parts):
            models.add(gpu.model)
            if state not in FINAL_STATES:
                is_reserved = gpu.uuid in reserved.get(node.name, ())
                states.update(gpu_states(node, gpu, [claim.memory_bytes], is_reserved))
                states.add("fake" * gpu.fake)
    labels = spec.labels
    tags = [
        f"owner:{workload.owner}",
        f"project:{spec.project}",
        *(f"is:{each}" for each in states),
        *(f"pool:{pool}" for pool in pools),
        *(f"node:{node}" for node in nodes),
        *(f"label:{name}={labels[name]}" for name in labels),
    ]
    return ListEntry(
        key,
        sys.intern(workload.array_id),
        sys.intern(workload.owner),
        age_of(key),
        state in _QUEUED,
        bool(workload.replicas),
        bool(workload.gpus_idle_since),
        title(workload).casefold(),
        _joined([workload.owner, spec.project, *pools, *nodes, *models]),
        _joined(tags),
        tuple(sorted(models)),
    )


def _joined(words: list[str]) -> str:
    """Shared, as a long queue would otherwise hold a copy for each workload."""
    return sys.intern(f"{SEPARATOR}{SEPARATOR.join(words)}{SEPARATOR}".casefold())


class EntryIndex:
    """Keeps an entry for each live workload, reading only those that have changed."""

    def __init__(self) -> None:
        self._follower = Follower()
        # Ids rise with time, so this stays nearly in order of age, and is quick to sort.
        self._entries: dict[str, ListEntry] = {}
        self._reserved: Reserved = {}
        self._changed: set[str] = set()

    def take_changed(self) -> set[str]:
        """The ids whose entries have been replaced or dropped since the last call."""
        changed, self._changed = self._changed, set()
        return changed

    def at(self, snapshot: Snapshot, now: float) -> Mapping[str, ListEntry]:
        """Good until the next call."""
        reserved = reserved_gpus(snapshot, now)
        with self._follower.advance(snapshot) as changes:
            nodes, stale = changes.nodes, changes.workloads
            if reserved != self._reserved:
                nodes.update(reserved, self._reserved)
            stale.update(claim.workload_id for node in nodes for claim in claims_on(snapshot, node))
            for key in sorted(stale, key=age_of):
                if record := snapshot.workloads.get(key):
                    self._entries[key] = entry_of(snapshot, record.value, reserved)
                else:
                    self._entries.pop(key, None)
            self._changed |= stale
            self._reserved = reserved
        return self._entries
