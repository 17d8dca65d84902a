"""What a running workload has used so far."""

from instance_manager.controller.readings.recent import RecentReadings
from instance_manager.v1.workload_pb2 import Part, Workload


def add_usage(readings: RecentReadings, workload: Workload) -> None:
    """Give each part that is still running its summary so far."""
    for replica in workload.replicas:
        for part in replica.parts:
            if part.state != Part.ENDED and (
                summary := readings.summary_so_far(part.node, replica.attempt_id)
            ):
                part.usage.CopyFrom(summary)
