"""Machines that are agent processes on this host, with fake GPUs.

Each machine has a folder. Its agent inherits a lock on a file there, so the machine is running for
exactly as long as that lock is held.
"""

import contextlib
import fcntl
import logging
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, Final
from urllib.parse import unquote

from instance_manager.common.files import write_private
from instance_manager.common.yaml_files.models import StrictModel, validated
from instance_manager.providers._host import file_name, inherited_variables, try_lock
from instance_manager.providers._marks import MachineMark
from instance_manager.providers._settings import Words
from instance_manager.providers.base import Launch, Machine, Provider, ProviderError
from instance_manager.providers.redact import last_line, redact

log = logging.getLogger(__name__)

_LOCK_SECONDS: Final = 60
_KILL_SECONDS: Final = 5


class _LocalSettings(StrictModel):
    agent_flags: Words = ()


class LocalProvider(Provider):
    """The `local` provider, for trying autoscaling without a cloud."""

    def __init__(self, settings: Mapping[str, Any], cluster_id: str, data_dir: Path) -> None:
        super().__init__(settings, cluster_id, data_dir)
        self._settings = validated(_LocalSettings, dict(settings))
        self._root = data_dir.absolute() / "machines" / file_name(cluster_id)

    def launch(self, launch: Launch) -> Machine:
        folder = self._root / file_name(launch.instance_id)
        with self._locked():
            if not _is_running(folder):
                if folder.exists() and not _remove(folder):
                    raise ProviderError(f"the old processes of {folder} will not die yet")
                _start(folder, launch, self._settings.agent_flags)
            return _machine(folder)

    def machines(self) -> list[Machine]:
        with self._locked():
            return [_machine(folder) for folder in self._folders() if _remains(folder)]

    def terminate(self, machine_id: str) -> None:
        with self._locked():
            folder = self._root / file_name(machine_id)
            if folder in self._folders():
                _remove(folder)

    def _folders(self) -> list[Path]:
        return sorted(path for path in self._root.iterdir() if path.is_dir())

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Allow one call at a time, across threads and servers. Otherwise a machine that is being
        started would be taken for one that has died."""
        try:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            with (self._root / ".lock").open("w") as lock:
                deadline = time.monotonic() + _LOCK_SECONDS
                while not try_lock(lock):
                    if time.monotonic() > deadline:
                        raise ProviderError(f"another call is still busy with {self._root}")
                    time.sleep(0.005)
                yield
        except (OSError, ValueError) as error:
            raise ProviderError(redact(f"cannot manage local machines: {error}")) from error


def _is_running(folder: Path) -> bool:
    try:
        with (folder / "power.lock").open() as power:
            return not try_lock(power, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _machine(folder: Path) -> Machine:
    name, pool = unquote(folder.name), ""
    with contextlib.suppress(FileNotFoundError):
        pool = (folder / "pool").read_text(errors="replace")
    return Machine(name, name, pool)


def _start(folder: Path, launch: Launch, more_flags: tuple[str, ...]) -> None:
    folder.mkdir(mode=0o700)
    (folder / "pool").write_text(launch.pool)
    write_private(folder / "agent.yaml", launch.credentials.encode())
    command = [sys.executable, "-P", "-m", "instance_manager", "agent", "--data-dir", str(folder)]
    command += ["--credentials", str(folder / "agent.yaml"), "--fake-gpus", launch.gpus or "none"]
    if launch.cpu_milli:
        command += ["--cpus", str(Decimal(launch.cpu_milli) / 1000)]
    if launch.memory_bytes:
        command += ["--memory", f"{launch.memory_bytes}B"]
    variables = inherited_variables()
    variables["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    mark = MachineMark(folder)
    with (folder / "power.lock").open("w") as power, (folder / "agent.log").open("w") as output:
        fcntl.flock(power, fcntl.LOCK_EX | fcntl.LOCK_NB)
        agent = subprocess.Popen(
            [*command, *more_flags, *launch.agent_flags],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[power.fileno()],
            cwd=folder,
            env=variables | mark.variables,
            start_new_session=True,
        )
    mark.put_on(agent.pid)
    threading.Thread(target=agent.wait, name="reap-local-agent", daemon=True).start()


def _remains(folder: Path) -> bool:
    """Return whether the machine still exists, after removing it if its agent has died."""
    if _is_running(folder):
        return True
    with contextlib.suppress(FileNotFoundError):
        said = last_line((folder / "agent.log").read_text(errors="replace"))
        log.warning("the agent of the local machine %s has ended; it said: %s", folder.name, said)
    return not _remove(folder)


def _remove(folder: Path) -> bool:
    """Kill the machine's processes and delete its folder. Return False if a process remains, such
    as one that is stuck in a driver."""
    if not MachineMark(folder).kill_all(_KILL_SECONDS):
        return False
    shutil.rmtree(folder)
    return True
