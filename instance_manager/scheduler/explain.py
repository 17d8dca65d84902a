"""Why a workload lacks replicas, in words and numbers."""

from instance_manager.common.units import plural
from instance_manager.scheduler.filters import Fit, refusals
from instance_manager.scheduler.placing import most_replicas
from instance_manager.state.snapshot import Snapshot
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.workload_pb2 import Part, Workload


def shortfall(fit: Fit, nodes: int, at_least: int) -> str:
    """Why `at_least` replicas of so many nodes each find no room."""
    if not fit.ledger.names:
        return "no node has joined; start one with `gim agent`"
    room, fitting = most_replicas(fit, nodes, at_least), int(fit.nodes.sum())
    if room >= at_least:
        return "waiting for its turn"
    reasons = refusals(fit)
    if room:
        reasons.insert(0, f"room for {room} of the {at_least} replicas that must start together")
    elif fitting:
        reasons.insert(0, f"room on {fitting} of the {nodes} nodes that a replica spans")
    free = int(fit.free_gpus[:, fit.arrays.is_open].sum())
    needed = fit.shape.gpus * nodes * at_least
    if fit.shape.whole and 1 < needed <= free and (fit.gpus.sum(axis=0) % fit.shape.gpus).any():
        reasons.append(f"{plural(free, 'GPU')} are free in all, but fragmented")
    return "; ".join(reasons)


def trouble_with_parts(snapshot: Snapshot, workload: Workload) -> str:
    """What holds up the parts that are placed, if anything."""
    for replica in workload.replicas:
        for part in replica.parts:
            node = snapshot.nodes.get(part.node)
            if part.state != Part.ENDED and node and node.value.state != Node.READY:
                return f"node {part.node} is not answering; its claims are kept"
            if part.detail and not part.ready and part.state != Part.ENDED:
                return f"replica {replica.index} on {part.node}: {part.detail}"
    return ""
