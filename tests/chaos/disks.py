"""A machine's disk, which may be full for a while."""

import errno
from pathlib import Path

from instance_manager.agent.runtime.state_dir import ended_status
from instance_manager.agent.runtime.supervisor_protocol import AttemptFolder

_NOWHERE = AttemptFolder(Path())


class Disk:
    """Stands in for the agent's StateDir. It outlasts agents and reboots."""

    def __init__(self, timeline):
        self._timeline = timeline
        self.records, self.starts, self._exit_records = {}, {}, {}
        self.ranks = {}  # of the attempts that keep files
        self.copies = set()  # the attempts that have a copy of their upload
        self.full_until = 0
        # The exit records that supervisors keep in memory until the disk has room.
        self.unsaved = {}

    @property
    def is_full(self):
        return self._timeline.now < self.full_until

    def check_room(self):
        if self.is_full:
            raise OSError(errno.ENOSPC, "No space left on device")

    def leave_exit_record(self, attempt_id, exit_record):
        """As a supervisor does."""
        self.unsaved[attempt_id] = exit_record
        self._save_exit_record(attempt_id)

    def _save_exit_record(self, attempt_id):
        if self.is_full:
            self._timeline.after(1, self._save_exit_record, attempt_id)
        elif exit_record := self.unsaved.pop(attempt_id, None):
            self._exit_records[attempt_id] = exit_record

    def folder(self, attempt_id):
        return _NOWHERE

    def unfinished(self):
        return list(self.records.values())

    def save(self, record):
        self.check_room()
        self.records[record.attempt_id] = record

    def forget(self, attempt_id):
        del self.records[attempt_id]

    def finish(self, attempt_id, fallback, overwrite=False, usage=None):
        exit_record = fallback if overwrite else self.exit_record(attempt_id) or fallback
        needs_room = overwrite or attempt_id not in self._exit_records
        if not (needs_room and self.is_full):
            self._exit_records[attempt_id] = exit_record
            self.records.pop(attempt_id, None)
        status = ended_status(attempt_id, exit_record)
        if start := self.starts.get(attempt_id):
            status.started_at = start.at
        return status

    def start_record(self, attempt_id):
        return self.starts.get(attempt_id)

    def exit_record(self, attempt_id):
        return self._exit_records.get(attempt_id) or self.unsaved.get(attempt_id)

    def has_exit_record(self, attempt_id):
        return attempt_id in self._exit_records

    def has_run(self, attempt_id):
        return attempt_id in self._exit_records or attempt_id in self.starts

    def clean_up(self, keep):
        pass  # No run lasts the days after which ids are forgotten.
