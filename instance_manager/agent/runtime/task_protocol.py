"""What passes over a supervisor's socket, by which the agent reaches the attempt's tasks.

A task is a command that a client can attach to: one that `gim exec` started, or the attempt's own
if it is interactive. Supervisors outlive upgrades, so both sides skip what they do not know.
"""

import contextlib
import enum
import json
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Final, NamedTuple

from instance_manager.agent.runtime.supervisor_protocol import Interactive

# The id of the attempt's own command, and how much of its output a new client is shown again.
OWN_COMMAND: Final = ""
REPLAY_BYTES: Final = 64 * 2**10
_HEADER: Final = struct.Struct("!BqI")


class Kind(enum.IntEnum):
    """The kinds of message. Each comment says what the number and the data hold."""

    OPEN = 1  # A TaskRequest.
    OPENED = 2  # The bytes of input taken; in digits, the output's offset and 1 for a terminal.
    REFUSAL = 3  # The reason.
    DATA = 4  # An offset, and input or output.
    ERROR_DATA = 5  # An offset, and standard error.
    END = 6  # There is no more input.
    ACK = 7  # How much DATA has been taken.
    ERROR_ACK = 8  # How much ERROR_DATA has been taken.
    RESIZE = 9  # The rows times 65,536, plus the columns.
    SIGNAL = 10  # Its number.
    EXIT = 11  # The code, and a reason.
    KILL = 12
    DELIVER = 20  # A SignalRequest, in place of OPEN. One message answers it.
    DELIVERED = 21  # How many processes got it.
    NOT_YET = 22  # The container's command has yet to start.


class Message(NamedTuple):
    """One message in either direction."""

    kind: int
    number: int = 0
    data: bytes = b""

    def encode(self) -> bytes:
        return _HEADER.pack(self.kind, self.number, len(self.data)) + self.data


class Durable(NamedTuple):
    """How a durable task starts, as in the message of that name."""

    working_dir: str = ""
    hidden_gpus: Sequence[int] = ()
    gpu_variables: Sequence[str] = ()
    input: str = ""
    output: str = ""
    error: str = ""
    truncate: bool = False


class TaskRequest(NamedTuple):
    """Asks to attach to a task, and to start it first if it is new and `command` is given."""

    task_id: str = OWN_COMMAND
    command: Sequence[str] = ()
    interactive: Interactive = Interactive()
    variables: Mapping[str, str] = {}
    # How much output and standard error the client has, if it has been attached before.
    resume: tuple[int, int] | None = None
    durable: Durable | None = None

    def message(self) -> Message:
        return Message(Kind.OPEN, data=json.dumps(self._asdict()).encode())

    @classmethod
    def parse(cls, data: bytes) -> "TaskRequest":
        request = cls(**{k: v for k, v in json.loads(data).items() if k in cls._fields})
        known = request.interactive[: len(Interactive._fields)]
        durable = request.durable and Durable._make(request.durable[: len(Durable._fields)])
        return request._replace(interactive=Interactive._make(known), durable=durable)


class SignalRequest(NamedTuple):
    """Asks for a signal to "command", "tasks" or "all", unless one was sent under this key."""

    number: int
    to: str
    key: str

    def message(self) -> Message:
        return Message(Kind.DELIVER, data=json.dumps(self._asdict()).encode())

    @classmethod
    def parse(cls, data: bytes) -> "SignalRequest":
        return cls(**{k: v for k, v in json.loads(data).items() if k in cls._fields})


def take_message(received: bytearray) -> Message | None:
    """Remove and return the first message, if all of it has arrived."""
    if len(received) < _HEADER.size:
        return None
    kind, number, length = _HEADER.unpack_from(received)
    if len(received) < (end := _HEADER.size + length):
        return None
    data = bytes(received[_HEADER.size : end])
    del received[:end]
    return Message(kind, number, data)


@contextlib.contextmanager
def short_address(path: Path) -> Iterator[str]:
    """Yield another name of the path, which fits the 108 bytes of a socket's address."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
