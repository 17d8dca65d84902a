"""The CPU time and RAM of attempts, from their cgroups or else from their trees of processes."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Final, NamedTuple

from instance_manager.agent.isolation import cgroup
from instance_manager.agent.sampling.shared_pages import Resident, SharedPages
from instance_manager.common.procfs import ProcessId

_TICKS_PER_SECOND: Final = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES: Final = os.sysconf("SC_PAGE_SIZE")


class AttemptProcesses(NamedTuple):
    """Where to find an attempt's processes."""

    supervisor: ProcessId
    group: Path | None


class HostUse(NamedTuple):
    """An attempt's CPU time since it started, and its RAM now. None is unknown."""

    cpu_seconds: float | None = None
    memory_bytes: int | None = None


class _Stat(NamedTuple):
    parent: int
    started: int
    own_ticks: int
    # Those of the children that it has waited for, and of theirs.
    children_ticks: int
    resident_bytes: int


class HostMeter:
    """Measures all of a node's attempts with at most one listing of /proc. Its calls block."""

    def __init__(self) -> None:
        self._shared_pages = SharedPages()
        # By PID. A new process gets a new inode, which a listing gives for free, so the machine's
        # other processes need to be read only once.
        self._inodes: dict[int, int] = {}
        self._parents: dict[int, int] = {}

    def measure(self, attempts: Mapping[str, AttemptProcesses]) -> dict[str, HostUse]:
        uses = {key: group_use(each.group) for key, each in attempts.items()}
        # A group counts memory only under `--isolate memory`.
        lacking = [key for key, use in uses.items() if None in use]
        children = self._children() if lacking else {}
        trees = {key: _read_tree(attempts[key].supervisor, children) for key in lacking}
        memory = self._shared_pages.memory_of({key: tree[1] for key, tree in trees.items()})
        for key, (cpu_seconds, _) in trees.items():
            counted = uses[key].cpu_seconds if attempts[key].group else cpu_seconds
            uses[key] = HostUse(counted, memory[key])
        return uses

    def _children(self) -> dict[int, list[int]]:
        """The PIDs of each process's children."""
        with os.scandir("/proc") as entries:
            inodes = {int(each.name): each.inode() for each in entries if each.name.isdecimal()}
        same = {0, *(pid for pid, inode in inodes.items() if self._inodes.get(pid) == inode)}
        parents = {pid: parent for pid, parent in self._parents.items() if {pid, parent} <= same}
        for pid in sorted(inodes.keys() - parents.keys()):
            if stat := _read_stat(pid):
                parents[pid] = stat.parent
        self._inodes, self._parents = inodes, parents
        children = defaultdict(list)
        for pid, parent in parents.items():
            children[parent].append(pid)
        return children


def group_use(group: Path | None) -> HostUse:
    if group is None:
        return HostUse()
    memory = cgroup.counts(group, "memory.stat")
    # memory.current would add the cache of every file that it has read, which it does not need.
    # Shared memory that is mapped is in both of the last two figures.
    needed = memory["anon"] + max(memory["file_mapped"], memory["shmem"]) if memory else None
    return HostUse(cgroup.cpu_seconds(group), needed)


def _read_tree(
    supervisor: ProcessId, children: dict[int, list[int]]
) -> tuple[float | None, Resident]:
    """The CPU time and resident sizes of a supervisor's descendants, whether live or waited for."""
    pids = [supervisor.pid]
    for pid in pids:
        pids += children.pop(pid, ())
    # A child's time passes to its parent when it is waited for. Parents are read first, so that it
    # is not counted twice, and again if a child has gone, so that it is not missed.
    stats = _read_stats(pids)
    if len(stats) < len(pids):
        stats = _read_stats(list(stats))
    top = stats.pop(supervisor.pid, None)
    if top is None or top.started != supervisor.started:
        return None, {}
    ticks = top.children_ticks + sum(s.own_ticks + s.children_ticks for s in stats.values())
    return ticks / _TICKS_PER_SECOND, {pid: stat.resident_bytes for pid, stat in stats.items()}


def _read_stats(pids: Sequence[int]) -> dict[int, _Stat]:
    return {pid: stat for pid in pids if (stat := _read_stat(pid))}


def _read_stat(pid: int) -> _Stat | None:
    """Unlike procfs.find, this includes zombies, whose time is not yet their parents'."""
    try:
        descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            fields = os.read(descriptor, 4096).rpartition(b")")[2].split(maxsplit=22)
        finally:
            os.close(descriptor)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    if not fields or fields[0] == b"X":
        return None
    user, system, children_user, children_system = map(int, fields[11:15])
    return _Stat(
        parent=int(fields[1]),
        started=int(fields[19]),
        own_ticks=user + system,
        children_ticks=children_user + children_system,
        resident_bytes=int(fields[21]) * _PAGE_BYTES,
    )
