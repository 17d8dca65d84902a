"""What an assignment says of a part's output files and of its warning signal."""

from instance_manager.common.workloads.output_pattern import output_path
from instance_manager.v1.agent_pb2 import Assignment
from instance_manager.v1.workload_pb2 import Part, Replica, Workload, WorkloadSpec


def add_output_files(
    assignment: Assignment, spec: WorkloadSpec, workload: Workload, replica: Replica, rank: int
) -> None:
    def paths(rank: int) -> list[str]:
        return [output_path(name, workload, replica, rank) for name in (spec.output, spec.error)]

    if not (rank and spec.lead_only):
        assignment.output, assignment.error = own = paths(rank)
        # The lead starts first, so a part that emptied the same file would erase its first lines.
        shares_file = rank and set(own) & set(paths(0)) - {""}
        assignment.truncate = spec.truncate and not shares_file


def add_lead_timer(assignment: Assignment, spec: WorkloadSpec, lead: Part) -> None:
    """For a part other than the lead, whose time limit ends the whole replica."""
    if spec.HasField("warn_signal"):
        assignment.lead_timer.started_at = lead.started_at
        assignment.lead_timer.time_limit_seconds = spec.time_limit_seconds


def awaits_lead_timer(assignment: Assignment) -> bool:
    """Whether its agent needs another set, once both this part and its lead have started."""
    return assignment.HasField("lead_timer") and not (
        assignment.action == Assignment.KEEP and assignment.lead_timer.started_at
    )
