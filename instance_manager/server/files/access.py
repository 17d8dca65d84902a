"""Whose files a call may reach."""

import hmac
from typing import NamedTuple

from instance_manager.common.errors import NotFound, PermissionDenied
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.commands.auth import Caller, check_owner, may_be_node
from instance_manager.controller.commands.lookup import find
from instance_manager.controller.commands.tokens import digest
from instance_manager.server.files.keys import Owner, owner_named, owner_of
from instance_manager.state.kept.index import kept_trees, owes_files
from instance_manager.state.snapshot import Snapshot
from instance_manager.v1.file_service_pb2 import FileScope
from instance_manager.v1.workload_pb2 import Workload


class Access(NamedTuple):
    """What one call may do with one owner's files."""

    owner: Owner
    # The trees that it may read. None means all of the owner's.
    trees: frozenset[str] | None
    may_write: bool

    def check_read(self, tree_id: str) -> None:
        if self.trees is not None and tree_id not in self.trees:
            raise NotFound("the workload has no such files; `gim show` says what it has")

    def check_write(self) -> None:
        if not self.may_write:
            raise PermissionDenied(
                "only the node of an attempt that keeps files may store them for its workload"
            )


def trees_of(workload: Workload) -> set[str]:
    """The ids of the trees that a workload names."""
    specs = (workload.spec, workload.revisions.previous_spec, *workload.earlier_specs.values())
    return {spec.upload for spec in specs if spec.upload} | kept_trees(workload)


def node_serves(workload: Workload, attempt_id: str, node: str) -> bool:
    """Whether the node holds this attempt, or still owes its files."""
    held = ((one.attempt_id, part.node) for one in workload.replicas for part in one.parts)
    return (attempt_id, node) in held or owes_files(workload, attempt_id, node)


def access_of(cluster: Cluster, scope: FileScope, caller: Caller) -> Access:
    """Raises PermissionDenied or NotFound if the caller has none. It blocks."""
    if not caller.is_agent and not scope.workload_id:
        return Access(owner_named(caller.name, caller.is_admin), None, may_write=True)
    snapshot = cluster.snapshots.get()
    if caller.is_agent:
        _check_node(snapshot, scope, caller)
    found = find(cluster.storage, snapshot, scope.workload_id, caller)
    workloads = [record.value for record in found.records]
    first, trees = workloads[0], frozenset().union(*map(trees_of, workloads))
    if not caller.is_agent:
        check_owner(caller, first)
        return Access(owner_of(first), trees, may_write=False)
    if first.id != scope.workload_id or not node_serves(first, scope.attempt_id, scope.node_name):
        raise PermissionDenied(f"node {scope.node_name} does not hold that attempt")
    return Access(owner_of(first), trees, may_write=bool(first.spec.keep))


def _check_node(snapshot: Snapshot, scope: FileScope, caller: Caller) -> None:
    node = snapshot.nodes.get(scope.node_name)
    if (
        not node
        or not hmac.compare_digest(node.value.key_hash, digest(scope.node_key))
        or not may_be_node(caller, scope.node_name)
    ):
        raise PermissionDenied("an agent must give its own node's name and key")
