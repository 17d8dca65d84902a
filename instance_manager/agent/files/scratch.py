"""The scratch folders that the agent fills for attempts, from their making to their deletion."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Final, NamedTuple

from instance_manager.agent import subprocesses
from instance_manager.agent.files.account import Account, AccountThread
from instance_manager.agent.files.deleting import delete_within
from instance_manager.agent.runtime import exec_spec, supervisor_protocol
from instance_manager.agent.runtime.state_dir import AttemptRecord
from instance_manager.agent.settings import AgentSettings
from instance_manager.common.errors import InvalidInput

_log: Final = logging.getLogger(__name__)
# What a job wrote in its folder, and did not have stored, stays for this long after its end.
_KEEP_RESULTS_SECONDS: Final = 7 * 86_400
_SWEEP_SECONDS: Final = 600
_ENTRIES_AT_ONCE: Final = 1_000
_TICK_SECONDS: Final = 0.001
_MOST_TICKS: Final = 20


class _Note(NamedTuple):
    """Is saved before its folder is made, so that no kill leaves a folder unknown."""

    attempt_id: str
    path: str
    account: Account
    # The first change time of the files that the agent wrote, and the first that is after them all.
    # It is None until the folder is whole.
    filled_ns: tuple[int, int] | None = None
    # When those files were deleted.
    pruned_at: float | None = None


class ScratchFolders:
    """Makes attempts' folders, and deletes each as its account once the attempt is over.

    The files that the job left as they were go at once, as the file store has them. The rest may
    exist nowhere else, so they stay for a week, unless `discard` is called.
    """

    def __init__(self, settings: AgentSettings) -> None:
        self._settings, self._notes_folder = settings, settings.data_dir.absolute() / "scratch"
        # Says whether files of this attempt have yet to be stored, in which case its folder is left
        # alone. Call `release` or `discard` when that changes.
        self.is_owed: Callable[[str], bool] = lambda attempt_id: False
        self._notes: dict[str, _Note] = {}
        # The folder of each attempt that is being prepared or is running.
        self._in_use: dict[str, str] = {}
        self._filling: set[str] = set()
        self._discarded: set[str] = set()
        self._changed = asyncio.Event()

    def load(self, unfinished: Iterable[AttemptRecord]) -> None:
        """Find the folders of earlier runs, and check the place for new ones. This blocks."""
        self._in_use = {record.attempt_id: record.scratch_dir for record in unfinished}
        for file in self._notes_folder.glob("*.json"):
            if note := supervisor_protocol.load(file, _Note):
                self._notes[note.path] = note
        if self._settings.scratch_dir:
            _set_up(self._settings.scratch_dir, self._settings)

    @contextlib.asynccontextmanager
    async def filling(
        self, attempt_id: str, account: Account
    ) -> AsyncIterator[tuple[Path, AccountThread]]:
        """Make an empty folder for the block to fill with files that the file store has. If the
        block fails, the folder is deleted."""
        folder = Path(exec_spec.new_scratch_dir(attempt_id, self._settings.scratch_dir))
        note = _Note(attempt_id, str(folder), account)
        self._in_use[attempt_id] = note.path
        self._filling.add(note.path)
        try:
            await self._save(note)
            async with AccountThread(account) as thread:
                began = await thread.run(_make, folder)
                try:
                    yield folder, thread
                except Exception:  # The caller may want to know how much room that leaves.
                    with contextlib.suppress(OSError):
                        await _delete(thread, folder, _anything)
                    raise
                ended = await thread.run(_next_tick, folder)
            await self._save(note._replace(filled_ns=(began, ended)))
        finally:
            self._filling.discard(note.path)
            if self._in_use.get(attempt_id) != note.path:
                self._changed.set()

    def release(self, attempt_id: str) -> None:
        """The attempt has ended, or will not start."""
        self._in_use.pop(attempt_id, None)
        if self._notes:
            self._changed.set()

    def discard(self, attempt_id: str) -> None:
        """What was wanted of the attempt's folder has been stored, so all of it can go."""
        self._discarded |= {n.path for n in self._notes.values() if n.attempt_id == attempt_id}
        self._changed.set()

    async def watch(self) -> None:
        """Keep deleting until cancelled."""
        while True:
            self._changed.clear()
            for note in [note for note in self._notes.values() if self._is_due(note)]:
                try:
                    await self._sweep(note)
                except OSError as error:
                    _log.warning("cannot delete %s: %s", note.path, error)
            await subprocesses.wait_at_most(_SWEEP_SECONDS, self._changed)

    def _is_due(self, note: _Note) -> bool:
        if note.path in self._filling or self._in_use.get(note.attempt_id) == note.path:
            return False
        is_due = note.pruned_at is None or self._has_expired(note)
        return is_due and not (note.filled_ns and self.is_owed(note.attempt_id))

    def _has_expired(self, note: _Note) -> bool:
        is_old = note.pruned_at and time.time() > note.pruned_at + _KEEP_RESULTS_SECONDS
        return bool(is_old) or note.path in self._discarded

    async def _sweep(self, note: _Note) -> None:
        folder, filled = Path(note.path), None if self._has_expired(note) else note.filled_ns

        def is_unwanted(parent: str, found: os.stat_result) -> bool:
            # No program can set a change time, and writing, renaming and linking all move it.
            is_copy = not filled or filled[0] <= found.st_ctime_ns < filled[1]
            return is_copy or parent == "__pycache__"

        async with AccountThread(note.account) as thread:
            with contextlib.suppress(FileNotFoundError):
                await _delete(thread, folder, is_unwanted)
            is_left = await thread.run(os.path.lexists, folder)
        if is_left and filled:
            await self._save(note._replace(pruned_at=time.time()))
            return
        if is_left:
            _log.warning("%s holds files that its job's account cannot delete", folder)
        await asyncio.to_thread(self._file_of(note).unlink, missing_ok=True)
        del self._notes[note.path]
        self._discarded.discard(note.path)

    async def _save(self, note: _Note) -> None:
        def save() -> None:
            self._notes_folder.mkdir(0o700, exist_ok=True)
            supervisor_protocol.save(self._file_of(note), note)

        self._notes[note.path] = note
        await asyncio.to_thread(save)

    def _file_of(self, note: _Note) -> Path:
        return self._notes_folder / f"{Path(note.path).name}.json"


def _set_up(place: Path, settings: AgentSettings) -> None:
    real = place.resolve()
    if any(real.is_relative_to(p.resolve()) for p in (settings.data_dir, *settings.private_paths)):
        raise InvalidInput(f"--scratch-dir {place} is among gim's own files; choose another")
    if not place.exists():
        place.mkdir(parents=True)
        place.chmod(0o1777)
    if not place.is_dir() or (os.geteuid() == 0 and place.stat().st_mode & 0o003 != 0o003):
        raise InvalidInput(
            f"--scratch-dir {place} must be a folder that every account can write in; run "
            "`chmod 1777` on it"
        )


def _make(folder: Path) -> int:
    folder.mkdir(0o700)
    return folder.stat().st_ctime_ns


def _next_tick(folder: Path) -> int:
    """A change time after those of all the files so far. File systems count it in coarse ticks. If
    no tick comes, the last files are only taken for the job's own."""
    times: set[int] = set()
    for _ in range(_MOST_TICKS):
        folder.chmod(0o700)
        times.add(folder.stat().st_ctime_ns)
        if len(times) > 1:
            break
        time.sleep(_TICK_SECONDS)
    return max(times)


def _anything(parent: str, found: os.stat_result) -> bool:
    return True


async def _delete(
    thread: AccountThread, folder: Path, is_unwanted: Callable[[str, os.stat_result], bool]
) -> None:
    steps = delete_within(folder, is_unwanted)
    while await thread.run(lambda: list(islice(steps, _ENTRIES_AT_ONCE))):
        pass
