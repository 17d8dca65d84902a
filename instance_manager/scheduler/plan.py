"""What a scheduler returns."""

from typing import NamedTuple

from instance_manager.state.bookings import claim_of
from instance_manager.v1.workload_pb2 import Replica

Stop = tuple[str, Replica.StopCause.ValueType]  # an attempt's id, and why


class PlacedPart(NamedTuple):
    node: str
    cpu_milli: int
    memory_bytes: int
    gpus: tuple[tuple[str, int], ...]  # UUID and bytes; 0 bytes is the whole GPU


class Placement(NamedTuple):
    replica_index: int
    parts: tuple[PlacedPart, ...]
    gpu_layers: int | None = None
    # Each scorer's points for the lead's node.
    scores: tuple[tuple[str, float], ...] = ()


def replica_of(placement: Placement) -> Replica:
    replica = Replica(index=placement.replica_index, gpu_layers=placement.gpu_layers)
    replica.scores.update(dict(placement.scores))
    for node, cpu_milli, memory_bytes, gpus in placement.parts:
        replica.parts.add(node=node, claim=claim_of(cpu_milli, memory_bytes, gpus))
    return replica


class Decision(NamedTuple):
    """One step. It holds only while the workload, and the guard of each node that it places a
    part on, are at their versions in the plan's snapshot."""

    workload_id: str
    place: tuple[Placement, ...] = ()
    stop: tuple[Stop, ...] = ()
    # The accounts with a quota that it draws on. Each has a guard, as a node has.
    quotas: tuple[str, ...] = ()
    # Other workloads' attempts to stop, by workload and attempt id.
    preempt: tuple[tuple[str, str], ...] = ()
    # Where these stops make the room that it is to get.
    promised_nodes: tuple[str, ...] = ()


class Plan(NamedTuple):
    decisions: tuple[Decision, ...]
    # When a back-off or another timer next runs out; infinite if none is running.
    wake_at: float
    # Records and scorers that failed, and were passed over.
    problems: tuple[str, ...]
