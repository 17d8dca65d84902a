"""Reading, ending and removing one cgroup v2 group, together with the groups beneath it.

A group that is gone counts as empty. Supervisors load this module, so it uses only the standard
library.
"""

import contextlib
import errno
import os
import signal
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Final

from instance_manager import syscalls
from instance_manager.common import procfs
from instance_manager.common.procfs import ProcessInfo

# ENODEV is the answer of a file whose group was removed after the file was opened.
_GONE: Final = (errno.ENOENT, errno.ENODEV)


def make(group: Path) -> None:
    """Make the group. Every account may read its limits, and only this one may change them."""
    group.mkdir(0o755, exist_ok=True)
    group.chmod(0o755)


def write(group: Path, values: Mapping[str, object]) -> None:
    for name, value in values.items():
        try:
            descriptor = os.open(group / name, os.O_WRONLY)
            try:
                os.write(descriptor, str(value).encode())
            finally:
                os.close(descriptor)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(group / name)) from None


def read(group: Path, name: str) -> str:
    """Return the file's text, or "" if the group has no such file."""
    with _unless_gone():
        return (group / name).read_text().strip()
    return ""


def counts(group: Path, name: str) -> dict[str, int]:
    """Read a file whose lines each hold a key and a number."""
    return {key: int(number) for key, number in map(str.split, read(group, name).splitlines())}


def count(group: Path, name: str, key: str) -> int:
    return counts(group, name).get(key, 0)


def cpu_seconds(group: Path) -> float | None:
    """Return the CPU time of all that has run in the group, or None if the group is gone."""
    microseconds = counts(group, "cpu.stat").get("usage_usec")
    return None if microseconds is None else microseconds / 1e6


def is_populated(group: Path) -> bool:
    return bool(count(group, "cgroup.events", "populated"))


def processes(group: Path) -> set[ProcessInfo]:
    pids: list[str] = []
    for each in _deepest_first(group):
        try:
            pids += read(each, "cgroup.procs").split()
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:  # A threaded group's parent lists its processes.
                raise
    return {process for pid in pids if (process := procfs.find(int(pid)))}


def fork_into(group: Path) -> int:
    """Fork as `os.fork` does. The child is in the group by the time that the parent returns.

    To move a process takes a lock of the whole kernel, and waits 5 ms or more for it. So the child
    is born in the group, and is moved only where that fails: a container may forbid clone3, and
    some kernels kill the child if either side's group has ever been killed.
    """
    with contextlib.suppress(OSError):
        if (born := _born_in(group)) is not None:
            return born
    if pid := os.fork():
        try:
            write(group, {"cgroup.procs": pid})
        except OSError:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            raise
    return pid


def _born_in(group: Path) -> int | None:
    """Fork, and return None if the child died at birth."""
    with contextlib.ExitStack() as opened:
        opened.callback(os.close, folder := os.open(group, os.O_RDONLY))
        alive, alive_end = os.pipe()
        opened.callback(os.close, alive)
        with os.fdopen(alive_end, "wb", buffering=0) as sign:
            if not (pid := syscalls.fork_into_cgroup(folder)):
                sign.write(b"!")
        if not pid or os.read(alive, 1):
            return pid
    os.waitpid(pid, 0)
    return None


def kill(group: Path) -> None:
    """Send SIGKILL to every process, even one that is being forked or that another account runs."""
    with _unless_gone():
        write(group, {"cgroup.kill": 1})
        # Giving back a large memory takes CPU time, which a small limit would drag out.
        write(group, {"cpu.max": "max"})


def remove(group: Path) -> None:
    """Remove the group. Raises OSError if it still has processes."""
    for each in _deepest_first(group):
        with _unless_gone():
            each.rmdir()


def _deepest_first(group: Path) -> list[Path]:
    groups = [group]
    for each in groups:
        with _unless_gone(), os.scandir(each) as entries:
            groups += [Path(entry.path) for entry in entries if entry.is_dir()]
    return groups[::-1]


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _GONE:
            raise
