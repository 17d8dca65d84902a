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
        problems = [
            *(
                f"attempt {at.attempt} {_WITNESSED[at.what]}"
                for at in lines
                if at.what in _WITNESSED
            ),
            self._judge_reruns(job, [line for line in lines if line.what == "started"]),
            self._judge_end(record, lines) if record else self._judge_loss(job),
        ]
        self.violations += [f"{name}: {problem}" for problem in problems if problem]

    def _judge_reruns(self, job, starts):
        """No job has retries, so only a lost commit can lead to a second attempt."""
        if len(starts) < 2:
            return ""
        self.tally["started again after a lost commit"] += 1
        is_excused = self._failed_over(job.asked_at, max(line.at for line in starts))
        return "" if is_excused else f"it started {len(starts)} times with no Redis failover"

    def _judge_end(self, record, lines):
        if record.state != record.SUCCEEDED:
            return f"it is {record.State.Name(record.state).lower()}: {record.reason}"
        self.tally["succeeded"] += 1
        finished = {line.attempt for line in lines if line.what == "finished"}
        is_true = record.ended[0].attempt_id in finished
        return "" if is_true else "the store says that it succeeded, but it never finished"

    def _judge_loss(self, job):
        self.tally["lost"] += 1
        if self._may_lose and self._failed_over(job.asked_at, job.acknowledged_at):
            return ""
        return "it was acknowledged, and the store does not have it"

    def _failed_over(self, start, end):
        return any(began <= end and start <= ended for began, ended in self._failovers)
