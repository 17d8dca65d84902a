"""Answering the server's requests for output."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any, Final

from instance_manager.agent import subprocesses
from instance_manager.agent.attempts.manager import AttemptManager
from instance_manager.agent.runtime import log_files
from instance_manager.agent.runtime.state_dir import is_attempt_id
from instance_manager.v1.agent_pb2 import LogRequest, SendLogRequest

_CHUNK_BYTES: Final = 64 * 2**10
# A follower looks for more output often at first, and less often while there is none.
_SHORTEST_PAUSE_SECONDS: Final = 0.01
_LONGEST_PAUSE_SECONDS: Final = 0.25


async def send_log(call: Any, request: LogRequest, attempts: AttemptManager) -> None:
    """Write the output to a SendLog call, until its end or until the server ends the call."""
    try:
        async with contextlib.aclosing(_messages(request, attempts)) as messages:
            async for message in messages:
                if call.done():
                    return
                if message:
                    await call.write(message)
        await call.done_writing()
        await call
    finally:
        call.cancel()


async def _messages(
    request: LogRequest, attempts: AttemptManager
) -> AsyncGenerator[SendLogRequest | None, None]:
    """Yield the messages of one SendLog call. While it waits for more output it yields None, which
    lets the caller notice that the reader has gone."""
    attempt_id = request.attempt_id
    known = is_attempt_id(attempt_id) and (
        attempts.end_of(attempt_id) is not None
        or await asyncio.to_thread(attempts.state_dir.has_output, attempt_id)
    )
    yield SendLogRequest(request_id=request.request_id, missing=not known)
    folder = attempts.state_dir.folder(attempt_id).path
    if known and request.HasField("tail_lines"):
        lines_at = await asyncio.to_thread(log_files.start_of_last, folder, request.tail_lines)
        yield SendLogRequest(tail_offset=lines_at, end=True)
        return
    offset, pause = request.offset, _SHORTEST_PAUSE_SECONDS
    while known:
        # Asked before reading: what is written just before the end must not be missed.
        end = attempts.end_of(attempt_id) if request.follow else None
        start, data = await asyncio.to_thread(log_files.read, folder, offset, _CHUNK_BYTES)
        if data:
            offset, pause = start + len(data), _SHORTEST_PAUSE_SECONDS
            yield SendLogRequest(data=data, offset=start)
        elif end is None:
            yield SendLogRequest(end=True)
            return
        else:
            await subprocesses.wait_at_most(pause, end)
            pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)
            yield None
