"""Deleting what has expired: finished work, old events, ended reservations and old usage."""

import math
from typing import Final

from instance_manager.common.clock import MAX_STEP_SECONDS
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.commands.reservations import ended_reservations
from instance_manager.state.events import purge_events
from instance_manager.state.history import OLDEST_HOUR
from instance_manager.state.ledger.compaction import compact_ledger
from instance_manager.state.purge import purge_finished, unless_newly_needed
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.tables import COUNTERS, HOUR_SECONDS
from instance_manager.state.transactions import Transaction

_PURGE_SECONDS: Final = 30.0
# Between rounds of compaction. They write too, so on a full store they must not fail every pass.
_COMPACTION_PAUSE_SECONDS: Final = 0.5
# A clock that has jumped ahead is believed after this long, or after `keep_finished` if that is
# shorter. By then, what finished before the jump has expired in any case.
_LONGEST_DOUBT_SECONDS: Final = 86_400.0


class Housekeeping:
    """Decides what to delete. It deletes nothing by age while the clock may be wrong.

    Deleting cannot be undone, so this waits far longer than `SteadyClock` does. It also covers a
    server that starts with its clock already ahead.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._storage, self._clock = cluster.storage, cluster.clock
        self._next_purge = self._next_compaction = -math.inf
        # The most that the wall clock can be ahead of the monotonic one without having jumped.
        self._believed_offset: float | None = None
        self._doubted_since = math.inf

    def transactions(
        self, snapshot: Snapshot, now: float, keep: float, keep_failures: bool
    ) -> list[Transaction]:
        """`keep` is how long finished work is kept, in seconds."""
        elapsed = self._clock.monotonic()
        is_clock_sound = self._believes(now, elapsed, keep)
        transactions = ended_reservations(snapshot, now) if is_clock_sound else []
        if elapsed >= self._next_purge:
            finished = (
                purge_finished(self._storage, now, keep, keep_failures) if is_clock_sound else []
            )
            finished = unless_newly_needed(self._storage, snapshot, finished)
            if not (old := finished or purge_events(self._storage)):
                self._next_purge = elapsed + _PURGE_SECONDS
            transactions += old
        if is_clock_sound and not transactions and elapsed >= self._next_compaction:
            transactions = compact_ledger(self._storage, now)
            pause = _COMPACTION_PAUSE_SECONDS if transactions else _PURGE_SECONDS
            self._next_compaction = elapsed + pause
        return transactions

    def _believes(self, now: float, elapsed: float, keep: float) -> bool:
        if self._believed_offset is None:
            # The last leader purged up to its oldest hour, which tells roughly what time it was.
            oldest = COUNTERS.get(self._storage, OLDEST_HOUR)
            latest = (int(oldest.value) + 2) * HOUR_SECONDS + keep if oldest else now
            self._believed_offset = latest - elapsed
        if now - elapsed > self._believed_offset + MAX_STEP_SECONDS:
            self._doubted_since = min(self._doubted_since, elapsed)
            if elapsed - self._doubted_since < min(keep, _LONGEST_DOUBT_SECONDS):
                return False
        self._believed_offset, self._doubted_since = now - elapsed, math.inf
        return True
