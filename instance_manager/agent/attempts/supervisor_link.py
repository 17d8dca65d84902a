"""The agent's dealings with the supervisor of one attempt."""

import contextlib
import signal
import socket
from collections.abc import Callable, Iterator
from typing import TypeVar

from instance_manager.agent.attempts.dependencies import AttemptDependencies
from instance_manager.agent.attempts.node_faults import call_despite_shortages
from instance_manager.agent.runtime.driver import SupervisorHandle
from instance_manager.agent.runtime.state_dir import AttemptRecord
from instance_manager.agent.runtime.supervisor_protocol import (
    TASKS_VERSION,
    ExitRecord,
    StartRecord,
)
from instance_manager.common.capabilities import SIGNALS_SUPERVISOR, TIME_LIMIT_SUPERVISOR
from instance_manager.common.errors import WrongState
from instance_manager.common.procfs import ProcessId

_Result = TypeVar("_Result")


class SupervisorLink:
    """Reads a supervisor's records, and passes on those orders that its version understands.

    An order may come before the supervisor has been reached, so each is kept until then.
    """

    def __init__(self, record: AttemptRecord, dependencies: AttemptDependencies) -> None:
        self.start: StartRecord | None = None
        # Whether the command was asked to stop while it ran. For an adopted attempt it is None
        # until the server has said to keep it, as an earlier run of the agent may have asked.
        self.was_prompted: bool | None = None
        self._attempt_id, self._has_group = record.attempt_id, bool(record.group)
        self._driver, self._state_dir = dependencies.driver, dependencies.state_dir
        self._health = dependencies.health
        self._handle: SupervisorHandle | None = None
        # A changed time limit and grace period. They are not saved, as every set repeats them.
        self._limits: tuple[float, float] | None = None
        self._lead_timer: tuple[float, float] | None = None
        self._stop_reason: str | None = None

    @property
    def version(self) -> int:
        return self.start.supervisor_version if self.start else 0

    async def read_start(self) -> None:
        self.start = self.start or await self._call(self._state_dir.start_record)

    async def read_exit(self) -> ExitRecord | None:
        return await self._call(self._state_dir.exit_record)

    async def attach(self) -> bool:
        """Return whether there is a live supervisor. If so, `following` must come next."""
        self._handle = self._handle or await self._call(self._driver.attach)
        return self._handle is not None

    @contextlib.contextmanager
    def following(self) -> Iterator[SupervisorHandle]:
        """Pass on the orders so far, and any that come during the block."""
        assert self._handle
        try:
            self._send_limits()
            self._send_stop()
            yield self._handle
        finally:
            self._handle.close()
            self._handle = None

    def enter(self) -> socket.socket | None:
        if self.start and self.version < TASKS_VERSION:
            raise WrongState(
                "it was started by an earlier release of gim, whose supervisor cannot run other "
                "commands in it; its next attempt can"
            )
        return self._driver.enter(self._attempt_id)

    def change_limits(self, time_limit_seconds: float, grace_seconds: float) -> None:
        if self._limits != (time_limit_seconds, grace_seconds):
            self._limits = time_limit_seconds, grace_seconds
            self._send_limits()

    def follow_lead(self, started_at: float, time_limit_seconds: float) -> None:
        if self._lead_timer != (started_at, time_limit_seconds):
            self._lead_timer = started_at, time_limit_seconds
            self._send_limits()

    def request_stop(self, reason: str) -> None:
        self._stop_reason = reason
        self._send_stop()

    def signal(self, number: signal.Signals) -> None:
        if self.start:
            self._driver.signal(ProcessId(*self.start.supervisor), number)

    def _send_limits(self) -> None:
        if self._handle and self._limits and self.version >= TIME_LIMIT_SUPERVISOR:
            self._handle.change_limits(*self._limits)
        if self._handle and self._lead_timer and self.version >= SIGNALS_SUPERVISOR:
            self._handle.follow_lead(*self._lead_timer)

    def _send_stop(self) -> None:
        if self._handle and self._stop_reason is not None:
            # The agent may have been frozen while the command ended.
            if not self._has_exit_record():
                self.was_prompted = True
            self._handle.request_stop(self._stop_reason)
            if self._has_group:
                self.signal(signal.SIGCONT)

    def _has_exit_record(self) -> bool:
        with contextlib.suppress(OSError):
            return self._state_dir.has_exit_record(self._attempt_id)
        return False

    async def _call(self, call: Callable[[str], _Result]) -> _Result:
        return await call_despite_shortages(self._health, call, self._attempt_id)
