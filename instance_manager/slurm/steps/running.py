"""Running a step's tasks to their ends, with Slurm's handling of signals and failures."""

import contextlib
import math
import os
import queue
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Final

from instance_manager import Client, GimError, Task, Workload
from instance_manager.slurm import hostlist, messages, units
from instance_manager.slurm.steps.stdio import LineBuffer
from instance_manager.v1.workload_pb2 import Exit

_FORWARDED: Final = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
_ENDING: Final = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# After SIGTERM, the time to see whether it was for srun alone or the whole job is being stopped.
_SETTLE_SECONDS: Final = 0.2
# The time for the other nodes to hear of a stop, so that their tasks get one SIGTERM and not two.
_STOP_SECONDS: Final = 1.0
# Slurm's KillWait: the time between SIGTERM and SIGKILL at a step's time limit.
_KILL_WAIT_SECONDS: Final = 30.0
# After this long, an srun that was told to end leaves unreachable tasks to its watchdog.
_GIVE_UP_SECONDS: Final = 5.0
# Tasks that fail alike within this time share a line.
_REPORT_SECONDS: Final = 0.1
# Slurm exits with the number of the error that kept a program from starting.
_NOT_STARTED: Final = {127: 2, 126: 13}


class Step:
    """A thread follows each task. The main thread acts on what they and the signals tell it."""

    def __init__(
        self,
        name: str,
        tasks: Sequence[Task],
        nodes: Sequence[str],
        options: Mapping[str, str],
        is_job_stopping: Callable[[], bool],
    ) -> None:
        self._is_job_stopping = is_job_stopping
        self._name, self._tasks, self._nodes, self._options = name, tasks, nodes, options
        self.has_ended = [threading.Event() for _ in tasks]
        # Whether no task can still be running.
        self.is_clean = True
        self._codes: dict[int, int] = {}
        self._news: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._timers: dict[Callable[[], None], float] = {}
        self._failures: dict[tuple[str, str], list[int]] = {}
        self._interrupted_at = -math.inf
        self._is_ending = self._is_raw = False
        self._wait_seconds = units.count(options.get("wait", "0"), "wait", 0)
        self._limit_seconds = 60 * units.minutes(options.get("time", "0"))

    def run(self, client: Client, job: Workload) -> int:
        """Returns the highest exit code."""
        for caught in (*_FORWARDED, *_ENDING, signal.SIGINT, signal.SIGWINCH):
            if signal.getsignal(caught) != signal.SIG_IGN or caught in _FORWARDED:
                signal.signal(caught, lambda n, _: self._news.put(lambda: self._on_signal(n)))
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        if self._limit_seconds:
            self._after(self._limit_seconds, self._time_out)
        with self._terminal():
            for number, before in enumerate(self._share_files()):
                arguments = client, job, number, before
                threading.Thread(target=self._follow, args=arguments, daemon=True).start()
            while len(self._codes) < len(self._tasks):
                self._take_news()
        self._report()
        return max(self._codes.values())

    def _share_files(self) -> list[set[int]]:
        """Only the first task to write a file empties it. Returns whom each must wait for."""
        first: dict[str, int] = {}
        waits = []
        for number, task in enumerate(self._tasks):
            paths = {
                p for p in (task.stdout, task.stderr) if isinstance(p, str) and p != os.devnull
            }
            writers = {first.setdefault(path, number) for path in paths if task.truncate}
            task.truncate = number in writers
            waits.append(writers - {number})
        return waits

    def _follow(self, client: Client, job: Workload, number: int, before: set[int]) -> None:
        task = self._tasks[number]
        for other in before:
            while not (self._tasks[other].attached.wait(0.02) or self.has_ended[other].is_set()):
                pass
        end: Exit | Exception
        try:
            end = client.run_task(job, task)
            for output in (task.stdout, task.stderr):
                if isinstance(output, LineBuffer):
                    output.close()
        except Exception as error:
            end = error
        self.has_ended[number].set()
        self._news.put(lambda: self._on_end(number, end))

    def _take_news(self) -> None:
        due = min(self._timers, key=self._timers.__getitem__, default=None)
        # A signal that reaches another thread does not wake this one.
        left = min(self._timers[due] - time.monotonic(), 0.25) if due else 0.25
        if due and left <= 0:
            del self._timers[due]
            due()
            return
        try:
            act = self._news.get(timeout=left)
        except queue.Empty:
            return
        act()

    def _after(self, seconds: float, act: Callable[[], None]) -> None:
        self._timers.setdefault(act, time.monotonic() + seconds)

    def _on_end(self, number: int, end: Exit | Exception) -> None:
        if self._wait_seconds and not self._codes:
            self._after(self._wait_seconds, self._stop_waiting)
        if isinstance(end, Exception):
            is_pipe = isinstance(end, BrokenPipeError)
            self._codes[number], self.is_clean = 128 + signal.SIGPIPE if is_pipe else 1, False
            if not is_pipe:
                self._fail(number, str(end) if isinstance(end, GimError | OSError) else repr(end))
            self._kill()
            return
        self._codes[number] = code = end.code
        if end.reason and code in _NOT_STARTED:
            self._fail(number, end.reason)
            self._codes[number], end.reason = _NOT_STARTED[code], ""
        if code:
            self._fail(number, end.reason or f"Exited with exit code {self._codes[number]}")
            if self._options.get("kill-on-bad-exit", "0") != "0" and not self._is_ending:
                self._report()
                self._say(f"Terminating StepId={self._name}")
                self._kill()

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGWINCH:
            if self._tasks[0].terminal:
                self._tasks[0].resize(*terminal_size())
        elif number in _FORWARDED:
            self._signal(number)
        elif number == signal.SIGINT and self._give_up not in self._timers:
            self._on_interrupt()
        else:
            self._say("forcing job termination")
            self._after(_SETTLE_SECONDS, self._end)
            self._after(_GIVE_UP_SECONDS, self._give_up)

    def _end(self) -> None:
        if self._is_job_stopping():  # The tasks have the job's grace period.
            self._after(_STOP_SECONDS, lambda: self._signal(signal.SIGTERM))
        else:
            self._kill()

    def _on_interrupt(self) -> None:
        is_repeat = time.monotonic() - self._interrupted_at < 1
        self._interrupted_at = time.monotonic()
        if is_repeat or self._options.keys() & {"disable-status", "quit-on-interrupt"}:
            self._say(f"sending Ctrl-C to StepId={self._name}")
            self._signal(signal.SIGINT)
            self._after(_GIVE_UP_SECONDS, self._give_up)
        else:
            self._say("interrupt (one more within 1 sec to abort)")

    def _signal(self, number: int) -> None:
        for task in self._tasks:
            task.signal(number)

    def _kill(self) -> None:
        if not self._is_ending:
            self._is_ending = True
            for task in self._tasks:
                task.kill()

    def _time_out(self) -> None:
        self._say(f"error: *** STEP {self._name} CANCELLED DUE TO TIME LIMIT ***")
        self._signal(signal.SIGTERM)
        self._after(_KILL_WAIT_SECONDS, self._kill)

    def _stop_waiting(self) -> None:
        self._say(f"error: First task exited {self._wait_seconds}s ago")
        self._kill()

    def _give_up(self) -> None:
        left = [number for number in range(len(self._tasks)) if number not in self._codes]
        if any(self._tasks[number].attached.is_set() for number in left):
            self._after(_GIVE_UP_SECONDS, self._give_up)
            return
        self.is_clean = False
        for number in left:
            self._codes[number] = 128 + signal.SIGTERM
            self._fail(number, "out of reach, and will be ended when the server and node are back")

    def _fail(self, number: int, how: str) -> None:
        self._failures.setdefault((self._nodes[number], how), []).append(number)
        self._after(_REPORT_SECONDS, self._report)

    def _report(self) -> None:
        for (node, how), numbers in self._failures.items():
            spans = hostlist.compress(f"t{number}" for number in sorted(numbers)).strip("t[]")
            self._say(f"error: {node}: task{'s' * (len(numbers) > 1)} {spans}: {how}")
        self._failures.clear()

    def _say(self, text: str) -> None:
        if text.startswith("error") or "quiet" not in self._options:
            with contextlib.suppress(OSError):
                messages.say(text)
                print(end="\r" * self._is_raw, file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def _terminal(self) -> Iterator[None]:
        self._is_raw = bool(self._tasks[0].terminal) and os.isatty(0)
        before = termios.tcgetattr(0) if self._is_raw else None
        try:
            if before:
                tty.setraw(0, termios.TCSANOW)
            yield
        finally:
            self._is_raw = False
            if before:
                with contextlib.suppress(termios.error):
                    termios.tcsetattr(0, termios.TCSANOW, before)


def terminal_size() -> tuple[int, int]:
    """Rows and columns, or zeros if there is no terminal."""
    with contextlib.suppress(OSError):
        columns, rows = os.get_terminal_size(0)
        return rows, columns
    return 0, 0
