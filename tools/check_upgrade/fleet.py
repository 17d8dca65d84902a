"""The real processes that a scenario's steps act on."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from instance_manager import Client
from instance_manager.common import procfs
from tests.agent.stand_in import StandIn
from tests.support.processes import Daemon, address_of, processes_in
from tests.support.waiting import wait_until
from tools.release import variables_to_run

TIMEOUT_SECONDS = 30

# Notes its PID in $0.pids, and runs until $0.exit holds its exit code.
WORK = """echo $$ >> "$0.pids"; echo began
until [ -s "$0.exit" ]; do sleep 0.05; done
echo ended; exit "$(cat "$0.exit")" """


class Fleet:
    """One server and one agent. Each process runs the code in the folder that it is given."""

    def __init__(self, folder: Path, released: Path) -> None:
        self.folder, self.released = folder, released
        # A copy of the code that a scenario may overwrite, as pip would.
        self.installed = folder / "installed"
        self.variables: dict[str, str] = {"GIM_CREDENTIALS": str(folder / "server/admin.yaml")}
        self.agent_paths = (folder / "agent", folder / "server/agent.yaml")
        self.daemons: dict[str, Daemon] = {}
        # The PID of each workload that was seen running, by name.
        self.pids: dict[str, int] = {}
        self.cleanup = contextlib.ExitStack()
        self.client: Client
        self.gpus: StandIn
        self.doctor: subprocess.Popen[str]

    def environment(self, code: Path) -> dict[str, str]:
        ours = {name: value for name, value in os.environ.items() if not name.startswith("GIM_")}
        return ours | self.variables | variables_to_run(code)

    def python(self, code: Path, *arguments: object, exit_code: int = 0) -> str:
        """Return the standard output or, if a failure is expected, the standard error."""
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=self.environment(code),
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=2 * TIMEOUT_SECONDS,
        )
        assert done.returncode == exit_code, done
        return done.stderr if exit_code else done.stdout

    def gim(self, code: Path, *arguments: object, exit_code: int = 0) -> str:
        return self.python(code, "-m", "instance_manager", *arguments, exit_code=exit_code)

    def start_server(self, code: Path, *flags: object) -> None:
        data = self.folder / "server"
        flags = ("--data-dir", data, "--listen", address_of(data), *flags)
        self._start("server", code, flags).wait_for("listening")
        self.client = self.cleanup.enter_context(Client(data / "admin.yaml"))

    def start_agent(self, code: Path, *more: str, fake_gpus: str = "H100:4,A100:1") -> None:
        data, credentials = self.agent_paths
        flags = ["--data-dir", data, "--credentials", credentials, "--name", "a", "--cpus", 64]
        flags += ["--fake-gpus", fake_gpus] if fake_gpus else []
        self._start("agent", code, [*flags, *more]).wait_for("is ready")

    def stop(self, role: str) -> None:
        daemon = self.daemons.pop(role)
        daemon.terminate()
        assert daemon.wait(TIMEOUT_SECONDS) == 0
        assert "Traceback" not in daemon.log.read_text()

    def work(self, name: str, script: str = WORK) -> list[str]:
        """The command of a workload that runs until `finish` is called."""
        return ["sh", "-c", script, str(self.folder / name)]

    def finish(self, name: str, exit_code: int = 0) -> None:
        (self.folder / f"{name}.exit").write_text(str(exit_code))

    def runs(self, name: str) -> list[int]:
        """The PID of each time that the workload's command was started."""
        file = self.folder / f"{name}.pids"
        return list(map(int, file.read_text().split())) if file.exists() else []

    def wait_until_running(self, name: str) -> None:
        self.client.wait(name, until="running", timeout=TIMEOUT_SECONDS)
        (self.pids[name],) = wait_until(lambda: self.runs(name))

    def expect_end(self, name: str, state: int, exit_code: int) -> None:
        """Wait for the workload to end, and check that it ran once and left no process."""
        ended = self.client.wait(name, timeout=TIMEOUT_SECONDS)
        assert (ended.state, [each.exit.code for each in ended.ended]) == (state, [exit_code]), (
            ended
        )
        (pid,) = self.runs(name)
        assert pid == self.pids.pop(name, pid) and not procfs.find(pid)

    def close(self) -> None:
        self.cleanup.close()
        for daemon in self.daemons.values():
            daemon.crash()
        # Work outlives its agent. Ours is what runs in the fleet's own folder.
        for process in processes_in(self.folder):
            if found := procfs.find(process.pid):
                procfs.send_signals(found.id, signal.SIGKILL)

    def _start(self, role: str, code: Path, flags: Sequence[object]) -> Daemon:
        log = self.folder / f"{role}-{code.name}.log"
        self.daemons[role] = Daemon([role, *flags], log, self.environment(code))
        return self.daemons[role]


@contextlib.contextmanager
def new_fleet(released: Path) -> Iterator[Fleet]:
    """If a step fails, the daemons' logs are printed before they are deleted."""
    folder = Path(tempfile.mkdtemp(dir=released.parent))
    with contextlib.chdir(folder), contextlib.closing(Fleet(folder, released)) as fleet:
        try:
            yield fleet
        except Exception:
            for log in sorted(folder.glob("*.log")):
                print(f"--- {log.name}\n{log.read_text()}", file=sys.stderr)
            raise
