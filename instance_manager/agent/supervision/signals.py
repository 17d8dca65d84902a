"""Delivering the signals that users ask for, at once or some time before the limit."""

import time
from collections.abc import Callable, Collection
from typing import Final

from instance_manager.agent.containers.stopping import work_of
from instance_manager.agent.runtime.supervisor_protocol import ExecSpec, WarnSignal
from instance_manager.agent.runtime.task_protocol import Kind, Message, SignalRequest
from instance_manager.agent.supervision.warning_timer import WarningTimer
from instance_manager.common import procfs
from instance_manager.common.procfs import ProcessInfo

_KEPT_KEYS: Final = 1_000
_CONTAINER_POLL_SECONDS: Final = 0.1


class Signals:
    """Sends signals to an attempt's work, which leaves out Apptainer and its helpers."""

    def __init__(
        self,
        spec: ExecSpec,
        list_tree: Callable[[], Collection[ProcessInfo]],
        list_tasks: Callable[[], Collection[int]],
    ) -> None:
        # The supervisor's child, which in a container is Apptainer. It is 0 once it has exited.
        self.child = 0
        self._is_container, self._holds_only = bool(spec.container), spec.holds_only
        self._list_tree, self._list_tasks = list_tree, list_tasks
        self._has_work_begun = not self._is_container
        self._counts: dict[str, int] = {}
        self._warning = WarnSignal(*spec.warn_signal) if spec.warn_signal else None
        self.timer = WarningTimer(self._warning.lead_seconds if self._warning else None)
        # Signals for a process group in the container, which wait for its command to start.
        self._waiting: list[tuple[int, int]] = []
        self._next_try = 0.0

    @property
    def deadline(self) -> float:
        """When to call `advance`."""
        return max(self._next_try, 0 if self._waiting else self.timer.due)

    def advance(self) -> None:
        if (now := time.monotonic()) < self.deadline:
            return
        if self._is_starting():
            self._next_try = now + _CONTAINER_POLL_SECONDS
            return
        for group, number in self._waiting:
            _send([process for process in self._work() if process.group == group], number)
        self._waiting.clear()
        if self._warning and now >= self.timer.due:
            self.timer.note_sent()
            _send(self._find(self._warning.to), self._warning.number)

    def send_to_group(self, group: int, number: int) -> None:
        """For a container, whose command shares its process group with Apptainer."""
        if (group, number) not in self._waiting:
            self._waiting.append((group, number))
        self.advance()

    def answer(self, request: SignalRequest) -> Message:
        if request.key not in self._counts:
            if self._is_starting():
                return Message(Kind.NOT_YET)
            count = _send(self._find(request.to), request.number)
            if not count and request.to == "command":
                return Message(Kind.REFUSAL, data=b"its command has exited")
            self._counts[request.key] = count
            if len(self._counts) > _KEPT_KEYS:
                del self._counts[next(iter(self._counts))]
        return Message(Kind.DELIVERED, self._counts[request.key])

    def _is_starting(self) -> bool:
        self._has_work_begun = self._has_work_begun or not self.child or bool(self._command())
        return not self._has_work_begun

    def _find(self, to: str) -> Collection[ProcessInfo]:
        if to == "tasks":
            tasks = set(self._list_tasks())
            return procfs.find_trees(lambda process: process.pid in tasks)
        found = self._work() if to == "all" else self._command()
        spared = {process.id for process in self._command()} if self._holds_only else ()
        return [process for process in found if process.id not in spared]

    def _command(self) -> list[ProcessInfo]:
        if self._is_container and self.child:
            return procfs.oldest_first(
                [each for each in self._work() if each.parent == self.child]
            )[:1]
        return [process] if (process := procfs.find(self.child)) else []

    def _work(self) -> Collection[ProcessInfo]:
        tree = self._list_tree()
        return work_of(self.child, tree) if self._is_container and self.child else tree


def _send(processes: Collection[ProcessInfo], number: int) -> int:
    """Parents go first, or a shell could exit with its child before its own trap had run."""
    return sum(
        procfs.send_signals(process.id, number) for process in procfs.oldest_first(processes)
    )
