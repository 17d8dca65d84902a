"""What a scheduler returns."""

from typing import NamedTuple

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from instance_manager.common.amounts import Amounts
from instance_manager.v1.workload_pb2 import Replica

Stop = tuple[str, Replica.StopCause.ValueType]  # an attempt's id, and why


class PlacedPart(NamedTuple):
    """Where one part of a replica goes, and what it claims there."""

    node: str
    amounts: Amounts
    gpus: tuple[tuple[str, int], ...]  # UUID and bytes; 0 bytes is the whole GPU
    is_exclusive: bool = False

    @property
    def cpu_milli(self) -> int:
        return self.amounts.cpu_milli

    @property
    def memory_bytes(self) -> int:
        return self.amounts.memory_bytes


class Placement(NamedTuple):
    """One new replica, with a part on each node that it spans. The first part leads."""

    replica_index: int
    parts: tuple[PlacedPart, ...]
    gpu_layers: int | None = None
    # Each scorer's points for the lead's node.
    scores: tuple[tuple[str, float], ...] = ()


def add_replica(
    replicas: RepeatedCompositeFieldContainer[Replica], placement: Placement
) -> Replica:
    # Setting fields one by one takes half the time that keywords do.
    replica = replicas.add()
    replica.index = placement.replica_index
    if placement.gpu_layers is not None:
        replica.gpu_layers = placement.gpu_layers
    for scorer, points in placement.scores:
        replica.scores[scorer] = points
    for node, amounts, gpus, _ in placement.parts:
        part = replica.parts.add()
        part.node, claim = node, part.claim
        amounts.write_to(claim)
        for uuid, size in gpus:
            gpu = claim.gpus.add()
            gpu.uuid, gpu.memory_bytes = uuid, size
    return replica


class Decision(NamedTuple):
    """What to do about one workload.

    It may be committed only while the workload, and the guard of each node that it places a part
    on, still have the versions that they had in the plan's snapshot.
    """

    workload_id: str
    place: tuple[Placement, ...] = ()
    stop: tuple[Stop, ...] = ()
    # The users, projects and arrays whose quotas it draws on. Each has a guard, as a node has.
    quotas: tuple[str, ...] = ()
    # Other workloads' attempts to stop, by workload and attempt id.
    preempt: tuple[tuple[str, str], ...] = ()
    # The nominated nodes: those where these stops make room for it.
    promised_nodes: tuple[str, ...] = ()
    # The revision of the replicas that it places, if that is not the latest.
    revision: int | None = None


class Plan(NamedTuple):
    """What one scheduling cycle decided. Nothing has happened until it is committed."""

    decisions: tuple[Decision, ...]
    # When a back-off or another timer next runs out; infinite if none is running.
    wake_at: float
    # Records and scorers that failed, and were passed over.
    problems: tuple[str, ...]
