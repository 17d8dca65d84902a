"""Recognising, in the last output of a part that failed, a known trouble with a launcher."""

from typing import Final

from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.workload_pb2 import Part, WorkloadSpec

# Python's own words, as DeepSpeed and vLLM call int() on each entry of CUDA_VISIBLE_DEVICES.
_NOT_AN_INDEX: Final = b"invalid literal for int() with base 10: '"
_DEEPSPEED_IGNORES_IT: Final = b"but ignoring it because one or several of --include/--exclude/"


def advice_for(spec: WorkloadSpec, part: Part, log_tail: bytes, node: Node | None) -> str:
    """What its owner should change; empty if the output shows nothing that gim knows."""
    # Where a job can open only its own GPUs, DeepSpeed's notice says nothing of why it failed.
    if _DEEPSPEED_IGNORES_IT in log_tail and not (node and "gpus" in node.inventory.isolation):
        return (
            "deepspeed ignored the GPUs that it was given; "
            "drop its --num_gpus, --num_nodes, --include and --exclude"
        )
    # A MIG slice has no index, so the flag would not help.
    uuids = (gpu.uuid for gpu in part.claim.gpus if not gpu.uuid.startswith("MIG-"))
    if not spec.gpu_indexes and any(_NOT_AN_INDEX + uuid.encode() in log_tail for uuid in uuids):
        return "the program took a GPU's UUID for an index; submit it with --gpu-indexes"
    return ""
