"""The built-in scorers. Each gives every candidate a score from 0 to 1; higher is better."""

from typing import Final

import numpy as np

from instance_manager.common.amounts import MEMORY
from instance_manager.common.images.reference import parse_image
from instance_manager.scheduler.placement.candidates import NONE, CandidateSet
from instance_manager.scheduler.resources.node_table import Bools, Floats, Ints
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.workload_pb2 import Replica

_LEAD_WEIGHT: Final = 5  # against 1 for each follower
_GPU_WEIGHT: Final = 2  # against 1 for RAM
_DRAFT_WEIGHT: Final = 0.5  # against 1 for the main artifact
_OTHERS_WEIGHT: Final = 0.2  # how much another workload on a GPU counts, against 1 of our own


def binpack(candidates: CandidateSet) -> Floats:
    """How much of the free memory the claim takes. The tightest GPU decides."""
    arrays, columns, slots = candidates.table.arrays, candidates.columns, candidates.slots
    placed = bool(candidates.replicas)
    free_gpu = arrays.gpu_free[slots, columns[..., None]]
    free_memory = arrays.free[MEMORY][columns]
    if arrays.gpu_unified.any():
        in_ram = np.minimum(free_gpu, free_memory[..., None])
        free_gpu = np.where(arrays.gpu_unified[slots, columns[..., None]], in_ram, free_gpu)
    memory = _taken(candidates.memory, free_memory, placed)
    gpu = _taken(candidates.gpu_bytes, free_gpu, placed).max(axis=2)
    parts = np.where(
        slots[..., 0] != NONE, (memory + _GPU_WEIGHT * gpu) / (1 + _GPU_WEIGHT), memory
    )
    total = _LEAD_WEIGHT * parts[:, 0] + parts[:, 1:].sum(axis=1)
    scores: Floats = total / (_LEAD_WEIGHT + candidates.followers) * (columns[:, 0] != NONE)
    return scores


def _taken(claim: Ints, free: Ints, placed: bool) -> Floats:
    available = free + claim if placed else free
    taken: Floats = np.divide(claim, available, out=np.zeros(claim.shape), where=available > 0)
    return taken


def spread(candidates: CandidateSet) -> Floats:
    """How little of this workload, and then of others, the lead's node and GPUs already run."""
    arrays, own = candidates.table.arrays, candidates.own
    lead, slots = candidates.columns[:, 0], candidates.slots[:, 0]
    others = arrays.uses - own.uses
    compared = slice(None) if candidates.replicas else lead
    few_own = _fewness(own.uses[lead], own.uses[compared])
    few_others = _fewness(others[lead], others[compared])
    if own.uses[compared].all():
        node = 0.50 + 0.25 * few_own + 0.15 * few_others
    else:
        node = np.where(
            own.uses[lead], 0.45 + 0.35 * few_own + 0.20 * few_others, 0.85 + 0.15 * few_others
        )
    used = slots != NONE
    at = (slots, lead[:, None])
    quiet = used / (1 + crowding(own.gpu_claims[at], arrays.gpu_claims[at]))
    gpu = quiet.sum(axis=1) / np.maximum(used.sum(axis=1), 1)
    scores: Floats = np.where(used[:, 0], 0.85 * node + 0.15 * gpu, node) * (lead != NONE)
    return scores


def crowding(own_claims: Ints, all_claims: Ints) -> Floats:
    return np.asarray(own_claims + _OTHERS_WEIGHT * (all_claims - own_claims), float)


def _fewness(counts: Ints, compared: Ints) -> Floats:
    """1 for the lowest of the compared counts, falling to 0 for the highest."""
    low, high = compared.min(), compared.max()
    fewness: Floats = 1 - (counts - low) / max(high - low, 1)
    return fewness


def locality(candidates: CandidateSet) -> Floats:
    """The share of the nodes that hold the artifact and the image, which count the same. A draft
    counts half, if any node has it."""
    spec, columns = candidates.spec, np.sort(candidates.columns, axis=1)
    distinct = (columns != NONE) & (np.diff(columns, axis=1, prepend=NONE) != 0)

    def nodes_with(name: str) -> Bools:
        key = ("artifact", name)
        return candidates.table.nodes_where(key, lambda m: name in m.node.inventory.artifacts)

    draft = nodes_with(spec.draft_artifact)
    draft_weight = _DRAFT_WEIGHT if draft.any() else 0.0
    held = nodes_with(spec.artifact) + draft_weight * draft
    weight = 1 + draft_weight
    if spec.image:
        image = parse_image(spec.image).key
        held += candidates.table.nodes_where(
            ("image", image), lambda m: image in m.node.inventory.image_keys
        )
        weight += bool(spec.artifact)
    held /= weight
    unknown = 1 + candidates.followers - (columns != NONE).sum(axis=1)
    scores: Floats = (held[columns] * distinct).sum(axis=1) / (distinct.sum(axis=1) + unknown)
    return scores


def offload(candidates: CandidateSet) -> Floats:
    """The share of the replica's layers that are on GPUs; 0 if it states none."""

    def on_gpu(replica: Replica, layers: int) -> float:
        if not replica.HasField("gpu_layers"):
            return 0.0
        return replica.gpu_layers / layers if layers else float(not replica.gpu_layers)

    return np.array(list(map(on_gpu, candidates.replicas, candidates.layers)))


def status(candidates: CandidateSet) -> Floats:
    """Whether the replica is serving: 1 if so, 0 if it or its node has failed, else a half."""

    def health(replica: Replica, node: Node) -> float:
        if node.state != Node.READY or replica.stop_cause == Replica.FAILURE:
            return 0.0
        return 1.0 if replica.ready_at and not node.cordoned else 0.5

    return np.array(list(map(health, candidates.replicas, candidates.nodes)))
