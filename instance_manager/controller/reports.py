"""From agents' reports to changes of workloads."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Final

from instance_manager.state.snapshot import Snapshot, bookings_on, guard_of, loaded_at
from instance_manager.state.steps import Step
from instance_manager.state.tables import LOG_TAILS, copy_of, log_tail_key, version_of
from instance_manager.state.workload_lifecycle import latest_attempts, reported, save_and_tell
from instance_manager.v1.agent_pb2 import AttemptStatus, Report
from instance_manager.v1.cluster_pb2 import LogTail
from instance_manager.v1.workload_pb2 import Exit, Part

LOG_TAIL_BYTES: Final = 16 * 2**10


def report_steps(
    snapshot: Snapshot, reports: Mapping[str, Report], now: float
) -> tuple[list[Step], set[str]]:
    """One step for each workload that the reports change, and the nodes that had any news."""
    news: defaultdict[str, dict[tuple[str, str], AttemptStatus]] = defaultdict(dict)
    for node, report in reports.items():
        listed = {status.attempt_id: status for status in report.attempts}
        # No claim on the node is newer than its guard, so such a report knew of them all.
        # One from before a failover may have dropped attempts whose end the store has since lost.
        newest = max(version_of(guard_of(snapshot, node)), loaded_at(snapshot))
        is_current = report.applied_version >= newest
        for booking in bookings_on(snapshot, node):
            if status := listed.get(booking.attempt_id) or (_vanished(now) if is_current else None):
                news[booking.workload_id][booking.attempt_id, node] = status

    steps, nodes = [], set()
    for workload_id, statuses in news.items():
        record = snapshot.workloads[workload_id]
        draft, tails, changed = copy_of(record.value), [], set()
        latest = latest_attempts(record.value)
        for replica in draft.replicas:
            for rank, part in enumerate(replica.parts):
                status = statuses.get((replica.attempt_id, part.node))
                if status and (after := reported(part, status)) != part:
                    part.CopyFrom(after)
                    changed.add(part.node)
                    # A lost node's old attempt may end long after the one that replaced it.
                    is_latest = latest[replica.index].attempt_id == replica.attempt_id
                    if part.state == Part.ENDED and is_latest:
                        key = log_tail_key(workload_id, replica.index, rank)
                        tails.append(LOG_TAILS.put(key, _tail(status)))
        if changed:
            step = save_and_tell(record, draft, now)
            steps.append(Step((*step.writes, *tails), step.relied_on))
            nodes |= changed
    return steps, nodes


def _vanished(now: float) -> AttemptStatus:
    return AttemptStatus(state=Part.ENDED, exit=Exit(reason="its agent has lost it", at=now))


def _tail(status: AttemptStatus) -> LogTail:
    data = status.log_tail[-LOG_TAIL_BYTES:]
    offset = status.log_tail_offset + len(status.log_tail) - len(data)
    return LogTail(attempt_id=status.attempt_id, data=data, offset=offset)
