"""From agents' reports to changes of workloads."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import Final

from instance_manager.common.isolate import WORKLOAD, Isolate, unisolated
from instance_manager.controller.agents.advice import advice_for
from instance_manager.controller.agents.collecting import take_collect_reports
from instance_manager.controller.agents.image_pins import ImagePins
from instance_manager.reconciler.config import Timeouts
from instance_manager.scheduler.queue.turns import by_turns
from instance_manager.state.claims import is_steady
from instance_manager.state.kept.owed import begin_owing
from instance_manager.state.limits.check import within_limits
from instance_manager.state.limits.maxima import MAX_PARTS, MAX_REPORTED_ATTEMPTS
from instance_manager.state.snapshot import Snapshot, claims_on, guard_of, loaded_at, owed_by
from instance_manager.state.specs import needs_preparing, spec_at
from instance_manager.state.tables import LOG_TAILS, Record, copy_of, log_tail_key, version_of
from instance_manager.state.transactions import Transaction, merged
from instance_manager.state.workload_lifecycle import (
    is_active,
    latest_attempts,
    save_with_event,
    take_report,
)
from instance_manager.v1.agent_pb2 import AttemptStatus, Report
from instance_manager.v1.cluster_pb2 import LogTail
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.workload_pb2 import Exit, Part, Workload

LOG_TAIL_BYTES: Final = 16 * 2**10


def bounded_report(report: Report, newest_version: int) -> Report:
    """The report as the loop may keep it. Each status is cut to its limits only if it is news.

    `newest_version` is that of the latest set of assignments that any node can have been given. A
    report that claims a later one, or that had to be cut, proves nothing by leaving an attempt out,
    and so it is given the version 0.
    """
    if report.applied_version <= newest_version and len(report.attempts) <= MAX_REPORTED_ATTEMPTS:
        return report
    bounded = copy_of(report)
    bounded.applied_version = 0
    del bounded.attempts[MAX_REPORTED_ATTEMPTS:]
    return bounded


def report_transactions(
    snapshot: Snapshot,
    reports: Mapping[str, Report],
    now: float,
    isolate: Isolate = unisolated,
    most: int | None = None,
    pins: ImagePins | None = None,
    collect_seconds: float = Timeouts.collect,
    applied_versions: Mapping[str, int] = MappingProxyType({}),
) -> tuple[list[Transaction], set[str]]:
    """A transaction for each workload that the reports change, and the nodes that had news.

    At most `most` workloads are changed, with owners taking turns. The rest stays news.
    `applied_versions` has that of each node's latest report to this leader.
    """
    news: defaultdict[str, dict[tuple[str, str], AttemptStatus]] = defaultdict(dict)
    for node, report in reports.items():
        listed = {status.attempt_id: status for status in report.attempts[:]}
        # No claim on the node is newer than its guard, so such a report knew of them all.
        # One from before a failover may have dropped attempts whose end the store has since lost.
        newest = max(version_of(guard_of(snapshot, node)), loaded_at(snapshot))
        is_current = report.applied_version >= newest
        for claim in claims_on(snapshot, node):
            status = listed.get(claim.attempt_id)
            if not status and is_current:
                status = _vanished(claim.attempt_id, now)
            # A report lists all that its node runs, and nearly all of that has not changed.
            if status and not (claim.is_steady and is_steady(status)):
                news[claim.workload_id][claim.attempt_id, node] = status
        for workload_id, attempt_id in sorted(owed_by(snapshot, node)):
            if status := listed.get(attempt_id):
                news[workload_id][attempt_id, node] = status

    transactions, nodes = list[Transaction](), set[str]()
    is_too_much = most is not None and len(news) > most
    for key in by_turns(news, lambda k: snapshot.workloads[k].value.owner) if is_too_much else news:
        statuses, record, transaction = news[key], snapshot.workloads[key], None
        if len(transactions) != most:
            work = partial(
                _apply, snapshot, record, statuses, now, pins, collect_seconds, applied_versions
            )
            transaction = isolate(WORKLOAD, key, work)
        # The reports about a workload that is set aside stay news until they can be applied.
        if transaction is None or transaction.writes:
            nodes.update(node for _, node in statuses)
        if transaction and transaction.writes:
            transactions.append(transaction)
    return transactions, nodes


def _awaits_lead(
    snapshot: Snapshot,
    workload: Workload,
    statuses: Mapping[tuple[str, str], AttemptStatus],
    applied_versions: Mapping[str, int],
) -> bool:
    """Whether another part of a `lead_only` job has ended, and its lead's node has yet to catch up.

    That part may have been stopped because the lead had exited, in a commit that the store has
    since lost. Its end would then fail a job that has succeeded.
    """
    for replica in filter(is_active, workload.replicas):
        lead, *others = replica.parts
        node = snapshot.nodes.get(lead.node)
        # Until it has this leader's assignments, it leaves out an end that it believes is stored.
        is_behind = applied_versions.get(lead.node, -1) < loaded_at(snapshot)
        if is_behind and node and node.value.state != Node.LOST and lead.state != Part.ENDED:
            reported = (statuses.get((replica.attempt_id, part.node)) for part in others)
            if any(status and status.state == Part.ENDED for status in reported):
                return True
    return False


def _apply(
    snapshot: Snapshot,
    record: Record[Workload],
    statuses: Mapping[tuple[str, str], AttemptStatus],
    now: float,
    pins: ImagePins | None,
    collect_seconds: float,
    applied_versions: Mapping[str, int],
) -> Transaction | None:
    """`statuses` is by attempt id and node. The transaction is empty if they change nothing, and
    None if they must wait."""
    draft, ended, is_changed = copy_of(record.value), [], False
    if draft.spec.lead_only and _awaits_lead(snapshot, draft, statuses, applied_versions):
        return None
    if draft.owed:
        is_changed = take_collect_reports(draft, statuses, now, collect_seconds)
    for replica in draft.replicas[:]:
        spec = spec_at(draft, replica.revision)
        for rank, part in enumerate(replica.parts[:]):
            if not (status := statuses.get((replica.attempt_id, part.node))):
                continue
            if pins and spec.image:
                digest: str | None = pins.digest_for(draft, replica)
                if not digest and status.state == part.state == Part.ASSIGNED:
                    digest = pins.propose(draft, replica, status.image_digest)
                if digest is None:
                    return None
                is_changed |= replica.image_digest != digest
                replica.image_digest = digest
            if needs_preparing(spec):
                is_changed |= _note_prepared(part, status, now)
            if take_report(part, status := within_limits(status)):
                is_changed = True
                if part.state == Part.ENDED and part.exit.code and part.claim.gpus:
                    node = found.value if (found := snapshot.nodes.get(part.node)) else None
                    part.detail = advice_for(spec, part, status.log_tail, node) or part.detail
                if part.state == Part.ENDED and part.started_at and draft.spec.keep:
                    begin_owing(draft, replica, rank, now, collect_seconds)
                ended += [(replica.index, rank, status)] * (part.state == Part.ENDED)
    if not is_changed:
        return Transaction()
    saved = save_with_event(record, draft, now)
    if pins and (pinning := pins.proposed_by(draft)).writes:
        saved = merged([saved, pinning])
    if ended:
        return merged([saved, _tails(record.value, ended)])
    # A large record keeps only the start of a detail, so the rest of one is no news.
    is_same = any(status.detail for status in statuses.values()) and draft == record.value
    return Transaction() if is_same else saved


def _note_prepared(part: Part, status: AttemptStatus, now: float) -> bool:
    """Record when the part had all that it must fetch. Returns whether that is news."""
    is_news = not part.prepared_at and (status.prepared or status.state == Part.RUNNING)
    if is_news:
        part.prepared_at = now
    return is_news


def _vanished(attempt_id: str, now: float) -> AttemptStatus:
    exit = Exit(reason="its agent has lost it", at=now)
    return AttemptStatus(attempt_id=attempt_id, state=Part.ENDED, exit=exit)


def _tails(workload: Workload, ended: list[tuple[int, int, AttemptStatus]]) -> Transaction:
    """Store the end of each ended attempt's log.

    An attempt on a lost node may end long after its replacement has. Its log is left out, so that
    it does not overwrite the newer one.
    """
    latest = latest_attempts(workload)
    return Transaction(
        tuple(
            LOG_TAILS.put(log_tail_key(workload.id, index, rank), _tail(status))
            for index, rank, status in ended[:MAX_PARTS]  # More might not fit one commit.
            if latest[index].attempt_id == status.attempt_id
        )
    )


def _tail(status: AttemptStatus) -> LogTail:
    data = status.log_tail[-LOG_TAIL_BYTES:]
    offset = status.log_tail_offset + len(status.log_tail) - len(data)
    return LogTail(attempt_id=status.attempt_id, data=data, offset=offset)
