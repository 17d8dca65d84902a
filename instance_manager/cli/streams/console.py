"""Connecting this process's standard streams and signals to a task."""

import contextlib
import functools
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, Final

from instance_manager.cli.streams import terminal
from instance_manager.client.connection import Connection
from instance_manager.client.driver import finish
from instance_manager.client.streams.task import TaskStream
from instance_manager.v1.stream_service_pb2 import OpenStream
from instance_manager.v1.workload_pb2 import Exit, Interactive

_ENDING_SIGNALS: Final = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# Most restarts are over sooner, and a remark would only spoil the screen.
_QUIET_SECONDS: Final = 2.0


class Left(Exception):
    """The user left while the task still ran. `number` is the signal, or 0 for the detach keys."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class Console:
    """Runs one task's stream after another on this process's standard streams.

    Threads do the reading and writing, as either may block for ever. The main thread only waits for
    what they and the signal handlers tell it, so it can always restore the terminal.
    """

    def __init__(self, connection: Connection, interactive: Interactive) -> None:
        self._connection, self._interactive = connection, interactive
        self.is_raw = interactive.stdin and interactive.tty
        self._display = terminal.Display()
        self._news: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._reader: threading.Thread | None = None
        self._has_input_ended = False
        self.stream: TaskStream

    def run(self, request: OpenStream) -> Exit:
        """Raises Left, or the error that ended the stream."""
        error = functools.partial(terminal.write_all, 2)
        self.stream = stream = TaskStream(self._connection, request, self._display.write, error)
        stream.on_connection = self._news.put
        is_exec = bool(request.task.task_id)
        if self._interactive.tty:
            stream.resize(terminal.size())
        if self._has_input_ended:
            stream.end_input()
        with contextlib.ExitStack() as stack:
            stack.callback(stream.close)
            stack.enter_context(_signals_into(self._news))
            if self.is_raw:
                stack.enter_context(terminal.raw_mode())
            self._in_thread(lambda: finish(stream.run(is_patient=not is_exec)), stream)
            if self._interactive.stdin and not self._reader:
                self._reader = self._in_thread(self._read_input)
            end = None
            try:
                end = self._wait(stream, passes_interrupt=is_exec)
                return end
            finally:
                stream.close()
                if (
                    self._interactive.tty
                    and stream.opened
                    and (end is None or end.reason or end.code > 128)
                ):
                    self._display.reset()

    def _wait(self, stream: TaskStream, passes_interrupt: bool) -> Exit:
        patience: float | None = None
        while True:
            try:
                news = self._news.get(timeout=patience)
            except queue.Empty:
                keys = "Ctrl-P Ctrl-Q" if self.is_raw else "Ctrl-C"
                self._remark(f"the server or the node is away; waiting for it ({keys} gives up)")
                patience = None
                continue
            match news:
                case bool(is_up):
                    patience = None if is_up else _QUIET_SECONDS
                case signal.SIGWINCH:
                    if self._interactive.tty:
                        stream.resize(terminal.size())
                case signal.SIGINT if passes_interrupt and stream.signal(signal.SIGINT):
                    passes_interrupt = False  # A second one does not wait for the command.
                case int(number):
                    raise Left(number)
                case (source, _) if source not in (None, stream):
                    pass  # It is from an earlier attempt.
                case (_, terminal.DetachKeys()):
                    raise Left(0)
                case (_, OSError()) if self.is_raw:
                    raise Left(signal.SIGHUP)
                case (_, Exception() as error):
                    raise error
                case (_, Exit() as end):
                    return end

    def _read_input(self) -> None:
        for data in terminal.keys() if self.is_raw else terminal.chunks_of_input():
            finish(self.stream.write(data))
        if self.is_raw:  # The terminal was closed, which must not end the job's shell.
            self._news.put(signal.SIGHUP)
        else:
            self._has_input_ended = True
            self.stream.end_input()

    def _in_thread(self, work: Callable[[], object], source: object = None) -> threading.Thread:
        def tell() -> None:
            try:
                self._news.put((source, work()))
            except Exception as error:
                self._news.put((source, error))

        (thread := threading.Thread(target=tell, daemon=True)).start()
        return thread

    def _remark(self, text: str) -> None:
        end = "\r\n" if self.is_raw else "\n"
        with contextlib.suppress(OSError):
            terminal.write_all(2, f"{end * self.is_raw}gim: {text}{end}".encode())


@contextlib.contextmanager
def _signals_into(news: "queue.SimpleQueue[Any]") -> Iterator[None]:
    """A signal that is ignored, as under nohup, stays so."""
    caught = [
        n for n in (*_ENDING_SIGNALS, signal.SIGWINCH) if signal.getsignal(n) != signal.SIG_IGN
    ]
    before = {number: signal.signal(number, lambda n, _: news.put(n)) for number in caught}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
