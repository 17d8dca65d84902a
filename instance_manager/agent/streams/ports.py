"""Connecting a stream to a port on which an attempt listens.

Attempts share the node's network. So that the agent lends nobody its own reach, it connects only to
an address of this node, and only if the socket that will take the connection is the attempt's.
"""

import asyncio
import contextlib
import errno
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import Final, NamedTuple

from instance_manager.agent.attempts.runner import AttemptRunner
from instance_manager.agent.streams.frames import Frames
from instance_manager.common.errors import WrongState
from instance_manager.common.tasks import first_of
from instance_manager.v1.agent_pb2 import StreamRequest
from instance_manager.v1.stream_service_pb2 import Data, Frame, Opened

_CHUNK_BYTES: Final = 128 * 2**10
_CONNECT_SECONDS: Final = 5.0
_LISTENING: Final = "0A"
# The loopback addresses that reach a socket which is bound to every address.
_REACHED_BY: Final = {"0.0.0.0": ("127.0.0.1",), "::": ("::1", "127.0.0.1")}


class Listener(NamedTuple):
    """A listening TCP socket."""

    host: str
    inode: int


async def serve_port(frames: Frames, request: StreamRequest, attempt: AttemptRunner) -> None:
    reader, writer = await _connect(request.port.port, attempt)
    got_end = asyncio.Event()

    async def to_client() -> None:
        while data := await reader.read(_CHUNK_BYTES):
            await frames.send(Frame(data=Data(data=data)))
        await frames.send(Frame(end=True))
        await got_end.wait()
        writer.close()
        await writer.wait_closed()

    async def from_client() -> None:
        while True:  # It reads on after the end of the input, to notice when the client leaves.
            frame = await frames.receive()
            if got_end.is_set():
                continue
            writer.write(frame.data.data)
            await writer.drain()
            if frame.end:
                writer.write_eof()
                got_end.set()

    try:
        await frames.send(Frame(opened=Opened()))
        await first_of(to_client(), from_client())
    finally:
        writer.transport.abort()


async def _connect(
    port: int, attempt: AttemptRunner
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    if not (listeners := await asyncio.to_thread(listeners_on, port)):
        raise WrongState(f"nothing listens on port {port}")
    pids = [process.pid for process in await attempt.processes()]
    own = await asyncio.to_thread(_sockets_of, pids)
    failure = f"port {port} belongs to a process outside the job"
    for host in own_hosts(listeners, own):
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                # Binding to the address fails unless it is this node's.
                reader, writer = await asyncio.open_connection(host, port, local_addr=(host, 0))
        except OSError as error:
            failure = (
                f"cannot connect to port {port}: {os.strerror(error.errno or errno.ETIMEDOUT)}"
            )
            continue
        with contextlib.ExitStack() as unless_returned:
            unless_returned.callback(writer.transport.abort)
            # Another process may have taken the port over meanwhile.
            if host in own_hosts(await asyncio.to_thread(listeners_on, port), own):
                unless_returned.pop_all()
                return reader, writer
    raise WrongState(failure)


def own_hosts(listeners: Collection[Listener], own: Collection[int]) -> Iterator[str]:
    """The addresses at which a connection would reach only sockets with the inodes in `own`."""
    for listener in listeners:
        for host in _REACHED_BY.get(listener.host, (listener.host,)):
            # The kernel prefers the most specific address.
            bindings = (host, "::") if ":" in host else (host, "0.0.0.0", "::")
            takers = ([one for one in listeners if one.host == bound] for bound in bindings)
            if all(one.inode in own for one in next(filter(None, takers))):
                yield host


def listeners_on(port: int) -> list[Listener]:
    found = []
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(FileNotFoundError), Path(table).open() as lines:
            for fields in map(str.split, lines):
                address, _, number = fields[1].partition(":")
                if fields[3] == _LISTENING and int(number, 16) == port:
                    found.append(Listener(str(_address(address)), int(fields[9])))
    return found


def _address(text: str) -> IPv4Address | IPv6Address:
    """The kernel prints an address as 32-bit words, each in the machine's byte order."""
    words = (int(text[at : at + 8], 16) for at in range(0, len(text), 8))
    address = ip_address(b"".join(word.to_bytes(4, sys.byteorder) for word in words))
    return getattr(address, "ipv4_mapped", None) or address


def _sockets_of(pids: Iterable[int]) -> set[int]:
    inodes = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            for descriptor in list(Path(f"/proc/{pid}/fd").iterdir()):
                with contextlib.suppress(OSError):
                    if (target := str(descriptor.readlink())).startswith("socket:["):
                        inodes.add(int(target[8:-1]))
    return inodes
