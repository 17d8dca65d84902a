"""Moving a fresh child of the supervisor into the container that the attempt's command runs in.

This runs as the job's account, so it can enter only what that account could. It ends with no
capabilities and no way to gain any, like the command itself.
"""

import contextlib
import os
import time
from pathlib import Path
from typing import Final

from instance_manager import syscalls
from instance_manager.agent.containers.command import START_FOLDER, home_of
from instance_manager.agent.containers.stopping import work_of
from instance_manager.agent.runtime.supervisor_protocol import Container, ExecSpec
from instance_manager.common import procfs

# The only namespaces that Apptainer is asked for. The first gives the right to join the second.
_NAMESPACES: Final = ("user", "mnt")
_START_SECONDS: Final = 60
_POLL_SECONDS: Final = 0.02
# Where Apptainer mounts the node's GPU libraries.
_NODE_LIBRARIES: Final = "/.singularity.d/libs"


def enter(spec: ExecSpec, container: Container, runtime_pid: int) -> dict[str, str]:
    """Join the container, change to the folder where its command started, and return the variables
    to run with. Raises OSError or ValueError."""
    inside = Path(f"/proc/{_command_of(runtime_pid)}")
    start = os.fsdecode(Path(container.folder, START_FOLDER).read_bytes())
    with contextlib.ExitStack() as opened:
        paths = (inside / "root", *(inside / "ns" / name for name in _NAMESPACES))
        descriptors = [os.open(path, os.O_RDONLY) for path in paths]
        for descriptor in descriptors:
            opened.callback(os.close, descriptor)
        root, *namespaces = descriptors
        for namespace in namespaces:
            syscalls.setns(namespace)
        os.fchdir(root)
        os.chroot(".")
    syscalls.drop_capabilities()
    os.chdir(start)
    libraries = filter(None, (spec.variables.get("LD_LIBRARY_PATH"), _NODE_LIBRARIES))
    return spec.variables | {
        "HOME": home_of(spec.variables),
        "LD_LIBRARY_PATH": ":".join(libraries),
        "PWD": start,
    }


def _command_of(runtime_pid: int) -> int:
    """An attempt counts as running from when Apptainer starts, so its command may be yet to."""
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline and procfs.find(runtime_pid):
        tree = procfs.find_trees(lambda process: process.pid == runtime_pid)
        for process in work_of(runtime_pid, tree):
            # Only a process that has left the node's root is inside, and ready.
            with contextlib.suppress(OSError):
                is_inside = Path(f"/proc/{process.pid}/root{_NODE_LIBRARIES}").parent.is_dir()
                if process.parent == runtime_pid and is_inside:
                    return process.pid
        time.sleep(_POLL_SECONDS)
    raise ValueError("its container is not running")
