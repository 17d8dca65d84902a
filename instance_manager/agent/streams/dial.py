"""Answering the server's requests for streams."""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Final

from instance_manager.agent.attempts.manager import AttemptManager
from instance_manager.agent.attempts.runner import AttemptRunner
from instance_manager.agent.streams.frames import Frames, StreamEnded
from instance_manager.agent.streams.ports import serve_port
from instance_manager.agent.streams.signals import serve_signal
from instance_manager.agent.streams.tasks import serve_task
from instance_manager.common.errors import GimError, Unavailable, WrongState
from instance_manager.v1.agent_pb2 import StreamRequest
from instance_manager.v1.stream_service_pb2 import Frame, Refusal

_log: Final = logging.getLogger(__name__)

# Each takes a descriptor, and the agent needs some of its usual 1,024 to start work.
MAX_STREAMS: Final = 640

# A handler sends `opened` first, and returns after its last frame. It refuses by raising a
# GimError, which is Unavailable if the client should try again.
_Handler = Callable[[Frames, StreamRequest, AttemptRunner], Awaitable[None]]
# By the name of the request's target.
_HANDLERS: Final[Mapping[str | None, _Handler]] = {
    "port": serve_port,
    "signal": serve_signal,
    "task": serve_task,
}


class Streams:
    """Serves each StreamRequest on a call of its own, with the handler for its kind of target."""

    def __init__(self, attempts: AttemptManager) -> None:
        self._attempts = attempts
        self._count = 0

    async def answer(self, call: Any, request: StreamRequest) -> None:
        frames = Frames(call)
        self._count += 1
        try:
            with contextlib.suppress(StreamEnded):
                await frames.send(Frame(request_id=request.request_id))
                if refusal := await self._serve(frames, request):
                    await frames.send(Frame(refusal=refusal))
                await frames.finish()
        finally:
            self._count -= 1
            call.cancel()

    async def _serve(self, frames: Frames, request: StreamRequest) -> Refusal | None:
        try:
            if self._count > MAX_STREAMS:
                raise WrongState(f"the node has {MAX_STREAMS} streams open already; close some")
            if not (handler := _HANDLERS.get(request.WhichOneof("target"))):
                raise WrongState("the node's agent does not know this kind of stream; upgrade it")
            if not (attempt := self._attempts.unfinished(request.attempt_id)):
                # The server is about to hear of it, and will then say how it ended.
                raise Unavailable("the attempt has just ended")
            await handler(frames, request, attempt)
        except (GimError, OSError) as error:
            return Refusal(message=str(error), temporary=isinstance(error, Unavailable))
        except StreamEnded:
            raise
        except Exception:
            _log.exception("a stream into attempt %s failed", request.attempt_id)
            return Refusal(message="the node's agent hit an internal error; see its log")
        return None
