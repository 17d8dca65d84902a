"""No acknowledged checkpoint is lost, and a job that keeps files succeeds only with its own."""

from instance_manager.v1.workload_pb2 import Workload
from tests.chaos.timeline import MOST_SKEW


class KeptFiles:
    def __init__(self, world):
        self._world, self._timeline, self._fail = world, world.timeline, world.timeline.fail
        # The file store. By tree: the attempt and the rank that left it.
        self.trees = {}

    def starting(self, assignment):
        for rank, tree_id in enumerate(assignment.kept_trees):
            if tree_id:
                self._timeline.note("checkpoint put back", assignment.attempt_id)
                if self.trees[tree_id][1] != rank:
                    self._fail(f"{assignment.attempt_id} was given another part's files")

    def committed(self, before):
        records = self._world.records
        for job in records.changed:
            if job.spec.keep and (old := before.workloads.get(job.id)):
                self._check_checkpoints(old, job)
                self._check_waits(old, job)
        for job, _ in records.placed:
            if any(not owed.late for owed in job.owed):
                self._fail(f"{job.spec.name} was placed again before its files were stored")

    def _check_checkpoints(self, old, job):
        stored = {kept.rank: kept for kept in job.kept if kept.tree_id}
        for kept in stored.values():
            if self.trees.get(kept.tree_id) != (kept.attempt_id, kept.rank):
                self._fail(f"{job.spec.name} names files that the file store does not have")
        for earlier in (kept for kept in old.kept if kept.tree_id):
            if earlier.rank not in stored or stored[earlier.rank].placed_at < earlier.placed_at:
                self._fail(f"{job.spec.name} lost a checkpoint that had been stored")
        if job.state == Workload.SUCCEEDED:
            (last,) = job.ended
            if [kept.attempt_id for kept in stored.values()] != [last.attempt_id] * len(last.parts):
                self._fail(f"{job.spec.name} succeeded without its kept files")

    def _check_waits(self, old, job):
        if any(owed.late for owed in job.owed):
            self._timeline.note("kept files late", job.spec.name)
        if "kept files" not in job.reason or "kept files" in old.reason:
            return
        nodes = [self._world.records.nodes.get(owed.node) for owed in old.owed]
        if any(owed.deadline <= self._timeline.now + MOST_SKEW for owed in old.owed):
            self._timeline.note("kept files overdue", job.spec.name)
        elif all(node and node.state != node.LOST for node in nodes):
            self._fail(f"{job.spec.name} gave up on files that were neither overdue nor lost")
