"""What the agent asks of a driver, the part that runs an attempt's processes.

A driver makes no decisions. The agent decides what starts and when it stops, so the simulation can
run those decisions over a fake driver.
"""

import socket
from collections.abc import Collection
from signal import Signals
from typing import Protocol

from instance_manager.agent.runtime.state_dir import AttemptRecord
from instance_manager.agent.runtime.supervisor_protocol import ExecSpec
from instance_manager.common.procfs import ProcessId


class SupervisorHandle(Protocol):
    """The agent's link to the supervisor of one attempt."""

    def request_stop(self, reason: str) -> None:
        """Ask it to stop the attempt, with its grace period. With a reason, the attempt fails."""

    def change_limits(self, time_limit_seconds: float, grace_seconds: float) -> None:
        """Give it new limits. A supervisor of version 0 would take this for a request to stop."""

    def follow_lead(self, started_at: float, time_limit_seconds: float) -> None:
        """Time its warning by the lead part's limit. It must be of version 3 or later."""

    async def wait(self) -> None:
        """Return when the supervisor has finished its work or was killed."""

    def close(self) -> None:
        """Release the handle. The attempt goes on running."""


class Driver(Protocol):
    """Starts an attempt's processes, finds them again after a restart, enters and stops them.

    The processes run under a supervisor, which outlives the agent and writes the attempt's start
    record, output and exit record to the attempt's folder.
    """

    async def start(self, spec: ExecSpec) -> bool:
        """Start a supervisor, and return whether its command began to run.

        Raises OSError if the node kept the command from starting. It then never runs.
        """

    def attach(self, attempt_id: str) -> SupervisorHandle | None:
        """Return a handle on the attempt's supervisor, or None if it has no live supervisor."""

    def enter(self, attempt_id: str) -> socket.socket | None:
        """Return a non-blocking connection to the attempt's tasks (see task_protocol.py), or None
        if its supervisor has finished. Raises OSError if it cannot be reached for now."""

    def find_survivors(self, record: AttemptRecord) -> Collection[ProcessId]:
        """List the attempt's processes, other than its supervisor. This call may block."""

    def signal(self, process: ProcessId, *signals: Signals) -> None:
        """Send signals, in order, to a process of an attempt. Do nothing if it has exited."""
