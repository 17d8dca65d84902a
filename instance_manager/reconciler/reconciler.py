"""The reconciler: moves our own instances through their lifecycle."""

from typing import Final

from instance_manager.common.errors import GimError
from instance_manager.reconciler.registered import follow_node
from instance_manager.state.snapshot import Snapshot, changes_between, is_unreadable
from instance_manager.state.steps import Step
from instance_manager.state.tables import NODES, InstanceTable, version_of
from instance_manager.v1.instance_pb2 import Instance

RETENTION_SECONDS: Final = 24 * 3600


class Reconciler:
    """Looks only at what has changed since its last pass, and at what that pass left open."""

    def __init__(self) -> None:
        self._snapshot: Snapshot | None = None
        self._open: dict[str, str] = {}  # instance id -> node name
        self._expiries: dict[str, float] = {}

    def plan(self, snapshot: Snapshot, now: float) -> tuple[list[Step], list[str]]:
        """The steps to commit, and the records that had to be passed over."""
        steps, problems = [], []
        due, self._open = self._due(snapshot, now), {}
        for instance_id, node_name in sorted(due.items()):
            self._expiries.pop(instance_id, None)
            try:
                if step := self._step(snapshot, instance_id, node_name, now):
                    steps.append(step)
                    self._open[instance_id] = node_name
            except GimError as error:
                problems.append(str(error))
        self._snapshot = snapshot
        return steps, problems

    def _due(self, snapshot: Snapshot, now: float) -> dict[str, str]:
        changes = changes_between(self._snapshot, snapshot)
        ids = {key for key, expiry in self._expiries.items() if expiry <= now}
        ids.update(changes.instances if changes else snapshot.instances)
        due = dict(self._open)
        # The earlier snapshot knows the node of an instance, or the reverse, that has since gone.
        for view in filter(None, (self._snapshot, snapshot)):
            due.update((i, r.value.node_id) for i in ids if (r := view.instances.get(i)))
            for name in changes.nodes if changes else view.nodes:
                if node := view.nodes.get(name):
                    due[node.value.instance_id] = name
        return due

    def _step(self, snapshot: Snapshot, instance_id: str, name: str, now: float) -> Step | None:
        table = InstanceTable(snapshot.cluster_id)
        record, node = snapshot.instances.get(instance_id), snapshot.nodes.get(name)
        instance = record.value if record else None
        if is_unreadable(snapshot, table, instance_id) or is_unreadable(snapshot, NODES, name):
            return None
        if instance and not instance.registered:
            return None
        relied_on = (table.at(instance_id, version_of(record)), NODES.at(name, version_of(node)))
        own_node = node.value if node and node.value.instance_id == instance_id else None
        if after := follow_node(instance, own_node, now):
            return Step((table.put(instance_id, after),), relied_on)
        if instance and instance.status == Instance.TERMINATED:
            ended = max((entry.timestamp_ns for entry in instance.status_history), default=0)
            if (expiry := ended / 1e9 + RETENTION_SECONDS) <= now:
                return Step((table.delete(instance_id),), relied_on)
            self._expiries[instance_id] = expiry
        return None
