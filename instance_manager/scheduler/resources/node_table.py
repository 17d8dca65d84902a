"""What each node has free, as records and as arrays, kept in step with snapshots."""

import itertools
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Set
from typing import Final

import numpy as np
from numpy.typing import NDArray

from instance_manager.common.amounts import CPU, MEMORY, ResourceKind
from instance_manager.scheduler.resources.gpu_names import GpuKind
from instance_manager.scheduler.resources.named_arrays import NamedArrays
from instance_manager.scheduler.resources.node import (
    FreeResources,
    NodeInfo,
    free_after,
    node_info_of,
)
from instance_manager.scheduler.resources.request import Constraints
from instance_manager.state.claims import ClaimEntry
from instance_manager.state.snapshot import (
    Snapshot,
    claims_on,
    is_frozen,
    request_mix_of,
)
from instance_manager.state.tables import Record
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.request_mix_pb2 import RequestMix
from instance_manager.v1.workload_pb2 import Workload

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Floats = NDArray[np.float64]

NO_GPU: Final = -1
_MAX_MASKS: Final = 1_000
_MAX_CLASSES: Final = 10_000
_MAX_FREED: Final = 64
_GPUS: Final = operator.attrgetter("uuids", "models", "sizes", "unified", "sliced")


class Arrays:
    """The node table as NumPy arrays, so that filters and scorers can test all nodes at once.

    There is one column for each node, in order of name. GPU arrays have one row for each slot.
    """

    def __init__(self, nodes: int, slots: int) -> None:
        self.is_open: Bools = np.zeros(nodes, bool)
        self.admins_only: Bools = np.zeros(nodes, bool)
        self.mixed_models: Bools = np.zeros(nodes, bool)
        self.cpu_milli: Ints = np.zeros(nodes, np.int64)  # claimed or not
        # How much of each kind is free.
        self.free: defaultdict[ResourceKind, Ints] = defaultdict(lambda: np.zeros(nodes, np.int64))
        self.uses: Ints = np.zeros(nodes, np.int64)
        self.occupancy: Ints = np.zeros(nodes, np.int64)
        # Nodes with the same number have the same GPUs and room. The reverse need not hold.
        self.equivalence_class: Ints = np.zeros(nodes, np.int64)
        # When the node or its room last changed, as a rising number. Only if `names_holders`.
        self.changed_at: Ints = np.zeros(nodes, np.int64)
        self.gpu_kind: Ints = np.full((slots, nodes), NO_GPU, np.int64)
        self.gpu_size: Ints = np.zeros((slots, nodes), np.int64)
        self.gpu_unified: Bools = np.zeros((slots, nodes), bool)
        self.gpu_sliced: Bools = np.zeros((slots, nodes), bool)
        self.gpu_free: Ints = np.zeros((slots, nodes), np.int64)
        self.gpu_idle: Bools = np.zeros((slots, nodes), bool)
        self.gpu_claims: Ints = np.zeros((slots, nodes), np.int64)
        self.kinds: dict[GpuKind, int] = {}  # each one's code in `gpu_kind`, counting up
        self._codes: dict[Hashable, Ints] = {}  # of each set of GPUs that a node has had

    def set_node(self, column: int, info: NodeInfo) -> None:
        """Fill in a column that is still blank."""
        count = len(info.uuids)
        self.is_open[column] = info.is_open
        self.admins_only[column] = info.node.inventory.admins_only
        self.mixed_models[column] = len(set(info.models)) > 1
        self.cpu_milli[column] = info.empty.amounts.cpu_milli
        self.gpu_kind[:count, column] = self._codes_of(info)
        self.gpu_size[:count, column] = info.sizes
        if True in info.unified or True in info.sliced:
            self.gpu_unified[:count, column] = info.unified
            self.gpu_sliced[:count, column] = info.sliced

    def _codes_of(self, info: NodeInfo) -> Ints:
        if (codes := self._codes.get(layout := (info.models, info.sizes, info.sliced))) is None:
            own = [self.kinds.setdefault(kind, len(self.kinds)) for kind in map(GpuKind, *layout)]
            codes = self._codes[layout] = np.array(own, np.int64)
        return codes

    def set_free(self, column: int, free: FreeResources) -> None:
        count = len(free.gpu_free)
        self.free[CPU][column], self.free[MEMORY][column], _ = free.amounts
        self.uses[column], self.occupancy[column] = free.uses, free.occupancy
        self.gpu_free[:count, column] = free.gpu_free
        self.gpu_idle[:count, column] = free.gpu_idle
        self.gpu_claims[:count, column] = free.gpu_claims

    def kinds_in(self, where: Bools) -> list[GpuKind]:
        """The kinds of GPU on some nodes, or in some slots of them."""
        codes = np.where(where, self.gpu_kind, NO_GPU).ravel()
        return list(itertools.compress(self.kinds, np.bincount(codes + 1)[1:]))

    def rearranged(self, nodes: int, slots: int, moves: list[tuple[int, int]]) -> "Arrays":
        """Arrays of another size that keep some columns, each moved from one place to another."""
        new = Arrays(nodes, slots)
        new.kinds, new._codes = self.kinds, self._codes
        sources, targets = np.array(moves, np.int64).reshape(-1, 2).T
        rows = min(slots, len(self.gpu_size))
        for kind, amounts in self.free.items():
            new.free[kind][targets] = amounts[sources]
        for name, old in vars(self).items():
            if isinstance(old, np.ndarray) and old.ndim == 1:
                getattr(new, name)[targets] = old[sources]
            elif isinstance(old, np.ndarray):
                getattr(new, name)[:rows, targets] = old[:rows, sources]
        return new


class NodeTable:
    """Every node and what it has free. A node's **column** is its position in the table.

    A cycle subtracts its own placements here as it goes. The next `sync` replaces those with what
    was really committed.
    """

    def __init__(
        self,
        counts: Callable[[ClaimEntry], bool] | None = None,
        fast_paths: bool = True,
        source: "NodeTable | None" = None,
    ) -> None:
        """With `counts`, the claims that it rejects are left out.

        With `source`, node records are not unpacked again but taken from that table, which must be
        synced with each snapshot first.
        """
        self._counts, self.fast_paths = counts, fast_paths
        self.source = source
        # Whether to keep track of who is on each node, which only users' scorers and filters ask.
        # Set it before the first `sync`.
        self.names_holders: bool = bool(source and source.names_holders)
        self.workloads: Mapping[str, Record[Workload]] = {}
        # How many candidates users' scorers and filters have been shown.
        self.shown = 0
        # By request: the latest `changed_at` when users' filters refused it every node with room.
        self.refused_as_of: dict[Hashable, int] = {}
        self.names: list[str] = []
        self.columns: dict[str, int] = {}
        self.infos: list[NodeInfo] = []
        self.free: list[FreeResources] = []
        self.named = NamedArrays(self.free)
        # Counts the times that a node came or went, or its GPUs changed. Columns may then move.
        self.generation = 0
        # Counts all changes to node records, such as a cordon or a new label.
        self.record_changes = 0
        # Counts the times that something was freed. Until it changes, what did not fit will not.
        self.freed_count = 0
        # The columns behind the latest rises of that count, except those due to nodes' records.
        self.freed: deque[int] = deque(maxlen=_MAX_FREED)
        self.mix: RequestMix | None = None
        # The columns whose free resources have changed since `pack` last emptied this set.
        self.moved: set[int] = set()
        self.has_slices = False
        # The rest of the fleet, such as the machines that pools could launch. Nothing is placed
        # there, but a model of which it has a whole card is never given a slice.
        self.elsewhere: NodeTable | None = None
        # What `with_slices` has worked out since a node's record last changed.
        self.slices_allowed: dict[Constraints, Constraints] = {}
        self._arrays = Arrays(0, 1)
        self._unwritten: set[int] = set()
        self._assumed_nodes: set[str] = set()
        self._class_numbers: dict[Hashable, int] = {}
        self._numbers = itertools.count()
        self._masks: dict[Hashable, tuple[Bools, Callable[[NodeInfo], object]]] = {}

    @property
    def arrays(self) -> Arrays:
        for column in self._unwritten:
            info, free = self.infos[column], self.free[column]
            self._arrays.set_free(column, free)
            traits = info.models, info.sizes, info.unified, info.sliced, free
            if len(self._class_numbers) >= _MAX_CLASSES:
                self._class_numbers.clear()
            self._arrays.equivalence_class[column] = self._class_numbers.setdefault(
                traits, next(self._numbers)
            )
        if self.names_holders and self._unwritten:
            self._arrays.changed_at[list(self._unwritten)] = next(self._numbers)
        self._unwritten.clear()
        return self._arrays

    def set_free(self, column: int, free: FreeResources) -> None:
        if self.named.by_name:
            self.named.change(column, self.free[column].amounts.named, free.amounts.named)
        self.free[column] = free
        self._unwritten.add(column)
        self.moved.add(column)
        self._assumed_nodes.add(self.names[column])

    def nodes_where(self, key: Hashable, test: Callable[[NodeInfo], object]) -> Bools:
        """Which nodes pass a test of their records. `key` names the test, for the cache."""
        if key not in self._masks:
            if len(self._masks) >= _MAX_MASKS:
                self._masks.clear()
            self._masks[key] = np.array([bool(test(info)) for info in self.infos], bool), test
        return self._masks[key][0]

    def sync(
        self,
        snapshot: Snapshot,
        edited: Set[str],
        claimed: Set[str] = frozenset(),
        workloads: Iterable[str] = (),
    ) -> None:
        """`edited` names the nodes whose records changed, `claimed` those whose claims did, and
        `workloads` the workloads that changed."""
        if self.refused_as_of and any(self._looks_different(snapshot, key) for key in workloads):
            self.refused_as_of.clear()
        self.mix, self.workloads = request_mix_of(snapshot), snapshot.workloads
        if edited:
            self._load_nodes(snapshot, edited)
        for name in self._assumed_nodes.union(edited, claimed):
            if (column := self.columns.get(name)) is not None:
                info, claims = self.infos[column], claims_on(snapshot, name)
                counted = filter(self._counts, claims) if self._counts else claims
                free = free_after(info, counted) if claims else info.empty
                if free != self.free[column]:
                    if _has_gained(self.free[column], free):
                        self.freed_count += 1
                        self.freed.append(column)
                    self.set_free(column, free)
        self._assumed_nodes.clear()

    def set_elsewhere(self, nodes: Iterable[Node]) -> None:
        """Call this after `sync`. It reads `nodes` only if the table has a slice."""
        new = sorted(nodes, key=lambda node: node.name) if self.has_slices else []
        if new != ([info.node for info in self.elsewhere.infos] if self.elsewhere else []):
            self.elsewhere = table_of(new)
            self.slices_allowed.clear()
            self.record_changes += 1
            self.freed_count += 1

    def _looks_different(self, snapshot: Snapshot, workload_id: str) -> bool:
        """A service can change what filters see of it while its claims stay as they are."""
        old, new = self.workloads.get(workload_id), snapshot.workloads.get(workload_id)
        if not (old and new and old.value.replicas):
            return False
        before, after = old.value.spec, new.value.spec
        return before.project != after.project or before.labels != after.labels

    def _info_of(self, snapshot: Snapshot, name: str, node: Node) -> NodeInfo:
        if self.source:
            return self.source.infos[self.source.columns[name]]
        info = node_info_of(node, is_frozen(snapshot, name), self.fast_paths)
        info.names_holders = self.names_holders
        return info

    def _load_nodes(self, snapshot: Snapshot, edited: Set[str]) -> None:
        loaded = {
            name: self._info_of(snapshot, name, record.value)
            for name in edited
            if (record := snapshot.nodes.get(name))
        }
        self.slices_allowed.clear()
        self.record_changes += 1
        self.freed_count += 1
        if self.fast_paths and all(self._keeps_its_gpus(name, loaded.get(name)) for name in edited):
            self._replace_nodes(loaded)
        else:
            self._lay_out(edited, loaded)

    def _keeps_its_gpus(self, name: str, new: NodeInfo | None) -> bool:
        column = self.columns.get(name)
        return new is not None and column is not None and _GPUS(new) == _GPUS(self.infos[column])

    def _replace_nodes(self, loaded: dict[str, NodeInfo]) -> None:
        """The fast path for a cordon and the like, which costs the same in any size of fleet."""
        if len(loaded) * len(self._masks) > len(self.names):
            self._masks.clear()
        for name, info in loaded.items():
            self.infos[column := self.columns[name]] = info
            self._arrays.set_node(column, info)
            self._unwritten.add(column)
            for mask, test in self._masks.values():
                mask[column] = bool(test(info))

    def _lay_out(self, edited: Set[str], loaded: dict[str, NodeInfo]) -> None:
        unchanged = {name: column for name, column in self.columns.items() if name not in edited}
        names = sorted([*unchanged, *loaded])
        infos = [loaded.get(name) or self.infos[unchanged[name]] for name in names]
        free_by_column = [
            self.free[unchanged[n]] if n in unchanged else loaded[n].empty for n in names
        ]
        columns = {name: column for column, name in enumerate(names)}
        slots = max((len(info.uuids) for info in infos), default=0)
        moves = [(column, columns[name]) for name, column in unchanged.items()]
        self._arrays = self.arrays.rearranged(len(names), max(slots, 1), moves)
        self.names, self.columns, self.infos, self.free = names, columns, infos, free_by_column
        self.named = NamedArrays(self.free)
        for name, info in loaded.items():
            self._arrays.set_node(columns[name], info)
            self.set_free(columns[name], info.empty)
        self._masks.clear()
        self.has_slices = bool(self._arrays.gpu_sliced.any())
        self.generation += 1


def table_of(nodes: Iterable[Node]) -> NodeTable:
    """A table of these nodes, with nothing claimed on them."""
    table, records = NodeTable(), {node.name: Record(node, 0) for node in nodes}
    table.sync(Snapshot("", nodes=records), records.keys())
    return table


def _has_gained(old: FreeResources, new: FreeResources) -> bool:
    return (
        new.occupancy < old.occupancy
        or not old.amounts.covers(new.amounts)
        or any(map(operator.gt, new.gpu_free + new.gpu_idle, old.gpu_free + old.gpu_idle))
    )
