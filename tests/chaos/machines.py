"""A machine's processes: the truth about what runs on which GPU."""

import math
from collections import Counter

from instance_manager.agent.runtime.supervisor_protocol import ExitRecord, StartRecord
from instance_manager.common.capabilities import CONTAINERS, KEEP, MAX_GRACE
from tests.chaos.disks import Disk
from tests.chaos.timeline import Thread
from tests.support.world import inventory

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
        # One from before an upgrade does not say whether the command was asked to stop.
        self._has_old_supervisor = machine.timeline.chance(0.2)
        # Told whether the command began, and that the supervisor has gone.
        self.on_begin, self.on_exit = [], []
        self._machine, self._timeline, self._assignment = machine, machine.timeline, assignment
        self.thread = Thread()
        self._timeline.within(0.01, 0.2, self._begin, on=self.thread)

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
        unprompted = None if self._has_old_supervisor else not self._is_stopping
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
        machine.disk.starts[self.attempt_id] = StartRecord(timeline.now, (0, 0), (0, 0))
        self.has_begun = True
        machine.promises.began(machine, self)
        self._tell(self.on_begin)
        seconds, code = float(self._argument(1)), int(self._argument(2))
        if CRASH in self.command and not machine.world.is_calm:
            seconds, code = 1, 1
        if seconds > (limit := self._assignment.time_limit_seconds or math.inf):
            timeline.after(limit, self._time_out, on=self.thread)
        elif seconds < math.inf:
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

    def _time_out(self):
        self._machine.promises.harmed.add(self.attempt_id)
        self.exit(143, "it reached its time limit", timed_out=True)


class SimulatedMachine:
    """A machine with GPUs, a disk and processes. Its agent may come and go."""

    def __init__(self, world, name, gpus, named_resources, is_launched=False):
        self.world = world
        self.timeline, self.promises, self.faults = world.timeline, world.promises, world.faults
        self.name, self.is_launched = name, is_launched
        self.inventory = inventory(
            name, gpus, capabilities=[MAX_GRACE, KEEP, CONTAINERS], named_resources=named_resources
        )
        self.resources, self.images = world.resources, world.images
        self.kept = world.kept
        self.disk, self.processes = Disk(self.timeline), []
        self.boots, self.is_on, self.is_gone = 0, False, False
        self.agent = None
        self.cut_off_until = 0

    def running(self):
        return [process for process in self.processes if process.has_begun]

    def break_gpu(self, gpu):
        """What runs on it dies. The agent reports the fault until it restarts and forgets it."""
        gpu.fault.id, gpu.fault.reason = str(self.timeline.now), "Xid 48"
        for process in self.running():
            if gpu.uuid in process.gpus:
                self.promises.harmed.add(process.attempt_id)
                process.exit(1)
        self.agent.send_inventory()

    def power_off(self):
        self.is_on = False
        if self.agent:
            self.agent.crash(silently=True)
        # The agent cannot know whether those that it had written down began.
        self.promises.harmed.update(self.disk.records)
        for process in self.processes:
            process.thread.is_gone = True
        self.processes = []
        self.disk.unsaved.clear()
