"""Carrying the connections to local ports into a workload."""

import contextlib
import queue
import re
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

from instance_manager.cli.output.following import saying_why_it_waits
from instance_manager.cli.output.formatting import outcome
from instance_manager.cli.output.render import say
from instance_manager.client.client import Client
from instance_manager.client.driver import finish
from instance_manager.client.streams.call import CHUNK_BYTES, StreamCall
from instance_manager.client.streams.opening import request_for
from instance_manager.common.errors import GimError, InvalidInput, Unavailable, WrongState
from instance_manager.v1.stream_service_pb2 import Data, Frame
from instance_manager.v1.workload_pb2 import Workload

_HOST: Final = "127.0.0.1"
_RETRY_SECONDS: Final = 0.25
# How long a new connection waits for a server or a node that is away.
_AWAY_SECONDS: Final = 30.0
_REPEAT_REMARK_SECONDS: Final = 10.0
# With this, closing a socket resets its connection, so that a cut reply is not taken for whole.
_RESET: Final = struct.pack("ii", 1, 0)


class Ports(NamedTuple):
    """A local port, which is 0 for any free one, and the workload's port that it leads to."""

    local: int
    remote: int


def parse_ports(text: str) -> Ports:
    if match := re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", text):
        ports = Ports(int(match[1] or match[2]), int(match[2]))
        if ports.remote and max(ports) <= 65_535:
            return ports
    raise InvalidInput(f"{text!r} is not a port; write 8888, or LOCAL:REMOTE as in 9000:8888")


class Forwarder:
    """Listens on loopback, and gives each connection a stream of its own.

    It also holds a stream open to each remote port. That makes all of its connections one event,
    and tells it when the workload ends or the token is revoked.
    """

    def __init__(self, client: Client, workload: Workload, replica: int | None, part: int) -> None:
        self._client, self._workload, self._replica, self._part = client, workload, replica, part
        self._ends: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._remarks: dict[str, float] = {}

    def run(self, pairs: Sequence[Ports]) -> None:
        """Returns when the workload has ended."""
        with contextlib.ExitStack() as stack:
            listeners = [stack.enter_context(_listen(pair.local)) for pair in pairs]
            if not (self._workload.finished_at or self._workload.members):
                with saying_why_it_waits(self._client, self._workload):
                    self._wait_until_running()
            for listener, (_, remote) in zip(listeners, pairs, strict=True):
                held = self._open(remote, hold=True)
                self._in_thread(self._hold, held, remote)
                self._in_thread(self._accept, listener, remote)
                address = f"{_HOST}:{listener.getsockname()[1]}"
                print(
                    f"{address} leads to port {remote} of workload {self._workload.id}", flush=True
                )
            if error := self._ends.get():
                raise error
        say(outcome(self._workload))

    def _wait_until_running(self) -> None:
        """A service's replica can be reached before it is ready, which helps to learn why not."""
        if not any(part.started_at for each in self._workload.replicas for part in each.parts):
            self._workload = self._client.wait(self._workload, until="running")

    def _open(self, port: int, hold: bool = False) -> StreamCall:
        request = request_for(self._workload, self._replica, self._part)
        request.port.port, request.port.hold = port, hold
        return finish(StreamCall.open(self._client._calls._connection, request, room=2))

    def _hold(self, held: StreamCall, port: int) -> None:
        while True:
            with contextlib.suppress(Unavailable), contextlib.closing(held):
                finish(held.read())
            while held.is_closed:
                with contextlib.suppress(Unavailable, WrongState):
                    self._workload = self._client.show(self._workload)
                    if self._workload.finished_at:
                        self._ends.put(None)
                        return
                    held = self._open(port, hold=True)
                time.sleep(_RETRY_SECONDS)

    def _accept(self, listener: socket.socket, port: int) -> None:
        while listener.fileno() >= 0:
            try:
                self._in_thread(self._carry, listener.accept()[0], port)
            except OSError as error:
                self._remark(f"cannot accept a connection: {error.strerror}")
                time.sleep(_RETRY_SECONDS)

    def _carry(self, local: socket.socket, port: int) -> None:
        with local:
            try:
                local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with contextlib.closing(self._open_patiently(port)) as call:
                    self._in_thread(_send_from, local, call)
                    _receive_into(local, call)
                    return
            except GimError as error:
                # Either side may break a connection off, and the program at this end will say so.
                if not isinstance(error, Unavailable):
                    self._remark(str(error))
            except OSError:
                pass
            with contextlib.suppress(OSError):
                local.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
                local.shutdown(socket.SHUT_RD)  # This wakes the thread that reads it.

    def _open_patiently(self, port: int) -> StreamCall:
        deadline = time.monotonic() + _AWAY_SECONDS
        while True:
            try:
                return self._open(port)
            except Unavailable as error:
                if time.monotonic() > deadline:
                    raise GimError(str(error)) from None
                time.sleep(_RETRY_SECONDS)

    def _remark(self, text: str) -> None:
        """A browser that keeps trying would otherwise fill the screen."""
        if time.monotonic() >= self._remarks.get(text, 0):
            self._remarks[text] = time.monotonic() + _REPEAT_REMARK_SECONDS
            say(text)

    def _in_thread(self, work: Callable[..., None], *arguments: object) -> None:
        def run() -> None:
            try:
                work(*arguments)
            except Exception as error:
                self._ends.put(error)

        threading.Thread(target=run, daemon=True).start()


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((_HOST, port))
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0].lower()
        raise GimError(
            f"cannot listen on port {port}: {cause}; choose another LOCAL port, or 0 for any"
        ) from None


def _send_from(local: socket.socket, call: StreamCall) -> None:
    try:
        while (data := local.recv(CHUNK_BYTES)) and not call.is_closed:
            call.outbox.put(Frame(data=Data(data=data)))
        if not call.is_closed:
            call.outbox.put(Frame(end=True))
    except OSError:
        call.close()


def _receive_into(local: socket.socket, call: StreamCall) -> None:
    """The call ends once both sides have sent all that they had."""
    is_whole = False
    while frame := finish(call.read()):
        local.sendall(frame.data.data)
        if frame.end:
            local.shutdown(socket.SHUT_WR)
            is_whole = True
    if not is_whole:
        raise ConnectionResetError
    with contextlib.suppress(OSError):
        local.shutdown(socket.SHUT_RD)
