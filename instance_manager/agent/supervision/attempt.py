"""The small process that stays with one attempt, whatever becomes of the agent.

It keeps the output and the exit code and enforces the time limit. As a subreaper it inherits every
orphan of the command, so having no children left proves that the whole tree is gone.
"""

import contextlib
import json
import math
import os
import resource
import signal
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any, Final

from instance_manager import syscalls
from instance_manager.agent.containers.stopping import ContainerStop
from instance_manager.agent.isolation import cgroup, verdict
from instance_manager.agent.runtime import supervisor_protocol
from instance_manager.agent.runtime.output_file import Output
from instance_manager.agent.runtime.supervisor_protocol import (
    LEAD_TIMER,
    NEW_LIMITS,
    SUPERVISOR_VERSION,
    AttemptFolder,
    ExecSpec,
    ExitRecord,
    Interactive,
    StartRecord,
)
from instance_manager.agent.supervision.exec import HANDLED_SIGNALS, become_command
from instance_manager.agent.supervision.own_task import OwnTask
from instance_manager.agent.supervision.tasks import Tasks
from instance_manager.agent.supervision.wiring import Wiring, read_ready
from instance_manager.common import procfs
from instance_manager.common.units import format_duration

_READ_BYTES: Final = 2**20
_CHUNK_BYTES: Final = 2**16
# SIGKILL is repeated, because a process may fork between being listed and being killed.
_KILL_INTERVAL_SECONDS: Final = 0.1
_CONTAINER_POLL_SECONDS: Final = 0.1
_GROUP_POLL_SECONDS: Final = 0.02


class Supervisor:
    """Call `start`, `watch` and `finish`, in that order."""

    def __init__(self, spec: ExecSpec, control: int) -> None:
        self._spec = spec
        self._control = control
        self._folder = AttemptFolder(Path(spec.folder))
        self._group = Path(spec.group) if spec.group else None
        self._log = Output(spec)
        self._interactive = Interactive(*spec.interactive or ())
        self._wiring = Wiring(self._interactive, has_error_apart=bool(spec.error_file))
        self._outputs = self._wiring.outputs
        self._tasks = Tasks(spec, self._folder, self._tree)
        self._user_signals = self._tasks.signals
        self._signals, signals_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(signals_end, warn_on_full_buffer=False)
        for number in HANDLED_SIGNALS:
            signal.signal(number, lambda *_: None)
        self._exit_in_memory = syscalls.memfd_create("exit-record")
        self._pid = 0
        self._code: int | None = None
        self._reason = ""
        self._timed_out = False
        self._unprompted = self._node_fault = False
        self._stopping = False
        self._container_stop: ContainerStop | None = None
        self._next_look = 0.0
        # When the time limit ends or, once stopping, when SIGKILL is due.
        self._deadline = math.inf
        self._started = 0.0
        self._began = False

    def start(self) -> bool:
        """Start the command, and return whether it began to run. After OSError it never will."""
        (go, go_end), (failure, failure_end) = os.pipe(), os.pipe()
        self._pid = cgroup.fork_into(self._group) if self._group else os.fork()
        if not self._pid:
            os.close(self._control)
            os.close(go_end)
            become_command(self._spec, self._wiring.stdio, go, failure_end)
        os.close(failure_end)
        try:
            self._tasks.listen()
        except OSError:
            if self._spec.interactive:  # Any other job loses only `gim exec`.
                raise
        self._wiring.after_fork()
        self._tasks.command_pid = self._user_signals.child = self._pid
        if self._spec.interactive:
            self._tasks.own = OwnTask(self._pid, self._wiring, self._interactive, self._stop)
            if self._spec.container:
                self._tasks.own.signal_group = self._user_signals.send_to_group
        supervisor = next(procfs.lineage(os.getpid()))
        # Under a tiny limit on memory, the kernel may have killed the child already.
        command = child.id if (child := procfs.find(self._pid)) else (self._pid, 0)
        # The command waits for this file, so its absence proves that the command never ran. It
        # needs no fsync, because after a reboot the agent assumes that the command did run.
        start = StartRecord(
            time.time(), supervisor.id, command, self._exit_in_memory, SUPERVISOR_VERSION
        )
        self._folder.start.write_bytes(supervisor_protocol.encode(start))
        os.write(go_end, b"!")
        if refusal := os.read(failure, _CHUNK_BYTES):
            exit_record = ExitRecord(*json.loads(refusal))
            self._reason, self._node_fault = exit_record.reason, exit_record.node_fault
        self._started = time.monotonic()
        self._deadline = self._started + (self._spec.time_limit_seconds or math.inf)
        self._user_signals.timer.start(self._started, self._spec.time_limit_seconds)
        self._began = not refusal
        return self._began

    def watch(self) -> None:
        while (has_children := self._reap()) or self._group_has_processes():
            if self._code is not None:
                self._stop()  # What the command left behind would go on holding its GPUs.
            self._user_signals.advance()
            if time.monotonic() >= self._deadline:
                self._pass_deadline()
            deadline = min(self._deadline, self._user_signals.deadline)
            wait = min(max(0, deadline - time.monotonic()), 3600)
            if not has_children:  # No signal tells when another's child has left the group.
                wait = min(wait, _GROUP_POLL_SECONDS)
            if self._container_stop and self._code is None:
                wait = min(wait, self._advance_stop(self._container_stop))
            ready = self._tasks.wait([*self._outputs, self._control, self._signals], wait)
            self._copy_output(ready, _CHUNK_BYTES)
            self._tasks.advance(ready)
            if self._signals in ready and signal.SIGTERM in os.read(self._signals, _CHUNK_BYTES):
                self._stop("its supervisor was told to terminate")
            if self._control in ready:
                orders = os.read(self._control, _READ_BYTES).decode()
                self._reap()  # A command that has just ended by itself was not stopped.
                for order in orders.splitlines():
                    self._obey(order)
        self._copy_output(self._outputs, _READ_BYTES)

    def _copy_output(self, ready: Collection[int], limit: int) -> None:
        for position, descriptor in enumerate(self._outputs):
            if descriptor in ready and (data := read_ready(descriptor, limit)):
                self._log.write(data, position)
                if self._tasks.own:
                    self._tasks.own.show(data)

    def finish(self) -> None:
        self._log.close()
        with contextlib.suppress(OSError):
            Path(self._spec.scratch_dir).rmdir()  # Only if empty: results are left in place.
            self._folder.used_scratch.touch()
        usage = self._usage() if self._began else {}
        if self._group:
            with contextlib.suppress(OSError):  # The agent tries again.
                self._note_limits(self._group)
                cgroup.remove(self._group)
        code = self._code
        if code == 0 and self._reason and not self._timed_out:
            code = 128 + signal.SIGTERM  # It was stopped early, so this is not a success.
        exit_record = ExitRecord(
            time.time(), code, self._reason, self._timed_out, self._unprompted, self._node_fault
        )._replace(**usage)
        if is_saved := self._save(exit_record):
            os.close(self._control)  # This tells the agent that the attempt has ended.
        elif self._spec.agent_reads_memory:
            with contextlib.suppress(OSError):
                os.write(self._exit_in_memory, supervisor_protocol.encode(exit_record))
                os.close(self._control)
        self._tasks.close(code or 0)
        # The exit code exists nowhere else, and a restarted agent may still need it.
        while not (is_saved or self._save(exit_record)):
            time.sleep(1)

    def _usage(self) -> dict[str, Any]:
        """The exit record's fields of usage. The kernel has counted them all along."""
        waited_for = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu_seconds, peak = waited_for.ru_utime + waited_for.ru_stime, waited_for.ru_maxrss * 1024
        if self._group:
            with contextlib.suppress(OSError):
                cpu_seconds = cgroup.cpu_seconds(self._group) or cpu_seconds
                # At any other time, the group's peak may be mostly cached files.
                if verdict.out_of_memory(self._group):
                    peak = int(cgroup.read(self._group, "memory.peak") or peak)
        return {"cpu_seconds": cpu_seconds, "peak_memory_bytes": peak}

    def _note_limits(self, group: Path) -> None:
        if reason := verdict.out_of_memory(group):
            self._reason = self._reason if self._timed_out else reason
            self._code = self._code or 128 + signal.SIGKILL
        elif self._code and not self._reason and (reason := verdict.out_of_processes(group)):
            self._reason = f"exited with code {self._code} after {reason}"

    def _group_has_processes(self) -> bool:
        return self._group is not None and cgroup.is_populated(self._group)

    def _obey(self, order: str) -> None:
        if order.startswith(LEAD_TIMER):
            at, limit = map(float, order.split()[1:])
            self._user_signals.timer.follow_lead(time.monotonic(), time.time() - at, limit)
        elif not order.startswith(NEW_LIMITS):
            self._stop(order if self._code is None else "")
        elif not self._stopping:
            limit, grace = map(float, order.split()[1:])
            self._spec = self._spec._replace(time_limit_seconds=limit, grace_seconds=grace)
            self._deadline = self._started + (limit or math.inf)
            self._user_signals.timer.set_limit(limit)

    def _save(self, exit_record: ExitRecord) -> bool:
        """Try to save the record, and return whether that is done or no longer needed."""
        try:
            supervisor_protocol.save(self._folder.exit_record, exit_record)
        except OSError as error:
            return isinstance(error, FileNotFoundError) and not self._folder.path.exists()
        return True

    def _reap(self) -> bool:
        """Collect the children that have exited, and tell whether any remain."""
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                code = os.waitstatus_to_exitcode(child[1])
                code = code if code >= 0 else 128 - code
                if child[0] == self._pid and self._code is None:
                    self._code, self._unprompted = code, not self._stopping
                    self._user_signals.child = 0
                else:
                    self._tasks.note_exit(child[0], os.waitstatus_to_exitcode(child[1]))
        except ChildProcessError:
            return False
        return True

    def _stop(self, reason: str = "") -> None:
        if not self._stopping:
            self._stopping = True
            self._user_signals.timer.cancel()
            self._reason = self._reason or reason
            self._deadline = time.monotonic() + self._spec.grace_seconds
            self._tasks.stop(f"its attempt {'was stopped' if self._code is None else 'ended'}")
            if self._spec.container and self._code is None:
                self._container_stop = ContainerStop(self._pid, self._tree, self._hang_up_shells)
            else:
                self._signal_tree(signal.SIGTERM, signal.SIGCONT)
                if self._interactive.tty:
                    self._hang_up_shells(self._tree())

    def _hang_up_shells(self, processes: Collection[procfs.ProcessInfo]) -> None:
        if self._tasks.own:
            self._tasks.own.hang_up_shells(processes)

    def _advance_stop(self, stop: ContainerStop) -> float:
        """Return how soon to call again. Output wakes the loop far more often than that."""
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _CONTAINER_POLL_SECONDS
            stop.advance()
        return self._next_look - now

    def _pass_deadline(self) -> None:
        if self._stopping:
            if self._group:
                cgroup.kill(self._group)
            self._signal_tree(signal.SIGKILL)
            self._deadline = time.monotonic() + _KILL_INTERVAL_SECONDS
        else:
            self._timed_out = True
            limit = format_duration(self._spec.time_limit_seconds)
            self._stop(f"it reached its time limit of {limit}")

    def _tree(self) -> set[procfs.ProcessInfo]:
        tree = procfs.descendants(os.getpid())
        if self._group:
            tree = {*{each.id: each for each in (*tree, *cgroup.processes(self._group))}.values()}
        return tree

    def _signal_tree(self, *signals: signal.Signals) -> None:
        tree = self._tree()
        # A signal to a group also reaches a child forked this instant. The group's number cannot
        # be reused until the command has been reaped.
        if self._code is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                for number in signals:
                    os.killpg(self._pid, number)
                tree = {process for process in tree if process.group != self._pid}
        procfs.signal_with_groups(tree, *signals)
