"""Asking a container's processes to end, while Apptainer keeps their image mounted.

A signal to the whole tree would go wrong in three ways. Apptainer would pass it on, so the command
would get it twice. The FUSE programs that serve the image would die of it. And Apptainer unmounts
the image as soon as the command exits, which a shell does at once, while the program that it
started is still saving a checkpoint. So only the work is signalled, and Apptainer is paused until
all of the work has gone.
"""

import os
import signal
from collections.abc import Callable, Collection
from typing import Final

from instance_manager.common import procfs
from instance_manager.common.procfs import ProcessInfo

# Apptainer becomes this program to set a container up, and so is the command until it is run.
_STARTER: Final = "starter"
_HELPERS: Final = ("squashfuse", "squashfuse_ll", "fuse-overlayfs", _STARTER)


class ContainerStop:
    """One graceful stop. Call `advance` again and again, until Apptainer has been reaped."""

    def __init__(
        self,
        runtime_pid: int,
        list_tree: Callable[[], Collection[ProcessInfo]],
        on_signalled: Callable[[Collection[ProcessInfo]], None],
    ) -> None:
        self._on_signalled = on_signalled
        self._runtime, self._list_tree = runtime_pid, list_tree
        self._is_signalled = False
        self._last_seen: list[ProcessInfo] = []

    def advance(self) -> None:
        # Listing the tree reads all of /proc, which is too much to repeat for a long grace period.
        if any((now := procfs.find(p.pid)) and now.id == p.id for p in self._last_seen):
            return
        self._last_seen = work = work_of(self._runtime, self._list_tree())
        if work and not self._is_signalled:
            self._is_signalled = True
            os.kill(self._runtime, signal.SIGSTOP)
            for process in procfs.oldest_first(work):
                procfs.send_signals(process.id, signal.SIGTERM, signal.SIGCONT)
            self._on_signalled(work)
        elif self._is_signalled and not work:
            os.kill(self._runtime, signal.SIGCONT)


def work_of(runtime_pid: int, tree: Collection[ProcessInfo]) -> list[ProcessInfo]:
    """The processes of the tree that are not Apptainer's own."""
    starters = {process.pid for process in tree if process.name == _STARTER}
    if runtime_pid not in starters:
        return []  # The command has yet to start.
    own = starters & {runtime_pid, *(p.pid for p in tree if p.parent == runtime_pid)}
    return [
        process
        for process in tree
        if process.pid != runtime_pid and not (process.parent in own and process.name in _HELPERS)
    ]
