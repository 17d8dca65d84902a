"""Leases' timers. Renewals stay in memory, so a new server gives every lease its full time."""

from functools import partial
from typing import Final

from instance_manager.common.clock import Clock
from instance_manager.common.isolate import WORKLOAD, Isolate
from instance_manager.state.follower import Follower
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.tables import Record, copy_of
from instance_manager.state.transactions import Transaction
from instance_manager.state.workload_lifecycle import conclude, is_lease, save_with_event
from instance_manager.v1.workload_pb2 import Workload

# After a gap this long in our own looking, we were frozen or cut off from the store, and no
# renewal could have reached us.
_BLIND_SECONDS: Final = 3.0


class LeaseExpiry:
    """Ends the leases whose holders have stopped renewing them."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._renewed: dict[str, float] = {}
        self._follower = Follower()
        self._last_look = clock.monotonic()

    def renew(self, workload_id: str) -> None:
        """Safe from any thread. An entry for a lease that has ended goes at the next sweep."""
        self._renewed[workload_id] = self._clock.monotonic()

    def follow(self, snapshot: Snapshot) -> None:
        with self._follower.advance(snapshot) as changes:
            if changes.is_reset:  # A store that lost commits gives their ids to other work.
                self._renewed.clear()
            for workload_id in changes.special:
                if (record := snapshot.workloads.get(workload_id)) and is_lease(record.value):
                    self._renewed.setdefault(workload_id, self._clock.monotonic())

    def expiries(self, snapshot: Snapshot, isolate: Isolate) -> list[Transaction]:
        now, transactions = self._clock.monotonic(), []
        was_blind, self._last_look = now - self._last_look > _BLIND_SECONDS, now
        for workload_id, renewed in self._renewed.copy().items():
            record = snapshot.workloads.get(workload_id)
            if not record or not is_lease(record.value) or record.value.HasField("outcome"):
                del self._renewed[workload_id]
            elif was_blind:
                self.renew(workload_id)
            elif now - renewed >= record.value.spec.lease_seconds:
                expire = partial(_expire, record, self._clock.time())
                transactions.append(isolate(WORKLOAD, workload_id, expire))
        return list(filter(None, transactions))


def _expire(record: Record[Workload], now: float) -> Transaction:
    draft = copy_of(record.value)
    conclude(draft, Workload.FAILED, "expired: its holder stopped renewing it")
    return save_with_event(record, draft, now)
