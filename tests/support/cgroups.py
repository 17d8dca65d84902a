"""Real cgroups for tests, which make groups only beneath their own."""

import contextlib
import os
from pathlib import Path

import pytest

from instance_manager.agent.isolation import cgroup, root
from tests.support.waiting import wait_until


def group_of(pid):
    mounts, groups = Path("/proc/self/mountinfo"), Path(f"/proc/{pid}/cgroup")
    return root.find_group(mounts.read_text(), groups.read_text())


def remove_trees(data_dir):
    """Kill and remove all groups of the agent that used this folder."""
    with contextlib.suppress(FileNotFoundError):
        for tree in map(Path, (data_dir / "cgroups").read_text().splitlines()):
            cgroup.kill(tree)
            wait_until(lambda tree=tree: not cgroup.is_populated(tree))
            cgroup.remove(tree)


_own = group_of(os.getpid())
CAN_ISOLATE = os.geteuid() == 0 and _own is not None and os.access(_own, os.W_OK)
needs_cgroups = pytest.mark.skipif(
    not CAN_ISOLATE,
    reason="isolation needs root and a writable cgroup v2 tree",
)
