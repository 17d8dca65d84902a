"""One run of an agent: the real AttemptManager, on a fake machine and a fake connection."""

import asyncio
import itertools
from pathlib import Path
from signal import SIGKILL

from instance_manager.agent.attempts.dependencies import AttemptDependencies
from instance_manager.agent.attempts.manager import AttemptManager
from instance_manager.agent.node_health import NodeHealth
from instance_manager.agent.runtime.driver import Driver, SupervisorHandle
from instance_manager.agent.settings import AgentSettings
from instance_manager.v1.agent_pb2 import AgentMessage, Heartbeat, Hello, Welcome
from tests.chaos.images import FakeImageStep
from tests.chaos.kept import FakeCollectStep, FakeRestoreStep
from tests.chaos.network import End
from tests.chaos.processes import SimulatedProcess
from tests.chaos.readings import readings_of
from tests.chaos.tasks import EventLoop
from tests.chaos.timeline import Clock
from tests.chaos.uploads import FakeUploadStep
from tests.support.world import KEY

HEARTBEAT = AgentMessage(heartbeat=Heartbeat())
_WELCOME_SECONDS = 4
_PROBE_SECONDS = 1.5
_SETTINGS = AgentSettings(Path(), Path(), allow_users=True)


class FakeHandle(SupervisorHandle):
    def __init__(self, process, loop):
        self._process, self._loop = process, loop

    def request_stop(self, reason):
        if self._process.is_supervised:
            self._process.stop(reason)

    def change_limits(self, time_limit_seconds, grace_seconds):
        assert not self._process.has_old_supervisor, "it would take this for a stop"
        self._process.change_limit(time_limit_seconds)

    def follow_lead(self, started_at, time_limit_seconds):
        self._process.follow_lead(started_at, time_limit_seconds)

    async def wait(self):
        if self._process.is_supervised:
            self._process.on_exit.append(future := self._loop.create_future())
            await future

    def close(self):
        pass


class FakeDriver(Driver):
    """Runs attempts as simulated processes. Its exec spec is the assignment and the mark."""

    def __init__(self, machine, loop, after_start):
        self._machine, self._loop, self._after_start = machine, loop, after_start

    async def start(self, spec):
        self._machine.processes.append(process := SimulatedProcess(self._machine, *spec))
        self._machine.resources.starting(self._machine, process)
        process.on_begin.append(began := self._loop.create_future())
        self._machine.timeline.after(0, self._after_start, on=self._loop.thread)
        if not await began:
            self._machine.disk.check_room()
        return began.result()

    def attach(self, attempt_id):
        ours = (p for p in self._machine.processes if p.attempt_id == attempt_id)
        return next((FakeHandle(p, self._loop) for p in ours if p.is_supervised), None)

    def enter(self, attempt_id):
        return None

    def find_survivors(self, record):
        return [process for process in self._machine.processes if process.mark == record.mark]

    def signal(self, process, *signals):
        if process in self._machine.processes:
            process.kill() if SIGKILL in signals else process.stop()


class FakeMonitor:
    """Stands in for the InventoryMonitor. A lease's holder starts no process on its GPUs."""

    def __init__(self, machine):
        self.inventory, self.indexes_for = machine.inventory, lambda uuids: {}

    def pids_on(self, uuids):
        return []

    def read_soon(self):
        pass

    async def lease_processes(self, lease):
        yield []


def _dependencies(machine, driver, health):
    def free_ports(count, taken):
        return list(itertools.islice((p for p in range(9000, 9999) if p not in taken), count))

    async def poll_readiness(address, port, path):
        yield "not ready: starting"
        await asyncio.sleep(machine.timeline.dice.uniform(0, 2))
        yield ""

    async def cuda_setup_fault(uuids):
        return ""

    def build_exec_spec(assignment, record, *_):
        machine.images.starting(assignment, record)
        return assignment, record.mark

    return AttemptDependencies(
        driver,
        state_dir=machine.disk,
        health=health,
        cuda_setup_fault=cuda_setup_fault,
        clock=Clock(machine.timeline),
        boot_id=str(machine.boots),
        free_ports=free_ports,
        build_exec_spec=build_exec_spec,
        prepare_steps=[FakeImageStep(machine), FakeUploadStep(machine), FakeRestoreStep(machine)],
        collect_step=FakeCollectStep(machine),
        poll_readiness=poll_readiness,
    )


class Agent:
    def __init__(self, world, machine):
        self._world, self._timeline, self.machine = world, world.timeline, machine
        self._loop = EventLoop(world.timeline, self._report, self._reach)
        self._attempts, self._run_id = None, str(world.timeline.now)
        self.end = None  # of the present stream
        self._is_welcome, self._has_changed, self._reported = False, False, None
        self._offered = None  # the inventory that the server was last sent
        self.applied = None  # the latest set
        self._main = self._loop.create_task(self._run())
        self._main.add_done_callback(lambda task: task.cancelled() or task.result())

    def crash(self, silently=False):
        self.machine.agent = None
        self.machine.inventory.trouble = ""
        for gpu in self.machine.inventory.gpus:
            gpu.ClearField("fault")
        if self.end:
            self.end.cut() if silently else self.end.hang_up()
        self._loop.kill(self._main)

    def send_inventory(self):
        if self._is_welcome and self._offered != self.machine.inventory:
            self.end.send(message := AgentMessage(inventory=self.machine.inventory), in_order=True)
            self._offered = message.inventory

    def _reach(self):
        self._world.faults.spring("an agent's step", self.machine)

    def _changed(self):
        self._has_changed = True

    async def _check_disk(self):
        self.machine.disk.check_room()

    def _set_trouble(self, trouble):
        self.machine.inventory.trouble = trouble
        self.send_inventory()

    async def _run(self):
        health = NodeHealth(self._check_disk, self._check_disk, self._set_trouble, _PROBE_SECONDS)
        await health.check()
        driver = FakeDriver(self.machine, self._loop, self._reach)
        dependencies = _dependencies(self.machine, driver, health)
        monitor = FakeMonitor(self.machine)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(health.watch())
            self._attempts = AttemptManager(_SETTINGS, monitor, dependencies, tasks, self._changed)
            await self._attempts.recover()
            if self.machine.disk.records:
                self._timeline.note("attempts recovered", self.machine.name)
            while True:
                for name in list(self._world.servers):
                    if server := self._world.servers.get(name):
                        await self._converse(server)
                await asyncio.sleep(self._timeline.dice.uniform(0.5, 2))

    async def _converse(self, server):
        inbox, attempts = asyncio.Queue(), self._attempts
        self.end = end = End(self._world, self._loop.thread, inbox.put_nowait)
        server.accept(self.machine, end, hello := self._hello())
        self._offered = hello.inventory
        if self._timeline.now < self.machine.cut_off_until:
            end.cut()
        self._timeline.after(_WELCOME_SECONDS, self._give_up, end, on=self._loop.thread)
        while (message := await inbox.get()) is not None:
            if isinstance(message, Welcome):
                attempts.join(message.cluster_id)
                self._is_welcome, self._has_changed, self._reported = True, True, None
                self._beat(end, message.heartbeat_seconds)
                self.send_inventory()
            else:
                if message.version < attempts.last_seen[1]:
                    self._timeline.note("old set received", self.machine.name)
                await attempts.apply(message)
                if message.version == attempts.last_seen[1]:
                    self.applied = message
                    for oracle in (self._world.stops, self._world.parts):
                        oracle.delivered(self.machine, message.version, self._loop.thread)
        self._is_welcome = False
        attempts.leave()

    def _hello(self):
        machine, (cluster_id, version) = self.machine, self._attempts.last_seen
        return Hello(
            node_name=machine.name,
            node_key=KEY,
            inventory=machine.inventory,
            cluster_id=self._attempts.pinned_cluster,
            run_id=self._run_id,
            seen_cluster_id=cluster_id,
            seen_version=version,
        )

    def _give_up(self, end):
        if not self._is_welcome:
            end.hang_up()

    def _beat(self, end, seconds):
        if end.is_open:
            end.send(self._heartbeat(), in_order=True)
            # With no election, nothing stops a loop that was frozen from storing an old inventory.
            if self._world.is_calm and not self._world.has_election:
                self._offered = None
                self.send_inventory()
            self._timeline.after(seconds, self._beat, end, seconds, on=self._loop.thread)

    def _heartbeat(self):
        if not self._world.has_readings:
            return HEARTBEAT
        message = AgentMessage(heartbeat=Heartbeat())
        for process in self.machine.running():
            message.heartbeat.attempts.append(readings := readings_of(process, self._timeline.now))
            self._world.idle_gpus.sampled(self.machine, process, readings)
        return message

    def _report(self):
        if self._is_welcome and self._has_changed:
            self._has_changed = False
            if (report := self._attempts.report()) != self._reported:
                self._reported = report
                self.end.send(AgentMessage(report=report))
                if any(" to leave " in status.detail for status in report.attempts):
                    self._timeline.note("start held back by an agent", self.machine.name)
                if any("declares too few" in status.exit.reason for status in report.attempts):
                    self._timeline.note("overbooking refused by an agent", self.machine.name)
