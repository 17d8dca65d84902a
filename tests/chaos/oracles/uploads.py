"""An attempt has a whole copy of its upload for as long as it runs, and no longer."""

from instance_manager.v1.agent_pb2 import Assignment
from instance_manager.v1.workload_pb2 import Replica
from tests.chaos.records import spec_of
from tests.chaos.uploads import MISSING


class Uploads:
    def __init__(self, world):
        self._world, self._timeline, self._fail = world, world.timeline, world.timeline.fail
        # By attempt and node: the run of the agent that is fetching.
        self._fetchers = {}
        self._fetched = set()

    def fetch_began(self, machine, attempt_id):
        if self._fetchers.get((attempt_id, machine.name)) not in (None, machine.agent):
            self._timeline.note("fetch begun again after a restart", attempt_id)
        self._fetchers[attempt_id, machine.name] = machine.agent

    def fetching(self, machine, attempt_id):
        actions = {each.attempt_id: each.action for each in machine.agent.applied.assignments}
        if actions.get(attempt_id) not in (Assignment.START, Assignment.WAIT):
            self._fail(f"{machine.name} goes on fetching for {attempt_id}, which is not to start")

    def fetched(self, machine, attempt_id):
        self._fetched.add((attempt_id, machine.name))
        self.fetch_ended(machine, attempt_id, "upload fetched")

    def fetch_ended(self, machine, attempt_id, how):
        if self._fetchers.pop((attempt_id, machine.name), None):
            self._timeline.note(how, machine.name, attempt_id)

    def released(self, machine, attempt_id):
        self.fetch_ended(machine, attempt_id, "fetch given up")
        is_running = any(each.attempt_id == attempt_id for each in machine.processes)
        if is_running and attempt_id in machine.disk.copies:
            self._fail(f"{attempt_id} lost its upload while it ran")

    def began(self, machine, process, workload, replica):
        if not spec_of(workload, replica).upload:
            return
        if process.attempt_id not in machine.disk.copies:
            self._fail(f"{process.name} starts without its upload")
        is_lead = replica.parts[0].node == machine.name
        if is_lead and any(
            (replica.attempt_id, p.node) not in self._fetched for p in replica.parts
        ):
            self._fail(f"the lead of {process.name} starts before the others have fetched")

    def committed(self, before):
        for job, _ in self._world.records.placed:
            if any(r.stop_cause == Replica.FAILURE and r.exit.reason == MISSING for r in job.ended):
                self._fail(f"{job.spec.name} was tried again, though its upload is missing")

    def leftovers(self):
        for machine in self._world.machines:
            yield from (
                f"{machine.name} keeps the upload of {a}" for a in sorted(machine.disk.copies)
            )
