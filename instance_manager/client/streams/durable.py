"""Durable tasks, from which a launcher such as `srun` is built."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from instance_manager.client.calls.base import new_key
from instance_manager.client.connection import Connection
from instance_manager.client.streams.task import TaskStream
from instance_manager.common.errors import InvalidInput
from instance_manager.v1.stream_service_pb2 import Durable, OpenStream, TaskTarget
from instance_manager.v1.workload_pb2 import Exit, Interactive, TerminalSize, Workload


def _discard(data: bytes) -> None:
    pass


@dataclass(eq=False)
class Task:
    """A command for `Client.run_task`. Its methods never block, and may be called at any time: from
    any thread with a `Client`, and on the event loop with an `AsyncClient`.

    It starts once under its `id`. With no command, it stands for the task that has that id already,
    or with an empty id, for the command of a job that was submitted with `interactive`.
    """

    command: Sequence[str] = ()
    _: KW_ONLY
    id: str = field(default_factory=new_key)
    part: int = 0
    # All of its variables, apart from those that gim sets for the part.
    env: Mapping[str, str] = field(default_factory=dict)
    working_dir: str = ""
    # The part's GPUs that it does not see, by their places in the claim.
    hidden_gpus: Sequence[int] = ()
    # Further variables that get the value of CUDA_VISIBLE_DEVICES.
    gpu_variables: Sequence[str] = ()
    # For each of these three, a string is the path of a file on the node.
    stdin: Iterable[bytes] | str | None = None
    stdout: Callable[[bytes], object] | str = _discard
    stderr: Callable[[bytes], object] | str = _discard
    # Empty those output files first.
    truncate: bool = False
    # Run it on a terminal of this many rows and columns.
    terminal: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        # It is set while a stream to the task is open.
        self.attached = threading.Event()
        self._lock = threading.Lock()
        self._stream: TaskStream | None = None
        self._early: list[Callable[[TaskStream], object]] = []

    def signal(self, number: int) -> None:
        """Signal its process group. During an outage, the signal waits."""
        self._tell(lambda stream: stream.signal_soon(number))

    def kill(self) -> None:
        """Send SIGTERM to all that it started, and SIGKILL two seconds later. If the attempt is
        stopping, the task keeps its grace period."""
        self._tell(TaskStream.kill_soon)

    def resize(self, rows: int, columns: int) -> None:
        self._tell(lambda stream: stream.resize(TerminalSize(rows=rows, columns=columns)))

    def _tell(self, order: Callable[[TaskStream], object]) -> None:
        with self._lock:
            if self._stream:
                order(self._stream)
            else:
                self._early.append(order)

    def _bind(self, stream: TaskStream) -> None:
        stream.on_connection = lambda is_up: self.attached.set() if is_up else self.attached.clear()
        with self._lock:
            self._stream = stream
            while self._early:
                self._early.pop(0)(stream)


async def run_task(connection: Connection, workload: Workload, task: Task) -> Exit:
    driver = connection.driver
    output, error = (_discard if isinstance(to, str) else to for to in (task.stdout, task.stderr))
    stream = TaskStream(connection, _request_for(workload, task), output, error)
    task._bind(stream)

    async def feed(chunks: Iterable[bytes]) -> None:
        rest = iter(chunks)
        try:
            while (
                not stream.is_closed
                and (data := await driver.offload(lambda: next(rest, None))) is not None
            ):
                await stream.write(data)
        finally:
            stream.end_input()

    stop_feeding = None
    if task.stdin is not None and not isinstance(task.stdin, str):
        stop_feeding = driver.spawn(feed(task.stdin), "gim-input")
    try:
        end = await stream.run(is_patient=True)
        assert end is not None
        return end
    finally:
        stream.close()
        task.attached.clear()
        if stop_feeding:
            stop_feeding()


def _request_for(workload: Workload, task: Task) -> OpenStream:
    if isinstance(task.command, str):
        raise InvalidInput("give the command as a list of words, such as ['ls', '-l']")
    replica = min(workload.replicas, key=lambda each: (each.index, -each.placed_at), default=None)
    stdin, stdout, stderr = (
        each if isinstance(each, str) else "" for each in (task.stdin, task.stdout, task.stderr)
    )
    rows, columns = task.terminal or (0, 0)
    try:
        target = TaskTarget(
            task_id=task.id,
            command=map(os.fspath, task.command),
            variables=task.env,
            interactive=Interactive(
                stdin=task.stdin is not None and not stdin,
                tty=bool(task.terminal),
                size=TerminalSize(rows=rows, columns=columns),
            ),
            durable=Durable(
                working_dir=task.working_dir,
                hidden_gpus=task.hidden_gpus,
                gpu_variables=task.gpu_variables,
                input=stdin,
                output=stdout,
                error=stderr,
                truncate=task.truncate,
            ),
        )
        request = OpenStream(workload=workload.id, part=task.part, task=target)
    except UnicodeError:
        raise InvalidInput("the command, a path or a variable is not UTF-8") from None
    except ValueError:
        raise InvalidInput("parts and GPUs are counted from 0") from None
    if replica:  # A repeat must not start the task again in a later attempt.
        request.replica, request.attempt_id = replica.index, replica.attempt_id
    return request
