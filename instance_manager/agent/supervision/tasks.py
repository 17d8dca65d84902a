"""An attempt's tasks, and the socket on which the agent asks for them."""

import math
import resource
import select
import signal
import socket
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Final

from instance_manager.agent.runtime.supervisor_protocol import AttemptFolder, ExecSpec
from instance_manager.agent.runtime.task_protocol import (
    OWN_COMMAND,
    Kind,
    Message,
    SignalRequest,
    TaskRequest,
    short_address,
)
from instance_manager.agent.supervision.durable_task import DurableTask
from instance_manager.agent.supervision.exec_task import ExecTask
from instance_manager.agent.supervision.link import TaskLink
from instance_manager.agent.supervision.own_task import OwnTask
from instance_manager.agent.supervision.signals import Signals
from instance_manager.agent.supervision.task import AttachableTask
from instance_manager.common.procfs import ProcessInfo

MAX_TASKS: Final = 64
MAX_DURABLE_TASKS: Final = 512
_MAX_LINKS: Final = 2 * MAX_TASKS
# Of the tasks that are over, this many keep their last output and this many their ids.
_KEPT_TASKS: Final = 16
_KEPT_IDS: Final = 10_000
# For each kind: how many may run, how many keep their last output, and what to call them.
_ROOM: Final = {
    ExecTask: (MAX_TASKS, _KEPT_TASKS, "commands of `gim exec`"),
    DurableTask: (MAX_DURABLE_TASKS, MAX_DURABLE_TASKS, "tasks on this node"),
}
# How long clients may take to read what is left when the attempt has ended.
_LINGER_SECONDS: Final = 30
_PAUSE_SECONDS: Final = 1


class _Refused(Exception):
    """Says to a client why it cannot have the task."""


class _Forgotten(Exception):
    """Holds all that is left of a durable task, which is its last message."""


class Tasks:
    """Starts tasks and attaches clients to them. The supervisor does its waiting through `wait`."""

    def __init__(
        self,
        spec: ExecSpec,
        folder: AttemptFolder,
        list_tree: Callable[[], Collection[ProcessInfo]],
    ) -> None:
        self.own: OwnTask | None = None
        self.command_pid = 0
        self.signals = Signals(spec, list_tree, self._running_pids)
        self._spec, self._path = spec, folder.socket
        self._execs: dict[str, ExecTask] = {}
        self._forgotten: dict[str, Message | None] = {}
        self._most_links = _MAX_LINKS
        self._links: list[TaskLink] = []
        self._is_stopping = self._has_news = False
        self._listener: socket.socket | None = None
        self._paused_until = 0.0

    def listen(self) -> None:
        self._path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        with short_address(self._path) as address:
            listener.bind(address)
        listener.listen(MAX_DURABLE_TASKS)
        self._listener = listener

    def wait(self, descriptors: Iterable[int], seconds: float) -> Mapping[int, int]:
        """Wait for these descriptors or for a task's, and return the events of those that are
        ready. Call `advance` with them next."""
        now = time.monotonic()
        if self._has_news:
            self._has_news, seconds = False, 0
        events = {link.descriptor: link.events() for link in self._links}
        deadlines = [link.deadline for link in self._links]
        for task in self._all():
            events |= task.events()
            deadlines.append(task.deadline)
        if now < self._paused_until:
            deadlines.append(self._paused_until)
        elif self._listener and len(self._links) < self._most_links:
            events[self._listener.fileno()] = select.POLLIN
        for descriptor in descriptors:
            events[descriptor] = events.get(descriptor, 0) | select.POLLIN
        poll = select.poll()
        for descriptor, mask in events.items():
            poll.register(descriptor, mask)
        seconds = min(seconds, min(deadlines, default=math.inf) - now)
        return dict(poll.poll(max(0, seconds) * 1000))

    def advance(self, ready: Mapping[int, int]) -> None:
        # A task that starts below is left out, as it may reuse a descriptor that is in `ready`.
        tasks = self._all()
        attached = {task.link for task in tasks}
        for link in self._links:
            if link.deadline <= time.monotonic():
                link.close()
            elif link.is_ending:
                link.flush()
            elif link.descriptor in ready and link not in attached:
                self._greet(link)
        for task in tasks:
            task.advance(ready)
        if (
            len(self._links) >= self._most_links
        ):  # Clients that never read must not lock others out.
            for link in [link for link in self._links if link.is_ending][:1]:
                link.close()
        self._links = [link for link in self._links if not link.is_closed]
        if self._listener and self._listener.fileno() in ready:
            try:
                self._links.append(TaskLink(self._listener.accept()[0]))
            except OSError:  # Out of descriptors, the socket would stay ready.
                self._paused_until = time.monotonic() + _PAUSE_SECONDS

    def note_exit(self, pid: int, code: int) -> None:
        """`code` is -N after signal N."""
        for task_id, task in self._execs.items():
            if task.pid == pid and not task.exit:
                task.end(code)
                self._has_news = True
                self._execs[task_id] = self._execs.pop(task_id)  # The first to end goes first.
                return

    def stop(self, reason: str) -> None:
        """Hang up on all that `exec` started, and start no more."""
        self._is_stopping = True
        for task in self._execs.values():
            task.stop(reason)

    def close(self, code: int) -> None:
        """The attempt has ended. Give attached clients the rest of their output."""
        self._is_stopping = True
        if self._listener:
            self._listener.close()
            self._listener = None
        if self.own:
            self.own.end(code)
        deadline = time.monotonic() + _LINGER_SECONDS
        self.advance({})
        while self._links and (left := deadline - time.monotonic()) > 0:
            self.advance(self.wait((), left))

    def _all(self) -> list[AttachableTask]:
        return [*filter(None, [self.own]), *(t for t in self._execs.values() if not t.is_over)]

    def _running_pids(self) -> list[int]:
        return [task.pid for task in self._execs.values() if task.is_running]

    def _greet(self, link: TaskLink) -> None:
        """The agent sends nothing more until it has had an answer."""
        if message := next(link.receive(), None):
            try:
                if message.kind == Kind.DELIVER:
                    link.end_with(self.signals.answer(SignalRequest.parse(message.data)))
                    return
                if message.kind != Kind.OPEN:
                    raise _Refused("its supervisor does not know this request")
                request = TaskRequest.parse(message.data)
                self._find_or_start(request).attach(link, request.resume)
                self._has_news = True
            except _Forgotten as forgotten:
                link.send(Message(Kind.OPENED, 0, b"0 0"))
                link.end_with(*forgotten.args)
            except _Refused as refusal:
                link.refuse(str(refusal))
            except (OSError, ValueError, TypeError, AttributeError) as error:
                link.refuse(f"its node cannot start the command: {error}")

    def _find_or_start(self, request: TaskRequest) -> AttachableTask:
        if request.task_id == OWN_COMMAND:
            if not self.own:
                raise _Refused("it was not started with -i or -t; use `gim logs` or `gim exec`")
            return self.own
        if task := self._execs.get(request.task_id):
            return task
        if request.durable and not request.command and request.task_id not in self._forgotten:
            # Its start may still be on its way from a client that has since been killed.
            self._forget(request.task_id, Message(Kind.EXIT, 128 + signal.SIGTERM, b"Not started"))
        if last := self._forgotten.get(request.task_id):
            raise _Forgotten(last)
        if request.task_id in self._forgotten:
            raise _Refused("the command has ended, and its output is no longer kept")
        if not request.command:
            raise _Refused("the attempt has no such task")
        if self._is_stopping:
            raise _Refused("the attempt is stopping")
        kind = DurableTask if request.durable else ExecTask
        self._make_room(kind)
        self._execs[request.task_id] = task = kind(self._spec, self.command_pid, request)
        return task

    def _make_room(self, kind: type[ExecTask]) -> None:
        most, kept, what = _ROOM[kind]
        alike = {task_id: each for task_id, each in self._execs.items() if type(each) is kind}
        over = [task_id for task_id, each in alike.items() if each.is_over]
        if len(alike) - len(over) >= most:
            raise _Refused(f"the attempt already runs {most} {what}")
        for task_id in over[:-kept]:
            last = self._execs.pop(task_id).exit
            self._forget(task_id, last if kind is DurableTask else None)
        if kind is DurableTask:  # Each takes six descriptors.
            self._most_links = _MAX_LINKS + 2 * most
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    def _forget(self, task_id: str, last: Message | None) -> None:
        self._forgotten[task_id] = last
        if len(self._forgotten) > _KEPT_IDS:
            del self._forgotten[next(iter(self._forgotten))]
