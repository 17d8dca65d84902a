"""Work that is forced out must be gone in time, however long its own grace period is."""

from instance_manager.state.tables import WORKLOADS
from instance_manager.v1.workload_pb2 import Replica
from tests.chaos.config import MAX_GRACE

# For the agent to save its record, find the processes and signal them.
_SLACK_SECONDS = 1


class Stops:
    def __init__(self, world):
        self._world, self._timeline = world, world.timeline

    def delivered(self, machine, version, thread):
        """The agent that runs on this thread has applied the set of this version."""
        entries = self._world.store.tables[WORKLOADS.name]
        for process in machine.processes:
            entry = entries.get(process.workload_id)
            if not entry or entry.version > version:
                continue
            for replica in self._world.records.workloads[process.workload_id].replicas:
                is_forced_out = replica.stop_cause in (Replica.PREEMPTED, Replica.EVICTED)
                is_due = replica.killed or (is_forced_out and not replica.drain_deadline)
                if replica.attempt_id == process.attempt_id and is_due:
                    cause, grace = (
                        ("a forced cancel", 0) if replica.killed else ("max_grace", MAX_GRACE)
                    )
                    check = self._check_gone, machine, process, cause
                    self._timeline.after(grace + _SLACK_SECONDS, *check, on=thread)

    def _check_gone(self, machine, process, cause):
        if process in machine.processes:
            self._timeline.fail(f"{process.name} outlived {cause}")
        elif process.was_killed:
            self._timeline.note(f"killed by {cause}", process.name)
