"""The control stream to the server, and getting it back whenever it breaks."""

import asyncio
import contextlib
import functools
import logging
import random
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, Final

import grpc

from instance_manager.agent import subprocesses
from instance_manager.agent.attempts.manager import AttemptManager
from instance_manager.agent.files.link import LeaderAddress
from instance_manager.agent.inventory.monitor import InventoryMonitor
from instance_manager.agent.log_shipping import LogShipper
from instance_manager.agent.log_upload import send_log
from instance_manager.agent.report_pacer import ReportPacer
from instance_manager.agent.sampling.sampler import UsageSampler
from instance_manager.agent.settings import AgentSettings
from instance_manager.agent.streams.dial import Streams
from instance_manager.agent.takeover import cancel_at_takeover
from instance_manager.common import channels
from instance_manager.common.capabilities import NAMED_RESOURCES, STORED_LOGS
from instance_manager.common.credentials import Credentials, load_credentials
from instance_manager.common.errors import GimError
from instance_manager.common.workloads.variables import JOB_CREDENTIALS
from instance_manager.v1.agent_pb2 import (
    AgentMessage,
    Assignments,
    Heartbeat,
    Hello,
    LogRequest,
    StoreLogsRequest,
    Welcome,
)
from instance_manager.v1.agent_pb2_grpc import AgentServiceStub
from instance_manager.v1.node_pb2 import Inventory

_log: Final = logging.getLogger(__name__)

# This is long because a whole fleet may be joining, and an agent that gave up would go to the back
# of the queue. The channel's keepalive notices a frozen server sooner.
_WELCOME_SECONDS: Final = 60
_STORE_LOGS_SECONDS: Final = 60
# Answers that trying again will not change. They are fatal until the agent has once joined.
_REFUSALS: Final = frozenset(
    {
        grpc.StatusCode.UNAUTHENTICATED,
        grpc.StatusCode.PERMISSION_DENIED,
        grpc.StatusCode.ALREADY_EXISTS,
        grpc.StatusCode.INVALID_ARGUMENT,
        grpc.StatusCode.FAILED_PRECONDITION,
    }
)
_FIRST_PAUSE_SECONDS: Final = 0.05
_LONGEST_PAUSE_SECONDS: Final = 2.0
# A stream that breaks sooner than this does not reset the back-off.
_STEADY_SECONDS: Final = 1.0
# What writing to a call that has ended raises.
_CALL_ENDED: Final = (grpc.RpcError, asyncio.InvalidStateError)


class _StreamBroken(Exception):
    def __init__(self, code: grpc.StatusCode, details: str | None) -> None:
        super().__init__(" ".join((details or code.name).split()))
        self.code = code


class ServerConnection:
    """Keeps the agent connected to a server, trying each address in turn with back-off.

    It passes the server's assignments to the AttemptManager, and sends back reports, inventory
    changes, heartbeats and logs.
    """

    def __init__(
        self,
        settings: AgentSettings,
        node_key: str,
        monitor: InventoryMonitor,
        attempts: AttemptManager,
        sampler: UsageSampler,
        changed: asyncio.Event,
        on_joined: Callable[[Inventory], None],
        leader: LeaderAddress,
    ) -> None:
        self._settings = settings
        self._node_key = node_key
        self._monitor = monitor
        self._attempts = attempts
        self._sampler = sampler
        self._streams = Streams(attempts)
        self._changed = changed
        self._on_joined = on_joined
        self._leader = leader
        self._run_id = secrets.token_hex(16)
        self._has_joined = False
        self._heartbeat_seconds = 0.0
        # The topics logged since the last Welcome, so that an outage is logged only once.
        self._logged: set[object] = set()
        self._failures: dict[str, str] = {}

    async def run(self, credentials: Credentials) -> None:
        """Stay connected until cancelled."""
        pause = _FIRST_PAUSE_SECONDS
        while True:
            for address in credentials.addresses:
                began = time.monotonic()
                try:
                    await self._connect(credentials, address)
                except _StreamBroken as broken:
                    self._handle_failure(broken, address, credentials.addresses)
                if time.monotonic() - began > _STEADY_SECONDS:
                    pause = _FIRST_PAUSE_SECONDS
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)
            try:
                credentials = await asyncio.to_thread(read_credentials, self._settings)
            except GimError as error:
                self._log_once(str(error), f"keeping the credentials read before: {error}")

    def _handle_failure(
        self, broken: _StreamBroken, address: str, addresses: Sequence[str]
    ) -> None:
        if broken.code in _REFUSALS and not self._has_joined:
            raise GimError(f"the server at {address} refused this agent: {broken}")
        if broken.code in _REFUSALS or broken.code == grpc.StatusCode.ABORTED:
            self._log_once(broken.code, f"{address} refused this agent, which will retry: {broken}")
        # gRPC says INTERNAL when a refusal overtakes our Hello. The next try gets the cause.
        elif broken.code == grpc.StatusCode.INTERNAL and broken.code not in self._logged:
            self._logged.add(broken.code)
        else:
            # A standby also turns agents away, so it is an outage only when every address fails.
            self._failures[address] = f"{address} ({broken})"
            if self._failures.keys() >= set(addresses):
                tried = " or ".join(self._failures[each] for each in addresses)
                self._log_once("outage", f"no server answers at {tried}; still trying")

    def _log_once(self, topic: object, line: str) -> None:
        if topic not in self._logged:
            self._logged.add(topic)
            _log.warning("%s", line)

    async def _connect(self, credentials: Credentials, address: str) -> None:
        await self._monitor.detect_address(address)
        async with channels.open_channel(grpc.aio, credentials, address) as channel:
            stub: Any = AgentServiceStub(channel)
            metadata = channels.call_metadata(credentials)
            call = stub.Connect(metadata=metadata)
            inventory = self._monitor.inventory
            welcome = await self._handshake(call, inventory)
            self._attempts.join(welcome.cluster_id)
            self._leader.found_at(credentials, address)
            self._logged.clear()
            self._failures.clear()
            if inventory.named_resources and NAMED_RESOURCES not in welcome.capabilities:
                _log.warning("the server at %s ignores --resource; upgrade it", address)
            if self._has_joined:
                _log.info("reconnected to the server at %s", address)
            else:
                self._has_joined = True
                self._on_joined(inventory)
            self._heartbeat_seconds = welcome.heartbeat_seconds
            logs, helpers = None, set()
            if STORED_LOGS in welcome.capabilities:
                logs = LogShipper(self._attempts, self._changed.set)
                await logs.load()
                store = functools.partial(self._store_logs, stub, metadata)
                helpers.add(asyncio.create_task(logs.run(store)))
            helpers.add(asyncio.create_task(self._send(call, inventory, logs)))
            for other in set(credentials.addresses) - {address}:
                helpers.add(asyncio.create_task(cancel_at_takeover(call, credentials, other)))
            try:
                while True:
                    message = await _read(call)
                    if message.HasField("assignments"):
                        self._monitor.set_quarantined(message.assignments.quarantined_gpus)
                        _add_job_credentials(message.assignments, credentials)
                        await self._attempts.apply(message.assignments)
                        if logs:
                            logs.assign(message.assignments)
                    elif message.HasField("welcome"):
                        self._heartbeat_seconds = message.welcome.heartbeat_seconds
                    elif message.HasField("log_request"):
                        log_call = stub.SendLog(metadata=metadata)
                        helper = asyncio.create_task(self._send_log(log_call, message.log_request))
                        helpers.add(helper)
                        helper.add_done_callback(helpers.discard)
                    elif message.HasField("stream_request"):
                        dialled, request = stub.Stream(metadata=metadata), message.stream_request
                        helpers.add(
                            helper := asyncio.create_task(self._streams.answer(dialled, request))
                        )
                        helper.add_done_callback(helpers.discard)
            finally:
                self._attempts.leave()
                for helper in helpers:
                    helper.cancel()

    async def _handshake(self, call: Any, inventory: Inventory) -> Welcome:
        seen_cluster_id, seen_version = self._attempts.last_seen
        hello = Hello(
            seen_cluster_id=seen_cluster_id,
            seen_version=seen_version,
            node_name=self._settings.node_name,
            node_key=self._node_key,
            inventory=inventory,
            cluster_id=self._attempts.pinned_cluster,
            run_id=self._run_id,
        )
        try:
            async with asyncio.timeout(_WELCOME_SECONDS):
                with contextlib.suppress(*_CALL_ENDED):
                    await call.write(AgentMessage(hello=hello))
                welcome: Welcome = (await _read(call)).welcome
        except TimeoutError:
            raise _StreamBroken(grpc.StatusCode.DEADLINE_EXCEEDED, "it is silent") from None
        if not welcome.cluster_id:
            raise _StreamBroken(grpc.StatusCode.UNKNOWN, "it sent no Welcome")
        if self._attempts.pinned_cluster not in ("", welcome.cluster_id):
            raise _StreamBroken(
                grpc.StatusCode.FAILED_PRECONDITION,
                "this node still runs another cluster's work; start that cluster's server",
            )
        return welcome

    async def _send(self, call: Any, inventory: Inventory, logs: LogShipper | None) -> None:
        """Send the latest state at each change. Changes made during a write go out as one."""
        next_beat, pacer = 0.0, ReportPacer()
        with contextlib.suppress(*_CALL_ENDED):
            while True:
                self._changed.clear()
                # The inventory is read after the report and sent before it. The server then knows
                # that the node has closed before it places again the work that failed here.
                latest = self._attempts.report()
                latest.owes_logs = bool(logs and logs.notice(latest))
                if inventory != self._monitor.inventory:
                    inventory = self._monitor.inventory
                    await call.write(AgentMessage(inventory=inventory))
                if pacer.should_send(latest, time.monotonic()):
                    await call.write(AgentMessage(report=latest))
                if time.monotonic() >= next_beat:
                    next_beat = time.monotonic() + max(self._heartbeat_seconds, 0.01)
                    readings = self._sampler.take_readings(self._attempts.unfinished)
                    heartbeat = Heartbeat(gpus=self._monitor.usage, attempts=readings)
                    await call.write(AgentMessage(heartbeat=heartbeat))
                wake_at = min(next_beat, pacer.due)
                await subprocesses.wait_at_most(wake_at - time.monotonic(), self._changed)

    async def _store_logs(self, stub: Any, metadata: Any, request: StoreLogsRequest) -> Any:
        request.node_name, request.node_key = self._settings.node_name, self._node_key
        return await stub.StoreLogs(request, metadata=metadata, timeout=_STORE_LOGS_SECONDS)

    async def _send_log(self, call: Any, request: LogRequest) -> None:
        try:
            with contextlib.suppress(*_CALL_ENDED):
                await send_log(call, request, self._attempts)
        except OSError as error:
            _log.warning("cannot read the output of %s: %s", request.attempt_id, error)


def _add_job_credentials(assignments: Assignments, agents: Credentials) -> None:
    """A job reaches the servers as its node's agent does, but with its own token."""
    for each in assignments.assignments:
        if each.job_token:
            own = Credentials(agents.addresses, each.job_token, agents.ca, each.workload_id)
            each.environment.variables[JOB_CREDENTIALS] = own.to_variable()
            each.own_variables.append(JOB_CREDENTIALS)


def read_credentials(settings: AgentSettings) -> Credentials:
    credentials = load_credentials(settings.credentials, "--credentials")
    for address in credentials.addresses:
        channels.split_address(address)
    return credentials


async def _read(call: Any) -> Any:
    try:
        message = await call.read()
    except grpc.aio.AioRpcError as error:
        raise _StreamBroken(error.code(), error.details()) from None
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise _StreamBroken(grpc.StatusCode.UNAVAILABLE, "it has been replaced") from None
    if message is grpc.aio.EOF:
        raise _StreamBroken(grpc.StatusCode.UNAVAILABLE, "it closed the stream")
    return message
