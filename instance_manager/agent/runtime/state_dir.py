"""What the agent keeps in its data folder about attempts.

unfinished/ID.json   written before the attempt starts; all that a restart has to read
attempts/ID/         its output and exit record, kept afterwards so that it never starts again
unsent/ID            its workload's id, until the server has all of its output
"""

import contextlib
import errno
import os
import re
import shutil
import threading
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Final, NamedTuple, TypeVar

from instance_manager.agent.runtime import log_files, supervisor_protocol
from instance_manager.agent.runtime.supervisor_protocol import (
    AttemptFolder,
    ExitRecord,
    StartRecord,
)
from instance_manager.agent.runtime.usage_totals import UsageTotals
from instance_manager.common import procfs
from instance_manager.common.errors import GimError
from instance_manager.common.units import GIB
from instance_manager.v1.agent_pb2 import AttemptStatus
from instance_manager.v1.workload_pb2 import Exit, Part

_TAIL_BYTES: Final = 16 * 2**10
_DAY: Final = 86_400
_KEEP_OUTPUT_SECONDS: Final = 7 * _DAY
_KEEP_ID_SECONDS: Final = 30 * _DAY
_KEEP_OUTPUT_BYTES: Final = 2 * GIB
# A read that fails with one of these can succeed later, so its file must not be taken for lost.
SHORTAGES: Final = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)

_Saved = TypeVar("_Saved")


class AttemptRecord(NamedTuple):
    """What the agent saves before it starts an attempt, so that a later run can adopt it.

    The field names are stored on disk. A new field needs a default.
    """

    attempt_id: str
    cluster_id: str
    # The version of the set that started it.
    version: int
    boot_id: str
    created_at: float
    # The number that its processes carry; see marks.py.
    mark: int
    # The bytes claimed of each GPU, by UUID; 0 is the whole GPU.
    gpus: dict[str, int]
    ports: list[int]
    grace_seconds: float
    # None for no readiness check, and "" for a TCP one.
    readiness_path: str | None
    stop_over_claim: bool
    is_lease: bool
    # For a lease: the processes that were on its GPUs before it.
    earlier_pids: list[int]
    over_claim: bool = False
    # When its grace period is cut short, on the monotonic clock of this boot.
    kill_at: float | None = None
    named_resources: Mapping[str, int] = {}
    # The folder of its cgroup, which is named here before it is made; "" if it has none.
    group: str = ""
    # The limits that its claim sets; 0 is no claim.
    cpu_milli: int = 0
    memory_bytes: int = 0
    # The SIF file of its container; "" for plain processes.
    image_file: str = ""
    # Its copy of an upload, or the folder that is made if it cannot enter its working folder.
    scratch_dir: str = ""
    workload_id: str = ""

    def made_scratch_dir(self) -> str:
        """Its scratch folder, or "" if it has needed none."""
        return self.scratch_dir if os.path.lexists(self.scratch_dir) else ""


def is_attempt_id(text: str) -> bool:
    """Return whether the text is safe to use as a file name."""
    return bool(re.fullmatch(r"\w[\w.-]{0,127}", text, re.ASCII))


class StateDir:
    """Reads and writes the attempts' files in the agent's data folder.

    Every method but `folder` blocks on the disk. The agent runs those that write or scan in a
    thread. It calls `start_record`, `exit_record`, `has_exit_record` and `has_run` on its event
    loop too, since they only look at a few small files.
    """

    def __init__(self, data_dir: Path) -> None:
        self._unfinished = data_dir.absolute() / "unfinished"
        self._attempts = data_dir.absolute() / "attempts"
        self._unsent = data_dir.absolute() / "unsent"
        # The size of each output segment of the ended attempts, oldest first, and their sum.
        self._ended_output: dict[Path, int] = {}
        self._ended_bytes = 0
        self._output_lock = threading.Lock()

    def folder(self, attempt_id: str) -> AttemptFolder:
        return AttemptFolder(self._attempts / attempt_id)

    def unfinished(self) -> list[AttemptRecord]:
        records = []
        for path in self._unfinished.glob("*.json"):
            if record := supervisor_protocol.load(path, AttemptRecord):
                records.append(record)
            elif path.exists():
                raise GimError(
                    f"the record {path} is damaged, so the GPUs that it holds are unknown; "
                    "make sure that its processes are gone, then delete it"
                )
        return records

    def save(self, record: AttemptRecord) -> None:
        folder = self.folder(record.attempt_id)
        for path in (self._unfinished, self._attempts, folder.path):
            path.mkdir(0o700, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.mkfifo(folder.control, 0o600)
        supervisor_protocol.save(self._path(record.attempt_id), record)

    def forget(self, attempt_id: str) -> None:
        """Drop the record of an attempt that never ran, so that it still can."""
        self._path(attempt_id).unlink()

    def finish(
        self,
        attempt_id: str,
        fallback: ExitRecord,
        overwrite: bool = False,
        usage: UsageTotals | None = None,
    ) -> AttemptStatus:
        """Mark the attempt as ended, and return its final status. `fallback` becomes its exit
        record if the supervisor left none, or with `overwrite`. `usage` is kept for later calls."""
        folder, unfinished = self.folder(attempt_id), self._path(attempt_id)
        left = None if overwrite else self.exit_record(attempt_id)
        status = ended_status(attempt_id, left or fallback)
        if record := _read(unfinished, AttemptRecord) or _read(folder.record, AttemptRecord):
            status.ports.extend(record.ports)
            status.over_claim = record.over_claim
            is_gone = os.path.lexists(folder.used_scratch)
            status.scratch_dir = record.scratch_dir if is_gone else record.made_scratch_dir()
            status.started_at = record.created_at if record.is_lease else 0
        totals = usage or _read(folder.usage, UsageTotals) or UsageTotals()
        if start := self.start_record(attempt_id):
            status.started_at = start.at
            totals = totals.with_exit(start, left or fallback)
        if (summary := totals.summary()).ListFields():
            status.usage.CopyFrom(summary)
        with contextlib.suppress(OSError):
            status.log_tail_offset, status.log_tail = log_files.tail(folder.path, _TAIL_BYTES)
            self._trim_output(_sizes(folder.path))
            if status.log_tail and not (self._unsent / attempt_id).exists():
                self.mark_unsent(attempt_id, record.workload_id if record else "")
        # On a full disk the end is still reported; a record left behind is found at a restart.
        with contextlib.suppress(OSError):
            if left is None or not folder.exit_record.exists():
                folder.path.mkdir(0o700, parents=True, exist_ok=True)
                supervisor_protocol.save(folder.exit_record, left or fallback)
            folder.control.unlink(missing_ok=True)
            folder.socket.unlink(missing_ok=True)
            unfinished.replace(folder.record)
        if usage:
            with contextlib.suppress(OSError):  # It is not worth the wait for an fsync.
                folder.usage.write_bytes(supervisor_protocol.encode(usage))
        return status

    def start_record(self, attempt_id: str) -> StartRecord | None:
        return _read(self.folder(attempt_id).start, StartRecord)

    def exit_record(self, attempt_id: str) -> ExitRecord | None:
        """Return the record from the disk or, if the disk refused it, from its supervisor."""
        path = self.folder(attempt_id).exit_record
        # The disk is read again because the supervisor may just have saved the record and left.
        return (
            _read(path, ExitRecord) or self._exit_in_memory(attempt_id) or _read(path, ExitRecord)
        )

    def has_exit_record(self, attempt_id: str) -> bool:
        return self.folder(attempt_id).exit_record.exists()

    def has_run(self, attempt_id: str) -> bool:
        return self.has_exit_record(attempt_id) or self.folder(attempt_id).start.exists()

    def has_output(self, attempt_id: str) -> bool:
        """Return whether the attempt's log can be served: it is still on disk, or the attempt ended
        without ever starting."""
        folder = self.folder(attempt_id)
        if folder.start.exists():
            return bool(log_files.segments(folder.path))
        return folder.exit_record.exists()

    def unsent(self) -> list[str]:
        """Return the attempts whose output the server may not have in full."""
        return [path.name for path in self._unsent.glob("*")]

    def mark_unsent(self, attempt_id: str, workload_id: str) -> None:
        self._unsent.mkdir(0o700, exist_ok=True)
        (self._unsent / attempt_id).write_text(workload_id)

    def mark_sent(self, attempt_ids: Collection[str]) -> None:
        for attempt_id in attempt_ids:
            (self._unsent / attempt_id).unlink(missing_ok=True)

    def workload_of(self, attempt_id: str) -> str:
        """Return "" if an earlier release started the attempt and it has not been marked."""
        with contextlib.suppress(FileNotFoundError):
            if marked := (self._unsent / attempt_id).read_text(errors="replace"):
                return marked
        record = _read(self._path(attempt_id), AttemptRecord)
        record = record or _read(self.folder(attempt_id).record, AttemptRecord)
        return record.workload_id if record else ""

    def clean_up(self, keep: Collection[str]) -> None:
        """Delete the output of ended attempts when it is old or takes too much room. Their folders,
        which keep them from starting again, are deleted much later."""
        folders = (AttemptFolder(path) for path in self._attempts.glob("*"))
        ends = {
            folder.path: folder.exit_record.stat().st_mtime
            for folder in folders
            if folder.exit_record.exists()
        }
        kept: dict[Path, int] = {}
        for path in sorted(ends, key=ends.__getitem__):
            age = 0 if path.name in keep else time.time() - ends[path]
            if age > _KEEP_OUTPUT_SECONDS:
                self.mark_sent([path.name])
            if age > _KEEP_ID_SECONDS:
                shutil.rmtree(path)
            elif age > _KEEP_OUTPUT_SECONDS:
                for _, segment in log_files.segments(path):
                    segment.unlink(missing_ok=True)
            else:
                kept |= _sizes(path)
        with self._output_lock:
            # Attempts that ended during the scan are the newest.
            counted = kept | self._ended_output
            self._ended_output = {path: size for path, size in counted.items() if path.exists()}
            self._ended_bytes = sum(self._ended_output.values())
        self._trim_output({})

    def _trim_output(self, newly_ended: dict[Path, int]) -> None:
        """Count these segments in, and delete the oldest while ended attempts' output is over its
        cap, or leaves running attempts no room for theirs."""
        with self._output_lock:
            for path, size in newly_ended.items():
                self._ended_bytes += size - self._ended_output.get(path, 0)
                self._ended_output[path] = size
            if not self._ended_output:
                return
            lacking = 2 * log_files.headroom(self._attempts) - log_files.free_bytes(self._attempts)
            cap = max(0, min(_KEEP_OUTPUT_BYTES, self._ended_bytes - lacking))
            while self._ended_bytes > cap:
                oldest = next(iter(self._ended_output))
                self._ended_bytes -= self._ended_output.pop(oldest)
                oldest.unlink(missing_ok=True)

    def _exit_in_memory(self, attempt_id: str) -> ExitRecord | None:
        start = self.start_record(attempt_id)
        if start is None or start.exit_descriptor is None:
            return None
        supervisor = procfs.find(start.supervisor[0])
        if supervisor is None or supervisor.id != tuple(start.supervisor):
            return None
        return _read(Path(f"/proc/{supervisor.pid}/fd/{start.exit_descriptor}"), ExitRecord)

    def _path(self, attempt_id: str) -> Path:
        return self._unfinished / f"{attempt_id}.json"


def _read(path: Path, kind: type[_Saved]) -> _Saved | None:
    """Load a record. One that a failing disk does not give back counts as missing."""
    try:
        return supervisor_protocol.load(path, kind)
    except OSError as error:
        if error.errno in SHORTAGES:
            raise
        return None


def _sizes(folder: Path) -> dict[Path, int]:
    """Return the size of each output segment that is not empty, oldest first."""
    sizes = {}
    for _, path in log_files.segments(folder):
        with contextlib.suppress(FileNotFoundError):
            if size := path.stat().st_size:
                sizes[path] = size
    return sizes


def ended_status(attempt_id: str, exit_record: ExitRecord) -> AttemptStatus:
    fields = exit_record._asdict()
    del fields["cpu_seconds"], fields["peak_memory_bytes"]
    return AttemptStatus(attempt_id=attempt_id, state=Part.ENDED, exit=Exit(**fields))
