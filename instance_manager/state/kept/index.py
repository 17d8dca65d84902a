"""The kept files in workload records: those that each node owes, and the trees that are stored."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from rpds import HashTrieMap

from instance_manager.state.tables import Record
from instance_manager.v1.workload_pb2 import Workload


class Owed(NamedTuple):
    """An attempt that has ended on some node, which has yet to store its kept files."""

    workload_id: str
    attempt_id: str


def kept_trees(workload: Workload) -> set[str]:
    """The ids of the trees that hold the workload's kept files."""
    return {kept.tree_id for kept in workload.kept if kept.tree_id}


def owes_files(workload: Workload, attempt_id: str, node: str) -> bool:
    return any(owed.attempt_id == attempt_id and owed.node == node for owed in workload.owed)


def update_owed(
    by_node: HashTrieMap[str, frozenset[Owed]],
    edits: Iterable[tuple[Record[Workload] | None, Record[Workload] | None]],
) -> tuple[HashTrieMap[str, frozenset[Owed]], set[str]]:
    """Follow workloads from old to new. Also returns the nodes for which anything changed."""
    toggled: defaultdict[str, set[Owed]] = defaultdict(set)
    for edit in edits:
        for record in edit:
            if record and (owed := record.value.owed):
                for each in owed:
                    toggled[each.node] ^= {Owed(record.value.id, each.attempt_id)}
    for node, changed in toggled.items():
        now = by_node.get(node, frozenset()) ^ changed
        by_node = by_node.insert(node, now) if now else by_node.discard(node)
    return by_node, {node for node, changed in toggled.items() if changed}
