"""The supervisor's end of one connection from the agent. Nothing here ever blocks."""

import math
import select
import socket
import time
from collections.abc import Iterator
from typing import Final

from instance_manager.agent.runtime.task_protocol import Kind, Message, take_message

CHUNK_BYTES: Final = 64 * 2**10
# How long the other side may take to say what it wants.
_PATIENCE_SECONDS: Final = 30


class TaskLink:
    """A connection with a buffer for each direction. It belongs to at most one task."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._received, self._unsent = bytearray(), bytearray()
        self.descriptor = connection.fileno()
        self.is_closed = self.is_ending = False
        # When it is closed for keeping the supervisor waiting.
        self.deadline = time.monotonic() + _PATIENCE_SECONDS

    @property
    def has_room(self) -> bool:
        return not self.is_closed and len(self._unsent) < CHUNK_BYTES

    def events(self, wants_more: bool = True) -> int:
        reads = wants_more and not self.is_ending
        return select.POLLIN * reads | select.POLLOUT * bool(self._unsent)

    def keep_open(self) -> None:
        self.deadline = math.inf

    def receive(self) -> Iterator[Message]:
        """Read once, and yield the messages that are whole."""
        try:
            data = self._socket.recv(4 * CHUNK_BYTES)
        except BlockingIOError:
            pass
        except OSError:
            self.close()
        else:
            self._received += data
            if not data:
                self.close()
        while message := take_message(self._received):
            yield message

    def send(self, message: Message) -> None:
        self._unsent += message.encode()
        self.flush()

    def flush(self) -> None:
        try:
            if self._unsent:
                del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # What the agent sent before it left can still be read.
        if self.is_ending and not self._unsent:
            self.close()

    def end_with(self, message: Message) -> None:
        """Close once this has been read, which may be long if the client is behind a pager."""
        self.is_ending, self.deadline = True, math.inf
        self.send(message)

    def refuse(self, reason: str) -> None:
        self.end_with(Message(Kind.REFUSAL, data=reason.encode(errors="replace")))

    def close(self) -> None:
        self.is_closed = True
        self._socket.close()
