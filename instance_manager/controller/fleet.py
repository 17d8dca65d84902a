"""Changes to node records. Each bumps the node's guard, so none can race a placement."""

import hmac
import math
import re
from collections.abc import Callable
from typing import Final

from instance_manager.common.errors import AlreadyExists, InvalidInput, NotFound, WrongState
from instance_manager.common.nodes import quarantine_of
from instance_manager.common.units import format_duration, plural
from instance_manager.controller.cluster import Cluster, random_id
from instance_manager.controller.tokens import digest
from instance_manager.reconciler.census import LEAVING, STARTING
from instance_manager.state.events import SYSTEM, event
from instance_manager.state.instance_lifecycle import apply_event
from instance_manager.state.node_steps import remove_node, save_node
from instance_manager.state.snapshot import (
    Snapshot,
    bookings_on,
    guard_of,
    is_frozen,
    is_unreadable,
    scaling_of,
)
from instance_manager.state.specs import MAX_AMOUNT, MAX_GPUS_PER_NODE
from instance_manager.state.steps import Step, merged
from instance_manager.state.tables import (
    GPU_OWNERS,
    GUARDS,
    NODES,
    REMOVED_NODES,
    SCALING,
    SCALING_KEY,
    InstanceTable,
    copy_of,
    version_of,
)
from instance_manager.v1.instance_pb2 import Instance, InstanceUpdateEvent
from instance_manager.v1.node_pb2 import Drain, Inventory, Node, Quarantine
from instance_manager.v1.pool_pb2 import Scaling

MAX_INVENTORY_BYTES: Final = 2**20
_IDENTIFIER: Final = r"\w[\w./:-]{0,127}"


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


class Fleet:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def join(self, name: str, key: str, inventory: Inventory) -> None:
        """Create the node, or update it if the key is the one that created it."""
        _check_node(name, key, inventory)

        def decide(snapshot: Snapshot) -> tuple[Step, None]:
            try:
                known = node_named(snapshot, name)
            except NotFound:
                known = None
            if known and not hmac.compare_digest(known.key_hash, digest(key)):
                raise AlreadyExists(
                    f"another machine has joined as {name}; give this one another --name, or if it "
                    "replaces that one, run `gim remove-node` first"
                )
            if not known and REMOVED_NODES.get(
                self._cluster.storage, _tombstone(name, digest(key))
            ):
                raise WrongState(
                    f"node {name} was removed for good; to join as a new node, give it another "
                    "--name or an empty data folder"
                )
            node = copy_of(known) if known else self._new_node(name, key)
            node.state = Node.READY
            node.inventory.CopyFrom(inventory)
            binding = _bind_to_instance(snapshot, node, is_new=not known)
            _quarantine_faults(node, self._cluster.clock.time())
            ownership = self._take_gpus(snapshot, node, is_new=not known)
            if node == known:
                return Step(), None
            told = _news_of(known, node, self._cluster.clock.time())
            return merged([binding, ownership, save_node(snapshot, node), *told]), None

        self._cluster.change(decide)

    def cordon(self, name: str, cordoned: bool, actor: str = SYSTEM, reason: str = "") -> Node:
        def edit(node: Node) -> None:
            instance = launched_as(self._cluster.snapshots.get(), name)
            if not cordoned and instance and instance.status != Instance.RUNNING:
                raise WrongState(f"machine {name} is starting or leaving; see `gim instances`")
            node.cordoned = cordoned
            if not cordoned:
                node.ClearField("drain")

        return self._edit(name, edit, actor, "cordoned" if cordoned else "uncordoned", reason)

    def drain(
        self, name: str, seconds: float | None, actor: str = SYSTEM, reason: str = ""
    ) -> Node:
        if seconds is not None and not 0 <= seconds < math.inf:
            raise InvalidInput("the deadline is negative or not a number")
        drain = Drain(deadline=None if seconds is None else self._cluster.clock.time() + seconds)

        def edit(node: Node) -> None:
            node.cordoned = True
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
        def decide(snapshot: Snapshot) -> tuple[Step, None]:
            now, instance = self._cluster.clock.time(), launched_as(snapshot, name)
            steps = [event(now, actor, "node", name, "removed", reason)]
            if instance and _resists_termination(instance):
                steps.append(_vouched_gone(snapshot, instance, now))
                if name not in snapshot.nodes and not is_unreadable(snapshot, NODES, name):
                    return merged(steps), None
            node = node_named(snapshot, name)
            if is_frozen(snapshot, name):
                raise WrongState(f"a damaged workload may hold claims on {name}; restore a backup")
            if node.state == Node.READY and bookings_on(snapshot, name):
                raise WrongState(f"node {name} still runs work; empty it first with `gim drain`")
            tombstone = Step((REMOVED_NODES.put(_tombstone(name, node.key_hash), ""),))
            return merged([*steps, tombstone, remove_node(snapshot, name, now)]), None

        self._cluster.change(decide)

    def request_capacity(self, pool: str, machines: int, actor: str = SYSTEM) -> None:
        def decide(snapshot: Snapshot) -> tuple[Step, None]:
            record = scaling_of(snapshot)
            scaling = copy_of(record.value) if record else Scaling()
            scaling.pools[pool].requested_machines = machines
            as_seen = SCALING.at(SCALING_KEY, version_of(record))
            action = f"asked to keep {plural(machines, 'machine')}"
            told = event(self._cluster.clock.time(), actor, "pool", pool, action)
            return Step((SCALING.put(SCALING_KEY, scaling), *told.writes), (as_seen,)), None

        self._cluster.change(decide)

    def _edit(
        self, name: str, edit: Callable[[Node], None], actor: str, action: str, reason: str
    ) -> Node:
        def decide(snapshot: Snapshot) -> tuple[Step, Node]:
            before = node_named(snapshot, name)
            edit(node := copy_of(before))
            told = event(self._cluster.clock.time(), actor, "node", name, action, reason)
            return Step() if node == before else merged([save_node(snapshot, node), told]), node

        return self._cluster.change(decide)

    def _new_node(self, name: str, key: str) -> Node:
        now = self._cluster.clock.time()
        return Node(name=name, instance_id=random_id(), key_hash=digest(key), joined_at=now)

    def _take_gpus(self, snapshot: Snapshot, node: Node, is_new: bool) -> Step:
        """A GPU belongs to one node at a time, or two agents on one host could both book it."""
        gpus = node.inventory.gpus
        tables, _ = self._cluster.storage.read({GPU_OWNERS.name: [gpu.uuid for gpu in gpus]})
        steps = []
        for gpu in gpus:
            entry = tables[GPU_OWNERS.name].get(gpu.uuid)
            record = GPU_OWNERS.decode(*entry) if entry else None
            owner = record.value if record else ""
            unchanged = GPU_OWNERS.at(gpu.uuid, version_of(record))
            if owner == node.name:
                steps.append(Step((), (unchanged,)))
            elif not owner or not _still_has(snapshot, owner, gpu.uuid):
                former = GUARDS.at(owner, version_of(guard_of(snapshot, owner))) if owner else None
                relied_on = (unchanged, former) if former else (unchanged,)
                steps.append(Step((GPU_OWNERS.put(gpu.uuid, node.name),), relied_on))
            elif is_new:
                raise AlreadyExists(
                    f"GPU {gpu.uuid} belongs to node {owner}; a second agent on one machine needs "
                    "GPUs of its own or --fake-gpus, and a reinstalled one needs `gim remove-node`"
                )
            else:
                gpu.unavailable = f"belongs to node {owner}"
        return merged(steps)


def _bind_to_instance(snapshot: Snapshot, node: Node, is_new: bool) -> Step:
    """A launched machine's node is closed until the reconciler has accepted it."""
    if not (instance := launched_as(snapshot, node.name)):
        return Step()
    node.inventory.pool = instance.instance_type
    node.inventory.labels.update(instance.launch.labels)
    if not is_new:
        return Step()
    if instance.status not in STARTING:
        raise WrongState(f"instance {node.name} is being terminated")
    node.instance_id, node.cordoned = node.name, True
    return Step((), (InstanceTable(snapshot.cluster_id).at(node.name, instance.version),))


def _resists_termination(instance: Instance) -> bool:
    """Also during one of the retries, which an operator cannot time."""
    has_failed = Instance.TERMINATION_FAILED in (e.instance_status for e in instance.status_history)
    return has_failed and instance.status in LEAVING


def _vouched_gone(snapshot: Snapshot, instance: Instance, now: float) -> Step:
    key, table = instance.instance_id, InstanceTable(snapshot.cluster_id)
    why = "an operator vouched that its machine is gone"
    event = InstanceUpdateEvent(
        instance_id=key, new_instance_status=Instance.TERMINATED, details=why
    )
    after = apply_event(instance, event, int(now * 1e9))
    after.retry_at = 0
    return Step((table.put(key, after),), (table.at(key, instance.version),))


def _tombstone(name: str, key_hash: bytes) -> str:
    return f"{name}/{key_hash.hex()}"


def _quarantine_faults(node: Node, now: float) -> None:
    """The quarantine is ours to keep: the agent may restart and forget the fault."""
    for gpu in node.inventory.gpus:
        known = node.quarantines.get(gpu.uuid)
        if gpu.HasField("fault") and not (known and known.fault.id == gpu.fault.id):
            node.quarantines[gpu.uuid].CopyFrom(Quarantine(fault=gpu.fault, since=now))


def _news_of(before: Node | None, node: Node, now: float) -> list[Step]:
    news = [] if before and before.state == node.state else [("ready" if before else "joined", "")]
    for uuid, quarantine in sorted(node.quarantines.items()):
        if not before or before.quarantines.get(uuid) != quarantine:
            news.append((f"{uuid} quarantined", quarantine.fault.reason))
    return [event(now, SYSTEM, "node", node.name, *each) for each in news]


def _still_has(snapshot: Snapshot, name: str, uuid: str) -> bool:
    record = snapshot.nodes.get(name)
    return (
        is_unreadable(snapshot, NODES, name)
        or is_frozen(snapshot, name)
        or any(gpu.uuid == uuid for gpu in (record.value.inventory.gpus if record else ()))
        or any(held == uuid for booking in bookings_on(snapshot, name) for held, _ in booking.gpus)
    )


def _check_node(name: str, key: str, inventory: Inventory) -> None:
    gpus = inventory.gpus
    amounts = [inventory.cpu_milli, inventory.memory_bytes]
    amounts += [amount for gpu in gpus for amount in (gpu.memory_bytes, gpu.foreign_bytes)]
    uuids = {gpu.uuid for gpu in gpus if re.fullmatch(_IDENTIFIER, gpu.uuid)}
    rules = (
        (re.fullmatch(_IDENTIFIER, name), "its name must be 1 to 128 letters, digits or ._-:/"),
        (len(key) >= 16, "its key must have at least 16 characters"),
        (inventory.ByteSize() <= MAX_INVENTORY_BYTES, "its inventory is over 1 MiB"),
        (len(gpus) <= MAX_GPUS_PER_NODE, f"it has more than {MAX_GPUS_PER_NODE} GPUs"),
        (len(uuids) == len(gpus), "each of its GPUs needs a UUID of its own"),
        (all(len(g.links) in (0, len(gpus)) for g in gpus), "a GPU's links must list every GPU"),
        (all(0 <= a <= MAX_AMOUNT for a in amounts), "an amount is negative or absurdly large"),
    )
    for holds, problem in rules:
        if not holds:
            raise InvalidInput(f"node {name[:200]!r} cannot join: {problem}")
