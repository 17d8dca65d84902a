"""What a running part must be told: that its lead has started or ended, and a new time limit."""

from instance_manager.state.tables import WORKLOADS
from instance_manager.v1.workload_pb2 import Part

# For an agent to pass an order on to a supervisor that is starting.
_SLACK_SECONDS = 1


class Parts:
    def __init__(self, world):
        self._world, self._records = world, world.records
        self._timeline, self._fail = world.timeline, world.timeline.fail
        # By node: the version of a commit of which its agent must hear, and what that changed.
        self._news = {}

    def committed(self, before):
        for job in self._records.changed:
            old = before.workloads.get(job.id)
            was = {replica.attempt_id: replica for replica in old.replicas} if old else {}
            for replica in job.replicas:
                if not replica.stop_cause and (earlier := was.get(replica.attempt_id)):
                    self._note_news(old, earlier, job, replica)

    def lost(self):
        self._news.clear()

    def sent(self, snapshot, connections):
        """A leader has sent all the sets that it thinks are due, as of this snapshot."""
        for node, (version, what) in self._news.items():
            connection = connections.get(node)
            is_due = connection and node in snapshot.nodes and version <= snapshot.version
            if is_due and 0 < connection.stream.version < version:
                self._fail(f"{node} was not told that {what}")

    def delivered(self, machine, version, thread):
        for process in machine.processes:
            if process.has_limits:
                self._timeline.after(
                    _SLACK_SECONDS, self._check_limits, process, version, on=thread
                )

    def began(self, machine, process, job, replica):
        if not job.spec.lead_only:
            return
        is_lead = replica.parts[0].node == machine.name
        if is_lead == process.holds_only:
            self._fail(f"{process.name} runs its command on the wrong part")
        began = self._world.promises.begun
        if is_lead and any((replica.attempt_id, p.node) not in began for p in replica.parts):
            self._fail(f"the lead of {process.name} starts before its other parts")

    def warned(self, process):
        self._timeline.note("warned again" if process.warnings > 1 else "warned", process.name)
        if process.warnings > 1 + process.extensions:
            self._fail(f"{process.name} was warned twice of one limit")

    def timed_out(self, process):
        self._timeline.note("time limit reached", process.name)
        if process.wants_warning and not process.warnings and not process.lead_timer:
            self._fail(f"{process.name} reached its time limit with no warning")

    def _note_news(self, old, earlier, job, replica):
        spec, lead, was_lead = job.spec, replica.parts[0], earlier.parts[0]
        for rank, (was, part) in enumerate(zip(earlier.parts, replica.parts, strict=True)):
            if part.state == Part.ENDED:
                continue
            are_running = lead.state == part.state == Part.RUNNING
            have_begun = are_running and Part.ASSIGNED in (was.state, was_lead.state)
            changes = {
                "its time limit changed": spec.time_limit_seconds != old.spec.time_limit_seconds,
                "its lead started": rank and spec.HasField("warn_signal") and have_begun,
                "its lead ended": spec.lead_only and was_lead.state != lead.state == Part.ENDED,
            }
            for what in filter(changes.get, changes):
                self._timeline.note(f"part told that {what}", spec.name)
                self._news[part.node] = self._world.store.version, f"for {spec.name}, {what}"

    def _check_limits(self, process, version):
        """A supervisor keeps a limit that a failover has since taken back."""
        entry = self._world.store.tables[WORKLOADS.name].get(process.workload_id)
        is_set_back = (process.name, process.workload_id) in self._world.promises.set_back
        if not entry or entry.version > version or is_set_back or not process.is_at_work:
            return
        job, replica = self._records.attempt_of(process)
        if not replica or replica.stop_cause:
            return
        limit, lead = job.spec.time_limit_seconds, replica.parts[0]
        if process.time_limit != (0 if process.holds_only else limit):
            self._fail(f"{process.name} has a limit of {process.time_limit}, and not {limit}")
        follows = process.wants_warning and not process.is_lead and lead.state == Part.RUNNING
        if follows and process.lead_timer != (lead.started_at, limit):
            self._fail(f"{process.name} does not time its warning by its lead")
