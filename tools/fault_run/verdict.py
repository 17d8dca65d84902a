"""Holding what happened against what the Redis set-up promises."""

from collections import Counter

_WITNESSED = {
    "shared": "found its GPU locked by another",
    "repeated": "ran twice",
    "misfed": "did not get its snapshot",
}


class Verdict:
    def __init__(self, failovers, may_lose):
        self._failovers, self._may_lose = failovers, may_lose
        self.tally, self.violations = Counter(), []

    def add(self, name, job, record, lines):
        """`record` is the store's at the end, and `lines` are the witnesses'."""
        self.add_witnessed(name, lines)
        problems = [
            self._judge_reruns(job, [line for line in lines if line.what == "started"]),
            self._judge_end(job, record, lines) if record else self._judge_loss(job),
        ]
        self.violations += [f"{name}: {problem}" for problem in problems if problem]

    def add_witnessed(self, name, lines):
        self.violations += [
            f"{name}: attempt {line.attempt} {_WITNESSED[line.what]}"
            for line in lines
            if line.what in _WITNESSED
        ]

    def require(self, *counts):
        """A check that met no case has shown nothing."""
        self.violations += [f"no {what}" for what in counts if not self.tally[what]]

    def _judge_reruns(self, job, starts):
        """No job has retries, so only a lost commit can lead to a second attempt."""
        if len(starts) < 2:
            return ""
        self.tally["jobs started again after a lost commit"] += 1
        is_excused = self.failed_over(job.asked_at, max(line.at for line in starts))
        return "" if is_excused else f"it started {len(starts)} times with no Redis failover"

    def _judge_end(self, job, record, lines):
        if job.cancelled and (record.state == record.CANCELLED or self.failed_over(*job.cancelled)):
            return ""
        if job.cancelled or record.state != record.SUCCEEDED:
            return f"it is {record.State.Name(record.state).lower()}: {record.reason}"
        self.tally["jobs succeeded"] += 1
        finished = {line.attempt for line in lines if line.what == "finished"}
        is_true = record.ended[0].attempt_id in finished
        return "" if is_true else "the store says that it succeeded, but it never finished"

    def _judge_loss(self, job):
        self.tally["jobs were lost"] += 1
        if self._may_lose and self.failed_over(job.asked_at, job.acknowledged_at):
            return ""
        return "it was acknowledged, and the store does not have it"

    def failed_over(self, start, end):
        return any(began <= end and start <= ended for began, ended in self._failovers)
