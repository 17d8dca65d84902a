"""Simulated agents, all in one process, each with a connection and a control stream of its own.

They speak as real agents do: a report after each set, heartbeats with every GPU's readings, and
the same back-off. An attempt is running as soon as it is assigned, and a command of `sleep N`
ends after N seconds. For each line on standard input, the process prints its counts as JSON.
After the line "readings", and until "no readings", heartbeats have each attempt's readings too.
"""

import asyncio
import contextlib
import json
import random
import resource
import subprocess
import sys
import time
from collections import Counter

import grpc

from instance_manager.common import channels
from instance_manager.common.credentials import load_credentials
from instance_manager.v1.agent_pb2 import AgentMessage, Assignment, AttemptStatus, Hello, Report
from instance_manager.v1.agent_pb2_grpc import AgentServiceStub
from instance_manager.v1.readings_pb2 import AttemptReadings, Reading, UsageSummary
from instance_manager.v1.workload_pb2 import Exit, Part
from tests.support.world import KEY, inventory

GPUS = 8


class Agent:
    def __init__(self, name, credentials, counts):
        self.name, self.credentials, self.counts = name, credentials, counts
        self.inventory = inventory(name, GPUS, cpus=128)
        self.statuses, self.version, self.heartbeat_seconds = {}, 0, 0
        self.news = asyncio.Event()

    async def run(self):
        pause = 0.05
        while True:
            began = time.monotonic()
            with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError, TimeoutError):
                await self.connect()
            pause = 0.05 if time.monotonic() - began > 1 else min(2 * pause, 2)
            await asyncio.sleep(pause * random.uniform(0.5, 1))

    async def connect(self):
        credentials = self.credentials
        async with channels.open_channel(
            grpc.aio, credentials, credentials.addresses[0]
        ) as channel:
            call = AgentServiceStub(channel).Connect(metadata=channels.call_metadata(credentials))
            hello = Hello(node_name=self.name, node_key=KEY, inventory=self.inventory, run_id="1")
            async with asyncio.timeout(60):
                await call.write(AgentMessage(hello=hello))
                message = await call.read()
            if message is grpc.aio.EOF:
                return
            self.welcome(message.welcome)
            self.news.set()
            sender, has_set = asyncio.create_task(self.send(call)), False
            try:
                while (message := await call.read()) is not grpc.aio.EOF:
                    if message.HasField("welcome"):
                        self.welcome(message.welcome)
                    elif message.HasField("assignments"):
                        self.counts["connected"] += not has_set
                        has_set = True
                        self.apply(message.assignments)
            finally:
                self.counts["connected"] -= has_set
                sender.cancel()

    def welcome(self, welcome):
        self.heartbeat_seconds = self.counts["heartbeat_seconds"] = welcome.heartbeat_seconds

    def apply(self, wanted):
        before, self.statuses, self.version = self.statuses, {}, wanted.version
        for order in wanted.assignments:
            key = order.attempt_id
            status = self.statuses[key] = before.get(key) or self.start(order)
            if order.action == Assignment.STOP:
                self.end(status, 143)
        self.news.set()

    def start(self, order):
        self.counts["started"] += 1
        self.counts["last_start"] = time.monotonic()
        status = AttemptStatus(attempt_id=order.attempt_id, state=Part.RUNNING, ready=True)
        status.gpus.extend(order.claim.gpus)
        if order.command[:1] == ["sleep"]:
            asyncio.get_running_loop().call_later(float(order.command[1]), self.end, status, 0)
        return status

    def end(self, status, code):
        if status.state != Part.ENDED:
            status.state, status.log_tail = Part.ENDED, b"done\n"
            status.exit.CopyFrom(Exit(code=code, at=time.time()))
            del status.gpus[:]
            self.news.set()

    async def send(self, call):
        beat, next_beat = AgentMessage(), 0
        for gpu in self.inventory.gpus:
            beat.heartbeat.gpus.add(
                uuid=gpu.uuid, utilization_percent=90, temperature_celsius=60, power_watts=500
            )
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            while True:
                if self.news.is_set():
                    self.news.clear()
                    report = Report(applied_version=self.version, attempts=self.statuses.values())
                    await call.write(AgentMessage(report=report))
                if time.monotonic() >= next_beat:
                    next_beat = time.monotonic() + self.heartbeat_seconds
                    del beat.heartbeat.attempts[:]
                    if self.counts["sends_readings"]:
                        beat.heartbeat.attempts.extend(map(readings_of, self.statuses))
                    await call.write(beat)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(next_beat - time.monotonic()):
                        await self.news.wait()


def readings_of(attempt_id):
    busy, cpu, size = random.uniform(50, 100), random.randrange(1, 8000), random.randrange(2**36)
    latest = Reading(
        at=time.time(), gpu_percent=busy, gpu_memory_bytes=size, cpu_milli=cpu, memory_bytes=size
    )
    summary = UsageSummary(
        sampled_seconds=time.monotonic(),
        gpu_sampled_seconds=time.monotonic(),
        mean_gpu_percent=busy,
        peak_gpu_memory_bytes=size,
        mean_cpu_milli=cpu,
        peak_cpu_milli=cpu,
        peak_memory_bytes=size,
    )
    return AttemptReadings(attempt_id=attempt_id, latest=latest, summary=summary)


class Swarm(subprocess.Popen):
    def __init__(self, credentials, count):
        command = [sys.executable, "-m", __name__, str(credentials), str(count)]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def counts(self, order=""):
        print(order, file=self.stdin, flush=True)
        return Counter(json.loads(self.stdout.readline()))

    def wait_for(self, what, count, seconds=600):
        deadline = time.monotonic() + seconds
        while (counts := self.counts())[what] < count:
            if time.monotonic() > deadline:
                sys.exit(f"only {counts[what]:,} of {count:,} were {what} after {seconds} s")
            time.sleep(0.1)
        return counts

    def __exit__(self, *exception):
        self.kill()
        super().__exit__(*exception)


async def main(file, count):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    credentials, counts = load_credentials(file), Counter()
    agents = [Agent(f"n{number:05}", credentials, counts) for number in range(int(count))]
    tasks = [asyncio.create_task(agent.run()) for agent in agents]
    while line := await asyncio.to_thread(sys.stdin.readline):
        if order := line.strip():
            counts["sends_readings"] = order == "readings"
        for task in filter(asyncio.Task.done, tasks):
            task.result()
        print(json.dumps(counts), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
