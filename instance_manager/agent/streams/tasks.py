"""Connecting a stream to a task, by passing frames to and from the attempt's supervisor."""

import asyncio
import contextlib
import math
import socket
from collections.abc import Iterator
from typing import Final

from instance_manager.agent.attempts.runner import AttemptRunner
from instance_manager.agent.runtime import log_files
from instance_manager.agent.runtime.exec_spec import interactive_of
from instance_manager.agent.runtime.task_protocol import (
    OWN_COMMAND,
    REPLAY_BYTES,
    Durable,
    Kind,
    Message,
    TaskRequest,
    take_message,
)
from instance_manager.agent.streams.frames import Frames
from instance_manager.common.errors import Unavailable, WrongState
from instance_manager.common.tasks import first_of
from instance_manager.v1.agent_pb2 import StreamRequest
from instance_manager.v1.stream_service_pb2 import Data, Frame, Offsets, Opened, Refusal, TaskTarget
from instance_manager.v1.workload_pb2 import Exit

_CHUNK_BYTES: Final = 64 * 2**10
_LARGEST_SIDE: Final = 0xFFFF
_CTRL_C: Final = b"\x03"


async def serve_task(frames: Frames, request: StreamRequest, attempt: AttemptRunner) -> None:
    await first_of(_TaskStream(frames, request.task, attempt).run(), frames.until_ended())


class _TaskStream:
    """The attempt's own command differs from other tasks in having a log. What its supervisor no
    longer holds comes from there, even once the supervisor has gone."""

    def __init__(self, frames: Frames, target: TaskTarget, attempt: AttemptRunner) -> None:
        self._frames, self._attempt = frames, attempt
        self._request = TaskRequest(
            target.task_id,
            list(target.command),
            interactive_of(target.interactive),
            dict(target.variables),
            (target.resume.output, target.resume.error) if target.HasField("resume") else None,
            _durable_of(target),
        )
        self._is_own = target.task_id == OWN_COMMAND
        self._opened = asyncio.Event()
        # How far the client has the output.
        self._offset = 0
        self._is_terminal = self._is_interrupted = self._is_complete = False

    async def run(self) -> None:
        if supervisor := await self._attempt.enter():
            with supervisor:
                await first_of(self._pass_output(supervisor), self._pass_input(supervisor))
        if self._is_complete:
            return
        if supervisor and self._request.durable and not self._is_own:
            raise Unavailable("its supervisor broke off the stream")
        if not self._is_own:
            raise WrongState("the attempt has ended, or its supervisor does not answer")
        await first_of(self._send_end(), self._discard_input())

    async def _pass_output(self, supervisor: socket.socket) -> None:
        loop, received = asyncio.get_running_loop(), bytearray()
        with contextlib.suppress(ConnectionError):
            await loop.sock_sendall(supervisor, self._request.message().encode())
            while data := await loop.sock_recv(supervisor, 4 * _CHUNK_BYTES):
                received += data
                while message := take_message(received):
                    if self._is_own and message.kind == Kind.EXIT:
                        return  # The agent may know more of why it ended.
                    await self._pass_on(message)
                    self._is_complete |= message.kind in (Kind.EXIT, Kind.REFUSAL)

    async def _pass_on(self, message: Message) -> None:
        if message.kind == Kind.OPENED:
            self._offset, is_terminal, *_ = map(int, message.data.split())
            self._is_terminal = bool(is_terminal)
            self._opened.set()
        elif message.kind == Kind.DATA and self._is_own:
            await self._send_log(until=message.number)
            self._offset = message.number + len(message.data)
        if frame := _frame_of(message):
            await self._frames.send(frame)

    async def _pass_input(self, supervisor: socket.socket) -> None:
        await self._opened.wait()
        while True:
            frame = await self._frames.receive()
            self._is_interrupted |= self._is_terminal and _CTRL_C in frame.data.data
            data = b"".join(message.encode() for message in _messages_of(frame))
            with contextlib.suppress(ConnectionError):  # Its last output is still to be read.
                await asyncio.get_running_loop().sock_sendall(supervisor, data)

    async def _discard_input(self) -> None:
        """A client that cannot send its acknowledgements might stop reading."""
        while True:
            await self._frames.receive()

    async def _send_end(self) -> None:
        await self._attempt.ended.wait()
        if not (status := self._attempt.final_status):
            raise Unavailable("the attempt has just ended")
        if not self._opened.is_set():
            await self._frames.send(Frame(opened=Opened()))
            recent, _ = await asyncio.to_thread(log_files.tail, self._attempt.folder, REPLAY_BYTES)
            self._offset = self._request.resume[0] if self._request.resume else recent
        await self._send_log(until=math.inf)
        await self._frames.send(Frame(exit=status.exit))

    async def _send_log(self, until: float) -> None:
        """As on any terminal, Ctrl-C discards the output that is still waiting to be shown."""
        offset, self._is_interrupted = self._offset, False
        while offset < until and not self._is_interrupted:
            folder = self._attempt.folder
            start, data = await asyncio.to_thread(log_files.read, folder, offset, _CHUNK_BYTES)
            if not (data := data[: int(max(0, min(len(data), until - start)))]):
                return
            await self._frames.send(Frame(data=Data(data=data, offset=start)))
            offset = start + len(data)


def _durable_of(target: TaskTarget) -> Durable | None:
    if not target.HasField("durable"):
        return None
    wanted = target.durable
    gpus = list(wanted.hidden_gpus), list(wanted.gpu_variables)
    return Durable(
        wanted.working_dir, *gpus, wanted.input, wanted.output, wanted.error, wanted.truncate
    )


def _messages_of(frame: Frame) -> Iterator[Message]:
    match frame.WhichOneof("frame"):
        case "data":
            yield Message(Kind.DATA, frame.data.offset, frame.data.data)
        case "end":
            yield Message(Kind.END)
        case "ack":
            yield Message(Kind.ACK, frame.ack.output)
            yield Message(Kind.ERROR_ACK, frame.ack.error)
        case "resize":
            rows, columns = (
                min(n, _LARGEST_SIDE) for n in (frame.resize.rows, frame.resize.columns)
            )
            yield Message(Kind.RESIZE, rows * 2**16 + columns)
        case "signal":
            yield Message(Kind.SIGNAL, frame.signal)
        case "kill":
            yield Message(Kind.KILL)


def _frame_of(message: Message) -> Frame | None:
    kind, number, data = message
    match kind:
        case Kind.OPENED:
            return Frame(opened=Opened(input_offset=number))
        case Kind.REFUSAL:
            return Frame(refusal=Refusal(message=data.decode()))
        case Kind.DATA:
            return Frame(data=Data(data=data, offset=number))
        case Kind.ERROR_DATA:
            return Frame(error_data=Data(data=data, offset=number))
        case Kind.ACK:
            return Frame(ack=Offsets(input=number))
        case Kind.EXIT:
            return Frame(exit=Exit(code=number, reason=data.decode()))
    return None
