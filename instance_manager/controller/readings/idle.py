"""Flagging the jobs and leases that hold GPUs which they do not use. It stops nothing."""

from collections.abc import Sequence
from functools import partial
from typing import Final, NamedTuple

from instance_manager.common.clock import Clock
from instance_manager.common.isolate import WORKLOAD, Isolate
from instance_manager.common.units import format_duration
from instance_manager.controller.readings.recent import CurrentUse, RecentReadings
from instance_manager.state.events import SYSTEM, event
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.tables import Record, copy_of
from instance_manager.state.transactions import Transaction, merged
from instance_manager.state.workload_index import WorkloadIndex
from instance_manager.state.workload_lifecycle import is_active, is_service, save
from instance_manager.v1.workload_pb2 import Part, Workload

# So many readings that show use end an idle spell. Fewer only take the flag down.
BUSY_READINGS: Final = 3
_CHECKS_PER_SWEEP: Final = 500


class IdleState(NamedTuple):
    """What a workload's record says of its idle GPUs."""

    since: float = 0
    # Whether an event has told of the present spell.
    is_announced: bool = False


def next_idle_state(
    stored: IdleState, parts: Sequence[CurrentUse | None], idle_after: float, is_new_leader: bool
) -> IdleState:
    """`parts` are those that hold GPUs, each None if it has no current reading."""
    known = [part for part in parts if part]
    if not idle_after or not parts or any(part.busy_readings >= BUSY_READINGS for part in known):
        return IdleState()
    if any(part.idle_seconds < idle_after for part in known):
        return stored._replace(since=0)
    if len(known) < len(parts):
        return stored if is_new_leader else stored._replace(since=0)
    return IdleState(stored.since or max(p.latest.at - p.idle_seconds for p in known), True)


class IdleFlags:
    """The control loop's stage that stores `gpus_idle_since`, with one event for each spell.

    Agents measure how long GPUs have been idle, and the record says whether the spell has had its
    event, so a new leader carries on where the last one stopped.
    """

    def __init__(self, clock: Clock, readings: RecentReadings) -> None:
        self._clock, self._readings, self._began = clock, readings, clock.monotonic()
        self._index = WorkloadIndex[bool](
            lambda w: w.gpus_idle_announced or None, only_special=True
        )
        self._due: list[str] = []

    def transactions(
        self, snapshot: Snapshot, now: float, idle_after: float, isolate: Isolate
    ) -> list[Transaction]:
        """Each call checks the next few of the workloads whose flags could change."""
        announced = self._index.at(snapshot).get(True, ())
        due = self._due or sorted({*announced, *self._readings.pop_long_idle()})
        self._due = due[_CHECKS_PER_SWEEP:]
        made = (
            isolate(WORKLOAD, key, partial(self._check, record, now, idle_after))
            for key in due[:_CHECKS_PER_SWEEP]
            if (record := snapshot.workloads.get(key))
        )
        return list(filter(None, made))

    def _check(self, record: Record[Workload], now: float, idle_after: float) -> Transaction | None:
        if is_service(workload := record.value):  # Waiting for requests is what it is for.
            return None
        parts = [
            self._readings.current(part.node, replica.attempt_id)
            for replica in filter(is_active, workload.replicas[:])
            for part in replica.parts[:]
            if part.claim.gpus and part.state != Part.ENDED
        ]
        stored = IdleState(workload.gpus_idle_since, workload.gpus_idle_announced)
        is_new_leader = self._clock.monotonic() - self._began < self._readings.stale_after
        if (state := next_idle_state(stored, parts, idle_after, is_new_leader)) == stored:
            return None
        draft = copy_of(workload)
        draft.gpus_idle_since, draft.gpus_idle_announced = state
        saved = save(record, draft, now)
        if stored.is_announced or not state.is_announced:
            return saved
        reason = f"{workload.owner} has left its GPUs idle for {format_duration(now - state.since)}"
        return merged([saved, event(now, SYSTEM, "workload", workload.id, "idle", reason)])
