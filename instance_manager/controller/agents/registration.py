"""Creating and updating nodes from what their agents report."""

import hmac
import logging
import re
from collections.abc import Container, Mapping, Sequence
from functools import partial
from typing import Final, NamedTuple

from gim_storage import VersionedValue
from instance_manager.common.amounts import check_resource_names
from instance_manager.common.errors import (
    AlreadyExists,
    GimError,
    InvalidInput,
    NotFound,
    Unavailable,
    WrongState,
)
from instance_manager.controller.cluster import MAX_TRIES, Cluster, random_id
from instance_manager.controller.commands.nodes import launched_as, node_named, tombstone
from instance_manager.controller.commands.tokens import digest
from instance_manager.state.events import SYSTEM, event
from instance_manager.state.instances.lifecycle import STARTING
from instance_manager.state.limits.check import within_limits
from instance_manager.state.limits.maxima import MAX_INVENTORY_BYTES, MAX_NAME_LENGTH
from instance_manager.state.node_transactions import save_node
from instance_manager.state.snapshot import (
    Snapshot,
    claims_on,
    guard_of,
    is_frozen,
    is_unreadable,
)
from instance_manager.state.tables import (
    GPU_OWNERS,
    GUARDS,
    NODES,
    REMOVED_NODES,
    InstanceTable,
    copy_of,
    version_of,
)
from instance_manager.state.transactions import Transaction, commit_transactions, merged
from instance_manager.v1.node_pb2 import GpuFault, Inventory, Node, Quarantine

log = logging.getLogger(__name__)

# So many GPUs that the node no longer lists stay quarantined, in case they come back.
MAX_ABSENT_QUARANTINES: Final = 256
_IDENTIFIER: Final = re.compile(r"\w[\w./:-]{0,127}")


class Join(NamedTuple):
    """An agent's request to register its node, or to update the node's inventory."""

    name: str
    key: str
    inventory: Inventory


_Entries = Mapping[str, VersionedValue]


def join_all(
    cluster: Cluster, joins: Sequence[Join], in_doubt: Container[str] = ()
) -> list[GimError | None]:
    """Create each node, or update it if the key is the one that created it. Returns each one's
    refusal, if any. They share reads and commits, as a whole fleet may arrive at once.

    An earlier join of the nodes `in_doubt` may yet be stored. Their records are written even if
    nothing has changed, so that it then conflicts.
    """
    refusals: list[GimError | None] = [None] * len(joins)
    left = {}
    for position, join in enumerate(joins):
        try:
            left[position] = _checked(*join)
        except InvalidInput as error:
            refusals[position] = InvalidInput(f"node {join.name[:200]!r} cannot join: {error}")

    def refuse(made: dict[int, Transaction], transaction: Transaction, error: Exception) -> None:
        position = next(position for position, each in made.items() if each is transaction)
        refusals[position] = _failure(joins[position], error)
        del made[position]

    for _ in range(MAX_TRIES + len(left)):
        if not left:
            break
        turn, snapshot = _independent(left), cluster.snapshots.get()
        wanted = {
            GPU_OWNERS.name: [gpu.uuid for join in turn.values() for gpu in join.inventory.gpus],
            REMOVED_NODES.name: [tombstone(join.name, digest(join.key)) for join in turn.values()],
        }
        tables, _ = cluster.storage.read(wanted)
        owners, removed = tables[GPU_OWNERS.name], tables[REMOVED_NODES.name]
        transactions, now = {}, cluster.clock.time()
        for position, join in turn.items():
            try:
                if (transaction := _decide(snapshot, join, owners, removed, now)).writes:
                    transactions[position] = transaction
                elif join.name in in_doubt:
                    transactions[position] = save_node(snapshot, node_named(snapshot, join.name))
            except GimError as refusal:
                refusals[position] = refusal
            except Exception as error:
                refusals[position] = _failure(join, error)
        landed = commit_transactions(
            cluster.storage, snapshot, list(transactions.values()), partial(refuse, transactions)
        )
        # After a conflict all are decided again, and those that did land then have nothing to do.
        is_done = landed == len(transactions)
        for position in turn.keys() if is_done else turn.keys() - transactions.keys():
            del left[position]
    for position in left:
        refusals[position] = Unavailable("the node's records kept changing; try again")
    return refusals


def _failure(join: Join, error: Exception) -> Unavailable:
    log.error("node %s cannot be stored", join.name, exc_info=error)
    return Unavailable(f"the server failed to store node {join.name}; its log says why")


def _independent(joins: Mapping[int, Join]) -> dict[int, Join]:
    """The joins that may share one commit.

    Two joins with the same name or GPU would both pass that commit's checks, so the later one is
    left for the next round.
    """
    chosen, taken = {}, set[str]()
    for position, join in joins.items():
        keys = {join.name, *(gpu.uuid for gpu in join.inventory.gpus)}
        if taken.isdisjoint(keys):
            chosen[position] = join
        taken |= keys
    return chosen


def _decide(
    snapshot: Snapshot, join: Join, owners: _Entries, removed: _Entries, now: float
) -> Transaction:
    name, key_hash = join.name, digest(join.key)
    try:
        known = node_named(snapshot, name)
    except NotFound:
        known = None
    if known and not hmac.compare_digest(known.key_hash, key_hash):
        raise AlreadyExists(
            f"another machine has joined as {name}; give this one another --name, or if it "
            "replaces that one, run `gim remove-node` first"
        )
    if not known and tombstone(name, key_hash) in removed:
        raise WrongState(
            f"node {name} was removed for good; to join as a new node, give it another "
            "--name or an empty data folder"
        )
    node = (
        copy_of(known)
        if known
        else Node(name=name, instance_id=random_id(), key_hash=key_hash, joined_at=now)
    )
    node.state = Node.READY
    node.ClearField("silence")
    node.inventory.CopyFrom(join.inventory)
    binding = _bind_to_instance(snapshot, node, is_new=not known)
    _quarantine_faults(node, now)
    ownership = _take_gpus(snapshot, node, owners, is_new=not known)
    if node == known:
        return Transaction()
    return merged([binding, ownership, save_node(snapshot, node), *_news_of(known, node, now)])


def _take_gpus(snapshot: Snapshot, node: Node, owners: _Entries, is_new: bool) -> Transaction:
    """A GPU belongs to one node at a time, or two agents on one host could both book it."""
    transactions = []
    for gpu in node.inventory.gpus:
        entry = owners.get(gpu.uuid)
        record = GPU_OWNERS.decode(*entry) if entry else None
        owner = record.value if record else ""
        unchanged = GPU_OWNERS.at(gpu.uuid, version_of(record))
        if owner == node.name:
            transactions.append(Transaction((), (unchanged,)))
        elif not owner or not _still_has(snapshot, owner, gpu.uuid):
            former = GUARDS.at(owner, version_of(guard_of(snapshot, owner))) if owner else None
            conditions = (unchanged, former) if former else (unchanged,)
            transactions.append(Transaction((GPU_OWNERS.put(gpu.uuid, node.name),), conditions))
        elif is_new:
            raise AlreadyExists(
                f"GPU {gpu.uuid} belongs to node {owner}; a second agent on one machine needs "
                "GPUs of its own or --fake-gpus, and a reinstalled one needs `gim remove-node`"
            )
        else:
            gpu.unavailable = f"belongs to node {owner}"
    return merged(transactions)


def _bind_to_instance(snapshot: Snapshot, node: Node, is_new: bool) -> Transaction:
    """A launched machine's node is closed until the reconciler has accepted it."""
    if not (instance := launched_as(snapshot, node.name)):
        return Transaction()
    node.inventory.pool = instance.instance_type
    node.inventory.labels.update(instance.launch.labels)
    if not is_new:
        return Transaction()
    if instance.status not in STARTING:
        raise WrongState(f"instance {node.name} is being terminated")
    node.instance_id, node.cordoned = node.name, True
    return Transaction((), (InstanceTable(snapshot.cluster_id).at(node.name, instance.version),))


def _quarantine_faults(node: Node, now: float) -> None:
    """Store each new GPU fault on the node, because the agent may restart and forget it."""
    for gpu in node.inventory.gpus:
        known = node.quarantines.get(gpu.uuid)
        if gpu.HasField("fault") and not (known and known.fault.id == gpu.fault.id):
            fault = GpuFault(id=gpu.fault.id, reason=gpu.fault.reason)  # without unknown fields
            node.quarantines[gpu.uuid].CopyFrom(Quarantine(fault=fault, since=now))
    if len(quarantines := node.quarantines) > MAX_ABSENT_QUARANTINES:
        absent = set(quarantines) - {gpu.uuid for gpu in node.inventory.gpus}
        # The cleared ones are forgotten first, and then the oldest.
        ranked = sorted(absent, key=lambda u: (quarantines[u].cleared, -quarantines[u].since, u))
        for uuid in ranked[MAX_ABSENT_QUARANTINES:]:
            del quarantines[uuid]


def _news_of(before: Node | None, node: Node, now: float) -> list[Transaction]:
    news = [] if before and before.state == node.state else [("ready" if before else "joined", "")]
    if (trouble := node.inventory.trouble) != (before.inventory.trouble if before else ""):
        news.append(("closed itself" if trouble else "reopened", trouble))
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
        or any(held == uuid for claim in claims_on(snapshot, name) for held, _ in claim.gpus)
    )


def _checked(name: str, key: str, inventory: Inventory) -> Join:
    """The join, with its inventory's long texts cut. Raises InvalidInput."""
    if inventory.ByteSize() > MAX_INVENTORY_BYTES:
        raise InvalidInput(f"its inventory is over {MAX_INVENTORY_BYTES >> 20} MiB")
    inventory = within_limits(inventory)
    gpus = inventory.gpus[:]
    uuids = set(filter(_is_uuid, (gpu.uuid for gpu in gpus)))
    rules = (
        (_IDENTIFIER.fullmatch(name), "its name must be 1 to 128 letters, digits or ._-:/"),
        (len(key) >= 16, "its key must have at least 16 characters"),
        (len(uuids) == len(gpus), "each of its GPUs needs a UUID of its own, of up to 128 bytes"),
        (all(len(g.links) in (0, len(gpus)) for g in gpus), "a GPU's links must list every GPU"),
    )
    for holds, problem in rules:
        if not holds:
            raise InvalidInput(problem)
    check_resource_names(inventory.named_resources)
    return Join(name, key, inventory)


def _is_uuid(text: str) -> bool:
    """Its bytes are counted, because a workload's record may hold thousands of UUIDs."""
    return bool(_IDENTIFIER.fullmatch(text)) and len(text.encode()) <= MAX_NAME_LENGTH
