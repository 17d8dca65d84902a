"""Limits on memory, CPUs and processes, which need the guest's cgroup v2 controllers."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from instance_manager.agent.isolation import cgroup
from instance_manager.common.units import MIB
from tests.agent.harness import AgentProcess, ScriptedServer, is_alive, job, keep, stop
from tests.support.cgroups import group_of
from tests.support.processes import Site
from tests.support.waiting import wait_until

WAITS = "echo $$; exec sleep infinity"
SPINS = "echo $$; for n in 1 2 3 4; do (while :; do :; done) & done; wait"


def holds(mebibytes):
    """A script that prints its PID once it has filled this much memory, and then keeps it."""
    return f"dd if=/dev/zero bs={mebibytes}M count=1 | {{ head -c1 >/dev/null; {WAITS}; }}"


def claiming(name, script, mebibytes=0, cpus=0, **fields):
    assignment = job(name, script, **fields)
    assignment.claim.memory_bytes = int(mebibytes * MIB)
    assignment.claim.cpu_milli = int(cpus * 1000)
    return assignment


def begin(node, assignment, beside=()):
    node.assign(assignment, *map(keep, beside))
    node.running(assignment.attempt_id)
    return group_of(int(node.first_line(assignment.attempt_id)))


def cpus_used(*groups, seconds=3):
    """The CPUs that each group uses, over some seconds of the guest's clock."""

    def read():
        uptime = float(Path("/proc/uptime").read_text().split()[0])
        return uptime, [cgroup.count(group, "cpu.stat", "usage_usec") / 1e6 for group in groups]

    start, before = read()
    wait_until(lambda: read()[0] > start + seconds, pause=0.5)
    end, after = read()
    return [(b - a) / (end - start) for a, b in zip(before, after, strict=True)]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    with contextlib.closing(ScriptedServer(folder)) as server:
        options = {"fake_gpus": "none", "cpu_milli": 2000, "memory_bytes": 400 * MIB}
        agent = AgentProcess(
            folder / "agent", server.credentials, isolate=["memory", "cpus"], **options
        )
        with contextlib.closing(agent.start()):
            server.connected()
            server.agent = agent
            yield server


@pytest.fixture
def node(shared):
    yield shared
    shared.assign()
    wait_until(lambda: not list(shared.agent.data_dir.glob("unfinished/*")), pause=0.1)
    assert not shared.inventory.trouble and not shared.agent.error_lines
    tree = Path((shared.agent.data_dir / "cgroups").read_text())
    assert not list(tree.rglob("attempt-*"))


def test_going_over_the_claim_kills_the_whole_attempt_and_no_other(node):
    begin(node, claiming("within", holds(40), mebibytes=64))
    script = "setsid sleep infinity & echo $!; tail /dev/zero; exit 0"

    node.assign(keep("within"), claiming("over", script, mebibytes=32))

    ended = node.ended("over")
    assert ended.exit.reason == "it ran out of memory (peak 32 MiB, claim 32 MiB); raise --memory"
    assert ended.exit.code == 137 and not ended.exit.node_fault
    assert not is_alive(int(ended.log_tail.split()[0]))
    assert not node.status("within").HasField("exit")


def test_a_kill_for_memory_fails_a_command_that_exits_with_zero(node):
    own = "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)"
    script = f"echo 0 >{own}/memory.oom.group; tail /dev/zero; echo survived"

    ended = node.run(claiming("zero", script, mebibytes=32))

    assert b"survived" in ended.log_tail
    assert ended.exit.code == 137 and "out of memory" in ended.exit.reason


def test_shared_memory_counts_toward_the_claim(node):
    try:
        ended = node.run(claiming("shm", "head -c 100M /dev/zero >/dev/shm/full", mebibytes=16))
    finally:
        Path("/dev/shm/full").unlink()
    assert "claim 16 MiB" in ended.exit.reason


@pytest.mark.parametrize("size", [1, 64 * 1024, 400 * 1024])
def test_a_claim_too_small_to_start_in_is_the_jobs_fault(node, size):
    ended = node.run(claiming(f"tiny{size}", "tail /dev/zero", mebibytes=size / MIB))

    assert "out of memory" in ended.exit.reason and not ended.exit.node_fault


def test_unclaimed_work_pays_when_claimed_work_needs_its_memory(node):
    small = begin(node, claiming("small", WAITS))
    begin(node, claiming("squatter", holds(150)), beside=["small"])

    begin(node, claiming("owner", holds(250), mebibytes=300), beside=["small", "squatter"])

    reason = node.ended("squatter").exit.reason
    assert "no claim" in reason and "100 MiB on its node" in reason and "--memory" in reason
    assert cgroup.is_populated(small) and not node.status("owner").HasField("exit")
    node.assign(keep("small"), stop("owner"))
    node.ended("owner")
    begin(node, claiming("later", holds(150)), beside=["small"])


def test_a_lease_and_a_restarted_agents_attempts_count_as_claims(node):
    group = begin(node, claiming("free", WAITS))
    begin(node, claiming("held", WAITS, mebibytes=100, cpus=0.5), beside=["free"])
    node.assign(keep("free"), keep("held"), claiming("lease", None, mebibytes=200))
    node.running("lease")

    node.restart(node.agent)

    assert cgroup.read(group.parent.parent, "memory.max") == str(100 * MIB)
    assert cgroup.read(group.parent, "cpu.max") == "150000 100000"


def test_a_claim_of_cpus_is_a_limit(node):
    (used,) = cpus_used(begin(node, claiming("tenth", SPINS, cpus=0.1)))

    assert 0.05 < used < 0.13


def test_unclaimed_work_cannot_take_claimed_cpus(node):
    """The two unclaimed attempts are in different pools, and would each take half a CPU."""
    claimed = begin(node, claiming("claimed", SPINS, cpus=1.5))
    first = begin(node, claiming("first", SPINS), beside=["claimed"])
    second = begin(node, claiming("second", SPINS, mebibytes=32), beside=["claimed", "first"])

    used, *others = cpus_used(claimed, first, second)

    assert used > 2.3 * sum(others) > 0


def test_a_fork_bomb_is_held_to_the_limit_on_processes(node):
    script = "trap 'while :; do sleep infinity & done' USR1; echo $$; sleep infinity & wait"
    group = begin(node, claiming("bomb", script, mebibytes=200))
    most = int(Path("/proc/sys/kernel/threads-max").read_text())
    assert 1000 < int(cgroup.read(group, "pids.max")) <= most // 4
    cgroup.write(group, {"pids.max": 20})  # Thousands of forks would take minutes here.

    os.kill(int(node.first_line("bomb")), signal.SIGUSR1)

    assert "refused more processes" in node.ended("bomb").exit.reason


def test_another_account_cannot_leave_its_group_or_raise_its_limits(node):
    own = "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)"
    tries = [
        f"echo max >{own}/memory.max",
        f"echo max >{own}/cpu.max",
        f"echo $$ >{own}/../cgroup.procs",
        "echo $$ >/sys/fs/cgroup/cgroup.procs",
        f"mkdir {own}/inner",
    ]
    script = "; ".join([*tries, f"cat {own}/memory.max"])

    ended = node.run(claiming("user", script, 32, 1, owner="nobody", owner_is_admin=False))

    assert ended.log_tail.count(b"Permission denied") == len(tries)
    assert int(ended.log_tail.split()[-1]) == 32 * MIB


def in_a_delegated_group(script):
    """A prefix that runs the script in a new group, which is in $own, before the command."""
    own = "own=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)"
    return ["systemd-run", "--scope", "-q", "-p", "Delegate=yes", "sh", "-ec", f"{own}; {script}"]


AS_NOBODY = 'exec setpriv --reuid=nobody --regid=nogroup --clear-groups "$0" "$@"'
MOUNT_OWN = "umount /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup; sleep 600 & "
PLACES = {
    "not root": f"chown -R nobody $own; {AS_NOBODY}",
    # As in a container, the top of the namespace has another process in it.
    "a cgroup namespace": "exec unshare --cgroup --mount sh -ec "
    + shlex.quote(MOUNT_OWN + 'exec "$0" "$@"')
    + ' "$0" "$@"',
}


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        Path(name).chmod(0o777)
        yield Path(name)


@pytest.mark.parametrize("place", PLACES)
def test_gim_show_tells_of_a_kill_for_memory(place, folder):
    prefix = in_a_delegated_group(PLACES[place])
    with contextlib.closing(Site(folder, prefix)) as site, contextlib.closing(Site(folder)) as user:
        site.env["HOME"] = str(folder)
        site.up("--isolate", "memory,cpus", "--memory", "1G")
        client = user.client()

        hog = client.wait(client.submit(["tail", "/dev/zero"], memory="64M"))

        assert hog.exit_code == 137
        assert "out of memory (peak 64 MiB, claim 64 MiB)" in user.out("show", hog.id)
        assert "memory,cpus" in user.out("nodes")


def test_an_agent_without_a_delegated_group_is_told_how_to_get_one(folder):
    with contextlib.closing(ScriptedServer(folder)) as server:
        flags = ["--data-dir", folder, "--credentials", server.credentials, "--isolate", "memory"]
        site = Site(folder, in_a_delegated_group(AS_NOBODY))
        done = site.gim("agent", *flags, stdin=subprocess.DEVNULL)

    assert done.returncode == 1 and not server.hellos
    assert "cannot isolate memory: Permission denied" in done.stderr
    assert "Delegate=yes" in done.stderr
