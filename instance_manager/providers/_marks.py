"""Finding and killing all the processes of one local machine, with no PID ever stored."""

import contextlib
import hashlib
import os
import re
import resource
import signal
import time
from collections import defaultdict
from pathlib import Path
from typing import Final

import psutil

_VARIABLE: Final = "GIM_MACHINE_MARK"
_GONE: Final = (OSError, psutil.Error)


class Mark:
    """A number that a machine's processes carry in two ways.

    As a variable, it is on the agent from its first instruction and on every supervisor, whose
    descendants are the attempts. As the soft RLIMIT_RTTIME, where so large a value limits nothing,
    it also stays on an attempt whose supervisor was killed.
    """

    def __init__(self, folder: Path) -> None:
        digest = hashlib.sha256(os.fsencode(folder.resolve())).digest()
        self._number = 2**60 + int.from_bytes(digest[:7])
        self.variables = {_VARIABLE: str(self._number)}

    def put_on(self, pid: int) -> None:
        with contextlib.suppress(OSError, ValueError):  # A hard limit may forbid it.
            resource.prlimit(pid, resource.RLIMIT_RTTIME, (self._number, resource.RLIM_INFINITY))

    def kill_all(self, seconds: float) -> bool:
        """Tell whether all had gone in that time."""
        deadline = time.monotonic() + seconds
        frozen: set[psutil.Process] = set()
        while found := self._bearers():
            # All are frozen before any is killed, so that none forks out of sight, and the agent
            # cannot report as failed the work that it should take down with it.
            late = time.monotonic() > deadline
            moving = set() if late else found - frozen
            for process in moving or found:
                with contextlib.suppress(*_GONE):
                    process.send_signal(signal.SIGSTOP if moving else signal.SIGKILL)
            if late:
                return False
            frozen |= moving
            time.sleep(0.005)
        return True

    def _bearers(self) -> set[psutil.Process]:
        """The live processes with the mark, and their descendants."""
        children, waiting = defaultdict(list), []
        for pid in psutil.pids():
            with contextlib.suppress(*_GONE):
                process = psutil.Process(pid)
                # One whose first thread has exited shows as a zombie while the others run.
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    children[process.ppid()].append(process)
                    if self._is_on(process):
                        waiting.append(process)
        found = set()
        while waiting:
            found.add(process := waiting.pop())
            waiting += children.pop(process.pid, ())
        return found

    def _is_on(self, process: psutil.Process) -> bool:
        # Unlike prlimit, this file answers for other accounts' processes too.
        limits = Path(f"/proc/{process.pid}/limits").read_text()
        if re.search(rf"Max realtime timeout +{self._number}\b", limits):
            return True
        return self.variables.items() <= process.environ().items()
