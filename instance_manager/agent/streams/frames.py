"""One stream, as its handler sees it."""

import asyncio
import contextlib
from collections.abc import Awaitable
from typing import Any, Final

import grpc

from instance_manager.v1.stream_service_pb2 import Frame

# What using a call that has ended raises.
_CALL_ENDED: Final = (grpc.RpcError, asyncio.InvalidStateError)


class StreamEnded(Exception):
    """The client has gone, or the server has."""


class Frames:
    """An open Stream call. One task may receive, and any number may send.

    Sending waits while the client is slow to read. gRPC ends a call if a task is cancelled while
    it reads or writes, which would lose the last frames, so both are shielded here.
    """

    def __init__(self, call: Any) -> None:
        self._call = call
        self._reading: asyncio.Task[Any] | None = None
        self._writing = asyncio.Lock()

    async def receive(self) -> Frame:
        """Raises StreamEnded after the last frame."""
        self._reading = self._reading or asyncio.create_task(_unless_ended(self._call.read()))
        frame = await asyncio.shield(self._reading)
        self._reading = None
        if not isinstance(frame, Frame):
            raise StreamEnded
        return frame

    async def send(self, frame: Frame) -> None:
        """Raises StreamEnded if the call is over."""
        await self._writing.acquire()
        written = asyncio.create_task(_unless_ended(self._call.write(frame)))
        written.add_done_callback(lambda _: self._writing.release())
        if await asyncio.shield(written) is grpc.aio.EOF:
            raise StreamEnded

    async def until_ended(self) -> None:
        """Wait for the call to end, without reading from it."""
        ended = asyncio.Event()
        self._call.add_done_callback(lambda _: ended.set())
        if not self._call.done():
            await ended.wait()

    async def finish(self) -> None:
        """Wait until the server has read all that was sent."""
        async with self._writing:
            await _unless_ended(self._call.done_writing())
        with contextlib.suppress(StreamEnded):
            while True:
                await self.receive()


async def _unless_ended(step: Awaitable[Any]) -> Any:
    try:
        return await step
    except _CALL_ENDED:
        return grpc.aio.EOF
