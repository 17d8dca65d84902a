"""Passing a signal on to an attempt's supervisor, and its answer back."""

import asyncio
import contextlib
from typing import Final

from instance_manager.agent.attempts.runner import AttemptRunner
from instance_manager.agent.runtime.task_protocol import Kind, Message, SignalRequest, take_message
from instance_manager.agent.streams.frames import Frames
from instance_manager.common.errors import Unavailable, WrongState
from instance_manager.common.workloads.signals import number_here, target_name
from instance_manager.v1.agent_pb2 import StreamRequest
from instance_manager.v1.stream_service_pb2 import Frame

_ANSWER_SECONDS: Final = 10.0
_PAUSE_SECONDS: Final = 0.1
_READ_BYTES: Final = 2**16


async def serve_signal(frames: Frames, request: StreamRequest, attempt: AttemptRunner) -> None:
    """Unavailable means that the attempt has ended."""
    signal, key = request.signal.signal, request.signal.idempotency_key
    asked = SignalRequest(number_here(signal.name), target_name(signal), key).message()
    cause = "its supervisor does not answer, and may deliver it later"
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            while (answer := await _ask(attempt, asked)).kind == Kind.NOT_YET:
                cause = "its container is still starting; try again"
                await asyncio.sleep(_PAUSE_SECONDS)
    except TimeoutError:
        raise WrongState(cause) from None
    if answer.kind != Kind.DELIVERED:
        raise WrongState(answer.data.decode(errors="replace"))
    await frames.send(Frame(signalled=answer.number))


async def _ask(attempt: AttemptRunner, asked: Message) -> Message:
    loop, received = asyncio.get_running_loop(), bytearray()
    if supervisor := await attempt.enter():
        with supervisor, contextlib.suppress(ConnectionError):
            await loop.sock_sendall(supervisor, asked.encode())
            while data := await loop.sock_recv(supervisor, _READ_BYTES):
                received += data
                if answer := take_message(received):
                    return answer
    await attempt.ended.wait()
    raise Unavailable("the attempt has just ended")
