"""The attempt's own command as a task, for a job that has input or a terminal."""

import signal
from collections.abc import Callable, Iterable
from typing import Final

from instance_manager.agent.runtime.supervisor_protocol import Interactive
from instance_manager.agent.runtime.task_protocol import REPLAY_BYTES, Kind, Message
from instance_manager.agent.supervision.task import OUTPUT_BYTES, AttachableTask, Spool
from instance_manager.agent.supervision.wiring import Wiring
from instance_manager.common import procfs
from instance_manager.common.procfs import ProcessInfo
from instance_manager.common.units import format_duration

# Every shell that does job control ignores at least one of these.
_IGNORED_BY_SHELLS: Final = frozenset({signal.SIGTERM, signal.SIGTSTP})


class OwnTask(AttachableTask):
    """Its output never waits for a client. The agent takes what a slow one missed from the log."""

    def __init__(
        self, pid: int, wiring: Wiring, interactive: Interactive, stop: Callable[[str], None]
    ) -> None:
        super().__init__(pid, wiring, interactive)
        self._stop = stop

    def show(self, data: bytes) -> None:
        self._add_output(spool := self._outputs[0], data)
        spool.forget_before(spool.end - OUTPUT_BYTES)

    def end(self, code: int) -> None:
        self.exit = Message(Kind.EXIT, code)

    def hang_up_shells(self, processes: Iterable[ProcessInfo]) -> None:
        """Send SIGHUP where SIGTERM will do nothing. Other programs keep their grace period."""
        if self._interactive.tty:
            for process in processes:
                if procfs.ignored_signals(process.pid) & _IGNORED_BY_SHELLS:
                    procfs.send_signals(process.id, signal.SIGHUP, signal.SIGCONT)

    def _offsets_of_new_client(self) -> tuple[int, int]:
        return (self._outputs[0].end - REPLAY_BYTES) * self._was_attached, 0

    def _abandon(self) -> None:
        # With all of its input, it needs a client no more than any other job does.
        if self._interactive.tty or (self._interactive.stdin and not self._has_all_input):
            waited = format_duration(self._interactive.detach_seconds)
            self._stop(f"nobody was attached to it for {waited}")

    def _kill(self) -> None:
        """A client that leaves does not end the job."""

    def _acknowledge(self, spool: Spool, offset: int) -> None:
        """Recent output is kept for the next client in any case."""
