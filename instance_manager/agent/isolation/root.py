"""Choosing the cgroup beneath which the agent keeps its tree, and checking that it will serve."""

import contextlib
import errno
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Final

from instance_manager.agent.isolation import cgroup, systemd
from instance_manager.common.errors import GimError
from instance_manager.common.units import in_words

# The processes that were in the root move to this group, as the kernel lets a group have either
# processes or limited children, but not both.
LEAF: Final = "gim.leaf"
_CONTROLLERS: Final = {"gpus": (), "memory": ("memory", "pids"), "cpus": ("cpu", "pids")}
_MOVE_ROUNDS: Final = 20
_BOOT_WITH_V2: Final = "boot with systemd.unified_cgroup_hierarchy=1 cgroup_no_v1=all"
DELEGATE: Final = (
    "run the agent as root, or in a cgroup that is delegated to its account, as "
    "`systemd-run --user --scope -p Delegate=yes gim agent ...` does"
)


class CannotIsolate(GimError):
    """This machine cannot deliver what `--isolate` asks for."""

    def __init__(self, kinds: Collection[str], cause: str, cure: str) -> None:
        super().__init__(f"cannot isolate {in_words(kinds, 'and')}: {cause}; {cure}")


def choose_root(kinds: Collection[str], scope: systemd.Scope) -> Path:
    """Return the group in which the agent may make its tree."""
    if not systemd.needs_scope(own := own_group(kinds)):
        return own
    try:
        return scope.open(next(folder for folder in own.parents if folder.is_mount()))
    except systemd.ScopeError as error:
        cure = "see that `systemd-run --scope true` works for root where the agent runs"
        raise CannotIsolate(kinds, str(error), cure) from None


def own_group(kinds: Collection[str]) -> Path:
    """Return the folder of the group that this process was started in."""
    mounts, groups = (Path(f"/proc/self/{name}").read_text() for name in ("mountinfo", "cgroup"))
    if (group := find_group(mounts, groups)) is None:
        cure = f"{_BOOT_WITH_V2} or, in a container, mount cgroup2 on /sys/fs/cgroup"
        raise CannotIsolate(kinds, "no cgroup v2 mount holds the agent's group", cure)
    return group.parent if group.name == LEAF else group


def find_group(mountinfo: str, groups: str) -> Path | None:
    """Return a process's v2 group, given the text of its `mountinfo` and `cgroup` in /proc."""
    own = re.search(r"^0::(.*)$", groups, re.MULTILINE)
    # A later mount covers an earlier one.
    for line in reversed(mountinfo.splitlines()):
        mount, _, source = line.partition(" - ")
        if own and source.startswith("cgroup2 "):
            top, folder = map(_unescape, mount.split()[3:5])
            # A group outside the process's cgroup namespace has ".." in its path.
            with contextlib.suppress(ValueError):
                if ".." not in (path := PurePosixPath(own[1]).relative_to(top)).parts:
                    return Path(folder, path)
    return None


def check_account(kinds: Collection[str]) -> None:
    if "gpus" in kinds and os.geteuid() != 0:
        cure = "run the agent as root, or use --isolate memory,cpus"
        raise CannotIsolate(["gpus"], "only root may filter a cgroup's devices", cure)


def controllers_for(kinds: Collection[str]) -> list[str]:
    return sorted({name for kind in kinds for name in _CONTROLLERS[kind]})


def check_controllers(root: Path, kinds: Collection[str]) -> None:
    offered = cgroup.read(root, "cgroup.controllers").split()
    if not (missing := [name for name in controllers_for(kinds) if name not in offered]):
        return
    lacking = [kind for kind in kinds if {*_CONTROLLERS[kind]} & {*missing}]
    groups = Path("/proc/self/cgroup").read_text().splitlines()
    on_v1 = {name for line in groups for name in line.split(":")[1].split(",")}
    if bound := [name for name in missing if name in on_v1]:
        cause = f"this machine binds controllers to cgroup v1 ({', '.join(bound)})"
        raise CannotIsolate(lacking, cause, f"{_BOOT_WITH_V2}, or use --isolate gpus alone")
    cause = f"the cgroup {root} was not given the controllers for it ({', '.join(missing)})"
    cure = (
        "delegate them, with Delegate=yes under systemd (for user@.service too, if the agent is "
        "not root), or else through cgroup.subtree_control of the group above"
    )
    raise CannotIsolate(lacking, cause, cure)


def pass_down(group: Path, controllers: Collection[str]) -> None:
    """Let the group's children be limited by these controllers."""
    if missing := {*controllers} - {*cgroup.read(group, "cgroup.subtree_control").split()}:
        _move_processes_to_leaf(group)
        cgroup.write(group, {"cgroup.subtree_control": " ".join(f"+{name}" for name in missing)})


def _move_processes_to_leaf(group: Path) -> None:
    # Only the machine's top group lacks this file, and it may keep its processes. The top of a
    # container's cgroup namespace has it.
    if not (group / "cgroup.type").exists():
        return
    for _ in range(_MOVE_ROUNDS):
        if not (pids := cgroup.read(group, "cgroup.procs").split()):
            return
        cgroup.make(group / LEAF)
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                cgroup.write(group / LEAF, {"cgroup.procs": pid})
    raise OSError(errno.EBUSY, os.strerror(errno.EBUSY), str(group))


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
