"""A task that `gim exec` starts beside the attempt's own command."""

import contextlib
import json
import math
import os
import select
import signal
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Final

from instance_manager.agent.isolation import cgroup
from instance_manager.agent.runtime.supervisor_protocol import ExecSpec, ExitRecord
from instance_manager.agent.runtime.task_protocol import Kind, Message, TaskRequest
from instance_manager.agent.supervision.exec import become_task
from instance_manager.agent.supervision.link import CHUNK_BYTES
from instance_manager.agent.supervision.task import OUTPUT_BYTES, AttachableTask, Spool
from instance_manager.agent.supervision.wiring import Wiring, read_ready
from instance_manager.common import procfs
from instance_manager.common.units import format_duration

# The time between asking it to end and SIGKILL.
_HANG_UP_SECONDS: Final = 2
# SIGKILL is repeated, because a process may fork between being listed and being killed.
_KILL_INTERVAL_SECONDS: Final = 0.1


class ExecTask(AttachableTask):
    """Its output is kept until a client acknowledges it, so the command waits for a slow one."""

    _END_SIGNAL = signal.SIGHUP

    def __init__(self, spec: ExecSpec, command_pid: int, request: TaskRequest) -> None:
        """Start it without waiting for it. Raises OSError if the node cannot."""
        spec = spec._replace(
            command=list(request.command), variables={**spec.variables, **request.variables}
        )
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as theirs:
            wiring = Wiring(request.interactive, has_error_apart=True)
            on_failure.callback(wiring.close)
            failure, failure_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            on_failure.callback(os.close, failure)
            theirs.callback(os.close, failure_end)
            go, go_end = os.pipe()
            theirs.callback(os.close, go)
            theirs.callback(os.close, go_end)
            if not (pid := cgroup.fork_into(Path(spec.group)) if spec.group else os.fork()):
                os.close(go_end)
                become_task(spec, command_pid, wiring.stdio, go, failure_end, request.durable)
            os.write(go_end, b"!")  # Only now is it sure to be in the cgroup.
            on_failure.pop_all()
        wiring.after_fork()
        super().__init__(pid, wiring, request.interactive)
        # A pipe that gives an ExitRecord if the command cannot start, and closes once it has.
        self._failure: int | None = failure
        self._reason = ""
        self._is_hung_up = False
        self._kill_at = math.inf

    @property
    def deadline(self) -> float:
        return min(super().deadline, self._kill_at)

    @property
    def is_over(self) -> bool:
        """Whether it is kept only for a client that may come back."""
        return bool(self.exit) and not self.link and self._kill_at == math.inf

    @property
    def is_running(self) -> bool:
        return self._has_begun() and not self.exit

    def events(self) -> dict[int, int]:
        events = super().events()
        for descriptor, spool in zip(self._wiring.outputs, self._outputs, strict=False):
            if len(spool.data) < OUTPUT_BYTES:
                events[descriptor] = events.get(descriptor, 0) | select.POLLIN
        if self._failure:
            events[self._failure] = select.POLLIN
        return events

    def advance(self, ready: Mapping[int, int]) -> None:
        if self._failure in ready:
            self._read_failure()
        for descriptor, spool in zip(self._wiring.outputs, self._outputs, strict=False):
            if ready.get(descriptor, 0) & select.POLLIN:
                self._add_output(spool, read_ready(descriptor, CHUNK_BYTES))
        super().advance(ready)
        if self.link and not self._takes_input:
            # Acknowledgements are stuck behind the input, and the command may be waiting for them.
            for spool in self._outputs:
                spool.forget_before(spool.sent)
        if time.monotonic() >= self._kill_at:
            found = self._signal_all(signal.SIGKILL)
            self._kill_at = time.monotonic() + _KILL_INTERVAL_SECONDS if found else math.inf

    def end(self, code: int) -> None:
        """Its process has exited, with -N after signal N. What that left running stays, as part of
        the attempt."""
        code = code if code >= 0 else 128 - code
        self._read_failure()
        for descriptor, spool in zip(self._wiring.outputs, self._outputs, strict=False):
            self._add_output(spool, read_ready(descriptor, OUTPUT_BYTES))
        self._wiring.close()
        if self._is_hung_up:
            code = code or 128 + self._END_SIGNAL
        self.exit = Message(Kind.EXIT, code, self._reason.encode(errors="replace"))

    def stop(self, reason: str) -> None:
        """Its attempt is stopping."""
        self.hang_up(reason)

    def hang_up(self, reason: str) -> None:
        if not (self.exit or self._is_hung_up):
            self._is_hung_up, self._reason = True, reason
            self._signal_all(self._END_SIGNAL, signal.SIGCONT)
            self._kill_at = time.monotonic() + _HANG_UP_SECONDS

    def _has_begun(self) -> bool:
        return self._failure is None

    def _abandon(self) -> None:
        waited = format_duration(self._interactive.detach_seconds)
        self.hang_up(f"nobody was attached to it for {waited}")

    def _kill(self) -> None:
        self.hang_up("its client ended it")

    def _acknowledge(self, spool: Spool, offset: int) -> None:
        spool.forget_before(offset)

    def _read_failure(self) -> None:
        if self._failure:
            if refusal := read_ready(self._failure, CHUNK_BYTES):
                with contextlib.suppress(ValueError):
                    self._reason = ExitRecord(*json.loads(refusal)).reason
            os.close(self._failure)
            self._failure = None

    def _signal_all(self, *signals: signal.Signals) -> bool:
        """Signal its session and that session's descendants, and tell whether there were any."""
        supervisor = os.getpid()

        def is_ours(process: procfs.ProcessInfo) -> bool:
            # Each member of the session is a child of the supervisor, or descends from one.
            with contextlib.suppress(ProcessLookupError):
                return process.parent == supervisor and (
                    os.getsid(process.pid) == self.pid
                    or (process.pid == self.pid and not self.exit)
                )
            return False

        processes = procfs.find_trees(is_ours)
        procfs.signal_with_groups(processes, *signals)
        return bool(processes)
