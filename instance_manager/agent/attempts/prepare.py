"""The prepare phase: fetching what attempts need before they can start.

Nothing about it is saved. An attempt gets its record only once it is prepared, so after a restart
of the agent its assignment simply begins the phase again.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, Protocol

from instance_manager.v1.agent_pb2 import Assignment, AttemptStatus

_UNSTARTED: Final = (Assignment.START, Assignment.WAIT)
# Each detail that is reported costs the server a commit, which would delay a quick start.
_QUIET_SECONDS: Final = 0.5


class PrepareStep(Protocol):
    """Fetches one kind of thing, such as an image. An attempt's steps run side by side."""

    def wanted_by(self, assignment: Assignment) -> str:
        """Name what the assignment needs of this step, or return "" for nothing. If a later
        assignment of the attempt names something else, the step begins again."""

    async def run(
        self, assignment: Assignment, tell: Callable[[AttemptStatus], None]
    ) -> Mapping[str, Any]:
        """Fetch it, and return the fields to set in the attempt's record. `tell` takes what to
        report meanwhile. A GimError is the work's fault, and any other error is the node's."""

    def release(self, attempt_id: str) -> None:
        """The attempt no longer needs whatever was fetched for it."""


@dataclass
class _Run:
    wanted: str
    task: asyncio.Task[None] = field(init=False)
    status: AttemptStatus = field(default_factory=lambda: AttemptStatus(detail="preparing"))
    is_slow: bool = False
    record_fields: Mapping[str, Any] | None = None


class Preparations:
    """Runs the steps of the attempts that are assigned and have not started.

    It calls `on_progress` when a status changes, `on_prepared` when a step is done, and
    `on_failure` with the attempt's id and the error when one fails.
    """

    def __init__(
        self,
        steps: Sequence[PrepareStep],
        tasks: asyncio.TaskGroup,
        on_progress: Callable[[], None],
        on_prepared: Callable[[], None],
        on_failure: Callable[[str, Exception], Awaitable[None]],
    ) -> None:
        self._steps, self._tasks = steps, tasks
        self._on_progress, self._on_prepared = on_progress, on_prepared
        self._on_failure = on_failure
        self._runs: dict[str, dict[PrepareStep, _Run]] = {}

    def advance(self, assignment: Assignment) -> bool:
        """Begin the steps that the assignment needs. Return whether any is still unfinished."""
        for step in self._steps:
            # An assignment that had no room in its set names nothing, and its steps go on.
            if wanted := step.wanted_by(assignment):
                runs = self._runs.setdefault(assignment.attempt_id, {})
                if (earlier := runs.get(step)) and earlier.wanted == wanted:
                    continue
                if earlier:
                    earlier.task.cancel()
                runs[step] = run = _Run(wanted)
                run.task = self._tasks.create_task(self._run(step, assignment, run))
        return bool(self._unfinished(assignment.attempt_id))

    def add_to(self, status: AttemptStatus) -> AttemptStatus:
        """Fill in how the attempt's preparation stands."""
        unfinished = self._unfinished(status.attempt_id)
        for run in reversed(unfinished):
            detail = run.status.detail if run.is_slow else status.detail
            status.MergeFrom(run.status)
            status.detail = detail
        status.prepared = status.attempt_id in self._runs and not unfinished
        return status

    def hand_over(self, attempt_id: str) -> dict[str, Any]:
        """Return the record's fields for an attempt that starts now. Call `release` at its end."""
        runs = self._runs.pop(attempt_id, {}).values()
        return {name: value for run in runs for name, value in (run.record_fields or {}).items()}

    def keep_only(self, assigned: Mapping[str, Assignment]) -> None:
        """Stop preparing the attempts that are no longer to start."""
        for attempt_id in list(self._runs):
            if attempt_id not in assigned or assigned[attempt_id].action not in _UNSTARTED:
                self.release(attempt_id)

    def release(self, attempt_id: str) -> None:
        for run in self._runs.pop(attempt_id, {}).values():
            run.task.cancel()
        for step in self._steps:
            step.release(attempt_id)

    def _unfinished(self, attempt_id: str) -> list[_Run]:
        runs = self._runs.get(attempt_id)
        return [run for run in runs.values() if run.record_fields is None] if runs else []

    async def _run(self, step: PrepareStep, assignment: Assignment, run: _Run) -> None:
        def tell(status: AttemptStatus) -> None:
            run.status = status
            self._on_progress()

        def begin_telling() -> None:
            run.is_slow = True
            self._on_progress()

        timer = asyncio.get_running_loop().call_later(_QUIET_SECONDS, begin_telling)
        try:
            run.record_fields = await step.run(assignment, tell)
        except Exception as error:
            await self._on_failure(assignment.attempt_id, error)
        else:
            self._on_prepared()
        finally:
            timer.cancel()
