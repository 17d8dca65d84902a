"""Staying attached to a command in an attempt, through restarts of the server and the agent."""

import contextlib
import threading
from collections.abc import Callable
from typing import Final

from instance_manager.client.connection import Backoff, Connection
from instance_manager.client.streams.call import CHUNK_BYTES, StreamCall
from instance_manager.common.errors import GimError, Unavailable
from instance_manager.v1.stream_service_pb2 import Data, Frame, Offsets, Opened, OpenStream
from instance_manager.v1.workload_pb2 import Exit, TerminalSize

# Input is kept until the node acknowledges it, and no more is taken while this much is kept.
_INPUT_BYTES: Final = 2**20
# Acknowledging each keystroke's echo would double a terminal's traffic.
_ACK_BYTES: Final = 64 * 2**10
_LONGEST_PAUSE_SECONDS: Final = 1.0
_KILL_SECONDS: Final = 5.0

Writer = Callable[[bytes], object]


class TaskStream:
    """Passes a task's input and output, with no byte lost or repeated when a call breaks.

    `run` reads until the task ends. The other methods may be called meanwhile, from any thread.
    """

    def __init__(
        self, connection: Connection, request: OpenStream, output: Writer, error: Writer
    ) -> None:
        if request.task.task_id:
            connection = connection.for_exec_in(request.workload)
        self._connection, self._driver, self.request = connection, connection.driver, request
        self._output, self._error = output, error
        # Called when the stream opens, and with False when it breaks.
        self.on_connection: Callable[[bool], object] = lambda is_up: None
        self.opened: Opened | None = None
        self.received = Offsets()
        self._lock = threading.Lock()
        self._call: StreamCall | None = None
        self._kept, self._kept_offset = bytearray(), 0
        self._has_room = self._driver.new_event()
        self._has_input_ended = self.is_closed = False
        self._size: TerminalSize | None = None
        self._waiting_signals: list[int] = []
        self._is_killed = False

    async def run(self, *, is_patient: bool = False) -> Exit | None:
        """Returns None if it was closed. Unless `is_patient`, the first call must succeed."""
        backoff = Backoff(self._driver, _LONGEST_PAUSE_SECONDS)
        while not self.is_closed:
            if self._is_killed:
                self.request.task.ClearField("command")
            try:
                call = await StreamCall.open(self._connection, self.request)
                with contextlib.closing(call):
                    backoff.reset()
                    if self._take_up(call) and (end := await self._read(call)):
                        return end
            except Unavailable:
                if not (self.opened or is_patient):
                    raise
            with self._lock:
                was_up, self._call = self._call, None
            if was_up and not self.is_closed:
                self.on_connection(False)
            await backoff.wait()
        return None

    async def write(self, data: bytes) -> None:
        """Waits while the task is behind with its input."""
        for start in range(0, len(data), CHUNK_BYTES):
            while len(self._kept) >= _INPUT_BYTES and not self.is_closed:
                await self._driver.wait(self._has_room, _LONGEST_PAUSE_SECONDS)
                self._has_room.clear()
            if self.is_closed:
                return
            with self._lock:
                chunk, offset = (
                    data[start : start + CHUNK_BYTES],
                    self._kept_offset + len(self._kept),
                )
                self._kept += chunk
                self._send(Frame(data=Data(data=chunk, offset=offset)))

    def end_input(self) -> None:
        with self._lock:
            self._has_input_ended = True
            self._send(Frame(end=True))

    def resize(self, size: TerminalSize) -> None:
        with self._lock:
            self._size = size
            self._send(Frame(resize=size))

    def signal(self, number: int) -> bool:
        """Returns whether there was a connection to send it on."""
        with self._lock:
            self._send(Frame(signal=number))
            return self._call is not None

    def signal_soon(self, number: int) -> None:
        """Send it now, or when there is a connection again."""
        with self._lock:
            if self._call and not self._call.is_closed:
                self._send(Frame(signal=number))
            else:
                self._waiting_signals.append(number)

    def kill_soon(self) -> None:
        """End the task, and go on reading until it has ended."""
        with self._lock:
            self._is_killed = True
            self._send(Frame(kill=True))

    def close(self) -> None:
        """Detach from the task."""
        with self._lock:
            self.is_closed = True
            if self._call:
                self._call.close()
        self._has_room.set()

    async def kill(self) -> None:
        """Close, and end what an exec started. The node does that too, but only after a while.

        It takes a new call, as the old one may be full of output that nobody reads.
        """
        self.close()
        request, done = OpenStream(), self._driver.new_event()
        request.CopyFrom(self.request)
        request.task.ClearField("command")

        async def ask() -> None:
            with contextlib.suppress(GimError, ValueError):  # The latter, if the client is closed.
                call = await StreamCall.open(self._connection, request)
                with contextlib.closing(call):
                    call.outbox.put_nowait(Frame(kill=True))
                    while await call.read():
                        pass
            done.set()

        cancel = self._driver.spawn(ask(), "gim-kill")
        await self._driver.wait(done, _KILL_SECONDS)
        cancel()

    def _send(self, frame: Frame) -> None:
        if self._call and not self._call.is_closed:
            self._call.outbox.put_nowait(frame)

    def _take_up(self, call: StreamCall) -> bool:
        """Send again what the last call may have lost. Returns False if the stream is closed."""
        with self._lock:
            if self.is_closed:
                return False
            if not self.opened:  # An earlier client may have given the task some input.
                self._kept_offset = call.opened.input_offset
            self.opened, self._call, request = call.opened, call, self.request
            request.workload, request.attempt_id = call.opened.workload_id, call.opened.attempt_id
            request.task.ClearField("command")
            request.task.ClearField("variables")
            if self._size:
                self._send(Frame(resize=self._size))
            for start in range(0, len(self._kept), CHUNK_BYTES):
                data = bytes(self._kept[start : start + CHUNK_BYTES])
                self._send(Frame(data=Data(data=data, offset=self._kept_offset + start)))
            if self._has_input_ended:
                self._send(Frame(end=True))
            while self._waiting_signals:
                self._send(Frame(signal=self._waiting_signals.pop(0)))
            if self._is_killed:
                self._send(Frame(kill=True))
        self.on_connection(True)
        return True

    async def _read(self, call: StreamCall) -> Exit | None:
        unacknowledged, received = (
            _ACK_BYTES if self.request.task.HasField("resume") else 0,
            self.received,
        )
        while True:
            if unacknowledged >= _ACK_BYTES:
                call.outbox.put_nowait(Frame(ack=received))
                unacknowledged = 0
            if not (frame := await call.read()):
                return None
            match frame.WhichOneof("frame"):
                case "exit":
                    return frame.exit
                case "ack":
                    self._forget_input(frame.ack.input)
                    continue
                case "data":
                    self._output(data := frame.data.data)
                    received.output = frame.data.offset + len(data)
                case "error_data":
                    self._error(data := frame.error_data.data)
                    received.error = frame.error_data.offset + len(data)
                case _:
                    continue
            self.request.task.resume.CopyFrom(received)
            unacknowledged += len(data)

    def _forget_input(self, offset: int) -> None:
        with self._lock:
            count = max(0, min(offset - self._kept_offset, len(self._kept)))
            del self._kept[:count]
            self._kept_offset += count
        self._has_room.set()
