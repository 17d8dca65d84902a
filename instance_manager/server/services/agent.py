"""AgentService: the server's end of an agent's streams."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator

from instance_manager.common.errors import InvalidInput, PermissionDenied
from instance_manager.controller.agent_connections import AgentConnection
from instance_manager.controller.agents.registration import Join
from instance_manager.controller.commands.auth import Caller, may_be_node
from instance_manager.controller.commands.tokens import digest
from instance_manager.controller.loop import ControlLoop
from instance_manager.server.agents.join_batcher import JoinBatcher
from instance_manager.server.agents.log_relay import LogRelay
from instance_manager.server.agents.sessions import Session, Sessions
from instance_manager.server.agents.stream_relay import StreamRelay
from instance_manager.server.lanes import in_lane
from instance_manager.server.logs.intake import LogIntake
from instance_manager.server.snapshot_watcher import SnapshotWatcher
from instance_manager.v1.agent_pb2 import (
    AgentMessage,
    SendLogReply,
    SendLogRequest,
    ServerMessage,
    StoreLogsReply,
    StoreLogsRequest,
)
from instance_manager.v1.stream_service_pb2 import Frame


class AgentService:
    """Answers agents' calls: the control stream, and those that carry logs and streams."""

    def __init__(
        self,
        loop: ControlLoop,
        watcher: SnapshotWatcher,
        sessions: Sessions,
        logs: LogRelay,
        streams: StreamRelay,
        intake: LogIntake,
    ) -> None:
        self._watcher, self._sessions, self._logs = watcher, sessions, logs
        self._streams, self._intake = streams, intake
        self._connections = sessions.connections
        self._joins = JoinBatcher(loop, watcher)

    async def Connect(
        self, messages: AsyncIterator[AgentMessage], caller: Caller
    ) -> AsyncGenerator[ServerMessage]:
        messages = aiter(messages)
        first = await anext(messages, None)
        if first is None or not first.HasField("hello"):
            raise InvalidInput("the stream must start with Hello")
        hello, snapshot = first.hello, self._watcher.latest
        if self._connections.needs_fresh_snapshot(hello, caller, snapshot):
            snapshot = await self._watcher.fresh()
        self._connections.check_hello(hello, caller, snapshot)
        del snapshot  # The stream may last for months, and must not keep old records in memory.
        if not hello.node_name:  # Only checking the connection.
            yield ServerMessage(welcome=self._connections.welcome)
            return
        await self._joins.join(Join(hello.node_name, hello.node_key, hello.inventory))
        with self._sessions.open(hello) as connection:
            listener = asyncio.create_task(self._listen(messages, connection, hello.node_key))
            try:
                while message := await connection.stream.next_message():
                    yield message
                if listener.done():
                    listener.result()
            finally:
                listener.cancel()

    async def SendLog(self, messages: AsyncIterator[SendLogRequest], _: Caller) -> SendLogReply:
        await self._logs.receive(aiter(messages))
        return SendLogReply()

    def Stream(self, frames: AsyncIterator[Frame], _: Caller) -> AsyncGenerator[Frame]:
        return self._streams.answer(aiter(frames))

    async def StoreLogs(self, request: StoreLogsRequest, caller: Caller) -> StoreLogsReply:
        connection = self._connections.get(request.node_name)
        is_node = connection and connection.key_hash == digest(request.node_key)
        if not is_node or not may_be_node(caller, request.node_name):
            raise PermissionDenied("only a node's connected agent may store its logs")
        return await in_lane(self._intake.store, request)

    async def _listen(
        self, messages: AsyncIterator[AgentMessage], connection: AgentConnection[Session], key: str
    ) -> None:
        try:
            async for message in messages:
                self._connections.receive(connection, message)
                if message.HasField("inventory"):
                    await self._joins.join(Join(connection.node, key, message.inventory))
        finally:
            connection.stream.close()
