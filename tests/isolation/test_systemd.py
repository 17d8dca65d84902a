"""The units in deploy/, installed as the manual says, under a real systemd."""

import contextlib
import os
import shlex
import shutil
import signal
import stat
import subprocess
from pathlib import Path

import psutil
import pytest

from instance_manager import Client
from instance_manager.agent.isolation.root import LEAF, CannotIsolate, choose_root
from instance_manager.agent.isolation.systemd import Scope
from instance_manager.providers.cloud_init import cloud_init_script
from tests.providers.samples import launch_of
from tests.support.processes import GIM, Site
from tests.support.waiting import wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
UNITS, CONFIG = Path("/etc/systemd/system"), Path("/etc/gim")
SERVER_DATA = Path("/var/lib/gim-server")
CGROUPS = Path("/sys/fs/cgroup")
# No driver is behind it, so opening it fails with another error if no filter refuses first.
CARD = Path("/dev/stand-in-card")
NODE = ["--name", "a", "--fake-gpus", "H100:2", "--cpus", "2"]
CLAIM = {"memory": "64M", "cpus": 0.25}
LIMITS = {"memory.max": str(64 * 2**20), "cpu.max": "25000 100000"}


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def systemctl(*arguments):
    return run("systemctl", *arguments)


def show(unit, name):
    return systemctl("show", "--value", f"--property={name}", unit)


def group_of(pid):
    return CGROUPS / Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::/")


def wait_for_log(unit, text):
    """Wait until the unit's present run has logged the text."""
    run_id = show(unit, "InvocationID")
    # systemd's own lines about a run have the second field.
    matches = [f"_SYSTEMD_INVOCATION_ID={run_id}", "+", f"INVOCATION_ID={run_id}"]
    follow = ["journalctl", "--follow", "--no-tail", "--output=cat", *matches]
    log = ""
    with subprocess.Popen(follow, stdout=subprocess.PIPE, text=True) as journal:
        try:
            while text not in log:
                log += (line := journal.stdout.readline())
                assert line and "Main process exited" not in line, log
        finally:
            journal.kill()


def start_agent(*flags):
    (CONFIG / "agent.env").write_text(f"GIM_FLAGS={' '.join([*NODE, *flags])}\n")
    systemctl("restart", "gim-agent")
    wait_for_log("gim-agent", "is ready")


def ensure_isolating_agent():
    """An agent takes long to start here, so tests use the one that an earlier test left."""
    pid = int(show("gim-agent", "MainPID"))
    if not pid or "--isolate" not in psutil.Process(pid).cmdline():
        start_agent("--isolate", "all")


class Job:
    """A running job, which runs `ending` when it is told to."""

    def __init__(self, client, ending="exit 7", **options):
        self._client = client
        script = f"trap {shlex.quote(ending)} USR1; echo $$; sleep infinity & wait"
        self._job = client.submit(["sh", "-c", script], working_dir="/", **options)
        output = client.logs(self._job, follow=True)
        self.process = psutil.Process(int(next(output)))
        self.group = group_of(self.process.pid)

    @property
    def scope(self):
        return next(group for group in self.group.parents if group.suffix == ".scope")

    def assert_confined(self):
        assert self.process.is_running() and group_of(self.process.pid) == self.group
        assert {name: (self.group / name).read_text().strip() for name in LIMITS} == LIMITS
        opening = ["sh", "-c", f"echo $$ >{self.group}/cgroup.procs && cat {CARD}"]
        assert "not permitted" in subprocess.run(opening, capture_output=True, text=True).stderr

    def end(self):
        self.process.send_signal(signal.SIGUSR1)
        return self

    def result(self):
        return self._client.wait(self._job)


def assert_gone(scope):
    wait_until(lambda: not scope.exists() and show(scope.name, "LoadState") == "not-found", pause=1)


@pytest.fixture(scope="module")
def client():
    program = Path("/usr/local/bin/gim")
    program.unlink(missing_ok=True)
    program.write_text(f'#!/bin/sh\nexec {shlex.join(GIM)} "$@"\n')
    program.chmod(0o755)
    run("sh", "-c", "id gim || useradd --system gim")
    for folder in (CONFIG, SERVER_DATA, Path("/var/lib/gim-agent")):  # The host may run gim too.
        shutil.rmtree(folder, ignore_errors=True)
    CONFIG.mkdir()
    os.mknod(CARD, stat.S_IFCHR | 0o666, os.makedev(195, 0))
    with pytest.raises(OSError, match="No such device"):
        CARD.open()
    for unit in DEPLOY.glob("*.service"):
        shutil.copy(unit, UNITS)
    systemctl("enable", "gim-server", "gim-agent")
    systemctl("start", "gim-server")
    wait_for_log("gim-server", "listening")
    shutil.copy(SERVER_DATA / "agent.yaml", CONFIG)
    with Client(SERVER_DATA / "admin.yaml") as client:
        yield client
    systemctl("disable", "--now", "gim-agent", "gim-server")
    CARD.unlink()


def test_without_isolation_work_outlives_restarts_of_both_units_and_turning_it_on(client):
    start_agent()
    first, second = Job(client), Job(client, "exit 8")
    assert first.group == CGROUPS / "system.slice/gim-agent.service"

    systemctl("restart", "gim-server")
    start_agent()
    assert first.end().result().exit_code == 7

    start_agent("--isolate", "all")
    assert second.end().result().exit_code == 8


@pytest.mark.parametrize("verb", ["restart", "daemon-reload", "daemon-reexec"])
def test_a_job_keeps_its_limits_and_its_filter(client, verb):
    ensure_isolating_agent()
    job = Job(client, **CLAIM)
    job.assert_confined()

    if verb == "restart":
        start_agent("--isolate", "all")
    else:
        systemctl(verb)

    job.assert_confined()
    later = Job(client, **CLAIM)
    later.assert_confined()
    assert later.scope == job.scope
    assert [each.end().result().exit_code for each in (job, later)] == [7, 7]
    assert not job.group.exists()


def test_a_kill_for_memory_stops_no_unit_and_no_other_job(client):
    ensure_isolating_agent()
    agent = show("gim-agent", "MainPID")
    neighbour, hog = Job(client, **CLAIM), Job(client, "tail /dev/zero", memory="16M")

    assert "out of memory" in str(hog.end().result())

    neighbour.assert_confined()
    assert (show(hog.scope.name, "ActiveState"), show("gim-agent", "MainPID")) == ("active", agent)
    assert neighbour.end().result().exit_code == 7


def test_stopping_the_scope_ends_its_work_and_the_node_makes_another(client):
    ensure_isolating_agent()
    job = Job(client, **CLAIM)

    systemctl("stop", job.scope.name)

    assert job.result().exit_code == 143
    later = Job(client, **CLAIM)
    later.assert_confined()
    assert group_of(later.process.ppid()).parent == later.scope
    assert later.end().result().exit_code == 7


def test_work_outlives_a_stop_and_a_login_and_its_scope_ends_with_it(client, tmp_path):
    """This replaces the agent's unit, so it comes after the other tests of that."""
    ensure_isolating_agent()
    first = Job(client, **CLAIM)
    systemctl("stop", "gim-agent")
    first.assert_confined()
    assert show("gim-agent", "Result") == "success"
    assert not (CGROUPS / "system.slice/gim-agent.service").exists()

    # Root starts the agent by hand, in the kind of unit that logind makes for a login.
    login = ["systemd-run", "--scope", "--collect", "--slice=user-0.slice", "--unit=session-1"]
    with contextlib.closing(Site(tmp_path, prefix=login)) as site:
        joining = ["--data-dir", "/var/lib/gim-agent", "--credentials", CONFIG / "agent.yaml"]
        agent = site.start("agent", *joining, *NODE, "--isolate", "all").wait_for("is ready")
        hog = Job(client, "tail /dev/zero", memory="16M")
        systemctl("stop", "session-1.scope")
        agent.wait()
    first.assert_confined()
    first.end()
    wait_until(lambda: not first.group.exists(), pause=0.2)
    assert hog.process.is_running()

    hog.end()
    assert_gone(hog.scope)

    # The next agent is a cloud machine's, with the unit that its start-up script writes.
    credentials = (SERVER_DATA / "agent.yaml").read_text()
    launch = launch_of("i-1", credentials=credentials, agent_flags=tuple(NODE))
    run("sh", "-c", cloud_init_script(launch, agent_flags=["--isolate", "all"]))
    assert first.result().exit_code == 7
    assert "out of memory" in str(hog.result())
    last = Job(client, **CLAIM)
    last.assert_confined()
    assert last.end().result().exit_code == 7
    systemctl("stop", "gim-agent")
    assert_gone(last.scope)


def test_a_systemd_that_refuses_is_named_as_the_cause():
    scope = Scope("x" * 300, LEAF)

    with pytest.raises(CannotIsolate, match=r"cannot isolate cpus: systemd did not .* \(.+\); see"):
        choose_root(["cpus"], scope)
