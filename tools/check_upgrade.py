"""Upgrade a live fleet from the first release to this checkout, and check that its work carries on.

    python -m tools.check_upgrade

The release comes from git, and runs on the same interpreter and libraries as the checkout. Every
server, agent and job is a real process. Each scenario in SCENARIOS is a list of steps that share
one new fleet. To cover a new feature, write a function that takes the fleet, and list it at the
point of the upgrade where it matters.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from instance_manager import Client, Workload
from instance_manager.common import procfs
from instance_manager.common.units import GIB
from tests.agent.stand_in import StandIn
from tests.support.cgroups import CAN_ISOLATE, remove_trees
from tests.support.processes import Daemon, address_of, processes_in
from tests.support.waiting import wait_until
from tools.release import ROOT, export_release, variables_to_run

TIMEOUT_SECONDS = 30

# Notes its PID in $0.pids, and runs until $0.exit holds its exit code.
WORK = """echo $$ >> "$0.pids"; echo began
until [ -s "$0.exit" ]; do sleep 0.05; done
echo ended; exit "$(cat "$0.exit")" """

DEAF = f"trap '' TERM; {WORK}"

PYTHON_CLIENT = """
from instance_manager import Client, Workload
with Client() as client:
    job = client.submit(["sh", "-c", "echo hello; exit 3"], gpus="A100:1")
    assert client.wait(job, timeout=30).exit_code == 3
    assert b"".join(client.logs(job)) == b"hello\\n"
    job = client.wait(client.submit(["sleep", "60"], gpus="A100:1"), until="running", timeout=30)
    client.cancel(job)
    assert client.wait(job, timeout=30).state == Workload.CANCELLED
"""

# Loads `gim doctor`, and runs it only when its input is closed.
DELAYED_DOCTOR = """
import sys
from pathlib import Path
from instance_manager.agent.doctor import diagnose
from instance_manager.agent.settings import AgentSettings
print("loaded", flush=True)
sys.stdin.read()
print(*diagnose(AgentSettings(*map(Path, sys.argv[1:]))).checks, sep="\\n")
"""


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


def start_the_released_fleet(fleet: Fleet) -> None:
    loaded = fleet.python(fleet.released, "-c", "import instance_manager as m; print(m.__file__)")
    assert loaded.startswith(str(fleet.released)), f"the release is shadowed by {loaded}"
    fleet.start_server(fleet.released)
    fleet.start_agent(fleet.released)


def submit_work_with_the_released_client(fleet: Fleet) -> None:
    """Four workloads take the four H100s, so `queued` waits for one. `child` waits for `parent`."""
    workloads: Mapping[str, Mapping[str, object]] = {
        "failing": {"gpus": "H100:1"},
        "cancelled": {"gpus": "H100:1"},
        "parent": {"gpus": "H100:1"},
        "service": {"gpus": "H100:1", "kind": "service", "port": True},
        "unattended": {},
        "queued": {"gpus": "H100:1"},
        "child": {"after": "parent"},
    }
    script = ["from instance_manager import Client", "client = Client()"]
    for name, options in workloads.items():
        script.append(f"client.submit({fleet.work(name)!r}, name={name!r}, **{options!r})")
    fleet.python(fleet.released, "-c", "\n".join(script))
    for name in workloads.keys() - {"queued", "child"}:
        fleet.wait_until_running(name)


def running_work_is_undisturbed(fleet: Fleet) -> None:
    """Reading a running attempt's log also shows that the agent is connected and knows it."""
    for name, pid in fleet.pids.items():
        assert next(fleet.client.logs(name, follow=True)) == b"began\n"
        workload = fleet.client.show(name)
        assert workload.state == Workload.RUNNING and not workload.ended, workload
        assert fleet.runs(name) == [pid] and procfs.find(pid), f"{name} died or ran again"


def waiting_work_still_waits(fleet: Fleet) -> None:
    for name in ("queued", "child"):
        assert fleet.client.show(name).state == Workload.QUEUED and not fleet.runs(name), name


def the_new_client_runs_plain_work(fleet: Fleet) -> None:
    _run_plain_work(fleet, ROOT)


def the_released_client_runs_plain_work(fleet: Fleet) -> None:
    _run_plain_work(fleet, fleet.released)


def _run_plain_work(fleet: Fleet, code: Path) -> None:
    """Submit, wait, read logs and cancel, from Python and from the command line."""
    fleet.python(code, "-c", PYTHON_CLIENT)
    job = fleet.gim(code, "submit", "--gpus", "A100:1", "--", "echo", "hello").strip()
    fleet.gim(code, "wait", job)
    assert fleet.gim(code, "logs", job) == "hello\n"
    job = fleet.gim(code, "submit", "--gpus", "A100:1", "--", "sleep", "60").strip()
    fleet.client.wait(job, until="running", timeout=TIMEOUT_SECONDS)
    fleet.gim(code, "cancel", job)
    assert fleet.client.wait(job, timeout=TIMEOUT_SECONDS).state == Workload.CANCELLED


def upgrade_the_server(fleet: Fleet) -> None:
    fleet.stop("server")
    fleet.start_server(ROOT)
    fleet.daemons["agent"].wait_for("reconnected")


def upgrade_the_agent(fleet: Fleet) -> None:
    """One job exits while no agent runs, so the new agent has only the released one's files."""
    fleet.stop("agent")
    fleet.finish("unattended", 5)
    wait_until(lambda: not procfs.find(fleet.pids["unattended"]))
    fleet.start_agent(ROOT)
    fleet.expect_end("unattended", Workload.FAILED, 5)


def adopted_work_exits_and_can_be_cancelled(fleet: Fleet) -> None:
    fleet.finish("failing", 7)
    fleet.expect_end("failing", Workload.FAILED, 7)
    assert b"".join(fleet.client.logs("failing")) == b"began\nended\n"
    fleet.client.cancel("cancelled")
    fleet.expect_end("cancelled", Workload.CANCELLED, 128 + signal.SIGTERM)


def waiting_work_runs(fleet: Fleet) -> None:
    for name in ("queued", "parent", "child"):
        fleet.finish(name)
        fleet.expect_end(name, Workload.SUCCEEDED, 0)


def start_work_that_ignores_sigterm(fleet: Fleet) -> None:
    """`finishing` is for a later step, which needs one more supervisor of the release."""
    for name in ("deaf", "deafer", "finishing"):
        fleet.client.submit(fleet.work(name, DEAF), name=name, grace="36500d")
        fleet.wait_until_running(name)


def a_forced_cancel_is_not_sent_to_the_released_server(fleet: Fleet) -> None:
    refusal = fleet.gim(ROOT, "cancel", "--force", "deaf", exit_code=1)
    assert "upgrade" in refusal, refusal
    assert not fleet.client.show("deaf").HasField("outcome")


def named_resources_and_labels_are_not_sent_to_the_released_server(fleet: Fleet) -> None:
    for arguments in (
        ("submit", "--resources", "fpga=1", "true"),
        ("submit", "--labels", "team=a", "true"),
        ("queue", "--labels", "team=a"),
        ("history", "--labels", "team=a"),
    ):
        refusal = fleet.gim(ROOT, *arguments, exit_code=1)
        assert "upgrade" in refusal, refusal


def a_forced_cancel_says_that_the_released_agent_cannot_comply(fleet: Fleet) -> None:
    refusal = fleet.gim(ROOT, "cancel", "--force", "deaf", exit_code=1)
    assert "the agent on a is too old" in refusal, refusal
    assert procfs.find(fleet.pids.pop("deaf"))


def the_new_agent_kills_work_under_released_supervisors(fleet: Fleet) -> None:
    """`deaf` was cancelled by force before the agent's upgrade, and `deafer` is now."""
    fleet.gim(ROOT, "cancel", "--force", "deafer")
    for name in ("deaf", "deafer"):
        fleet.expect_end(name, Workload.CANCELLED, 128 + signal.SIGKILL)


def a_drain_does_not_rerun_what_finished_under_a_released_supervisor(fleet: Fleet) -> None:
    _, supervisor, *_ = procfs.lineage(fleet.pids["finishing"])
    fleet.daemons["agent"].freeze()
    fleet.finish("finishing")
    wait_until(lambda: not procfs.find(supervisor.pid))
    fleet.client.drain("a", deadline=0)
    wait_until(lambda: fleet.client.show("finishing").replicas[0].stop_cause)
    fleet.daemons["agent"].thaw()
    fleet.expect_end("finishing", Workload.SUCCEEDED, 0)


def turn_isolation_on_if_this_account_can(fleet: Fleet) -> None:
    """The steps after this one end attempts that have no cgroup, and start some that have one."""
    if CAN_ISOLATE:
        fleet.stop("agent")
        fleet.cleanup.callback(remove_trees, fleet.agent_paths[0] / "agent")
        fleet.start_agent(ROOT, "--isolate", "gpus")
        assert "/attempt-" in fleet.gim(ROOT, "run", "cat", "/proc/self/cgroup")


def a_released_supervisors_time_limit_cannot_be_changed(fleet: Fleet) -> None:
    refusal = fleet.gim(ROOT, "update", "parent", "--time", "1h", exit_code=1)
    assert "started before the agent on a was upgraded" in refusal, refusal


def exec_says_why_it_cannot_enter_a_released_supervisors_attempt(fleet: Fleet) -> None:
    refusal = fleet.gim(ROOT, "exec", "parent", "--", "true", exit_code=1)
    assert "earlier release" in refusal, refusal


def the_release_can_still_open_the_store(fleet: Fleet) -> None:
    fleet.gim(fleet.released, "backup", "plain.backup", "--data-dir", "server")


def the_release_refuses_the_store_and_its_backup(fleet: Fleet) -> None:
    """The store holds a forced cancel by now, which that release would ignore."""
    fleet.gim(ROOT, "backup", "newer.backup", "--data-dir", "server")
    for command in (
        ("backup", "refused.backup", "--data-dir", "server"),
        ("restore", "newer.backup", "--data-dir", "restored"),
    ):
        refusal = fleet.gim(fleet.released, *command, exit_code=1)
        assert "has format 2" in refusal, refusal


def gim_check_finds_nothing(fleet: Fleet) -> None:
    fleet.gim(ROOT, "check")


def start_an_installed_release(fleet: Fleet) -> None:
    """Its GPUs are read through NVML, since an agent with fake GPUs starts no probe."""
    _install(fleet.released, fleet.installed)
    fleet.gpus = StandIn(fleet.folder, cards=2)
    fleet.variables |= fleet.gpus.variables
    (fleet.folder / "config.yaml").write_text("pools: []")
    fleet.start_server(fleet.installed, "--config", fleet.folder / "config.yaml")
    fleet.start_agent(fleet.installed, fake_gpus="")
    fleet.client.submit(fleet.work("before"), name="before", gpus=1)
    fleet.wait_until_running("before")
    fleet.doctor = fleet.cleanup.enter_context(
        subprocess.Popen(
            [sys.executable, "-c", DELAYED_DOCTOR, *fleet.agent_paths],
            env=fleet.environment(fleet.installed),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
    )
    assert fleet.doctor.stdout and fleet.doctor.stdout.readline() == "loaded\n"


def replace_the_installed_files(fleet: Fleet) -> None:
    """The agent's helper programs are killed too, so that it starts them from the new files."""
    _install(ROOT, fleet.installed)
    agent = fleet.daemons["agent"].pid
    helpers = [process for process in procfs.descendants(agent) if process.parent == agent]
    assert len(helpers) == 2, f"expected the launcher and the probe, found {helpers}"
    for helper in helpers:
        procfs.send_signals(helper.id, signal.SIGKILL)


def the_released_doctor_uses_the_new_cuda_check(fleet: Fleet) -> None:
    report = fleet.doctor.communicate(timeout=TIMEOUT_SECONDS)[0]
    assert report.count("assigned this GPU gets it") == 2 and "ok=False" not in report, report


def the_released_agent_reads_the_new_probe(fleet: Fleet) -> None:
    fleet.gpus.set(0, memory=40 * GIB)

    def sizes() -> list[int]:
        return [gpu.memory_bytes for gpu in fleet.client.nodes()[0].node.inventory.gpus]

    wait_until(lambda: sizes() == [40 * GIB, 80 * GIB], pause=0.1)


def the_released_agent_runs_work_under_the_new_supervisor(fleet: Fleet) -> None:
    for name in ("exits", "stopped"):
        fleet.client.submit(fleet.work(name), name=name, gpus=1)
    fleet.wait_until_running("exits")
    running_work_is_undisturbed(fleet)
    for name in ("before", "exits"):
        fleet.finish(name, 4)
        fleet.expect_end(name, Workload.FAILED, 4)
    fleet.wait_until_running("stopped")
    fleet.client.cancel("stopped")
    fleet.expect_end("stopped", Workload.CANCELLED, 128 + signal.SIGTERM)


def the_released_server_loads_the_new_providers(fleet: Fleet) -> None:
    """A server imports a provider's module only when a pool first names it."""
    listing = ["echo", json.dumps({"machines": []})]
    programs = {"launch": ["false"], "list": listing, "terminate": ["false"]}
    pools = [
        {"name": "here", "provider": "local", "max_machines": 0},
        {"name": "rack", "provider": "command", "max_machines": 0, "settings": programs},
    ]
    (fleet.folder / "config.yaml").write_text(json.dumps({"pools": pools}))
    wait_until(
        lambda: {"here", "rack"} <= {pool.name for pool in fleet.client.pools().pools}, pause=0.1
    )


def both_daemons_stop_cleanly(fleet: Fleet) -> None:
    fleet.stop("agent")
    fleet.stop("server")


def _install(source: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    # As in their wheels: the release has `storage`, which has since become `gim_storage`.
    moved = source / "storage/gim_storage"
    for package in (source / "instance_manager", moved if moved.exists() else source / "storage"):
        shutil.copytree(package, target / package.name)


def usage_is_complete_only_since_the_release_last_led(fleet: Fleet) -> None:
    """`long` runs under both releases in turn, and counts in full."""

    def restart_and_run(code: Path, project: str) -> None:
        fleet.stop("server")
        fleet.start_server(code)
        fleet.gim(code, "run", "--gpus", "A100:1", "--project", project, "true")

    fleet.client.submit(fleet.work("long"), name="long", gpus="H100:1", project="long")
    fleet.wait_until_running("long")
    for project in ("first", "second"):
        restart_and_run(fleet.released, "missed")
        restart_and_run(ROOT, project)
        # A release that led for less than a heartbeat shows only by the work that it charged.
        missed_until = fleet.client.history(project="missed")[0].finished_at
        assert missed_until <= fleet.client.usage_report().complete_since <= time.time()
    complete_since = fleet.client.usage_report().complete_since
    restart_and_run(ROOT, "third")
    fleet.finish("long")
    fleet.expect_end("long", Workload.SUCCEEDED, 0)

    report = fleet.client.usage_report()
    totals = {u.project: u.gpu_seconds for u in fleet.client.usage() if u.project != "missed"}
    assert report.complete_since == complete_since
    assert {row.project for row in report.gpus} - {"missed"} == totals.keys(), report
    for row in (row for row in report.gpus if row.project != "missed"):
        assert row.model and abs(row.held_gpu_seconds - totals[row.project]) < 0.001, row


SCENARIOS: Mapping[str, Sequence[Callable[[Fleet], None]]] = {
    "The server is upgraded, and then the agent": (
        start_the_released_fleet,
        submit_work_with_the_released_client,
        start_work_that_ignores_sigterm,
        the_new_client_runs_plain_work,
        a_forced_cancel_is_not_sent_to_the_released_server,
        named_resources_and_labels_are_not_sent_to_the_released_server,
        upgrade_the_server,
        running_work_is_undisturbed,
        the_released_client_runs_plain_work,
        waiting_work_still_waits,
        gim_check_finds_nothing,
        the_release_can_still_open_the_store,
        a_forced_cancel_says_that_the_released_agent_cannot_comply,
        the_release_refuses_the_store_and_its_backup,
        upgrade_the_agent,
        a_released_supervisors_time_limit_cannot_be_changed,
        exec_says_why_it_cannot_enter_a_released_supervisors_attempt,
        the_new_agent_kills_work_under_released_supervisors,
        turn_isolation_on_if_this_account_can,
        running_work_is_undisturbed,
        waiting_work_still_waits,
        adopted_work_exits_and_can_be_cancelled,
        waiting_work_runs,
        running_work_is_undisturbed,
        a_drain_does_not_rerun_what_finished_under_a_released_supervisor,
        gim_check_finds_nothing,
        both_daemons_stop_cleanly,
    ),
    "The two releases lead in turn": (
        start_the_released_fleet,
        usage_is_complete_only_since_the_release_last_led,
        both_daemons_stop_cleanly,
    ),
    "The package is replaced under a running server and agent": (
        start_an_installed_release,
        replace_the_installed_files,
        the_released_doctor_uses_the_new_cuda_check,
        the_released_agent_reads_the_new_probe,
        the_released_agent_runs_work_under_the_new_supervisor,
        the_released_server_loads_the_new_providers,
        gim_check_finds_nothing,
        both_daemons_stop_cleanly,
    ),
}


@contextlib.contextmanager
def _new_fleet(released: Path) -> Iterator[Fleet]:
    """If a step fails, the daemons' logs are printed before they are deleted."""
    folder = Path(tempfile.mkdtemp(dir=released.parent))
    with contextlib.chdir(folder), contextlib.closing(Fleet(folder, released)) as fleet:
        try:
            yield fleet
        except Exception:
            for log in sorted(folder.glob("*.log")):
                print(f"--- {log.name}\n{log.read_text()}", file=sys.stderr)
            raise


def _time_out(*_: object) -> None:
    raise TimeoutError("the step did not finish in time")


def main() -> None:
    # Some calls, such as following a log, would wait for ever on a broken fleet.
    signal.signal(signal.SIGALRM, _time_out)
    with tempfile.TemporaryDirectory(prefix="gim-upgrade-", ignore_cleanup_errors=True) as scratch:
        released = Path(scratch).resolve() / "released"
        export_release(released)
        for title, steps in SCENARIOS.items():
            print(title, flush=True)
            with _new_fleet(released) as fleet:
                for step in steps:
                    began = time.monotonic()
                    signal.alarm(4 * TIMEOUT_SECONDS)
                    step(fleet)
                    signal.alarm(0)
                    words = step.__name__.replace("_", " ")
                    print(f"  ok {time.monotonic() - began:4.1f}s  {words}", flush=True)


if __name__ == "__main__":
    main()
