"""What one node offers, and what its claims leave of that."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from instance_manager.common.amounts import Amounts, amounts_of, total
from instance_manager.common.nodes import gpu_trouble, is_open
from instance_manager.state.claims import ClaimEntry
from instance_manager.v1.node_pb2 import Gpu, Node

_FIELDS: Final = operator.attrgetter(
    "uuid",
    "model",
    "memory_bytes",
    "unified_memory",
    "mig_parent",
    "unavailable",
    "foreign_bytes",
    "foreign_pids",
    "links",
    "exclusive",
)

# How far a node is occupied: by nothing, by work that may share it, or by exclusive work.
VACANT: Final = 0
SHARED: Final = 1
TAKEN: Final = 2


class FreeResources(NamedTuple):
    """What is not claimed on one node. GPUs are listed by slot: their place in its inventory."""

    amounts: Amounts
    gpu_free: tuple[int, ...]  # the bytes that shares may still take
    gpu_idle: tuple[bool, ...]  # whether it can be taken whole
    gpu_claims: tuple[int, ...]
    uses: int  # one for each GPU of each part, and one for each lead part with no GPU
    # The id of each part's workload, if the node table `names_holders`.
    holders: tuple[str, ...] = ()
    occupancy: int = VACANT


@dataclass(slots=True, eq=False)
class NodeInfo:
    """A node's record, unpacked once so that the scheduler can read it quickly."""

    node: Node
    is_open: bool  # for new work
    uuids: tuple[str, ...]
    slots: dict[str, int]
    models: tuple[str, ...]
    sizes: tuple[int, ...]  # 0 where unknown
    unified: tuple[bool, ...]
    sliced: tuple[bool, ...]  # MIG devices
    links: tuple[tuple[int, ...], ...]  # between each two slots; empty if all are alike
    empty: FreeResources  # with no claim on it
    names_holders: bool = False


def node_info_of(node: Node, frozen: bool, fast_paths: bool = True) -> NodeInfo:
    inventory = node.inventory
    gpus = inventory.gpus[:]
    uuids, models, sizes, unified, parents, troubles, foreign, pids, links, exclusive = (
        zip(*map(_FIELDS, gpus), strict=True) if gpus else [()] * 10
    )
    free, idle = sizes, (True,) * len(gpus)
    # The fast path offers every GPU in full, so this test must cover all that `_offer` reads.
    has_trouble = node.quarantines or inventory.probe_error or any(troubles + foreign + pids)
    if has_trouble or any(exclusive) or not fast_paths:
        offers = [_offer(node, gpu) for gpu in gpus]
        free, idle = tuple([size for size, _ in offers]), tuple([whole for _, whole in offers])
    return NodeInfo(
        node,
        is_open(node) and not frozen,
        uuids,
        {uuid: slot for slot, uuid in enumerate(uuids)},
        models,
        sizes,
        unified,
        tuple(map(bool, parents)),
        _links(gpus) if any(links) else (),
        FreeResources(amounts_of(inventory), free, idle, (0,) * len(gpus), 0),
    )


def _links(gpus: Sequence[Gpu]) -> tuple[tuple[int, ...], ...]:
    links = tuple(tuple(gpu.links) or (Gpu.LINK_UNKNOWN,) * len(gpus) for gpu in gpus)
    kinds = {link for slot, row in enumerate(links) for link in row[:slot] + row[slot + 1 :]}
    return links if len(kinds) > 1 else ()


def _offer(node: Node, gpu: Gpu) -> tuple[int, bool]:
    """With no claim on it: the bytes that shares may take, and whether it can be taken whole."""
    pids, foreign = gpu.foreign_pids, gpu.foreign_bytes
    if gpu_trouble(node, gpu) or (pids and not gpu.HasField("foreign_bytes")):
        return 0, False
    return 0 if gpu.exclusive else max(0, gpu.memory_bytes - foreign), not (pids or foreign)


def subtract(
    info: NodeInfo,
    free: FreeResources,
    amounts: Amounts,
    gpus: Sequence[tuple[int, int]],
    leads_without_gpus: int = 0,
) -> FreeResources:
    """What is left after claiming these. `gpus` holds slots and bytes; 0 bytes is the whole GPU."""
    gpu_free, gpu_idle, gpu_claims = free.gpu_free, free.gpu_idle, free.gpu_claims
    if gpus:
        sizes, idle, claims = list(gpu_free), list(gpu_idle), list(gpu_claims)
        for slot, size in gpus:
            sizes[slot] = sizes[slot] - size if 0 < size < sizes[slot] else 0
            idle[slot] = False
            claims[slot] += 1
            if info.unified[slot]:
                amounts = amounts.with_memory(amounts.memory_bytes + size)
        gpu_free, gpu_idle, gpu_claims = tuple(sizes), tuple(idle), tuple(claims)
    left, uses = free.amounts.minus(amounts), free.uses + len(gpus) + leads_without_gpus
    # This runs twice for each placement, and the named tuple's own constructor is slow.
    fields = left, gpu_free, gpu_idle, gpu_claims, uses, free.holders, free.occupancy or SHARED
    return tuple.__new__(FreeResources, fields)


def taken_whole(free: FreeResources) -> FreeResources:
    """Nothing is left, not even what the node has come to offer since it was taken."""
    slots = len(free.gpu_free)
    return free._replace(
        amounts=free.amounts.minus(free.amounts),
        gpu_free=(0,) * slots,
        gpu_idle=(False,) * slots,
        occupancy=TAKEN,
    )


def free_after(info: NodeInfo, claims: Iterable[ClaimEntry]) -> FreeResources:
    """What the node has free while it holds exactly these claims."""
    amounts, gpus, slots, leads_without_gpus = [], [], info.slots, 0
    empty, is_taken = info.empty, False
    if info.names_holders:
        claims = list(claims)
        empty = empty._replace(holders=tuple(claim.workload_id for claim in claims))
    for claim in claims:
        amounts.append(claim.amounts)
        is_taken = is_taken or claim.is_exclusive
        is_gpuless_lead = claim.is_lead
        for uuid, size in claim.gpus:
            # A claim on a GPU that has left the inventory holds nothing that could be offered.
            if uuid in slots:
                gpus.append((slots[uuid], size))
                is_gpuless_lead = False
        leads_without_gpus += is_gpuless_lead
    free = subtract(info, empty, total(amounts), gpus, leads_without_gpus) if amounts else empty
    return taken_whole(free) if is_taken else free


def held_by(info: NodeInfo, free: FreeResources, workload_id: str) -> FreeResources:
    return free._replace(holders=(*free.holders, workload_id)) if info.names_holders else free


def smaller_of(free: FreeResources, cap: FreeResources) -> FreeResources:
    """What is free, but no more of anything than the cap allows.

    The work that a cap holds room for counts as being there, so filters keep its way clear too.
    """
    return FreeResources(
        free.amounts.capped_at(cap.amounts),
        tuple([a if a < b else b for a, b in zip(free.gpu_free, cap.gpu_free, strict=True)]),
        tuple(map(operator.and_, free.gpu_idle, cap.gpu_idle)),
        free.gpu_claims,
        free.uses,
        free.holders + cap.holders,
        max(free.occupancy, cap.occupancy),
    )
