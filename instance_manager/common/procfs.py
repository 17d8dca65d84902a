"""Finding and signalling processes through /proc.

Supervisors load this module, so it uses only the standard library, which keeps them small.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Final, NamedTuple

from instance_manager import syscalls

_READ_BYTES: Final = 2**14


class ProcessId(NamedTuple):
    """Identifies a process until the next reboot, which a PID alone does not: PIDs are reused."""

    pid: int
    # In clock ticks since boot.
    started: int


class ProcessInfo(NamedTuple):
    """A live process, as /proc/PID/stat describes it."""

    pid: int
    started: int
    parent: int
    group: int
    name: str

    @property
    def id(self) -> ProcessId:
        return ProcessId(self.pid, self.started)


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def umask() -> int | None:
    """This process's umask, where /proc tells it. os.umask would change it under other threads."""
    try:
        match = re.search(rb"^Umask:\s*(\d+)", Path("/proc/self/status").read_bytes(), re.MULTILINE)
    except OSError:
        return None
    return int(match[1], 8) if match else None


def find(pid: int) -> ProcessInfo | None:
    """Return the live process with this PID, or None if it has exited."""
    try:
        stat = read_small(f"/proc/{pid}/stat").decode(errors="replace")
    except OSError:
        return None
    name, _, rest = stat.partition("(")[2].rpartition(")")
    fields = rest.split()
    # A process whose first thread has exited shows as a zombie while its other threads run.
    if not fields or (fields[0] in "ZX" and int(fields[17]) <= 1):
        return None
    return ProcessInfo(pid, int(fields[19]), int(fields[1]), int(fields[2]), name)


def lineage(pid: int) -> Iterator[ProcessInfo]:
    """Yield the process, then its parent, and so on."""
    while process := find(pid):
        yield process
        pid = process.parent


def find_trees(is_root: Callable[[ProcessInfo], bool]) -> set[ProcessInfo]:
    """Return the live processes that pass the test, together with all their descendants."""
    pids = (int(entry.name) for entry in os.scandir("/proc") if entry.name.isdecimal())
    everyone = [process for pid in pids if (process := find(pid))]
    children = defaultdict(list)
    for process in everyone:
        children[process.parent].append(process)
    found, waiting = set(), list(filter(is_root, everyone))
    while waiting:
        found.add(process := waiting.pop())
        waiting += children.pop(process.pid, ())
    return found


def oldest_first(processes: Iterable[ProcessInfo]) -> list[ProcessInfo]:
    """The order to signal them in. A shell whose child died first might exit without its trap."""
    return sorted(processes, key=lambda process: process.id[::-1])


def descendants(pid: int) -> set[ProcessInfo]:
    return find_trees(lambda process: process.parent == pid)


def soft_limit(pid: int, label: str) -> int | None:
    """Return the soft limit that /proc/PID/limits lists under `label`, such as "Max file locks".

    The result is None if there is no limit or the process is gone. Unlike prlimit, this also works
    on other accounts' processes.
    """
    try:
        match = re.search(rf"{label} +(\d+)", Path(f"/proc/{pid}/limits").read_text())
    except OSError:
        return None
    return int(match[1]) if match else None


def ignored_signals(pid: int) -> set[int]:
    """The signals that the process ignores; none if it is gone."""
    try:
        match = re.search(rb"\nSigIgn:\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes())
    except OSError:
        return set()
    mask = int(match[1], 16) if match else 0
    return {bit + 1 for bit in range(mask.bit_length()) if mask >> bit & 1}


def has_variable(pid: int, name: str, value: str) -> bool:
    """Return whether the process was started with this variable. False if that cannot be read."""
    try:
        entries = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    except OSError:
        return False
    return os.fsencode(f"{name}={value}") in entries


def send_signals(process: ProcessId, *signals: int) -> bool:
    """Signal the process, and tell whether it got them. A later one with its PID is left alone."""
    with contextlib.suppress(ProcessLookupError, PermissionError), contextlib.ExitStack() as stack:
        try:
            handle = syscalls.pidfd_open(process.pid)
            stack.callback(os.close, handle)
        except OSError:
            handle = None  # Before Linux 5.3, the check below is the only guard.
        current = find(process.pid)
        if current is None or current.id != process:
            return False
        for number in signals:
            if handle is None:
                os.kill(process.pid, number)
            else:
                syscalls.pidfd_send_signal(handle, number)
        return True
    return False


def signal_with_groups(processes: Collection[ProcessInfo], *signals: int) -> None:
    """Signal each process once, oldest first, and as a whole any group that one of them leads.

    A signal to a group also reaches a child that was forked since the processes were listed.
    """
    leaders = {process.pid: process.id for process in processes if process.group == process.pid}
    signalled = set()
    for process in oldest_first(processes):
        # A group's number cannot be reused while its leader lives.
        if (leader := leaders.pop(process.group, None)) and send_signals(leader, 0):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                for number in signals:
                    os.killpg(process.group, number)
                    signalled.add(process.group)
        if process.group not in signalled:
            send_signals(process.id, *signals)


def read_small(path: str | Path) -> bytes:
    """Like `Path.read_bytes`, in half of the system calls."""
    descriptor, data = os.open(path, os.O_RDONLY), b""
    try:
        while more := os.read(descriptor, _READ_BYTES):
            data += more
    finally:
        os.close(descriptor)
    return data
