"""Passing a task's input and output to and from the client that is attached to it."""

import abc
import contextlib
import math
import os
import select
import signal
import time
from collections.abc import Callable, Mapping
from typing import Final

from instance_manager.agent.runtime.supervisor_protocol import Interactive
from instance_manager.agent.runtime.task_protocol import Kind, Message
from instance_manager.agent.supervision.link import CHUNK_BYTES, TaskLink
from instance_manager.agent.supervision.wiring import Wiring

# How much of each output waits for a client to acknowledge it.
OUTPUT_BYTES: Final = 2**20
# Past this much input that the task has not read, nothing more is read from the client.
_INPUT_BYTES: Final = 4 * 2**20
_ENTER_FULL_SCREEN: Final = b"\x1b[?1049h"
_LEAVE_FULL_SCREEN: Final = b"\x1b[?1049l"
_WRONG_SIZE_SECONDS: Final = 0.1


class Spool:
    """The bytes of a stream from offset `start` on, and how far they have been sent."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.start = self.sent = 0

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    def forget_before(self, offset: int) -> None:
        if (count := min(offset, self.end) - self.start) > 0:
            del self.data[:count]
            self.start += count


class AttachableTask(abc.ABC):
    """A command that one client at a time may be attached to, and may come back to.

    Input is acknowledged once it is in the command's pipe or terminal. Subclasses say where the
    output comes from, and what becomes of a task that has been left alone for too long.
    """

    def __init__(self, pid: int, wiring: Wiring, interactive: Interactive) -> None:
        self.pid = pid
        self.signal_group: Callable[[int, int], None] = os.killpg
        self.link: TaskLink | None = None
        # The last message, once the command has ended.
        self.exit: Message | None = None
        self._wiring, self._interactive = wiring, interactive
        self._input, self._outputs = Spool(), (Spool(), Spool())
        self._has_all_input = self._is_mid_line = self._is_full_screen = False
        # Where the client's output begins, until it has been told.
        self._untold_offset: int | None = None
        self._was_attached = self._is_ack_due = False
        self._keys_to_press = b""
        self._input_ended_at: int | None = None
        self._resize_at = self._abandoned_at = math.inf
        self._detach()

    @property
    def deadline(self) -> float:
        return min(self._resize_at, self._abandoned_at)

    def attach(self, link: TaskLink, resume: tuple[int, int] | None) -> None:
        if self.link:
            self.link.refuse("another client has attached to it")
        link.keep_open()
        self.link, self._abandoned_at = link, math.inf
        offsets = resume or self._offsets_of_new_client()
        for spool, offset in zip(self._outputs, offsets, strict=True):
            spool.sent = max(0, min(offset, spool.end))
        self._untold_offset = self._outputs[0].sent
        if resume and not self._has_all_input:
            self._input.data.clear()  # The client still has all that was not acknowledged.
        if self._was_attached:
            self._redraw()
        self._was_attached = True
        self._is_ack_due = True  # The last one may have been lost with its connection.

    def events(self) -> dict[int, int]:
        """What to wait for, by descriptor."""
        events = {self.link.descriptor: self.link.events(self._takes_input)} if self.link else {}
        if self._wiring.input and (self._input.data or self._keys_to_press):
            events[self._wiring.input] = select.POLLOUT
        return events

    def advance(self, ready: Mapping[int, int]) -> None:
        """Do all that can be done without waiting."""
        if self.link and ready.get(self.link.descriptor, 0) & ~select.POLLOUT:
            for message in self.link.receive():
                self._obey(message)
        if self.link and self.link.is_closed:
            self._detach()
        if self.link and self._untold_offset is not None and self._has_begun():
            facts = b"%d %d" % (self._untold_offset, self._interactive.tty)
            self.link.send(Message(Kind.OPENED, self._input.end, facts))
            self._untold_offset = None
        self._write_input()
        if self.link and self._untold_offset is None:
            self._send_output(self.link)
        if time.monotonic() >= self._resize_at:
            self._resize_at = math.inf
            self._wiring.show_size(*self._wiring.size)
        if time.monotonic() >= self._abandoned_at:
            self._abandoned_at = math.inf
            self._abandon()

    def _offsets_of_new_client(self) -> tuple[int, int]:
        return self._outputs[0].start, self._outputs[1].start

    def _has_begun(self) -> bool:
        return True

    @abc.abstractmethod
    def _abandon(self) -> None:
        """Nobody has been attached for as long as the task allows."""

    @abc.abstractmethod
    def _kill(self) -> None:
        """The client wants all that it started gone."""

    @abc.abstractmethod
    def _acknowledge(self, spool: Spool, offset: int) -> None:
        """The client has this output up to the offset."""

    @property
    def _takes_input(self) -> bool:
        return len(self._input.data) < _INPUT_BYTES

    def _detach(self) -> None:
        self.link = None
        self._abandoned_at = time.monotonic() + (self._interactive.detach_seconds or math.inf)

    def _obey(self, message: Message) -> None:
        match message.kind:
            case Kind.DATA if not self._has_all_input:
                if new := message.data[max(0, self._input.end - message.number) :]:
                    self._input.data += new
                    self._is_mid_line = not new.endswith((b"\n", b"\r"))
            case Kind.END if self._input_ended_at != self._input.end:  # It may be repeated.
                self._input_ended_at = self._input.end
                # A terminal has no end, so the next client may go on typing.
                self._has_all_input = not self._interactive.tty
                # In the middle of a line, the first Ctrl-D only ends the line.
                self._keys_to_press = self._wiring.end_of_file_key() * (1 + self._is_mid_line)
            case Kind.ACK | Kind.ERROR_ACK:
                self._acknowledge(self._outputs[message.kind == Kind.ERROR_ACK], message.number)
            case Kind.RESIZE:
                self._wiring.choose_size(*divmod(message.number, 2**16))
                if self._resize_at == math.inf:  # Or the program might miss the wrong size.
                    self._wiring.show_size(*self._wiring.size)
            case Kind.SIGNAL:
                self._signal(message.number)
            case Kind.KILL:
                self._kill()

    def _write_input(self) -> None:
        pending, before = self._input, self._input.start
        try:
            while pending.data and self._wiring.input:
                count = os.write(self._wiring.input, pending.data[:CHUNK_BYTES])
                pending.forget_before(pending.start + count)
            if self._keys_to_press and self._wiring.input:
                os.write(self._wiring.input, self._keys_to_press)
                self._keys_to_press = b""
        except BlockingIOError:
            pass
        except OSError:
            self._wiring.end_input()
        if not self._wiring.input:
            pending.forget_before(pending.end)  # Nothing will ever read it.
        if self._has_all_input and not pending.data:
            self._wiring.end_input()
        self._is_ack_due |= pending.start > before

    def _add_output(self, spool: Spool, data: bytes) -> None:
        spool.data += data
        if self._interactive.tty:
            entered, left = data.rfind(_ENTER_FULL_SCREEN), data.rfind(_LEAVE_FULL_SCREEN)
            if entered != left:
                self._is_full_screen = entered > left

    def _send_output(self, link: TaskLink) -> None:
        link.flush()
        while link.has_room and (message := self._next_output()):
            link.send(message)
        if link.has_room and self._is_ack_due:
            self._is_ack_due = False
            link.send(Message(Kind.ACK, self._input.start))
        if link.has_room and self.exit:
            link.end_with(self.exit)
            self._detach()

    def _next_output(self) -> Message | None:
        """Standard error goes first, as there is less of it and it says more."""
        for kind, spool in ((Kind.ERROR_DATA, self._outputs[1]), (Kind.DATA, self._outputs[0])):
            offset = max(spool.sent, spool.start)
            first = offset - spool.start
            if data := bytes(spool.data[first : first + CHUNK_BYTES]):
                spool.sent = offset + len(data)
                return Message(kind, offset, data)
        return None

    def _signal(self, number: int) -> None:
        if self.exit is None:
            with contextlib.suppress(OSError, OverflowError):
                self.signal_group(self._wiring.foreground() or self.pid, number)

    def _redraw(self) -> None:
        """Many full-screen programs redraw only if the size has changed, so it is briefly wrong."""
        rows, columns = self._wiring.size
        if self._is_full_screen:
            self._wiring.show_size(rows, columns - 1)
            self._resize_at = time.monotonic() + _WRONG_SIZE_SECONDS
        elif self._wiring.terminal:
            self._signal(signal.SIGWINCH)
