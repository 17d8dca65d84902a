"""The limit on how many workloads one user may have waiting."""

from collections import Counter

from instance_manager.common.errors import InvalidInput
from instance_manager.state.snapshot import Snapshot, changes_between
from instance_manager.v1.workload_pb2 import Workload

_WAITING = (Workload.QUEUED, Workload.HELD)


class WaitingCounts:
    """Follows snapshots only while the whole queue is long enough for the limit to matter."""

    def __init__(self) -> None:
        self._snapshot: Snapshot | None = None
        self._owners: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def check(self, snapshot: Snapshot, owner: str, more: int, limit: int) -> None:
        if len(snapshot.workloads) + more <= limit:
            return
        self._follow(snapshot)
        if more and self._counts[owner] + more > limit:
            raise InvalidInput(
                f"a user may have {limit:,} workloads waiting, and {owner} has "
                f"{self._counts[owner]:,}; submit these once others have started"
            )

    def _follow(self, snapshot: Snapshot) -> None:
        changes, self._snapshot = changes_between(self._snapshot, snapshot), snapshot
        for key in changes.workloads if changes else {*self._owners, *snapshot.workloads}:
            if key in self._owners:
                self._counts[self._owners.pop(key)] -= 1
            if (record := snapshot.workloads.get(key)) and record.value.state in _WAITING:
                self._owners[key] = owner = record.value.owner
                self._counts[owner] += 1
