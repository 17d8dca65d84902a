"""A scripted server on loopback, and real agent processes to connect to it."""

import contextlib
import json
import multiprocessing
import os
import queue
import shutil
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from instance_manager.agent.runtime import marks, supervisor_protocol
from instance_manager.agent.runtime.state_dir import StateDir
from instance_manager.common import channels, procfs
from instance_manager.common.credentials import Credentials
from instance_manager.v1 import agent_pb2 as pb
from instance_manager.v1 import agent_pb2_grpc
from instance_manager.v1.workload_pb2 import Claim, GpuClaim, Part
from tests.agent import agent_main
from tests.support.cgroups import remove_trees
from tests.support.waiting import wait_until

TOKEN = "the-agents-token"

# Importing takes most of an agent's start-up, so agents are forked from a process that has done it.
# Each child also loads the test runner's main script, which imports pytest.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["instance_manager.agent.daemon", "pytest"])


def is_alive(pid):
    return procfs.find(pid) is not None


def job(attempt_id, script, *, gpus=(), memory=0, **fields):
    """An assignment that runs a shell script or an argument list; None makes it a lease."""
    fields = {"owner": "no-such-account", "owner_is_admin": True, "grace_seconds": 10, **fields}
    return pb.Assignment(
        attempt_id=attempt_id,
        command=["sh", "-c", script] if isinstance(script, str) else script,
        claim=Claim(gpus=[GpuClaim(uuid=uuid, memory_bytes=memory) for uuid in gpus]),
        **fields,
    )


def keep(attempt_id):
    return pb.Assignment(attempt_id=attempt_id, action=pb.Assignment.KEEP)


def stop(attempt_id, **fields):
    return pb.Assignment(attempt_id=attempt_id, action=pb.Assignment.STOP, **fields)


class ScriptedServer(agent_pb2_grpc.AgentServiceServicer):
    """Sends what a test tells it to, and remembers what the agent says."""

    def __init__(self, folder):
        self.cluster_id = "cluster-one"
        self.refusal = None
        self.version = 0
        self.hellos, self.inventories, self.heartbeats, self.reports = [], [], [], []
        # The node's inventory when each attempt's end was first reported.
        self.inventory_at_end = {}
        self.finished_logs = set()
        self._logs = {}
        self._streams = {}
        self._outbox = None
        self._server = grpc.server(ThreadPoolExecutor(32), options=channels.SERVER_OPTIONS)
        agent_pb2_grpc.add_AgentServiceServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()
        self.credentials = folder / "agent.yaml"
        self.write_credentials()

    def write_credentials(self, token=TOKEN, addresses=None):
        self.credentials.write_text(Credentials(addresses or (self.address,), token).to_yaml())

    def close(self):
        self._server.stop(0).wait()

    def Connect(self, requests, context):
        if ("authorization", f"Bearer {TOKEN}") not in context.invocation_metadata():
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is unknown")
        hello = next(requests).hello
        self.hellos.append(hello)
        if refusal := self.refusal:
            context.abort(*refusal)
        yield pb.ServerMessage(
            welcome=pb.Welcome(cluster_id=self.cluster_id, heartbeat_seconds=0.02)
        )
        if hello.node_name:
            self.inventories.append(hello.inventory)
            outbox = queue.SimpleQueue()
            threading.Thread(target=self._listen, args=(requests, outbox), daemon=True).start()
            yield from iter(outbox.get, None)

    def _listen(self, requests, outbox):
        lists = {
            "report": self.reports,
            "inventory": self.inventories,
            "heartbeat": self.heartbeats,
        }
        reported = False
        with contextlib.suppress(grpc.RpcError):
            for message in requests:
                kind = message.WhichOneof("message")
                for status in message.report.attempts:
                    if status.state == Part.ENDED:
                        self.inventory_at_end.setdefault(status.attempt_id, self.inventory)
                lists[kind].append(getattr(message, kind))
                if kind == "report" and not reported:
                    self._outbox, reported = outbox, True
        if self._outbox is outbox:
            self._outbox = None
        outbox.put(None)

    def SendLog(self, requests, context):
        first = next(requests)
        messages, wanted = self._logs[first.request_id]
        messages.append(first)
        for message in requests:
            messages.append(message)
            if len(messages) > wanted:
                break
        self.finished_logs.add(first.request_id)
        return pb.SendLogReply()

    def Stream(self, frames, context):
        yield from self._streams[next(frames).request_id](frames)

    def open_stream(self, request, serve):
        """`serve` is given the agent's frames, and yields the server's."""
        request.request_id = f"stream-{len(self._streams)}"
        self._streams[request.request_id] = serve
        wait_until(lambda: self._outbox).put(pb.ServerMessage(stream_request=request))

    def hang_up(self):
        outbox, self._outbox = self._outbox, None
        if outbox:
            outbox.put(None)

    def connected(self):
        wait_until(lambda: self._outbox)

    def restart(self, agent, meanwhile=lambda: None):
        """Kill the agent, start it again, and wait for its first report."""
        agent.kill()
        wait_until(lambda: not self._outbox)
        meanwhile()
        agent.start()
        self.connected()

    def send(self, *assignments, version):
        message = pb.Assignments(version=version, assignments=assignments)
        wait_until(lambda: self._outbox).put(pb.ServerMessage(assignments=message))

    def assign(self, *assignments):
        """Send the next set, and wait until the agent has applied it."""
        self.version += 1
        self.send(*assignments, version=self.version)
        wait_until(lambda: self.reports[-1].applied_version == self.version)

    def beats(self, count):
        wanted = len(self.heartbeats) + count
        wait_until(lambda: len(self.heartbeats) >= wanted)

    @property
    def inventory(self):
        return self.inventories[-1]

    @property
    def uuids(self):
        return [gpu.uuid for gpu in self.inventory.gpus]

    def status(self, attempt_id):
        return next((s for s in self.reports[-1].attempts if s.attempt_id == attempt_id), None)

    def when(self, attempt_id, condition):
        return wait_until(lambda: (s := self.status(attempt_id)) and condition(s) and s)

    def running(self, attempt_id):
        return self.when(attempt_id, lambda status: status.state == Part.RUNNING)

    def ended(self, attempt_id):
        return self.when(attempt_id, lambda status: status.state == Part.ENDED)

    def run(self, assignment):
        self.assign(assignment)
        return self.ended(assignment.attempt_id)

    def ask_log(self, attempt_id, most_messages=10**6, **fields):
        """The request's id, and the list that its messages will arrive in."""
        request_id = f"request-{len(self._logs)}"
        self._logs[request_id] = (messages := [], most_messages)
        request = pb.LogRequest(request_id=request_id, attempt_id=attempt_id, **fields)
        wait_until(lambda: self._outbox).put(pb.ServerMessage(log_request=request))
        return request_id, messages

    def log(self, attempt_id, **fields):
        request_id, messages = self.ask_log(attempt_id, **fields)
        wait_until(lambda: request_id in self.finished_logs)
        return messages

    def first_line(self, attempt_id):
        _, messages = self.ask_log(attempt_id, most_messages=1, follow=True)
        wait_until(lambda: len(messages) > 1)
        return messages[1].data.decode().partition("\n")[0]


class AgentProcess:
    """An agent in a process of its own. `options` are fields of AgentSettings.

    Ask for a `new_interpreter` to test what it imports, or how it exits.
    """

    def __init__(self, data_dir, credentials, variables=None, new_interpreter=False, **options):
        self._new_interpreter = new_interpreter
        self.data_dir = Path(data_dir)
        self.credentials = credentials
        self.options = options
        # For scratch folders. Unlike pytest's own, every account can reach it.
        self._temporary = tempfile.mkdtemp()
        Path(self._temporary).chmod(0o1777)
        own = {"HF_HUB_CACHE": f"{data_dir}-hub", "TMPDIR": self._temporary}
        self.variables = own | (variables or {})
        self.process = None
        # A command to start it through, such as `unshare`.
        self.prefix = ()
        self._errors = Path(f"{data_dir}.stderr")

    def start(self):
        arguments = [str(self.data_dir), str(self.credentials), json.dumps(self.options)]
        self._errors.write_text("")
        self.process = _FORKS.Process(
            target=agent_main.enter,
            args=(
                arguments,
                os.environ | self.variables,
                self._errors,
                self._new_interpreter,
                self.prefix,
            ),
        )
        self.process.start()
        return self

    @property
    def error_lines(self):
        return self._errors.read_text().splitlines()

    def child(self, name):
        family = procfs.descendants(self.process.pid)
        return next((process for process in family if process.name == name), None)

    def supervisor(self, attempt_id):
        start = supervisor_protocol.load(
            StateDir(self.data_dir).folder(attempt_id).start, supervisor_protocol.StartRecord
        )
        return start.supervisor[0]

    def kill(self):
        self.process.kill()
        self.process.join()

    def close(self):
        """End the agent and everything that it started."""
        children = procfs.descendants(self.process.pid) if self.process.is_alive() else ()
        family = {process.id for process in children}
        self.kill()
        for path in self.data_dir.glob("unfinished/*.json"):
            with contextlib.suppress(ValueError):
                family |= marks.find_marked(json.loads(path.read_text())["mark"])
        for process in family:
            procfs.send_signals(process, signal.SIGKILL)
        remove_trees(self.data_dir)
        shutil.rmtree(self._temporary, ignore_errors=True)
