"""What backfill holds for a blocked workload when no time limit says when it will have room.

Each cycle chooses afresh. The workload cannot starve because the jobs in its way never grow in
number on a node that is held, so the hold moves only to a node where they are no more.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from instance_manager.scheduler.plan import PlacedPart, Placement
from instance_manager.scheduler.resources.node import FreeResources, NodeInfo, free_after
from instance_manager.scheduler.resources.node_table import Bools, Floats, Ints, NodeTable
from instance_manager.scheduler.resources.request import Request
from instance_manager.state.claims import ClaimEntry


def jobs_in_the_way(needed: int, claims: Floats, further_gpus: Ints) -> Floats:
    """For each node, a figure that grows with the likely wait for so many of its GPUs.

    If all of its GPUs are needed, it is the count of the jobs on them. A node that runs one large
    job is then held before one that runs several small ones, and no GPU idles meanwhile. Otherwise
    whichever GPUs are free first will do, so the figure falls with the number to spare.

    `claims` is by slot and node: 0 for a GPU that has room, and infinite for one that will not do.
    `further_gpus` counts the claims that are not the first of their jobs.
    """
    fewest = np.sort(claims, axis=0)[:needed].sum(axis=0)
    spare = np.isfinite(claims).sum(axis=0) - needed
    jobs = np.maximum(fewest - further_gpus, fewest > 0)
    figures: Floats = np.where(spare, fewest / (1 + spare), jobs)
    return figures


def only_nearest_gpus(
    table: NodeTable, request: Request, wanted: Bools, drained: Mapping[int, FreeResources]
) -> dict[int, FreeResources]:
    """The drained nodes, each with just enough GPUs for the request: those that have room now, and
    then those with the fewest jobs. `wanted` is by slot and column."""
    nearest = {}
    for column, free in drained.items():
        info, now = table.infos[column], table.free[column]
        sizes = list(map(request.bytes_on, info.sizes))
        slots = sorted(
            (not _has_room(now, slot, size), now.gpu_claims[slot], slot)
            for slot, size in enumerate(sizes)
            if wanted.item(slot, column) and _has_room(free, slot, size)
        )
        kept = {slot for _, _, slot in slots[: request.gpus]}
        nearest[column] = free._replace(
            gpu_free=tuple([size * (slot in kept) for slot, size in enumerate(free.gpu_free)]),
            gpu_idle=tuple([idle and slot in kept for slot, idle in enumerate(free.gpu_idle)]),
        )
    return nearest


def free_once_cleared(
    table: NodeTable, claims: Mapping[int, Sequence[ClaimEntry]], placed: Sequence[Placement]
) -> dict[int, FreeResources]:
    """What the nodes will have free once the jobs that these parts cannot run beside have ended.

    The room of other jobs is not counted on, or new work could replace each of them for ever.
    """
    staying = dict(claims)
    for part in (part for placement in placed for part in placement.parts):
        info = table.infos[column := table.columns[part.node]]
        staying[column] = [
            c for c in staying[column] if c.is_service or _fits_beside(info, part, c)
        ]
    return {column: free_after(table.infos[column], held) for column, held in staying.items()}


def _fits_beside(info: NodeInfo, part: PlacedPart, claim: ClaimEntry) -> bool:
    if any((uuid, 0) in part.gpus for uuid, _ in claim.gpus):
        return False
    free, memory = free_after(info, [claim]), part.memory_bytes
    for uuid, size in part.gpus:
        if not _has_room(free, slot := info.slots[uuid], size):
            return False
        memory += size * info.unified[slot]
    return free.amounts.covers(part.amounts.with_memory(memory))


def _has_room(free: FreeResources, slot: int, size: int) -> bool:
    return size <= free.gpu_free[slot] if size else free.gpu_idle[slot]
