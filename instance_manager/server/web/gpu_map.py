"""Every GPU with its holders and its health."""

import heapq
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Final

from instance_manager.common.gpu_state import gpu_states
from instance_manager.common.nodes import gpu_trouble, pool_of
from instance_manager.server.queries.titles import title
from instance_manager.server.web.formatting import Row, clipped, node_states, to_json
from instance_manager.state.follower import Follower
from instance_manager.state.gpus import reserved_gpus
from instance_manager.state.snapshot import Snapshot, claims_on
from instance_manager.v1.node_pb2 import Gpu, Node

_MAX_NODES: Final = 5_000
_MAX_CLAIMS: Final = 20  # listed for one GPU

# The bytes held, or 0 for all of them, and the workload's id.
_Claim = tuple[int, str]


class GpuMap:
    """Keeps each node's JSON until the node or its claims or reservations change."""

    def __init__(self) -> None:
        self._follower = Follower()
        self._nodes: dict[str, str] = {}
        self._reserved: dict[str, dict[str, str]] = {}

    def json(self, snapshot: Snapshot, now: float) -> str:
        reserved = reserved_gpus(snapshot, now)
        with self._follower.advance(snapshot) as changes:
            stale = changes.nodes | changes.claimed
            if reserved != self._reserved:
                stale.update(reserved, self._reserved)
            kept = {name: text for name, text in self._nodes.items() if name not in stale}
            names = heapq.nsmallest(_MAX_NODES, snapshot.nodes)
            self._nodes = {
                name: kept.get(name) or to_json(_node(snapshot, name, reserved.get(name, {})))
                for name in names
            }
            self._reserved = reserved
        return f"[{','.join(self._nodes.values())}]"


def _node(snapshot: Snapshot, name: str, reserved: Mapping[str, str]) -> Row:
    node = snapshot.nodes[name].value
    claims: defaultdict[str, list[_Claim]] = defaultdict(list)
    for claim in claims_on(snapshot, name):
        for uuid, size in claim.gpus:
            claims[uuid].append((size, claim.workload_id))
    row: Row = {
        "name": name,
        "pool": pool_of(node.inventory),
        "states": node_states(node),
        "cordonReason": node.cordon_reason * node.cordoned,
        **_silence(node),
        "note": clipped(node.inventory.trouble or node.inventory.no_gpu_reason),
        "gpus": [
            _gpu(snapshot, node, gpu, claims[gpu.uuid], reserved.get(gpu.uuid, ""))
            for gpu in node.inventory.gpus
        ],
    }
    # The page redraws a node only when this differs.
    return row | {"stamp": zlib.crc32(to_json(row).encode())}


def _silence(node: Node) -> Row:
    times = {"lastHeard": node.last_heard_at, "lastHeardBefore": node.last_heard_before}
    return {key: at for key, at in times.items() if at and node.state != Node.READY}


def _gpu(snapshot: Snapshot, node: Node, gpu: Gpu, claims: list[_Claim], reservation: str) -> Row:
    trouble = gpu_trouble(node, gpu)
    states = gpu_states(node, gpu, [size for size, _ in claims], bool(reservation))
    optional = {
        "bytes": gpu.memory_bytes,
        "fake": gpu.fake,
        "exclusive": gpu.exclusive,
        "claims": [_claim(snapshot, *claim) for claim in heapq.nlargest(_MAX_CLAIMS, claims)],
        "unlisted": max(0, len(claims) - _MAX_CLAIMS),
        "foreign": len(gpu.foreign_pids),
        "foreignBytes": gpu.foreign_bytes,
        "trouble": clipped(trouble),
        "reservation": reservation,
        # UUIDs do not compress, so they are sent only where an operator will need one.
        "uuid": trouble and clipped(gpu.uuid),
    }
    return {"index": gpu.index, "model": clipped(gpu.model), "states": states} | {
        key: value for key, value in optional.items() if value
    }


def _claim(snapshot: Snapshot, size: int, workload_id: str) -> Row:
    workload = snapshot.workloads[workload_id].value
    row: Row = {"id": workload_id, "name": title(workload), "owner": workload.owner, "bytes": size}
    return row | {"project": project} if (project := workload.spec.project) else row
