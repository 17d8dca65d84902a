"""Starting and stopping the node's attempts so that they match the server's assignments."""

import asyncio
import contextlib
import functools
import logging
import math
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import Final

from instance_manager.agent.attempts.collect import Collections
from instance_manager.agent.attempts.dependencies import AttemptDependencies
from instance_manager.agent.attempts.node_faults import (
    GpuUnavailable,
    despite_shortages,
    start_failure,
)
from instance_manager.agent.attempts.prepare import Preparations
from instance_manager.agent.attempts.runner import AttemptRunner
from instance_manager.agent.inventory.gpu_processes import TrackedAttempt, blocker
from instance_manager.agent.inventory.monitor import InventoryMonitor
from instance_manager.agent.isolation.limits import Claimed
from instance_manager.agent.runtime import exec_spec
from instance_manager.agent.runtime.state_dir import (
    SHORTAGES,
    AttemptRecord,
    ended_status,
    is_attempt_id,
)
from instance_manager.agent.runtime.supervisor_protocol import CANNOT_START, ExecSpec, ExitRecord
from instance_manager.agent.settings import AgentSettings
from instance_manager.common.errors import GimError, PermanentFailure
from instance_manager.v1.agent_pb2 import Assignment, Assignments, AttemptStatus, Report
from instance_manager.v1.node_pb2 import Gpu
from instance_manager.v1.workload_pb2 import Part

_log: Final = logging.getLogger(__name__)
_CLEAN_UP_SECONDS: Final = 600
# The reason that is reported for an attempt that is not running and left no exit record.
_NO_EXIT_RECORD: Final = {
    Assignment.START: "the agent has lost its record",
    Assignment.WAIT: "the agent has lost its record",
    Assignment.KEEP: "the agent has no record of it",
    Assignment.COLLECT: "the agent has no record of it",
    Assignment.STOP: "it was stopped before it started",
}


class AttemptManager:
    """Applies each set of assignments from the server, and reports how the attempts stand.

    It has an AttemptRunner for each unfinished attempt, and holds back a new attempt while it is
    being prepared, or while an earlier one still occupies its GPUs.
    """

    def __init__(
        self,
        settings: AgentSettings,
        monitor: InventoryMonitor,
        dependencies: AttemptDependencies,
        tasks: asyncio.TaskGroup,
        on_change: Callable[[], None],
    ) -> None:
        self.state_dir = dependencies.state_dir
        self._settings = settings
        self._monitor = monitor
        self._dependencies, self._clock = dependencies, dependencies.clock
        self._tasks = tasks
        self._on_change = on_change
        self._cluster_id = ""
        self._applied_version = 0
        # Sets older than this are ignored. After a restart it is the newest version that any
        # unfinished attempt was started from.
        self._oldest_version = 0
        # False from a disconnection until the next set arrives. The last set may be out of date by
        # then, so nothing is started from it.
        self._current = False
        self._cleaned_at = -float("inf")
        self._assigned: dict[str, Assignment] = {}
        self._unfinished: dict[str, AttemptRunner] = {}
        self._ended: dict[str, AttemptStatus] = {}
        self._waiting: dict[str, str] = {}
        self.collections = Collections(dependencies.collect_step, tasks, on_change)
        self._preparations = Preparations(
            dependencies.prepare_steps,
            tasks,
            on_change,
            self._start_unblocked,
            self._end_unprepared,
        )

    async def recover(self) -> None:
        """Adopt the attempts of the agent's last run, and wait until each one's status is known."""
        adopted = []
        for record in await asyncio.to_thread(self.state_dir.unfinished):
            self._cluster_id = record.cluster_id
            self._oldest_version = max(self._oldest_version, record.version)
            adopted.append(attempt := self._track(record))
            self._tasks.create_task(self._run_to_end(attempt, attempt.adopt))
        for attempt in adopted:
            await attempt.known.wait()

    @property
    def pinned_cluster(self) -> str:
        """The cluster whose work is still on this node, or "" if the node may join any."""
        return self._cluster_id if self._unfinished else ""

    @property
    def last_seen(self) -> tuple[str, int]:
        """The cluster and the version of the newest set that this agent knows it has applied."""
        return self._cluster_id, self._oldest_version

    def join(self, cluster_id: str) -> None:
        if cluster_id != self._cluster_id:
            # Exit records stay on disk, so they can still be reported if the old cluster returns.
            self._cluster_id = cluster_id
            self._applied_version = self._oldest_version = 0
            self._assigned, self._ended, self._waiting = {}, {}, {}
            self._preparations.keep_only({})

    def leave(self) -> None:
        self.collections.note_disconnection()
        self._current = False

    async def apply(self, wanted: Assignments) -> None:
        if wanted.version < self._oldest_version:
            _log.warning(
                "ignored assignments of version %d, having seen %d",
                *(wanted.version, self._oldest_version),
            )
            return
        assigned = {each.attempt_id: each for each in wanted.assignments}
        self._current = False  # Nothing may start from the old set while the disk is read.
        known = self._unfinished.keys() | self._ended.keys()
        if new := [each for each in assigned.values() if each.attempt_id not in known]:
            recalled = await self._recall(new)
            self._ended |= recalled
        self._assigned, self._current = assigned, True
        self._applied_version = self._oldest_version = wanted.version
        self._ended = {key: status for key, status in self._ended.items() if key in assigned}
        self._preparations.keep_only(assigned)
        self.collections.follow(assigned)
        for attempt_id, attempt in self._unfinished.items():
            try:
                _direct(attempt, assigned.get(attempt_id))
            except Exception:
                _log.exception("attempt %s: cannot pass on the server's order", attempt_id)
        self._start_unblocked()
        if self._clock.monotonic() > self._cleaned_at + _CLEAN_UP_SECONDS:
            self._cleaned_at = self._clock.monotonic()
            self._tasks.create_task(self._clean_up())

    def report(self) -> Report:
        waiting = (
            self._preparations.add_to(
                AttemptStatus(attempt_id=attempt_id, state=Part.ASSIGNED, detail=detail)
            )
            for attempt_id, detail in self._waiting.items()
            if attempt_id not in self._ended
        )
        unfinished = (attempt.status() for attempt in self._unfinished.values())
        return Report(
            applied_version=self._applied_version,
            attempts=[*map(self.collections.add_to, self._ended.values()), *unfinished, *waiting],
        )

    def tracked_attempts(self) -> list[TrackedAttempt]:
        return [attempt.tracked() for attempt in self._unfinished.values()]

    async def flag_over_claim(self, attempt_id: str, reason: str) -> None:
        if attempt := self._unfinished.get(attempt_id):
            try:
                await attempt.flag_over_claim(reason)
            except Exception:
                _log.exception("attempt %s: cannot act on its use of GPU memory", attempt_id)

    def unfinished(self, attempt_id: str) -> AttemptRunner | None:
        return self._unfinished.get(attempt_id)

    def end_of(self, attempt_id: str) -> asyncio.Event | None:
        """Return an event that is set when the attempt ends, or None if it will write no more
        output. The event of an attempt that has not started is never set, so ask again."""
        if attempt := self._unfinished.get(attempt_id):
            return attempt.ended
        return asyncio.Event() if attempt_id in self._waiting else None

    async def _recall(self, assignments: list[Assignment]) -> dict[str, AttemptStatus]:
        statuses, errors = await despite_shortages(
            self._dependencies.health, lambda: asyncio.to_thread(self._read_ends, assignments)
        )
        return statuses | {key: self._refuse(key, error) for key, error in errors.items()}

    def _refuse(self, attempt_id: str, error: Exception) -> AttemptStatus:
        """Close the node, and return the status of an attempt that it cannot take."""
        if not isinstance(error, OSError):
            _log.error("attempt %s met an unexpected error", attempt_id, exc_info=error)
        return ended_status(attempt_id, start_failure(self._dependencies, error))

    def _read_ends(
        self, assignments: Iterable[Assignment]
    ) -> tuple[dict[str, AttemptStatus], dict[str, Exception]]:
        """Return the final statuses of those that have already ended or must never start, and the
        errors of those of which a failing disk does not tell whether they have run."""
        statuses, errors = {}, {}
        for assignment in assignments:
            try:
                if status := self._read_end(assignment):
                    statuses[assignment.attempt_id] = status
            except Exception as error:
                if isinstance(error, OSError) and error.errno in SHORTAGES:
                    raise
                errors[assignment.attempt_id] = error
        return statuses, errors

    def _read_end(self, assignment: Assignment) -> AttemptStatus | None:
        attempt_id = assignment.attempt_id
        may_start = assignment.action in (Assignment.START, Assignment.WAIT)
        if not is_attempt_id(attempt_id):
            refusal = ExitRecord(self._clock.time(), CANNOT_START, "its id is not a plain name")
            return ended_status(attempt_id, refusal)
        if not may_start or self.state_dir.has_run(attempt_id):
            reason = _NO_EXIT_RECORD.get(assignment.action, "the agent is too old for its action")
            return self.state_dir.finish(attempt_id, ExitRecord(self._clock.time(), reason=reason))
        return None

    def _start_unblocked(self) -> None:
        if self._current:
            self._waiting = {}
            for attempt_id, assignment in self._assigned.items():
                if attempt_id in self._unfinished or attempt_id in self._ended:
                    continue
                if refusal := self._overbooking(assignment):
                    self._ended[attempt_id] = ended_status(attempt_id, refusal)
                    self._preparations.release(attempt_id)
                    continue
                is_preparing = self._preparations.advance(assignment)
                if (reason := self._wait_reason(assignment)) or is_preparing:
                    self._waiting[attempt_id] = reason
                    continue
                try:
                    self._start(assignment)
                except Exception as error:
                    self._ended[attempt_id] = self._refuse(attempt_id, error)
                    self._preparations.release(attempt_id)
        self._on_change()

    async def _end_unprepared(self, attempt_id: str, error: Exception) -> None:
        """End an attempt that could not be prepared."""
        if isinstance(error, GimError):
            is_permanent = isinstance(error, PermanentFailure)
            left = ExitRecord(self._clock.time(), CANNOT_START, str(error), permanent=is_permanent)
        else:
            if not isinstance(error, OSError):
                _log.error("attempt %s met an unexpected error", attempt_id, exc_info=error)
            left = start_failure(self._dependencies, error)
        with contextlib.suppress(OSError):  # After a restart it would only be prepared again.
            await asyncio.to_thread(self.state_dir.finish, attempt_id, left)
        self._ended[attempt_id] = ended_status(attempt_id, left)
        self._preparations.release(attempt_id)
        self._on_change()

    def _wait_reason(self, assignment: Assignment) -> str:
        if assignment.action != Assignment.START:
            is_lead = (assignment.image or assignment.upload) and assignment.port_variables
            return (
                "waiting for the other parts to pull"
                if is_lead
                else "waiting for another part to start"
            )
        records = [attempt.record for attempt in self._unfinished.values()]
        if name := self._short_of(assignment, records):
            return f"waiting for earlier attempts to give back {name}"
        return blocker(assignment.claim.gpus, records, self._monitor.inventory.gpus)

    def _overbooking(self, assignment: Assignment) -> ExitRecord | None:
        """The end of an attempt that was placed when this node declared more than it does now.

        The server counts the same claims, so it will not place the attempt here again too soon.
        """
        if assignment.action != Assignment.START:
            return None
        counted = (each.record for key, each in self._unfinished.items() if key in self._assigned)
        if not (name := self._short_of(assignment, counted)):
            return None
        reason = f"its node now declares too few of {name}"
        return ExitRecord(self._clock.time(), CANNOT_START, reason, node_fault=True)

    def _short_of(self, assignment: Assignment, beside: Iterable[AttemptRecord]) -> str:
        """A named resource of which these attempts leave too few for this one; empty if none."""
        if not (needed := assignment.claim.named_resources):
            return ""
        left = Counter(dict(self._monitor.inventory.named_resources))
        for record in beside:
            left.subtract(record.named_resources)
        return min((name for name in needed if left[name] < needed[name]), default="")

    def _start(self, assignment: Assignment) -> None:
        taken = {port for each in self._unfinished.values() for port in each.record.ports}
        gpus = {claim.uuid: claim.memory_bytes for claim in assignment.claim.gpus}
        ports = self._dependencies.free_ports(len(assignment.port_variables), taken)
        is_lease = not (assignment.command or assignment.image)
        checked = assignment.HasField("readiness") and ports and not is_lease
        claim, tree = _claimed(assignment, self._monitor.inventory.gpus), self._dependencies.tree
        record = AttemptRecord(
            attempt_id=assignment.attempt_id,
            workload_id=assignment.workload_id,
            cluster_id=self._cluster_id,
            version=self._applied_version,
            boot_id=self._dependencies.boot_id,
            created_at=self._clock.time(),
            mark=2**61 + secrets.randbits(61),
            gpus=gpus,
            ports=ports,
            grace_seconds=assignment.grace_seconds,
            readiness_path=assignment.readiness.http_path if checked else None,
            stop_over_claim=assignment.stop_over_claim,
            is_lease=is_lease,
            earlier_pids=self._monitor.pids_on(gpus) if is_lease else [],
            named_resources=dict(assignment.claim.named_resources),
            cpu_milli=claim.cpu_milli,
            memory_bytes=claim.memory_bytes,
            scratch_dir=exec_spec.new_scratch_dir(
                assignment.attempt_id, self._settings.scratch_dir
            ),
        )
        if tree and not record.is_lease:
            record = record._replace(group=tree.group_for(record.attempt_id, claim))
        if prepared := self._preparations.hand_over(assignment.attempt_id):
            record = record._replace(**prepared)
        attempt = self._track(record)
        build_exec_spec = functools.partial(self._build_exec_spec, assignment, record)
        run = functools.partial(attempt.start, build_exec_spec)
        self._tasks.create_task(self._run_to_end(attempt, run))

    def _build_exec_spec(self, assignment: Assignment, record: AttemptRecord) -> ExecSpec | None:
        exec_spec.check_owner(assignment, self._settings)
        trouble = {gpu.uuid: gpu.unavailable for gpu in self._monitor.inventory.gpus}
        for uuid in record.gpus:
            if reason := trouble.get(uuid, "this node does not offer it"):
                raise GpuUnavailable(f"it cannot have {uuid}: {reason}")
        if record.is_lease:
            return None
        folder = self.state_dir.folder(record.attempt_id).path
        indexes = self._monitor.indexes_for(record.gpus)
        spec = self._dependencies.build_exec_spec(
            assignment, record, folder, indexes, self._settings, self._monitor.inventory.gpus
        )
        if assignment.image and (apptainer := self._dependencies.apptainer):
            return apptainer.contain(spec, assignment, record)
        return spec

    def _track(self, record: AttemptRecord) -> AttemptRunner:
        attempt = AttemptRunner(record, self._dependencies, self._monitor, self._on_change)
        self._unfinished[record.attempt_id] = attempt
        return attempt

    async def _run_to_end(
        self, attempt: AttemptRunner, run: Callable[[], Awaitable[AttemptStatus | None]]
    ) -> None:
        try:
            status = await run()
        except Exception as error:
            _log.exception("attempt %s met an unexpected error", attempt.record.attempt_id)
            status = await attempt.fail(error)
        del self._unfinished[attempt.record.attempt_id]
        self._preparations.release(attempt.record.attempt_id)
        if status:
            self._ended[status.attempt_id] = status
        attempt.known.set()
        self._start_unblocked()

    async def _clean_up(self) -> None:
        try:
            await asyncio.to_thread(self.state_dir.clean_up, {*self._assigned, *self._unfinished})
        except OSError as error:
            _log.warning("cannot delete old attempts: %s", error)
        except Exception:
            _log.exception("cannot delete old attempts")


def _claimed(assignment: Assignment, gpus: Iterable[Gpu]) -> Claimed:
    """Offloaded layers, and a share of a GPU whose memory is the machine's, add to a claim of
    memory. They set no limit by themselves, as they say nothing of what else the program needs."""
    claim = assignment.claim
    if claim.memory_bytes <= assignment.offloaded_bytes:
        return Claimed(claim.cpu_milli)
    unified = {gpu.uuid for gpu in gpus if gpu.unified_memory}
    shares = sum(gpu.memory_bytes for gpu in claim.gpus if gpu.uuid in unified)
    return Claimed(claim.cpu_milli, claim.memory_bytes + shares)


def _direct(attempt: AttemptRunner, assignment: Assignment | None) -> None:
    """Keep or stop an unfinished attempt, as its assignment says. One that has none is stopped."""
    if assignment is None:
        attempt.stop()
    elif assignment.action != Assignment.STOP:
        attempt.keep()
        if assignment.time_limit_changed:
            attempt.change_limits(assignment.time_limit_seconds, assignment.grace_seconds)
        if assignment.HasField("lead_timer") and (timer := assignment.lead_timer).started_at:
            attempt.follow_lead(timer.started_at, timer.time_limit_seconds)
    else:
        is_capped = assignment.HasField("max_grace_seconds")
        max_grace = assignment.max_grace_seconds if is_capped else math.inf
        stop = functools.partial(attempt.stop, max_grace_seconds=max_grace)
        if linger := min(assignment.linger_seconds, max_grace):
            asyncio.get_running_loop().call_later(linger, stop)
        else:
            stop()
