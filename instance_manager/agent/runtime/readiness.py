"""Checking whether a service's replica can take requests."""

import asyncio
import contextlib
import os
import re
import string
import urllib.parse
from collections.abc import AsyncIterator
from typing import Final

_TIMEOUT_SECONDS: Final = 2
_FIRST_PAUSE_SECONDS: Final = 0.02
# Requests may be waiting for a replica that starts, so its first good answer is noticed soon.
_STARTING_PAUSE_SECONDS: Final = 0.2
_LONGEST_PAUSE_SECONDS: Final = 1.0
# Each check that a replica answers can be a line in its log, so only this many come quickly.
_QUICK_ANSWERS: Final = 150
_ANSWERED: Final = "not ready: GET "
# One slow answer from a busy replica should not take it off the list of endpoints.
_FAILURES_TO_UNREADY: Final = 3


async def poll_readiness(address: str, port: int, path: str) -> AsyncIterator[str]:
    """Check the replica repeatedly. Each time, yield why it is not ready, or "" if it is."""
    pause, longest, failures = _FIRST_PAUSE_SECONDS, _STARTING_PAUSE_SECONDS, _FAILURES_TO_UNREADY
    answers = 0
    while True:
        problem = await _check(address, port, path)
        failures = failures + 1 if problem else 0
        yield problem if failures >= _FAILURES_TO_UNREADY else ""
        await asyncio.sleep(pause)
        answers += problem.startswith(_ANSWERED)
        if not problem or answers >= _QUICK_ANSWERS:
            longest = _LONGEST_PAUSE_SECONDS
        pause = min(pause * 1.2, longest)


async def _check(address: str, port: int, path: str) -> str:
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            reader, writer = await _connect(address, port)
            with contextlib.closing(writer):
                return await _get(reader, writer, port, path) if path else ""
    except TimeoutError:
        return f"not ready: port {port} did not answer in {_TIMEOUT_SECONDS}s"
    except OSError as error:
        return f"not ready: port {port}: {os.strerror(error.errno) if error.errno else error}"


async def _connect(address: str, port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    try:
        return await asyncio.open_connection("127.0.0.1", port)
    except ConnectionRefusedError:
        if not address:
            raise
        return await asyncio.open_connection(address, port)  # It may listen there alone.


async def _get(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, port: int, path: str
) -> str:
    target = urllib.parse.quote("/" + path.removeprefix("/"), safe=string.punctuation)
    writer.write(
        f"GET {target} HTTP/1.1\r\nHost: localhost:{port}\r\nConnection: close\r\n\r\n".encode()
    )
    match = None
    with contextlib.suppress(ValueError):  # Raised for a line that is too long.
        match = re.match(rb"HTTP/\S+ (\d{3})", await reader.readline())
    if not match:
        return f"not ready: port {port} did not answer in HTTP"
    # Hanging up in the middle of the answer would put an error in the replica's log.
    with contextlib.suppress(TimeoutError, OSError):
        async with asyncio.timeout(0.2):
            while await reader.read(2**16):
                pass
    status = int(match[1])
    return "" if 200 <= status < 400 else f"{_ANSWERED}{target} answered {status}"
