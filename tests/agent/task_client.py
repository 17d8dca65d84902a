"""The far end of a stream to a task, as a scripted server sees it."""

import contextlib
import queue
import secrets
import threading

import grpc

from instance_manager.common.workloads.signals import parse_signal
from instance_manager.v1.agent_pb2 import SignalTarget, StreamRequest
from instance_manager.v1.stream_service_pb2 import Data, Frame, Offsets, TaskTarget
from instance_manager.v1.workload_pb2 import Interactive, TerminalSize
from tests.support.waiting import wait_until

TERMINAL = {"stdin": True, "tty": True, "size": TerminalSize(rows=30, columns=100)}


class TaskClient:
    """Collects what a task sends. It reads only while `reading` is set."""

    def __init__(self, server, attempt_id, target, acknowledges=True, reads=True):
        self.task_id, self.acknowledges = target.task_id, acknowledges
        self.output, self.error = bytearray(), bytearray()
        self.opened = self.refusal = self.exit = self.first_offset = None
        self.sent = self.taken = 0
        self.reading, self._is_over = threading.Event(), False
        if reads:
            self.reading.set()
        self._outbox = queue.SimpleQueue()
        server.open_stream(StreamRequest(attempt_id=attempt_id, task=target), self._serve)

    def _serve(self, frames):
        threading.Thread(target=self._listen, args=(frames,), daemon=True).start()
        yield from iter(self._outbox.get, None)

    def _listen(self, frames):
        with contextlib.suppress(grpc.RpcError):
            for frame in frames:
                self._take(frame, frame.WhichOneof("frame"))
                self.reading.wait()
        self._is_over = True
        self.leave()

    def _take(self, frame, kind):
        if kind == "opened":
            self.sent = frame.opened.input_offset
        if kind == "data":
            if self.first_offset is None:
                self.first_offset = frame.data.offset
            self.output += frame.data.data
        elif kind == "error_data":
            self.error += frame.error_data.data
        elif kind == "ack":
            self.taken = frame.ack.input
        else:
            setattr(self, kind, getattr(frame, kind))
        if kind.endswith("data") and self.acknowledges:
            self.send(ack=Offsets(output=self.offset, error=len(self.error)))

    @property
    def offset(self):
        return (self.first_offset or 0) + len(self.output)

    def send(self, **frame):
        self._outbox.put(Frame(**frame))

    def type(self, data):
        wait_until(lambda: self.opened is not None)
        for start in range(0, len(data), 2**17):
            self.send(data=Data(data=data[start : start + 2**17], offset=self.sent + start))
        self.sent += len(data)

    def sees(self, text):
        with contextlib.suppress(AssertionError, TimeoutError):
            wait_until(lambda: text in self.output or self._is_over)
        assert text in self.output, (self.refusal, self.exit)
        return self

    def finished(self):
        wait_until(lambda: self._is_over)
        return self

    def leave(self):
        self._outbox.put(None)


def execute(server, attempt_id, command, *, task_id=None, resume=None, **options):
    """Start a script or an argument list. `options` are those of Interactive or TaskClient."""
    habits = {name: options.pop(name) for name in ("acknowledges", "reads") if name in options}
    target = TaskTarget(
        task_id=task_id or secrets.token_hex(8),
        command=["sh", "-c", command] if isinstance(command, str) else command,
        interactive=Interactive(**options),
        resume=resume,
    )
    return TaskClient(server, attempt_id, target, **habits)


def attach(server, attempt_id, offset=None, **habits):
    resume = None if offset is None else Offsets(output=offset)
    return TaskClient(server, attempt_id, TaskTarget(resume=resume), **habits)


def send_signal(server, attempt_id, name, to="command", key=None):
    """The agent's answer."""
    answers = []

    def serve(frames):
        answers.append(next(frames))
        yield from ()

    target = SignalTarget(signal=parse_signal(name, to), idempotency_key=key or secrets.token_hex())
    server.open_stream(StreamRequest(attempt_id=attempt_id, signal=target), serve)
    return wait_until(lambda: answers)[0]
