"""The server's share in the collect phase: taking agents' results, and ending the wait for them."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Final

from instance_manager.common.isolate import WORKLOAD, Isolate
from instance_manager.common.units import format_duration
from instance_manager.state.kept.owed import give_up, stop_waiting, take_collect_report, write_off
from instance_manager.state.limits.check import within_limits
from instance_manager.state.snapshot import Snapshot, is_unreadable, owing_workloads
from instance_manager.state.tables import NODES, Record, copy_of
from instance_manager.state.transactions import Transaction
from instance_manager.state.workload_lifecycle import save_with_event
from instance_manager.v1.agent_pb2 import AttemptStatus
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.workload_pb2 import Workload

# Well above the time between two sweeps of the loop.
_LEAST_GAP_SECONDS: Final = 5.0


def take_collect_reports(
    draft: Workload, statuses: Mapping[tuple[str, str], AttemptStatus], now: float, wait: float
) -> bool:
    """`statuses` is by attempt id and node. Returns whether they changed the draft."""
    before = [copy_of(owed) for owed in draft.owed]
    for owed in draft.owed[:]:
        if (status := statuses.get((owed.attempt_id, owed.node))) and status.HasField("collect"):
            take_collect_report(draft, owed, within_limits(status.collect), now, wait)
    return before != draft.owed[:]


class CollectDeadlines:
    """Stops waiting for kept files whose node is lost or removed, or whose deadline has passed."""

    def __init__(self) -> None:
        self._watching_since = self._last_look = -math.inf

    def transactions(
        self, snapshot: Snapshot, now: float, wait: float, isolate: Isolate
    ) -> list[Transaction]:
        # No node could store anything while no server led, or while this one was frozen or had no
        # store. After such a gap, the wait begins afresh.
        if not 0 <= now - self._last_look <= max(_LEAST_GAP_SECONDS, wait / 4):
            self._watching_since = now
        self._last_look = now
        may_expire = now >= self._watching_since + wait
        changes = (
            isolate(WORKLOAD, key, partial(_check, snapshot, record, now, wait, may_expire))
            for key, record in owing_workloads(snapshot).items()
        )
        return list(filter(None, changes))


def _check(
    snapshot: Snapshot, record: Record[Workload], now: float, wait: float, may_expire: bool
) -> Transaction | None:
    draft = copy_of(record.value)
    for owed in draft.owed[:]:
        node = snapshot.nodes.get(owed.node)
        if not node and not is_unreadable(snapshot, NODES, owed.node):
            write_off(draft, owed, "its machine is gone")
        elif node and node.value.state == Node.LOST and not owed.late:
            stop_waiting(draft, owed, "the node is lost")
        elif may_expire and now >= owed.deadline:
            if owed.late:
                write_off(draft, owed, "")
            else:
                cause = f" ({owed.detail})" * bool(owed.detail)
                give_up(draft, owed, f"they did not arrive within {format_duration(wait)}{cause}")
    return None if draft == record.value else save_with_event(record, draft, now)
