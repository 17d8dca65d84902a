"""An agent on the real stream that runs nothing, and can be made to say anything."""

import contextlib
import queue
import threading
import time

import grpc

from instance_manager.common.capabilities import SIGNALS_SUPERVISOR
from instance_manager.v1.agent_pb2 import (
    AgentMessage,
    Assignment,
    AttemptStatus,
    CollectStatus,
    Report,
)
from instance_manager.v1.workload_pb2 import Exit, Part


class Agent:
    """An attempt's command says how it behaves: `exit` succeeds at once, `obey` ends when it is
    asked to, and any other ends only when it is killed."""

    def __init__(self, hello):
        self.hello = hello
        self.statuses, self._stubborn, self._version = {}, set(), 0
        self.orders = {}  # by attempt: the assignment that started it
        self._call = self._thread = None
        self.error = None  # what ended the stream
        self._lock = threading.Lock()

    @property
    def is_connected(self):
        return self._thread is not None and self._thread.is_alive()

    def connect(self, open_stream, answer_log, answer_stream):
        """Raises grpc.RpcError if the server refuses."""
        self.close()
        self._outbox = queue.SimpleQueue()
        self.send(hello=self.hello)
        self._call = open_stream(iter(self._outbox.get, None))
        self.error = None
        next(self._call)
        self._thread = threading.Thread(
            target=self._listen, args=(answer_log, answer_stream), daemon=True
        )
        self._thread.start()

    def close(self):
        if self._call:
            self._outbox.put(None)
            self._call.cancel()
        if self._thread:
            self._thread.join()

    def send(self, **message):
        self._outbox.put(AgentMessage(**message))

    def report(self):
        """The truth, which also counts as a heartbeat."""
        with self._lock:
            self.send(report=Report(applied_version=self._version, attempts=self.statuses.values()))

    def _listen(self, answer_log, answer_stream):
        try:
            for message in self._call:
                if message.HasField("assignments"):
                    self._apply(message.assignments)
                    self.report()
                elif message.HasField("log_request"):
                    with contextlib.suppress(ValueError):  # The channel is closing.
                        answer_log(message.log_request.request_id)
                elif message.HasField("stream_request"):
                    with contextlib.suppress(ValueError):
                        answer_stream(message.stream_request.request_id)
        except grpc.RpcError as error:
            self.error = error

    def _apply(self, wanted):
        statuses, orders = {}, dict(self.orders)
        for order in wanted.assignments:
            key = order.attempt_id
            status = statuses[key] = AttemptStatus(attempt_id=key)
            status.MergeFrom(self.statuses.get(key, AttemptStatus()))
            status.prepared = status.prepared or bool(order.upload or order.keep)
            if order.action == Assignment.COLLECT:
                _end(status, 0)
                status.collect.state = CollectStatus.GONE
            elif order.action == Assignment.START and status.state == Part.ASSIGNED:
                orders[key], status.supervisor_version = order, SIGNALS_SUPERVISOR
                status.state, status.ready = Part.RUNNING, True
                status.ports.extend(range(9000, 9000 + len(order.port_variables)))
                if order.command[:1] == ["exit"]:
                    _end(status, 0)
                elif order.command[:1] not in ([], ["obey"]):
                    self._stubborn.add(key)
            elif order.action == Assignment.STOP and (
                key not in self._stubborn
                or (order.HasField("max_grace_seconds") and not order.max_grace_seconds)
            ):
                _end(status, 137)
        self._stubborn &= statuses.keys()
        with self._lock:
            self.statuses, self._version = statuses, wanted.version
            self.orders = {key: order for key, order in orders.items() if key in statuses}


def _end(status, code):
    if status.state != Part.ENDED:
        status.state = Part.ENDED
        status.exit.CopyFrom(Exit(code=code, at=time.time()))
