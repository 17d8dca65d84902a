"""The parts of a `lead_only` job other than its lead, which only hold their claims for tasks."""

from typing import Final

from instance_manager.v1.agent_pb2 import Assignment

# It keeps the part's supervisor, cgroup and container in being.
_COMMAND: Final = "PATH=/bin:$PATH; exec sleep 2147483647"


def hold_only(assignment: Assignment) -> None:
    """Make it a part that runs nothing of the job's. Its tasks still get the job's signals."""
    assignment.command[:] = "/bin/sh", "-c", _COMMAND
    assignment.holds_only = True
    assignment.ClearField("interactive")
