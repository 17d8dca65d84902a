"""Asking an agent for a stream, and meeting the call that it dials."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Final

from instance_manager.common.errors import NotFound, Unavailable
from instance_manager.common.tasks import first_of
from instance_manager.server.agents.sessions import Session, Sessions
from instance_manager.v1.agent_pb2 import ServerMessage, StreamRequest
from instance_manager.v1.stream_service_pb2 import Frame

# Just after a restart of the server, the agents are still reconnecting.
_RECONNECT_SECONDS: Final = 5.0
_ANSWER_SECONDS: Final = 10.0


class NodeStream:
    """An agent's Stream call, as the client's call uses it.

    It holds one frame on the way to the node and none on the way back, so a side that is slow to
    read holds up only the other side of the same stream.
    """

    def __init__(self, frames: AsyncIterator[Frame]) -> None:
        self.frames = frames
        self._outbox: asyncio.Queue[Frame | None] = asyncio.Queue(1)

    async def send(self, frame: Frame) -> None:
        await self._outbox.put(frame)

    async def next_to_send(self) -> Frame | None:
        """None once the stream is closed."""
        return await self._outbox.get()

    def close(self) -> None:
        if self._outbox.full():
            self._outbox.get_nowait()
        self._outbox.put_nowait(None)


class StreamRelay:
    """Pairs each client's stream with a call from the node's agent. Nodes open no port."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._requests: dict[str, asyncio.Future[NodeStream]] = {}

    async def session_of(self, node: str) -> Session:
        if not (session := await self._sessions.wait_for(node, _RECONNECT_SECONDS)):
            raise _no_answer(node)
        return session

    @contextlib.asynccontextmanager
    async def dialled(self, node: str, request: StreamRequest) -> AsyncIterator[NodeStream]:
        """Raises Unavailable if the node does not answer. Leaving the block ends its call."""
        session = await self.session_of(node)
        key = request.request_id = secrets.token_hex(16)
        answer = self._requests[key] = asyncio.get_running_loop().create_future()
        try:
            session.send(ServerMessage(stream_request=request))
            await first_of(asyncio.wait([answer], timeout=_ANSWER_SECONDS), session.closed.wait())
            if not answer.done():
                raise _no_answer(node)
            yield answer.result()
        finally:
            self._requests.pop(key, None)
            if answer.done():
                answer.result().close()

    async def answer(self, frames: AsyncIterator[Frame]) -> AsyncGenerator[Frame]:
        """Serve an agent's call."""
        first = await anext(frames, Frame())
        if (answer := self._requests.pop(first.request_id, None)) is None:
            raise NotFound("nobody is waiting for this stream")
        answer.set_result(stream := NodeStream(frames))
        while frame := await stream.next_to_send():
            yield frame


def _no_answer(node: str) -> Unavailable:
    return Unavailable(f"node {node} does not answer; see `gim nodes`, and try again")
