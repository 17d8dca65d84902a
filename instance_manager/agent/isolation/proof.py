"""What `gim doctor` tries of isolation. Each function returns what is wrong, or ""."""

import errno
import os
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import Collection
from pathlib import Path

from instance_manager.agent import subprocesses
from instance_manager.agent.inventory.cuda_health import answer_of
from instance_manager.agent.isolation import devices, root
from instance_manager.agent.isolation.devices import DeviceNode


def foreseen_obstacle(kind: str) -> str:
    """Only reads, so it can miss what making a group would show."""
    try:
        root.check_account([kind])
        group = root.own_group([kind])
        if os.geteuid() == 0:
            # Root can have any of the machine's controllers delegated to it.
            group = next(each for each in (group, *group.parents) if each.is_mount())
        root.check_controllers(group, [kind])
    except root.CannotIsolate as error:
        return str(error)
    if not os.access(group, os.W_OK):
        return str(root.CannotIsolate([kind], f"the cgroup {group} is not writable", root.DELEGATE))
    return ""


def others_nodes(own: Collection[DeviceNode]) -> list[Path]:
    return [node.path for node in devices.gpu_nodes() if node not in own and node.path.exists()]


async def try_nodes(
    group: Path, own: Collection[DeviceNode], others: Collection[Path], deadline_seconds: float
) -> str:
    """Have a child in the group open its own nodes, which it must be able to, and the others."""
    paths = [*(node.path for node in own if node.path.exists()), *others]
    child = await subprocesses.start_module(
        "isolation.open_check", arguments=map(str, paths), group=group, stdout=PIPE, stderr=DEVNULL
    )
    answer = await answer_of(child, deadline_seconds)
    if answer is None or child.returncode:
        return "a child process in a cgroup did not answer"
    for path, number in zip(paths, map(int, answer.split()), strict=True):
        # Any other error comes from the driver, so the filter let the call through.
        is_refused = number in (errno.EPERM, errno.EACCES)
        if path in others and not is_refused:
            return f"a child process was not refused {path}"
        if path not in others and is_refused:
            return f"a child process was refused its own {path}"
    return ""
