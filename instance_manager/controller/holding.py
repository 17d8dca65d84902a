"""The parts of a `lead_only` job other than its lead, which only hold their claims for tasks."""

from typing import Final

from instance_manager.v1.agent_pb2 import Assignment
from instance_manager.v1.workload_pb2 import Signal

# Such a part starts before its lead, and must not reach the time limit first. It gets this on top.
HOLDING_SECONDS: Final = 86_400
# It keeps the part's supervisor, cgroup and container in being, and ignores the usual signals.
_IGNORED: Final = ("HUP", "INT", "QUIT", "USR1", "USR2")
_COMMAND: Final = f"trap '' {' '.join(_IGNORED)}; PATH=/bin:$PATH; exec sleep 2147483647"
_NEED_NO_SPARING: Final = frozenset({*_IGNORED, "KILL", "STOP", "CONT"})


def sparing_holder(signal: Signal) -> Signal:
    """What such a part gets in place of a signal that is meant for the job, but would end it."""
    would_end_it = signal.to == Signal.ALL and signal.name not in _NEED_NO_SPARING
    return Signal(name=signal.name, to=Signal.TASKS) if would_end_it else signal


def hold_only(assignment: Assignment) -> None:
    """Make it a part that runs nothing of the job's. Its tasks are still warned on time."""
    assignment.command[:] = "/bin/sh", "-c", _COMMAND
    assignment.output = assignment.error = ""
    if assignment.warn_signal.signal.to == Signal.COMMAND:
        assignment.ClearField("warn_signal")
    else:
        assignment.warn_signal.lead_seconds += HOLDING_SECONDS
        assignment.warn_signal.signal.CopyFrom(sparing_holder(assignment.warn_signal.signal))
