"""What may be deleted and when, and what users can still read. All of it goes by the true time."""

import contextlib

from instance_manager.common.errors import NotFound
from instance_manager.controller.commands.lookup import find
from instance_manager.state import tables
from instance_manager.state.snapshot import Snapshot
from instance_manager.v1.workload_pb2 import Workload
from tests.chaos.records import ENDED
from tests.chaos.timeline import MOST_SKEW, START
from tests.support.world import ADMIN, latest_finished

_PURGED_TABLES = (
    *(tables.FINISHED, tables.ENVIRONMENTS, tables.LOG_TAILS, tables.IMAGE_PINS),
    *(tables.ARRAYS, tables.SUBMIT_KEYS, tables.OWN_NAMES, tables.RESERVATIONS),
)


class History:
    def __init__(self, world):
        self._world, self._records = world, world.records
        self._timeline, self._fail = world.timeline, world.timeline.fail

    def committed(self, before):
        records = self._records
        for key in sorted(before.reservations.keys() - records.reservations.keys()):
            self._timeline.note("reservation ended", key)
            if self._is_to_come(before.reservations[key].end):
                self._fail(f"reservation {key} was deleted before its end")
        purged = [old for key, old in before.workloads.items() if key not in records.workloads]
        finished = [new for new in records.changed if new.finished_at]
        for workload in purged:
            self._timeline.note("workload purged", workload.id)
            if not workload.finished_at or self._is_kept(workload):
                self._fail(f"{workload.spec.name} was purged before `keep_finished` had passed")
        if purged or finished:
            self._check_listed()
        for array_id in sorted({workload.array_id for workload in purged + finished} - {""}):
            self._check_array(array_id)

    def leftovers(self):
        """What the store still holds of the work, reservations and machines that have ended."""
        names = {table.name for table in _PURGED_TABLES}
        for name, entries in sorted(self._world.store.tables.items()):
            if entries and (name in names or name.startswith("finished_in@")):
                yield f"the table {name} still holds {sorted(entries)}"
        instances = sorted(self._records.instances.items())
        yield from (f"instance {key} is kept" for key, each in instances if each.status in ENDED)

    def _is_to_come(self, moment):
        return moment > self._timeline.now + MOST_SKEW

    def _is_kept(self, workload):
        return self._is_to_come(workload.finished_at + self._world.keep_finished)

    def _check_listed(self):
        """`gim history` lists all that is kept, each with the time at which it really finished."""
        store = self._world.store
        listed = {each.id for each in latest_finished(store.storage, self._timeline.now, "", "")}
        for key in sorted(store.tables[tables.FINISHED.name]):
            workload = self._records.workloads[key]
            if key not in listed and self._is_kept(workload):
                self._fail(f"{workload.spec.name} is hidden from the history")
            if workload.finished_at < START - MOST_SKEW or self._is_to_come(workload.finished_at):
                self._fail(f"{workload.spec.name} finished at a time from a wrong clock")

    def _check_array(self, array_id):
        """An empty snapshot makes `find`, which answers `gim wait`, read the store itself."""
        failed = [m for m in self._records.members(array_id) if m.state == Workload.FAILED]
        with contextlib.suppress(NotFound):
            array = find(self._world.store.storage, Snapshot(""), array_id, ADMIN).workload
            if failed and array.state == Workload.SUCCEEDED:
                self._fail(f"array {array_id} counts as succeeded, though {failed[0].id} failed")
            if self._is_kept(array) and not all(map(self._is_kept, failed)):
                self._timeline.note("array outlived a failed member's history", array_id)
