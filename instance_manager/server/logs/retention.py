"""Deleting logs: those of purged workloads, and the oldest when all of them take too much."""

import contextlib
import logging
import threading
from collections.abc import Callable, Collection
from typing import Final

from gim_storage import Storage, StorageError
from instance_manager.common.clock import Clock
from instance_manager.common.errors import GimError
from instance_manager.server.logs.archive import LogArchive
from instance_manager.server.logs.segments import workload_of
from instance_manager.state.restore_pause import is_paused
from instance_manager.state.tables import FINISHED, WORKLOADS

log = logging.getLogger(__name__)

# Shares of the allowance. Deleting begins before writes are refused, and makes room for a while.
_FULL: Final = 0.9
_EMPTIED: Final = 0.8
_LOOK_SECONDS: Final = 5.0
_LONGEST_PERIOD_SECONDS: Final = 3_600.0
_BATCH: Final = 500


class LogRetention:
    """Runs in a thread of the leader. `term` is its fenced store, whose reads raise once the term
    is over, so a server that was frozen and replaced deletes nothing more."""

    def __init__(
        self, term: Storage, archive: LogArchive, clock: Clock, keep_seconds: Callable[[], float]
    ) -> None:
        self._term, self._archive, self._clock = term, archive, clock
        self._keep_seconds = keep_seconds
        self._news = threading.Event()
        self._purged_at, self._has_counted = clock.monotonic(), False

    def wake(self) -> None:
        self._news.set()

    def run(self, stop: threading.Event) -> None:
        while True:
            is_written = self._news.wait(_LOOK_SECONDS)
            self._news.clear()
            if stop.is_set():
                return
            try:
                self.sweep(stop, is_written)
            except (GimError, StorageError):  # Both stores report their own failures.
                stop.wait(_LOOK_SECONDS)
            except Exception:
                log.exception("cannot delete old logs")
                stop.wait(_LONGEST_PERIOD_SECONDS)

    def sweep(self, stop: threading.Event, is_written: bool = True) -> None:
        """Do what is due. A server that gets no logs lists them only once in each period."""
        archive, now = self._archive, self._clock.monotonic()
        is_due = now - self._purged_at >= min(self._keep_seconds() / 4, _LONGEST_PERIOD_SECONDS)
        if is_written and not self._has_counted:
            archive.survey()
            self._has_counted = True
        is_full = archive.used > 0 and archive.used > _FULL * archive.allowance()
        if not (is_due or is_full) or is_paused(self._term):
            return
        logs = archive.survey()
        purged = self._purged({workload_of(name) for name in logs}) if is_due else set()
        for name in sorted(logs, key=lambda each: (workload_of(each) not in purged, logs[each])):
            is_purged = workload_of(name) in purged
            if not is_purged and not (is_full and archive.used > _EMPTIED * archive.allowance()):
                break
            if is_purged or logs[name].weight:
                if stop.is_set() or is_paused(self._term):
                    return
                with contextlib.suppress(GimError):  # The next sweep tries again.
                    archive.delete(name, leave_mark=not is_purged)
        self._purged_at = now if is_due else self._purged_at

    def _purged(self, workloads: Collection[str]) -> set[str]:
        purged, ids = set(workloads), list(workloads)
        for first in range(0, len(ids), _BATCH):
            some = ids[first : first + _BATCH]
            # One read of both tables, as a record may be moving from the one to the other.
            tables, _ = self._term.read({WORKLOADS.name: some, FINISHED.name: some})
            purged.difference_update(*tables.values())
        return purged
