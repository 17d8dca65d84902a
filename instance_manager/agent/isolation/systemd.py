"""The scope unit that systemd delegates to the agent, for its tree of cgroups.

The agent's own service cannot hold the tree. systemd starts a service in the unit's top group, and
the kernel refuses that while the group limits its children, so no restart would work under a live
job. A scope has no process to start: it lasts as long as any process is in it. A `cat` that reads
from the agent keeps it while the agent runs, and the supervisors keep it while their attempts do.
"""

import contextlib
import os
import subprocess
from pathlib import Path
from typing import Final

from instance_manager.agent.isolation import cgroup

_PROPERTIES: Final = (
    # This also makes the scope carry on when the kernel kills one of its processes for memory.
    "Delegate=yes",
    "TasksMax=infinity",
    # At a shutdown, work then ends after the agent has, as it does without isolation.
    "DefaultDependencies=no",
)
# An earlier run's scope may end while the agent is joining it.
_TRIES: Final = 3


class ScopeError(Exception):
    """systemd did not provide the scope. The message says why."""


def needs_scope(own_group: Path) -> bool:
    """Tell whether an agent that was started in this group is to ask systemd for a scope.

    Only root may ask. A group that is not a unit's was made by someone who has been delegated a
    tree, and the agent's work stays inside it.
    """
    is_a_units = own_group.suffix in (".service", ".scope")
    return is_a_units and os.geteuid() == 0 and Path("/run/systemd/system").is_dir()


class Scope:
    """Starts the scope, or joins the one that an earlier run left, and keeps it until `close`."""

    def __init__(self, name: str, leaf: str) -> None:
        """`leaf` names the scope's group for processes that belong to no attempt."""
        self._unit, self._leaf = f"{name}.scope", leaf
        self._keeper: subprocess.Popen[bytes] | None = None
        self._group: Path | None = None

    def open(self, mount: Path) -> Path:
        """Return the scope's group, given where cgroup v2 is mounted. Raises ScopeError."""
        if self._group and self._keeper and self._keeper.poll() is None:
            return self._group
        for _ in range(_TRIES):
            self.close()
            try:
                self._group = self._enter(mount)
                return self._group
            except (OSError, ScopeError) as error:
                cause = error
        self.close()
        raise ScopeError(f"systemd did not provide the unit {self._unit} ({cause})")

    def adopt(self, pid: int) -> None:
        """Move a process into the scope, if that is open, so that it and its children keep it."""
        if group := self._group:
            with contextlib.suppress(OSError):  # It was stopped, which the next attempt finds.
                self._move(pid, group)

    def close(self) -> None:
        """Let the scope end with its last attempt."""
        keeper, self._keeper, self._group = self._keeper, None, None
        if keeper:
            with contextlib.suppress(BrokenPipeError), keeper:
                keeper.kill()

    def _enter(self, mount: Path) -> Path:
        group = self._active_group(mount)
        pid = self._start_keeper([] if group else self._systemd_run())
        if not (group := group or self._active_group(mount)):
            raise ScopeError("it ended at once")
        self._move(pid, group)
        if not self._active_group(mount):
            # systemd could not remove the group with the keeper in it, and cannot use it again.
            self.close()
            cgroup.remove(group)
            raise ScopeError("it ended at once")
        return group

    def _systemd_run(self) -> list[str]:
        return [
            *("systemd-run", "--scope", "--quiet", "--collect", "--slice=system.slice"),
            *(f"--unit={self._unit}", "--description=gim attempts"),
            *(f"--property={each}" for each in _PROPERTIES),
        ]

    def _start_keeper(self, prefix: list[str]) -> int:
        pipe = subprocess.PIPE
        self._keeper = keeper = subprocess.Popen(
            [*prefix, "cat"], 0, stdin=pipe, stdout=pipe, stderr=pipe, cwd="/", process_group=0
        )
        assert keeper.stdin and keeper.stdout and keeper.stderr
        with contextlib.suppress(BrokenPipeError):
            keeper.stdin.write(b"!")
        if not keeper.stdout.read(1):  # The echo proves that the command before it has finished.
            raise ScopeError(_one_line(keeper.stderr.read()))
        return keeper.pid

    def _move(self, pid: int, group: Path) -> None:
        cgroup.make(group / self._leaf)
        cgroup.write(group / self._leaf, {"cgroup.procs": pid})

    def _active_group(self, mount: Path) -> Path | None:
        show = ["systemctl", "show", "--property=ActiveState,ControlGroup", self._unit]
        done = subprocess.run(show, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            raise ScopeError(_one_line(done.stderr))
        unit = dict(line.split("=", 1) for line in os.fsdecode(done.stdout).splitlines())
        return Path(f"{mount}{unit['ControlGroup']}") if unit["ActiveState"] == "active" else None


def _one_line(output: bytes) -> str:
    return " ".join(output.decode(errors="replace").split())
