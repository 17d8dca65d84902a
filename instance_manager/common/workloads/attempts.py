"""A workload's attempts: their order, their numbers and how long they ran."""

import math

from instance_manager.v1.workload_pb2 import Part, Replica, Workload


def attempts_by_time(workload: Workload) -> list[Replica]:
    """Every attempt that the record holds, in the order in which they were placed."""
    attempts = workload.earlier[:] + workload.ended[:] + workload.replicas[:]
    return sorted(attempts, key=lambda replica: replica.placed_at)


def all_attempts(workload: Workload) -> list[Replica]:
    """The same by replica index, and then oldest first."""
    return sorted(attempts_by_time(workload), key=lambda replica: replica.index)


def attempt_number(replica: Replica) -> int:
    """Attempts count from 1 for each replica index."""
    return replica.restarts + 1


def started_at(replica: Replica) -> float:
    """When its first process started, or 0 if none has."""
    return min(filter(None, (part.started_at for part in replica.parts[:])), default=0)


def run_seconds(replica: Replica, now: float) -> float:
    """How long its longest part ran. An attempt that was given up with its node ended then,
    whatever the node says later."""
    given_up = replica.lost_at or math.inf
    ends = (
        min(part.exit.at if part.state == Part.ENDED else now, given_up) - part.started_at
        for part in replica.parts[:]
        if part.started_at
    )
    return max(0, max(ends, default=0))


def total_run_seconds(workload: Workload, now: float) -> float:
    """The time that all attempts of a replica ran together; with several replicas, the longest."""
    latest = {replica.index: replica for replica in all_attempts(workload)}
    return max((r.earlier_run_seconds + run_seconds(r, now) for r in latest.values()), default=0)
