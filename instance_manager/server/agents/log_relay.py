"""Output on its way from an agent to a reader."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from typing import Final, NamedTuple

from instance_manager.common.errors import NotFound
from instance_manager.common.tasks import first_of
from instance_manager.server.agents.sessions import Sessions
from instance_manager.server.snapshot_watcher import SnapshotWatcher
from instance_manager.v1.agent_pb2 import LogRequest, SendLogRequest, ServerMessage
from instance_manager.v1.node_pb2 import Node

# Just after a restart of the server, the agents that hold the full logs are still reconnecting.
_RECONNECT_SECONDS: Final = 5.0
_ANSWER_SECONDS: Final = 10.0
# A node that is connected but not ready is either frozen or just back.
_UNLIKELY_ANSWER_SECONDS: Final = 1.0


class _Upload(NamedTuple):
    missing: bool
    messages: AsyncIterator[SendLogRequest]
    read: asyncio.Event


class LogRelay:
    """Asks agents for attempts' output, and hands each answer to whoever asked.

    Each reader pulls from a stream of its own, so a slow reader holds up nobody else.
    """

    def __init__(self, watcher: SnapshotWatcher, sessions: Sessions) -> None:
        self._watcher, self._sessions = watcher, sessions
        self._requests: dict[str, asyncio.Future[_Upload]] = {}

    def is_connected(self, node: str) -> bool:
        return self._is_ready(node) and self._sessions.get(node) is not None

    @contextlib.asynccontextmanager
    async def ask(
        self, node: str, request: LogRequest, is_patient: bool = True
    ) -> AsyncIterator[_Upload | None]:
        """Gives None if the node does not answer. `is_patient` waits for it to reconnect."""
        is_ready = self._is_ready(node)
        session = await self._sessions.wait_for(node, _RECONNECT_SECONDS * is_ready * is_patient)
        request.request_id = secrets.token_hex(16)
        answer = self._requests[request.request_id] = asyncio.get_running_loop().create_future()
        try:
            if session:
                session.send(ServerMessage(log_request=request))
                seconds = _ANSWER_SECONDS if is_ready else _UNLIKELY_ANSWER_SECONDS
                await first_of(asyncio.wait([answer], timeout=seconds), session.closed.wait())
            upload = answer.result() if answer.done() else None
            yield upload and upload._replace(messages=self._until_silent(node, upload.messages))
        finally:
            self._requests.pop(request.request_id, None)
            if answer.done():
                answer.result().read.set()

    async def receive(self, messages: AsyncIterator[SendLogRequest]) -> None:
        first = await anext(messages, SendLogRequest())
        answer = self._requests.pop(first.request_id, None)
        if answer is None or answer.done():
            raise NotFound("nobody is waiting for this log")
        upload = _Upload(first.missing, messages, asyncio.Event())
        answer.set_result(upload)
        await upload.read.wait()

    async def _until_silent(
        self, node: str, messages: AsyncIterator[SendLogRequest]
    ) -> AsyncIterator[SendLogRequest]:
        """The call of a frozen node stays open long after the node is known not to be ready."""
        while True:
            reading = asyncio.ensure_future(anext(messages, None))
            try:
                while not (await asyncio.wait([reading], timeout=_UNLIKELY_ANSWER_SECONDS))[0]:
                    if not self._is_ready(node):
                        return
            finally:
                reading.cancel()
            if (message := reading.result()) is None:
                return
            yield message

    def _is_ready(self, name: str) -> bool:
        node = self._watcher.latest.nodes.get(name)
        return node is not None and node.value.state == Node.READY
