"""When a job is charged a retry, and when it may run again."""

from collections import defaultdict

from instance_manager.v1.workload_pb2 import Replica, Workload, WorkloadSpec
from tests.chaos.records import deciding_parts


class Retries:
    """Every job here has one replica."""

    def __init__(self, world):
        self._world, self._timeline, self._fail = world, world.timeline, world.timeline.fail
        self._attempts = defaultdict(set)  # by the job's name and id
        self._given_up = set()  # the attempts whose nodes were lost

    def committed(self, before):
        records = self._world.records
        for job in records.changed:
            if job.spec.kind == WorkloadSpec.JOB:
                self._check_failures(job)
                self._note_late_stop(before.workloads.get(job.id), job)
        for job, replica in records.placed:
            if job.spec.kind == WorkloadSpec.JOB:
                self._check_rerun(job, replica)

    def _check_failures(self, job):
        """Only a harmed attempt, or one on a lost node, counts. A full disk harms none."""
        promises, key = self._world.promises, (job.spec.name, job.id)
        for replica in (*job.replicas, *job.ended):
            self._attempts[key].add(replica.attempt_id)
            if replica.stop_cause == Replica.NODE_LOST:
                self._given_up.add(replica.attempt_id)
        causes = len(self._attempts[key] & (promises.harmed | self._given_up))
        failures = max((replica.failures for replica in (*job.replicas, *job.ended)), default=0)
        if failures > causes and key not in promises.set_back:
            self._fail(f"{job.spec.name} was charged a retry though nothing harmed it")

    def _note_late_stop(self, old, job):
        causes = {replica.stop_cause for replica in old.replicas} if old else set()
        if job.state == Workload.SUCCEEDED and causes & {Replica.EVICTED, Replica.PREEMPTED}:
            self._timeline.note("job succeeded before its stop", job.spec.name)

    def _check_rerun(self, job, replica):
        earlier = (each for each in (*job.replicas, *job.ended) if each != replica)
        if not (last := max(earlier, key=lambda each: each.placed_at, default=None)):
            return
        if last.exit.node_fault:
            self._timeline.note("job placed again after its node's fault", job.spec.name)
        # A node that was lost or removed may never have reported how its part ended.
        # Only its kept files can matter, if that part is not the lead.
        awaited = last.parts[:1] if job.spec.lead_only and not job.spec.keep else last.parts
        is_reported = all(part.exit.HasField("code") for part in awaited)
        parts = {(last.attempt_id, part.node) for part in last.parts}
        # Results that went with their node have to be made again.
        stored = {(kept.attempt_id, kept.node) for kept in job.kept}
        lost_results = job.spec.keep and last.stop_cause == Replica.NODE_LOST and parts - stored
        # A part that only holds its node fails the attempt, if it ends before the lead.
        lost_part = job.spec.lead_only and last.HasField("failed_part")
        if (
            is_reported
            and not (last.requeued_by or lost_results or lost_part)
            and deciding_parts(job, last) <= self._world.promises.succeeded_unprompted
        ):
            self._fail(f"{job.spec.name} had exited 0 by itself, and was placed again")
