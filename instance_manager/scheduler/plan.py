"""What a scheduler returns."""

from typing import NamedTuple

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


class Decision(NamedTuple):
    """One step. It holds only while the workload, and the guard of each node that it places a
    part on, are at their versions in the plan's snapshot."""

    workload_id: str
    place: tuple[Placement, ...] = ()
    stop: tuple[Stop, ...] = ()


class Plan(NamedTuple):
    decisions: tuple[Decision, ...]
    # When a back-off or another timer next runs out; infinite if none is running.
    wake_at: float
    # Records and scorers that failed, and were passed over.
    problems: tuple[str, ...]
