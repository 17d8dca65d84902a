"""The claims in workload records, indexed by node."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Final, NamedTuple

from rpds import HashTrieMap

from instance_manager.common.amounts import Amounts, amounts_of
from instance_manager.state.specs import has_lead_ended, longest_run, prepared_at, spec_at
from instance_manager.state.tables import Record
from instance_manager.v1.agent_pb2 import AttemptStatus
from instance_manager.v1.workload_pb2 import Part, Replica, Workload, WorkloadSpec

_GPU_CLAIM: Final = operator.attrgetter("uuid", "memory_bytes")


class ClaimEntry(NamedTuple):
    """One part's claim, as plain values: a message would keep its whole workload in memory."""

    workload_id: str
    attempt_id: str
    amounts: Amounts
    gpus: tuple[tuple[str, int], ...]  # UUID and bytes; 0 bytes is the whole GPU
    is_lead: bool
    # When its time limit ends it: infinite if it has none. If it is being stopped: its drain
    # deadline while it finishes its requests, and then 0.
    ends_by: float
    # Whether it belongs to a service, and so does not end by itself.
    is_service: bool
    is_steady: bool = False
    # Whether it holds its whole node.
    is_exclusive: bool = False


def is_steady(part: Part | AttemptStatus) -> bool:
    """Running and ready, with nothing to remark."""
    return part.state == Part.RUNNING and part.ready and not (part.detail or part.over_claim)


def update_claims(
    claims: HashTrieMap[str, tuple[ClaimEntry, ...]],
    edits: Iterable[tuple[Record[Workload] | None, Record[Workload] | None]],
) -> tuple[HashTrieMap[str, tuple[ClaimEntry, ...]], set[str]]:
    """Follow workloads from old to new. Also returns the nodes on which any replica changed."""
    dropped: defaultdict[str, set[str]] = defaultdict(set)
    added: defaultdict[str, list[ClaimEntry]] = defaultdict(list)
    for old, new in edits:
        before: dict[str, Replica] = {}
        if old and (replicas := old.value.replicas):
            before = {replica.attempt_id: replica for replica in replicas[:]}
        if new and (replicas := new.value.replicas):
            for replica in replicas[:]:
                if before and before.get(replica.attempt_id) == replica:
                    del before[replica.attempt_id]
                else:
                    _add_claims(added, new.value, replica)
        for attempt_id, replica in before.items():
            for part in replica.parts[:]:
                dropped[part.node].add(attempt_id)
    touched = dropped.keys() | added.keys()
    for node in touched:
        gone = dropped.get(node, ())
        remaining = [held for held in claims.get(node, ()) if held.attempt_id not in gone]
        now = tuple(sorted(remaining + added[node]))
        claims = claims.insert(node, now) if now else claims.discard(node)
    return claims, touched


def _add_claims(
    by_node: Mapping[str, list[ClaimEntry]], workload: Workload, replica: Replica
) -> None:
    spec = spec_at(workload, replica.revision)
    ends_by, is_service = replica.drain_deadline, False
    if not (replica.stop_cause or has_lead_ended(spec, replica)):
        ends_by, is_service = (
            prepared_at(spec, replica) + longest_run(spec),
            spec.kind == WorkloadSpec.SERVICE,
        )
    for rank, part in enumerate(replica.parts[:]):
        if part.state != Part.ENDED:
            claim = part.claim
            entry = ClaimEntry(
                workload.id,
                replica.attempt_id,
                amounts_of(claim),
                tuple(map(_GPU_CLAIM, claim.gpus[:])),
                not rank,
                ends_by,
                is_service,
                is_steady(part),
                spec.exclusive,
            )
            by_node[part.node].append(entry)
