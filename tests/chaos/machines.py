"""A machine, with its GPUs, its disk and its processes."""

from instance_manager.common.capabilities import AGENT_CAPABILITIES
from tests.chaos.disks import Disk
from tests.support.world import inventory


class SimulatedMachine:
    """A machine with GPUs, a disk and processes. Its agent may come and go."""

    def __init__(self, world, name, gpus, named_resources, is_launched=False):
        self.world = world
        self.timeline, self.promises, self.faults = world.timeline, world.promises, world.faults
        self.name, self.is_launched = name, is_launched
        self.inventory = inventory(
            name, gpus, capabilities=AGENT_CAPABILITIES, named_resources=named_resources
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
