"""The driver that runs attempts as plain processes on the node."""

import contextlib
import errno
import os
import socket
from signal import Signals

from instance_manager.agent import subprocesses
from instance_manager.agent.runtime import marks
from instance_manager.agent.runtime.driver import Driver, SupervisorHandle
from instance_manager.agent.runtime.launcher import Launcher
from instance_manager.agent.runtime.state_dir import AttemptRecord, StateDir
from instance_manager.agent.runtime.supervisor_protocol import LEAD_TIMER, NEW_LIMITS, ExecSpec
from instance_manager.agent.runtime.task_protocol import short_address
from instance_manager.common import procfs
from instance_manager.common.procfs import ProcessId


class ProcessDriver(Driver):
    """Runs each attempt's command directly under a supervisor that the launcher forks."""

    def __init__(self, state_dir: StateDir, launcher: Launcher) -> None:
        self._state_dir = state_dir
        self._launcher = launcher

    async def start(self, spec: ExecSpec) -> bool:
        return await self._launcher.launch(spec)

    def attach(self, attempt_id: str) -> SupervisorHandle | None:
        path = self._state_dir.folder(attempt_id).control
        try:
            return _FifoHandle(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
        except OSError as error:
            if error.errno in (errno.ENXIO, errno.ENOENT):  # ENXIO: the FIFO has no reader.
                return None
            raise

    def enter(self, attempt_id: str) -> socket.socket | None:
        with contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            connection.setblocking(False)
            try:
                with short_address(self._state_dir.folder(attempt_id).socket) as address:
                    connection.connect(address)
            except (ConnectionRefusedError, FileNotFoundError):
                return None
            on_failure.pop_all()
        return connection

    def find_survivors(self, record: AttemptRecord) -> set[ProcessId]:
        start = self._state_dir.start_record(record.attempt_id)
        if start is None:
            return marks.find_marked(record.mark)
        # A live supervisor also has the orphans that have dropped their mark.
        supervisor = ProcessId(*start.supervisor)
        return marks.find_marked(record.mark, ProcessId(*start.command), supervisor) - {supervisor}

    def signal(self, process: ProcessId, *signals: Signals) -> None:
        procfs.send_signals(process, *signals)


class _FifoHandle(SupervisorHandle):
    """The writing end of the FIFO that a live supervisor reads."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def request_stop(self, reason: str) -> None:
        self._send(reason)

    def change_limits(self, time_limit_seconds: float, grace_seconds: float) -> None:
        self._send(f"{NEW_LIMITS} {time_limit_seconds} {grace_seconds}")

    def follow_lead(self, started_at: float, time_limit_seconds: float) -> None:
        self._send(f"{LEAD_TIMER} {started_at} {time_limit_seconds}")

    def _send(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._descriptor, f"{line}\n".encode())

    async def wait(self) -> None:
        await subprocesses.until_readable(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)
