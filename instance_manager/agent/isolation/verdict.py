"""Telling from a group's counters whether a limit is what ended its attempt.

Supervisors load this module, so it uses only the standard library.
"""

from pathlib import Path

from instance_manager.agent.isolation import cgroup
from instance_manager.agent.isolation.limits import SPARE_MEMORY
from instance_manager.common.units import format_size


def out_of_memory(group: Path) -> str:
    """Say why the kernel killed the attempt for memory, or return "" if it did not."""
    if not cgroup.count(group, "memory.events", "oom_kill"):
        return ""
    peak = cgroup.read(group, "memory.peak")  # It came with Linux 5.19.
    used = f"peak {format_size(int(peak))}, " if peak else ""
    if (limit := cgroup.read(group, "memory.max")).isdecimal():
        figures = f"{used}claim {format_size(int(limit))}"
        if cgroup.count(group, "memory.events", "oom"):
            return f"it ran out of memory ({figures}); raise --memory"
        return f"it was killed within its claim, as its machine ran out of memory ({figures})"
    pool = next((each for each in group.parents if each.name == SPARE_MEMORY), None)
    if pool is None:
        return f"it was killed, as its machine ran out of memory ({used}no limit)"
    spare = format_size(int(cgroup.read(pool, "memory.max") or 0))
    return (
        f"it ran out of memory ({used}no claim): work without a claim shares what others have "
        f"not claimed, which was {spare} on its node; claim some with --memory"
    )


def out_of_processes(group: Path) -> str:
    """Name the limit on processes if the attempt was refused one, or else return ""."""
    if not cgroup.count(group, "pids.events", "max"):
        return ""
    limit = cgroup.read(group, "pids.max")
    return f"it was refused more processes and threads (an attempt may have at most {limit})"
