"""The collect phase: storing the kept files of attempts that have ended.

The server's record says what is owed, and every set of assignments repeats it. So after a restart
of the agent, the server or the machine, the phase simply begins again.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping
from typing import Final, Protocol

from instance_manager.agent.node_health import describe
from instance_manager.v1.agent_pb2 import Assignment, AttemptStatus, CollectStatus

_log: Final = logging.getLogger(__name__)


class CollectStep(Protocol):
    """Stores the kept files of ended attempts."""

    async def run(
        self, assignment: Assignment, tell: Callable[[CollectStatus], None]
    ) -> CollectStatus:
        """Return the result. `tell` takes what to report meanwhile."""

    def release(self, attempt_id: str, is_safe: bool) -> None:
        """The server asks for its files no more. `is_safe` says that it has them all."""


class Collections:
    """Runs the step for each attempt that the server wants collected, and holds how it stands."""

    def __init__(
        self, step: CollectStep | None, tasks: asyncio.TaskGroup, on_change: Callable[[], None]
    ) -> None:
        self._step, self._tasks, self._on_change = step, tasks, on_change
        self._runs: dict[str, asyncio.Task[None]] = {}
        self._statuses: dict[str, CollectStatus] = {}
        # None until a set has been applied.
        self._assigned: Mapping[str, Assignment] | None = None
        # The attempts whose results the server may have given up on before it heard them.
        self._doubtful: set[str] = set()

    def may_come(self, attempt_id: str) -> bool:
        """Whether the server wants the attempt's files, or yet may."""
        return self._assigned is None or attempt_id in self._assigned

    def note_disconnection(self) -> None:
        self._doubtful.update(self._runs)

    def follow(self, assigned: Mapping[str, Assignment]) -> None:
        self._assigned = assigned
        wanted = {key: each for key, each in assigned.items() if each.action == Assignment.COLLECT}
        for attempt_id in [key for key in self._runs if key not in wanted]:
            self._runs.pop(attempt_id).cancel()
            last = self._statuses.pop(attempt_id, CollectStatus())
            # After a mistyped path, the results are still only in the job's folder.
            is_safe = bool(last.tree_id) and not last.detail and attempt_id not in self._doubtful
            self._doubtful.discard(attempt_id)
            if self._step:
                self._step.release(attempt_id, is_safe)
        for attempt_id, assignment in wanted.items():
            if self._step and attempt_id not in self._runs:
                self._runs[attempt_id] = self._tasks.create_task(self._run(self._step, assignment))

    def add_to(self, status: AttemptStatus) -> AttemptStatus:
        if not (collect := self._statuses.get(status.attempt_id)):
            return status
        amended = AttemptStatus(collect=collect)
        amended.MergeFrom(status)
        return amended

    async def _run(self, step: CollectStep, assignment: Assignment) -> None:
        def tell(status: CollectStatus) -> None:
            self._statuses[assignment.attempt_id] = status
            self._on_change()

        try:
            tell(await step.run(assignment, tell))
        except Exception as error:
            _log.exception("attempt %s: cannot store its kept files", assignment.attempt_id)
            detail = f"its agent met an error: {describe(error)}"
            tell(CollectStatus(state=CollectStatus.FAILED, detail=detail))
