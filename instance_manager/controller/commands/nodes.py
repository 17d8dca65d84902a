"""Operators' changes to nodes. Each bumps the node's guard, so none can race a placement."""

from collections.abc import Callable

from instance_manager.common.errors import NotFound, WrongState
from instance_manager.common.nodes import quarantine_of
from instance_manager.common.units import format_duration, plural
from instance_manager.controller.cluster import Cluster
from instance_manager.state.events import SYSTEM, event
from instance_manager.state.instances.lifecycle import LEAVING, STARTING, apply_event
from instance_manager.state.node_transactions import evict_excess, remove_node, save_node
from instance_manager.state.snapshot import (
    Snapshot,
    claims_on,
    is_frozen,
    is_unreadable,
    owed_by,
    scaling_of,
)
from instance_manager.state.tables import (
    GPU_OWNERS,
    NODES,
    REMOVED_NODES,
    SCALING,
    SCALING_KEY,
    InstanceTable,
    copy_of,
    version_of,
)
from instance_manager.state.transactions import Transaction, merged
from instance_manager.v1.instance_pb2 import Instance, InstanceUpdateEvent
from instance_manager.v1.node_pb2 import Drain, Node
from instance_manager.v1.pool_pb2 import Scaling


def node_named(snapshot: Snapshot, name: str) -> Node:
    if is_unreadable(snapshot, NODES, name):
        raise WrongState(f"the record of node {name} is damaged; restore a backup")
    if record := snapshot.nodes.get(name):
        return record.value
    raise NotFound(f"there is no node {name[:200]!r}; `gim nodes` lists them")


def launched_as(snapshot: Snapshot, name: str) -> Instance | None:
    """The instance, if the name is that of a machine which a provider launched."""
    record = snapshot.instances.get(name)
    return record.value if record and record.value.HasField("launch") else None


class NodeCommands:
    """What operators do to nodes and pools: cordon, drain, remove, and ask for capacity."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def cordon(self, name: str, cordoned: bool, actor: str = SYSTEM, reason: str = "") -> Node:
        def edit(node: Node) -> None:
            instance = launched_as(self._cluster.snapshots.get(), name)
            # A starting machine is opened once it is accepted, which would undo a cordon.
            refused = STARTING if cordoned else (*STARTING, *LEAVING)
            if instance and instance.status in refused:
                raise WrongState(f"machine {name} is starting or leaving; see `gim instances`")
            node.cordoned = cordoned
            node.cordon_reason = (reason or node.cordon_reason) if cordoned else ""
            if not cordoned:
                node.ClearField("drain")

        return self._edit(name, edit, actor, "cordoned" if cordoned else "uncordoned", reason)

    def drain(
        self, name: str, seconds: float | None, actor: str = SYSTEM, reason: str = ""
    ) -> Node:
        drain = Drain(deadline=None if seconds is None else self._cluster.clock.time() + seconds)

        def edit(node: Node) -> None:
            node.cordoned, node.cordon_reason = True, reason or node.cordon_reason
            instance = launched_as(self._cluster.snapshots.get(), name)
            # A leaving machine's deadline is all that ends its cost if its work never finishes.
            if seconds is not None or not (instance and instance.status in LEAVING):
                node.drain.CopyFrom(drain)

        deadline = "" if seconds is None else f", within {format_duration(seconds)}"
        return self._edit(name, edit, actor, f"drained{deadline}", reason)

    def clear_gpu(self, uuid: str, actor: str = SYSTEM) -> Node:
        def edit(node: Node) -> None:
            if not quarantine_of(node, uuid):
                raise WrongState(f"GPU {uuid} is not quarantined; `gim gpus` shows its state")
            node.quarantines[uuid].cleared = True

        if not (owner := GPU_OWNERS.get(self._cluster.storage, uuid[:200])):
            raise NotFound(f"there is no GPU {uuid[:200]!r}; `gim gpus` lists the UUIDs")
        return self._edit(owner.value, edit, actor, f"{uuid} cleared", "")

    def remove(self, name: str, actor: str = SYSTEM, reason: str = "") -> None:
        def decide(snapshot: Snapshot) -> tuple[Transaction, bool]:
            now, instance = self._cluster.clock.time(), launched_as(snapshot, name)
            transactions = [event(now, actor, "node", name, "removed", reason)]
            if instance and _resists_termination(instance):
                transactions.append(_vouched_gone(snapshot, instance, now))
                if name not in snapshot.nodes and not is_unreadable(snapshot, NODES, name):
                    return merged(transactions), True
            node = node_named(snapshot, name)
            if is_frozen(snapshot, name):
                raise WrongState(f"a damaged workload may hold claims on {name}; restore a backup")
            if node.state == Node.READY and claims_on(snapshot, name):
                raise WrongState(f"node {name} still runs work; empty it first with `gim drain`")
            if node.state == Node.READY and owed_by(snapshot, name):
                raise WrongState(f"node {name} is still storing jobs' kept files; try again soon")
            if excess := evict_excess(snapshot, name, now):
                return excess, False
            for_good = Transaction((REMOVED_NODES.put(tombstone(name, node.key_hash), ""),))
            return merged([*transactions, for_good, remove_node(snapshot, name, now)]), True

        is_removed = False
        while not is_removed:
            is_removed = self._cluster.change(decide)

    def request_capacity(self, pool: str, machines: int, actor: str = SYSTEM) -> None:
        def decide(snapshot: Snapshot) -> tuple[Transaction, None]:
            record = scaling_of(snapshot)
            scaling = copy_of(record.value) if record else Scaling()
            scaling.pools[pool].requested_machines = machines
            unchanged = SCALING.at(SCALING_KEY, version_of(record))
            action = f"asked to keep {plural(machines, 'machine')}"
            logged = event(self._cluster.clock.time(), actor, "pool", pool, action)
            return Transaction(
                (SCALING.put(SCALING_KEY, scaling), *logged.writes), (unchanged,)
            ), None

        self._cluster.change(decide)

    def _edit(
        self, name: str, edit: Callable[[Node], None], actor: str, action: str, reason: str
    ) -> Node:
        def decide(snapshot: Snapshot) -> tuple[Transaction, Node]:
            before = node_named(snapshot, name)
            edit(node := copy_of(before))
            logged = event(self._cluster.clock.time(), actor, "node", name, action, reason)
            return Transaction() if node == before else merged(
                [save_node(snapshot, node), logged]
            ), node

        return self._cluster.change(decide)


def _resists_termination(instance: Instance) -> bool:
    """Whether terminating its machine has failed. This stays true while the call is retried, so
    that an operator need not catch the right moment."""
    has_failed = Instance.TERMINATION_FAILED in (e.instance_status for e in instance.status_history)
    return has_failed and instance.status in LEAVING


def _vouched_gone(snapshot: Snapshot, instance: Instance, now: float) -> Transaction:
    key, table = instance.instance_id, InstanceTable(snapshot.cluster_id)
    why = "an operator vouched that its machine is gone"
    event = InstanceUpdateEvent(
        instance_id=key, new_instance_status=Instance.TERMINATED, details=why
    )
    after = apply_event(instance, event, int(now * 1e9))
    after.retry_at = 0
    return Transaction((table.put(key, after),), (table.at(key, instance.version),))


def tombstone(name: str, key_hash: bytes) -> str:
    return f"{name}/{key_hash.hex()}"
