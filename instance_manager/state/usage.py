"""The GPU time that users and projects have used.

An attempt that ends writes a charge of its own, and a later pass adds the charges to their
accounts and to the ledger. Writing to the account directly would make two attempts that end
together conflict.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Final

from instance_manager.state.ledger.charges import LiveSummary, charge_for, spans_of
from instance_manager.state.ledger.pages import EARLIER_RELEASE, Span, note_gap, post
from instance_manager.state.snapshot import (
    Snapshot,
    charges_of,
    claims_on,
    is_unreadable,
    usage_records,
)
from instance_manager.state.tables import CHARGES, USAGE, Record, copy_of, version_of
from instance_manager.state.transactions import Transaction
from instance_manager.v1.ledger_pb2 import Charge, UsageAccount
from instance_manager.v1.queue_pb2 import Usage

_SMALL_GPU_SECONDS: Final = 1.0


def faded(usage: UsageAccount, now: float, half_life: float) -> float:
    return usage.recent_gpu_seconds * math.pow(0.5, max(0, now - usage.recent_at) / half_life)


def has_missed_charges(account: UsageAccount) -> bool:
    """Whether its latest charges were settled by a release that keeps no ledger."""
    return account.gpu_seconds != account.ledger_gpu_seconds


def settle_charges(
    snapshot: Snapshot, now: float, half_life: float, may_wait: bool = False
) -> list[Transaction]:
    """With `may_wait`, the charges of very short jobs are left to share a later commit. Larger
    ones never wait, as fair share counts only those that are settled."""
    amounts = (record.value.gpu_seconds for record in charges_of(snapshot).values())
    if may_wait and all(total < _SMALL_GPU_SECONDS for total in itertools.accumulate(amounts)):
        return []
    by_account: defaultdict[str, dict[str, Record[Charge]]] = defaultdict(dict)
    # The charges of an account whose record is damaged stay as they are, and hold up no others.
    charges = (
        (key, attempt_id, record)
        for attempt_id, record in charges_of(snapshot).items()
        if not is_unreadable(snapshot, USAGE, key := f"{record.value.user}/{record.value.project}")
    )
    for key, attempt_id, record in itertools.islice(charges, 10_000):
        by_account[key][attempt_id] = record
    return [_settle(snapshot, key, own, now, half_life) for key, own in by_account.items()]


def _settle(
    snapshot: Snapshot, key: str, charges: dict[str, Record[Charge]], now: float, half_life: float
) -> Transaction:
    record = usage_records(snapshot).get(key)
    account = copy_of(record.value) if record else UsageAccount()
    missing_until = account.recent_at if has_missed_charges(account) else 0
    account.recent_gpu_seconds, account.recent_at = faded(account, now, half_life), now
    writes, conditions, spans = [], [USAGE.at(key, version_of(record))], list[Span]()
    for attempt_id, (charge, version) in charges.items():
        account.gpu_seconds += charge.gpu_seconds
        account.recent_gpu_seconds += charge.gpu_seconds
        writes.append(CHARGES.delete(attempt_id))
        conditions.append(CHARGES.at(attempt_id, version))
        spans += spans_of(charge, snapshot.nodes)
        if not charge.end:  # An earlier release wrote it, and did not say when it was used.
            missing_until = now
    account.user, account.project = charge.user, charge.project
    account.ledger_gpu_seconds = account.gpu_seconds
    writes += USAGE.put(key, account), *post(spans, attempt_id)
    if missing_until:
        writes.append(note_gap(f"{EARLIER_RELEASE} {key}", missing_until))
    return Transaction(tuple(writes), tuple(conditions))


def open_charges(
    snapshot: Snapshot, now: float, live_summary: LiveSummary | None = None
) -> Iterator[Charge]:
    """What running work has used so far, and the charges that are not yet settled."""
    holders = {b.workload_id for node in snapshot.nodes for b in claims_on(snapshot, node)}
    for workload, _ in map(snapshot.workloads.__getitem__, holders):
        for replica in workload.replicas:
            if replica.stop_cause != replica.NODE_LOST:
                yield charge_for(workload, replica, now, live_summary)
    yield from (record.value for record in charges_of(snapshot).values())


def usage_so_far(snapshot: Snapshot, now: float, half_life: float) -> list[Usage]:
    """By user and project, with running work and charges that are not yet settled."""
    totals: dict[tuple[str, str], Usage] = {}

    def add(usage: UsageAccount | Charge, recent: float) -> None:
        blank = Usage(user=usage.user, project=usage.project, recent_at=now)
        total = totals.setdefault((usage.user, usage.project), blank)
        total.gpu_seconds += usage.gpu_seconds
        total.recent_gpu_seconds += recent

    for account, _ in usage_records(snapshot).values():
        add(account, faded(account, now, half_life))
    for charge in open_charges(snapshot, now):
        add(charge, charge.gpu_seconds)
    return [totals[key] for key in sorted(totals) if totals[key].gpu_seconds]
