"""The machine's CPUs, memory and address."""

import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from instance_manager.common.channels import split_address

_CGROUPS: Final = Path("/sys/fs/cgroup")


def cpu_milli() -> int:
    quotas = (int(quota) * 1000 // int(period) for quota, period in _cgroup_limits("cpu.max"))
    return min([len(os.sched_getaffinity(0)) * 1000, *quotas])


def memory_bytes() -> int:
    limits = (int(limit) for (limit,) in _cgroup_limits("memory.max"))
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def has_swap() -> bool:
    return not re.search(r"^SwapTotal: +0 ", Path("/proc/meminfo").read_text(), re.MULTILINE)


def address_facing(server: str) -> str:
    """The local address on the route to the server, or "" if there is none. Sends nothing."""
    try:
        routes = socket.getaddrinfo(*split_address(server), type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return ""
    # IPv4 first, since that is where most programs listen.
    for family, kind, _, _, target in sorted(routes, key=lambda route: route[0]):
        try:
            with socket.socket(family, kind) as trial:
                trial.connect(target)
                return str(trial.getsockname()[0])
        except OSError:
            continue
    return ""


def _cgroup_limits(name: str) -> Iterator[list[str]]:
    """The limits that a container or a systemd unit puts on the agent, and so on its work."""
    try:
        own = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
    except OSError:
        return
    for group in (Path(own), *Path(own).parents):
        try:
            words = (_CGROUPS / group / name).read_text().split()
        except OSError:
            continue
        if words[0] != "max":
            yield words
