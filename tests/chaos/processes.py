"""A supervisor and its command: the truth about what runs on which GPU."""

import math
from collections import Counter

from instance_manager.agent.runtime.supervisor_protocol import (
    SUPERVISOR_VERSION,
    ExitRecord,
    StartRecord,
)
from instance_manager.agent.supervision.warning_timer import WarningTimer
from tests.chaos.readings import busy_ages
from tests.chaos.timeline import Thread

# Flags of the simulated command. Without either, it exits with 143 soon after a SIGTERM.
IGNORE_SIGTERM, EXIT_0_ON_SIGTERM = "--ignore-sigterm", "--exit-0-on-sigterm"
# With this one it fails after a second, until the faults have stopped.
CRASH = "--crash"


class SimulatedProcess:
    """An attempt's supervisor, and the command `work SECONDS EXIT_CODE ...` under it.

    Either number may be a list with commas, which gives each member of an array its own.
    """

    def __init__(self, machine, assignment, mark):
        self.attempt_id, self.mark, self.command = assignment.attempt_id, mark, assignment.command
        self.name = assignment.environment.variables["GIM_WORKLOAD_NAME"]
        self.workload_id = assignment.workload_id
        self.gpus = {gpu.uuid: gpu.memory_bytes for gpu in assignment.claim.gpus}
        self.named_resources = Counter(dict(assignment.claim.named_resources))
        self.is_supervised, self.has_begun, self._is_stopping = True, False, False
        self.has_done_its_work = self.was_killed = False
        self.holds_only, self.wants_warning = (
            assignment.holds_only,
            assignment.HasField("warn_signal"),
        )
        self.is_lead = assignment.environment.variables.get("NODE_RANK", "0") == "0"
        self.began_at, self.busy_ages = math.inf, busy_ages(self.command, self.is_lead)
        # One from before an upgrade does not say whether the command was asked to stop.
        self.has_old_supervisor = not self.wants_warning and machine.timeline.chance(0.2)
        self.time_limit, self.lead_timer = assignment.time_limit_seconds, None
        self.warnings = self.extensions = 0
        self._timer = WarningTimer(
            assignment.warn_signal.lead_seconds if self.wants_warning else None
        )
        # Told whether the command began, and that the supervisor has gone.
        self.on_begin, self.on_exit = [], []
        self._machine, self._timeline, self._assignment = machine, machine.timeline, assignment
        self.thread = Thread()
        self._timeline.within(0.01, 0.2, self._begin, on=self.thread)

    @property
    def is_at_work(self):
        return self.has_begun and self.is_supervised and not self._is_stopping

    @property
    def has_limits(self):
        """Whether its supervisor follows a time limit that may change."""
        return (self.time_limit or self.wants_warning) and not self.has_old_supervisor

    def change_limit(self, seconds):
        self.extensions += not self.lead_timer and _is_longer(seconds, self.time_limit)
        self.time_limit = seconds
        self._timer.set_limit(seconds)
        self._set_alarm()

    def follow_lead(self, started_at, limit):
        self.extensions += _is_longer(
            limit, self.lead_timer[1] if self.lead_timer else self.time_limit
        )
        self.lead_timer, now = (started_at, limit), self._timeline.now
        self._timer.follow_lead(now, now - started_at, limit)
        self._set_alarm()

    def stop(self, reason=""):
        if not self._is_stopping:
            self._is_stopping = True
            self._machine.world.services.signalled(self)
            grace = self._assignment.grace_seconds
            if IGNORE_SIGTERM in self.command:
                self._timeline.after(grace, self.kill, on=self.thread)
            else:
                # Later than it begins, as a supervisor reads its FIFO only then.
                code = 0 if EXIT_0_ON_SIGTERM in self.command else 143
                self._timeline.within(0.2, grace, self.exit, code, reason, on=self.thread)

    def kill(self):
        self.was_killed = True
        self.exit(137)

    def exit(self, code, reason="", timed_out=False):
        machine = self._machine
        self._vanish()
        unprompted = None if self.has_old_supervisor else not self._is_stopping
        machine.promises.exited(machine, self, code, unprompted and self.is_supervised)
        if self.is_supervised:
            exit_record = ExitRecord(self._timeline.now, code, reason, timed_out, unprompted)
            machine.disk.leave_exit_record(self.attempt_id, exit_record)
            self._lose_supervisor()

    def kill_supervisor(self):
        self._machine.promises.harmed.add(self.attempt_id)
        if not self.has_begun:
            self._vanish()
        self._lose_supervisor()

    def _vanish(self):
        self.thread.is_gone = True
        self._machine.processes.remove(self)

    def _lose_supervisor(self):
        self.is_supervised = False
        self._tell(self.on_begin)
        self._tell(self.on_exit)

    def _tell(self, futures):
        while futures:
            if not (future := futures.pop()).done():
                future.set_result(self.has_begun)

    def _begin(self):
        machine, timeline = self._machine, self._timeline
        if machine.disk.is_full:  # The command runs only once its start record is written.
            self._vanish()
            self._lose_supervisor()
            return
        version = 0 if self.has_old_supervisor else SUPERVISOR_VERSION
        machine.disk.starts[self.attempt_id] = StartRecord(
            timeline.now, (0, 0), (0, 0), None, version
        )
        self.has_begun, self.began_at = True, timeline.now
        machine.promises.began(machine, self)
        self._tell(self.on_begin)
        self._timer.start(timeline.now, self.time_limit)
        self._set_alarm()
        if self.holds_only:
            return
        seconds, code = float(self._argument(1)), int(self._argument(2))
        if CRASH in self.command and not machine.world.is_calm:
            seconds, code = 1, 1
        if seconds < math.inf:
            timeline.after(seconds, self._finish, code, on=self.thread)

    def _argument(self, position):
        choices = self.command[position].split(",")
        index = int(self._assignment.environment.variables.get("GIM_ARRAY_INDEX", 0))
        return choices[index % len(choices)]

    def _finish(self, code):
        if code:
            self._machine.promises.harmed.add(self.attempt_id)
        else:
            self.has_done_its_work = True
            self._machine.faults.spring("a job's success", self._machine)
        self.exit(code)

    def _deadline(self):
        return self.began_at + (self.time_limit or math.inf)

    def _set_alarm(self):
        if (at := min(self._deadline(), self._timer.due)) < math.inf:
            self._timeline.after(max(0, at - self._timeline.now), self._ring, at, on=self.thread)

    def _ring(self, at):
        """An alarm that a change of the limit has overtaken does nothing."""
        if self.is_at_work and self._timer.due <= at:
            self._timer.note_sent()
            self.warnings += 1
            self._machine.world.parts.warned(self)
            self._set_alarm()
        elif self.is_at_work and self._deadline() <= at:
            self._machine.promises.harmed.add(self.attempt_id)
            self._machine.world.parts.timed_out(self)
            self.exit(143, "it reached its time limit", timed_out=True)


def _is_longer(limit, other):
    return (limit or math.inf) > (other or math.inf)
