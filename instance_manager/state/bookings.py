"""The claims in workload records, indexed by node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from rpds import HashTrieMap

from instance_manager.state.specs import longest_run, spec_at
from instance_manager.v1.agent_pb2 import AttemptStatus
from instance_manager.v1.workload_pb2 import Part, Replica, Workload, WorkloadSpec


class Booking(NamedTuple):
    """One part's claim, as plain values: a message would keep its whole workload in memory."""

    workload_id: str
    attempt_id: str
    cpu_milli: int
    memory_bytes: int
    gpus: tuple[tuple[str, int], ...]  # UUID and bytes; 0 bytes is the whole GPU
    is_lead: bool
    # By its time limit: infinite if it has none, and 0 if it is being stopped.
    ends_by: float
    # A service's, which does not end by itself.
    is_lasting: bool
    is_steady: bool = False


def is_steady(part: Part | AttemptStatus) -> bool:
    """Running and ready, with nothing to remark."""
    return part.state == Part.RUNNING and part.ready and not (part.detail or part.over_claim)


def booking_of(workload: Workload, replica: Replica, rank: int, part: Part) -> Booking:
    claim, spec = part.claim, spec_at(workload, replica.revision)
    gpus = tuple([(gpu.uuid, gpu.memory_bytes) for gpu in claim.gpus[:]])
    is_stopping = bool(replica.stop_cause)
    return Booking(
        workload.id,
        replica.attempt_id,
        claim.cpu_milli,
        claim.memory_bytes,
        gpus,
        not rank,
        0 if is_stopping else replica.placed_at + longest_run(spec),
        spec.kind == WorkloadSpec.SERVICE and not is_stopping,
        is_steady(part),
    )


def rebook(
    bookings: HashTrieMap[str, tuple[Booking, ...]],
    edits: Iterable[tuple[Workload | None, Workload | None]],
) -> tuple[HashTrieMap[str, tuple[Booking, ...]], set[str]]:
    """Follow workloads from old to new. Also returns the nodes on which any replica changed."""
    dropped: defaultdict[str, set[str]] = defaultdict(set)
    added: defaultdict[str, list[Booking]] = defaultdict(list)
    for old, new in edits:
        before: dict[str, Replica] = {r.attempt_id: r for r in old.replicas[:]} if old else {}
        if new is not None:
            for replica in new.replicas[:]:
                if before.get(replica.attempt_id) == replica:
                    del before[replica.attempt_id]
                    continue
                for rank, part in enumerate(replica.parts[:]):
                    if part.state != Part.ENDED:
                        added[part.node].append(booking_of(new, replica, rank, part))
        for attempt_id, replica in before.items():
            for part in replica.parts[:]:
                dropped[part.node].add(attempt_id)
    touched = dropped.keys() | added.keys()
    for node in touched:
        kept = [held for held in bookings.get(node, ()) if held.attempt_id not in dropped[node]]
        now = tuple(sorted(kept + added[node]))
        bookings = bookings.insert(node, now) if now else bookings.discard(node)
    return bookings, touched
