"""What services wait for: the end of a leaving replica's requests, and a roll-out's last step."""

import math
from functools import partial

from instance_manager.common.isolate import WORKLOAD, Isolate
from instance_manager.controller.gateways import Gateways
from instance_manager.state.draining import LINGER_SECONDS
from instance_manager.state.revisions import fallback_revision, stable_at
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.tables import Record, copy_of
from instance_manager.state.transactions import Transaction
from instance_manager.state.workload_index import WorkloadIndex
from instance_manager.state.workload_lifecycle import is_service, save
from instance_manager.v1.workload_pb2 import Replica, Workload


class ServiceTimers:
    """Ends each drain once its requests have ended or its deadline has come, and records that a
    roll-out has finished.

    The end of a drain is committed before any agent hears of it. So a replica's parts all stop
    together, and a new leader carries on from the record.
    """

    def __init__(self, gateways: Gateways) -> None:
        self._gateways, self._waiting = gateways, WorkloadIndex(_if_waiting, only_special=True)
        # When the latest call next has something to do, if no gateway reports before.
        self.wake_at = math.inf

    def transactions(
        self, snapshot: Snapshot, now: float, max_grace: float, isolate: Isolate
    ) -> list[Transaction]:
        self.wake_at = math.inf
        made = (
            isolate(WORKLOAD, key, partial(self._step, snapshot.workloads[key], now, max_grace))
            for key in sorted(self._waiting.at(snapshot).get(True, ()))
        )
        return list(filter(None, made))

    def _step(self, record: Record[Workload], now: float, max_grace: float) -> Transaction | None:
        service, changes = record.value, {}
        times = [_finishes_at(service)]
        for position, replica in enumerate(service.replicas):
            if replica.drain_deadline:
                deadline = self._deadline(replica, record.version, now, max_grace)
                times += (deadline, replica.draining_since + LINGER_SECONDS)
                if deadline != replica.drain_deadline:
                    changes[position] = deadline
        self.wake_at = min([self.wake_at, *(time for time in times if time > now)])
        if not changes and times[0] > now:
            return None
        draft = copy_of(service)
        for position, deadline in changes.items():
            replica = draft.replicas[position]
            replica.drain_deadline = deadline
            if not deadline and now < replica.draining_since + LINGER_SECONDS:
                replica.draining_since = 0  # It has not waited here, so its agent does the waiting.
        return save(record, draft, now)

    def _deadline(self, replica: Replica, version: int, now: float, max_grace: float) -> float:
        """The deadline that the replica should have now, or 0 if its drain is over."""
        since = replica.draining_since
        # The cap is stored, so that backfill plans by it.
        deadline = min(replica.drain_deadline, since + max(max_grace, LINGER_SECONDS))
        if deadline <= now or not self._gateways.is_any_live():
            return 0
        has_lingered = since + LINGER_SECONDS <= now
        return (
            0
            if has_lingered and self._gateways.is_drained(replica.attempt_id, version)
            else deadline
        )


def _finishes_at(service: Workload) -> float:
    return math.inf if fallback_revision(service) is None else stable_at(service)


def _if_waiting(workload: Workload) -> bool | None:
    if not is_service(workload):
        return None
    is_draining = any(replica.drain_deadline for replica in workload.replicas)
    return is_draining or _finishes_at(workload) < math.inf or None
