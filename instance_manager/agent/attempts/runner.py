"""One attempt on this node, from its record being written until its last process is gone."""

import asyncio
import contextlib
import functools
import logging
import math
import signal
import socket
from collections.abc import Callable, Collection
from typing import Final

from instance_manager.agent import subprocesses
from instance_manager.agent.attempts.dependencies import AttemptDependencies
from instance_manager.agent.attempts.node_faults import (
    RETRY_SECONDS,
    GpuUnavailable,
    despite_shortages,
    start_failure,
)
from instance_manager.agent.attempts.processes import ProcessStopper
from instance_manager.agent.attempts.supervisor_link import SupervisorLink
from instance_manager.agent.inventory.gpu_processes import TrackedAttempt
from instance_manager.agent.inventory.monitor import InventoryMonitor
from instance_manager.agent.node_health import describe
from instance_manager.agent.runtime.state_dir import AttemptRecord, ended_status
from instance_manager.agent.runtime.supervisor_protocol import CANNOT_START, ExecSpec, ExitRecord
from instance_manager.common.errors import GimError, WrongState
from instance_manager.common.procfs import ProcessId
from instance_manager.v1.agent_pb2 import AttemptStatus
from instance_manager.v1.workload_pb2 import GpuClaim, Part

_log: Final = logging.getLogger(__name__)
# How long a supervisor may take to leave, once all its processes have been killed.
_SUPERVISOR_EXIT_SECONDS: Final = 3
# A GPU attempt that fails this soon may have found CUDA broken. Imports alone can take minutes.
_QUICK_FAILURE_SECONDS: Final = 300


class AttemptRunner:
    """Takes one attempt through its life on this node, and holds its current status.

    Call `start` for a new attempt, or `adopt` for one that an earlier run of the agent started.
    Both return only when the attempt has no processes left, so its GPUs can then be given to
    another.
    """

    def __init__(
        self,
        record: AttemptRecord,
        dependencies: AttemptDependencies,
        monitor: InventoryMonitor,
        on_change: Callable[[], None],
    ) -> None:
        self.record = record
        self.folder = dependencies.state_dir.folder(record.attempt_id).path
        self.ended = asyncio.Event()
        self.final_status: AttemptStatus | None = None
        # Set once the status can be trusted: an adopted service is checked before it is reported.
        self.known = asyncio.Event()
        self._dependencies, self._clock = dependencies, dependencies.clock
        self._state_dir = dependencies.state_dir
        self._supervisor = SupervisorLink(record, dependencies)
        self._processes = ProcessStopper(record, dependencies)
        self._monitor = monitor
        self._on_change = on_change
        self._running = False
        self._stop_wanted = asyncio.Event()
        self._stopped_at = math.inf
        self._kill_at_changed = asyncio.Event()
        self._is_overdue = False
        self._not_ready = "" if record.readiness_path is None else "not ready: not checked yet"
        self._detail = ""
        self._scratch_dir = ""
        # Keeps a late save of the record from bringing back an attempt that has just ended.
        self._record_lock = asyncio.Lock()

    def status(self) -> AttemptStatus:
        stopping, start = self._stop_wanted.is_set(), self._supervisor.start
        return AttemptStatus(
            attempt_id=self.record.attempt_id,
            state=Part.RUNNING if self._running else Part.ASSIGNED,
            ready=self._running and not stopping and not self._not_ready,
            ports=self.record.ports if self._running else (),
            started_at=(start.at if start else self.record.created_at) * self._running,
            detail=self._detail or ("" if stopping or not self._running else self._not_ready),
            over_claim=self.record.over_claim,
            supervisor_version=self._supervisor.version,
            scratch_dir=self._scratch_dir,
            gpus=[GpuClaim(uuid=key, memory_bytes=n) for key, n in self.record.gpus.items()],
        )

    def tracked(self) -> TrackedAttempt:
        # What stays on the GPUs of an overdue lease is no longer the lease's, but foreign use.
        is_let_go = self.record.is_lease and self._is_overdue
        record = self.record._replace(gpus={}) if is_let_go else self.record
        return TrackedAttempt(record, self._state_dir.folder(record.attempt_id).start)

    async def processes(self) -> Collection[ProcessId]:
        return await self._processes.find()

    def keep(self) -> None:
        """Note that the server still wants the attempt, so it has never had it stopped."""
        self._supervisor.was_prompted = bool(self._supervisor.was_prompted)

    def change_limits(self, time_limit_seconds: float, grace_seconds: float) -> None:
        if self.record.group and grace_seconds != self.record.grace_seconds:
            self.record = self.record._replace(grace_seconds=grace_seconds)
            self._kill_at_changed.set()  # This has the record saved.
        self._supervisor.change_limits(time_limit_seconds, grace_seconds)

    def follow_lead(self, started_at: float, time_limit_seconds: float) -> None:
        self._supervisor.follow_lead(started_at, time_limit_seconds)

    async def enter(self) -> socket.socket | None:
        """Connect to the attempt's tasks, or return None if its processes are gone. Raises
        WrongState if it can have no tasks."""
        if self.record.is_lease:
            raise WrongState("it is a lease, so gim runs no process in it")
        await self.known.wait()
        return self._supervisor.enter()

    def stop(self, failure: str = "", max_grace_seconds: float = math.inf) -> None:
        """Ask the processes to end. With a `failure`, the attempt fails for that reason.

        They are killed `max_grace_seconds` after the first call, if their own grace is longer.
        """
        if self.record.group:  # A frozen supervisor would never send SIGKILL.
            grace = self.record.grace_seconds + _SUPERVISOR_EXIT_SECONDS
            max_grace_seconds = min(max_grace_seconds, grace)
        self._stopped_at = min(self._stopped_at, self._clock.monotonic())
        if (kill_at := self._stopped_at + max_grace_seconds) < self._kill_at:
            self.record = self.record._replace(kill_at=kill_at)
            self._kill_at_changed.set()
        if not self._stop_wanted.is_set():
            self._stop_wanted.set()
            self._on_change()
            self._supervisor.request_stop(failure)

    @property
    def _kill_at(self) -> float:
        return math.inf if self.record.kill_at is None else self.record.kill_at

    async def flag_over_claim(self, reason: str) -> None:
        if self.record.stop_over_claim and not self.record.is_lease:
            self.stop(reason)
        async with self._record_lock:
            if not self.record.over_claim and not self.ended.is_set():
                _log.warning("attempt %s: %s", self.record.attempt_id, reason)
                self.record = self.record._replace(over_claim=True)
                self._on_change()
                with contextlib.suppress(OSError):
                    await asyncio.to_thread(self._state_dir.save, self.record)

    async def start(self, build_exec_spec: Callable[[], ExecSpec | None]) -> AttemptStatus:
        """Save the attempt's record, run it to its end, and return its final status."""

        def prepare() -> ExecSpec | None:
            spec = build_exec_spec()
            self._state_dir.save(self.record)
            if self._dependencies.tree:
                self._dependencies.tree.admit(self.record, self._monitor.cards)
            return spec

        try:
            spec = await asyncio.to_thread(prepare)
            if self._stop_wanted.is_set():
                return await self._finish("it was stopped before it started")
            began = spec is None or await self._dependencies.driver.start(spec)
        except GimError as error:
            node_fault = isinstance(error, GpuUnavailable)
            refusal = ExitRecord(
                self._clock.time(), CANNOT_START, str(error), node_fault=node_fault
            )
            return await self._finish_with(refusal)
        except OSError as error:
            return await self._finish_with(start_failure(self._dependencies, error))
        return await self._follow(began)

    async def adopt(self) -> AttemptStatus | None:
        """Follow an attempt that an earlier run of the agent started, and return its final status.
        Return None if it never ran, in which case it can still be started."""
        if self.record.boot_id != self._dependencies.boot_id:
            return await self._finish("the machine restarted while it ran")
        is_starting = False
        if not self.record.is_lease:
            is_supervised = await self._supervisor.attach()
            is_starting = not self._state_dir.has_run(self.record.attempt_id)
            if is_starting and not is_supervised:
                await self._processes.release()
                with contextlib.suppress(OSError):  # The next restart comes to the same answer.
                    await asyncio.to_thread(self._state_dir.forget, self.record.attempt_id)
                return None
        if self.record.kill_at is not None:
            self.stop()
        return await self._follow(began=True, is_starting=is_starting)

    async def fail(self, error: Exception) -> AttemptStatus:
        """End the attempt after `start` or `adopt` raised an error that nothing expected.

        Like them, it returns only when no processes are left, even if the error keeps coming back.
        """
        reason = f"its agent met an error: {describe(error)}"
        self.record = self.record._replace(readiness_path=None)
        left = None
        # After a reboot, its processes' ids may be other processes'.
        while self.record.boot_id == self._dependencies.boot_id:
            try:
                left = await self._wind_down(reason)
                break
            except Exception as again:
                self._set_detail(f"its agent cannot tell whether it has ended: {describe(again)}")
                await asyncio.sleep(RETRY_SECONDS)
        if left:
            exit_record = left
        elif self._running or self._supervisor.start:
            exit_record = ExitRecord(self._clock.time(), None, reason)
        else:
            exit_record = start_failure(self._dependencies, error)
        try:
            return await self._finish_with(exit_record)
        except Exception:  # Its record stays among the unfinished, for a restart to find.
            self.ended.set()
            return ended_status(self.record.attempt_id, exit_record)

    async def _wind_down(self, reason: str) -> ExitRecord | None:
        if not self.record.is_lease:
            self.stop(reason)
        elif not self._running:
            return None
        # gim cannot stop a lease's holder, so a lease lasts until it is given up.
        return await self._until_ended(began=self._running)

    async def _until_ended(self, began: bool) -> ExitRecord | None:
        """Return the exit record that the supervisor left, if any."""
        async with asyncio.TaskGroup() as tasks:
            if self.record.is_lease:
                ending = tasks.create_task(self._hold_lease())
            else:
                ending = tasks.create_task(self._until_processes_are_gone(began))
            enforcer = tasks.create_task(self._enforce_max_grace(ending))
            await asyncio.wait([ending])
            # Once it has the lock, no save of the record is under way.
            async with self._record_lock:
                enforcer.cancel()
        return None if self.record.is_lease else ending.result()

    async def _follow(self, began: bool, is_starting: bool = False) -> AttemptStatus:
        """`is_starting` is for an adopted supervisor that had yet to start the command."""
        left = await self._until_ended(began)
        if self.record.is_lease:
            return await self._finish("", 0)
        if left:
            amended = await self._amend(left)
            return await self._finish_with(amended, overwrite=amended != left)
        if (is_starting or not began) and self._supervisor.start is None:
            error = OSError("its supervisor died before starting it")
            return await self._finish_with(start_failure(self._dependencies, error))
        return await self._finish("its supervisor died, so its exit code is unknown")

    async def _until_processes_are_gone(self, began: bool) -> ExitRecord | None:
        """Return the exit record that the supervisor left, if any."""
        await self._supervisor.read_start()
        self._running = began
        self._scratch_dir = self.record.made_scratch_dir()
        await self._until_supervisor_exits()
        await self._supervisor.read_start()
        left = await self._supervisor.read_exit()
        if left is None and (began or self._supervisor.start):
            # Without a supervisor, nothing keeps their output or enforces their time limit.
            self._stop_wanted.set()
            self._set_detail("its supervisor died; stopping the processes that remain")
            await self._processes.stop(self.record.grace_seconds)
        await self._processes.empty_group()
        return left

    async def _amend(self, left: ExitRecord) -> ExitRecord:
        """Add to the supervisor's exit record what only the agent can know."""
        if left.node_fault:
            self._dependencies.health.close(OSError("its temporary directory is full"))
            return left
        if self.record.image_file and (apptainer := self._dependencies.apptainer):
            left = await apptainer.explain(
                left, self.record, self._state_dir.folder(self.record.attempt_id).path
            )
        if left.unprompted is None and self._supervisor.was_prompted is False and not left.reason:
            left = left._replace(unprompted=True)
        if self._is_overdue and left.code == 128 + signal.SIGKILL:
            left = left._replace(unprompted=False)  # The kill can overtake the request to stop.
        is_quick = (start := self._supervisor.start) and left.at - start.at < _QUICK_FAILURE_SECONDS
        is_failure = left.code and not left.reason and not self._stop_wanted.is_set()
        if self.record.gpus and is_quick and is_failure:
            self.known.set()  # The agent's start-up waits for this, and checks CUDA only later.
            if fault := await self._dependencies.cuda_setup_fault(self.record.gpus):
                return left._replace(reason=fault, node_fault=True)
        return left

    async def _enforce_max_grace(self, ending: asyncio.Task[ExitRecord | None]) -> None:
        """Kill the processes at `kill_at`. The agent does this itself, because supervisors outlive
        upgrades, and older ones know only the grace period that they started with."""
        while (left := self._kill_at - self._clock.monotonic()) > 0:
            if self._kill_at_changed.is_set():
                self._kill_at_changed.clear()
                async with self._record_lock:
                    with contextlib.suppress(OSError):
                        await asyncio.to_thread(self._state_dir.save, self.record)
            elif left == math.inf:
                await self._kill_at_changed.wait()
            else:
                await subprocesses.wait_at_most(min(left, 3600), self._kill_at_changed)
        self._is_overdue = True
        if self.record.is_lease:
            await self._let_lease_go(ending)
            return
        while True:
            await self._processes.kill()
            await asyncio.sleep(_SUPERVISOR_EXIT_SECONDS)
            # The supervisor is frozen, or is an older one that waits for room on a full disk.
            self._supervisor.signal(signal.SIGKILL)

    async def _let_lease_go(self, ending: asyncio.Task[ExitRecord | None]) -> None:
        """gim did not start a lease's processes, so it does not kill them. The lease ends once a
        reading has listed them as foreign use, or the GPUs are closed because none can be taken."""
        self._monitor.read_soon()
        while not self._monitor.inventory.probe_error:
            await asyncio.sleep(RETRY_SECONDS)
        ending.cancel()

    async def _until_supervisor_exits(self) -> None:
        try:
            if not await self._supervisor.attach():
                return
        except OSError:  # On a failing disk, it is taken for dead.
            return
        with self._supervisor.following() as handle:
            self._on_change()
            async with asyncio.TaskGroup() as tasks:
                checks = tasks.create_task(self._check_readiness())
                await handle.wait()
                checks.cancel()

    async def _check_readiness(self) -> None:
        if (path := self.record.readiness_path) is not None:
            address = self._monitor.inventory.address
            problems = self._dependencies.poll_readiness(address, self.record.ports[0], path)
            async for problem in problems:
                self.known.set()
                if problem != self._not_ready:
                    self._not_ready = problem
                    self._on_change()
        self.known.set()

    async def _hold_lease(self) -> ExitRecord | None:
        self._running = True
        self._set_detail("")
        await self._stop_wanted.wait()
        async for pids in self._monitor.lease_processes(self.record):
            if not pids:
                break
            self._set_detail(f"its GPUs are still used by process {', '.join(map(str, pids))}")
        return None

    def _set_detail(self, detail: str) -> None:
        self._detail = detail
        self.known.set()
        self._on_change()

    async def _finish(self, reason: str, code: int | None = None) -> AttemptStatus:
        """Mark the attempt as ended. The reason and code apply only if it has no exit record."""
        return await self._finish_with(ExitRecord(self._clock.time(), code, reason))

    async def _finish_with(self, fallback: ExitRecord, overwrite: bool = False) -> AttemptStatus:
        attempt_id = self.record.attempt_id
        usage = self._dependencies.usage_totals(attempt_id)
        finish = functools.partial(
            asyncio.to_thread, self._state_dir.finish, attempt_id, fallback, overwrite, usage
        )
        await self._processes.release()
        async with self._record_lock:
            status = await despite_shortages(self._dependencies.health, finish)
            self.final_status = status
            self.ended.set()
        status.over_claim |= self.record.over_claim
        return status
