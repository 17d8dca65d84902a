"""Each attempt's cgroup, with real groups. Limits need controllers; see tests/isolation."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from instance_manager.agent.isolation import cgroup
from tests.agent.harness import is_alive, job, keep, stop
from tests.support.cgroups import group_of, needs_cgroups
from tests.support.waiting import wait_until

pytestmark = needs_cgroups

WAITS = "echo $$; exec sleep 60"
DEAF = f"trap '' TERM; {WAITS}"


@pytest.fixture
def agent(start_agent):
    return start_agent(isolate=["gpus"], probe_seconds=0.05)


@pytest.fixture
def put_in():
    """Start a process in a group. It has no mark, and descends from no supervisor."""
    children = []

    def start(group, script=WAITS):
        children.append(child := subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE))
        child.stdout.readline()
        group.mkdir(parents=True, exist_ok=True)
        cgroup.write(group, {"cgroup.procs": child.pid})
        return child

    yield start
    for child in children:
        child.kill()
        child.communicate()


def begin(server, name, script=WAITS, beside=(), **fields):
    server.assign(job(name, script, **fields), *map(keep, beside))
    server.running(name)
    return group_of(int(server.first_line(name)))


def test_a_group_holds_the_command_but_not_its_supervisor_and_goes_with_it(server, agent):
    group = begin(server, "a")

    assert server.inventory.isolation == ["gpus"]
    assert group.name == "attempt-a"
    assert group_of(agent.supervisor("a")) == group_of(agent.process.pid) == group.parent.parent
    server.assign()
    assert server.ended("a").exit.code == 128 + signal.SIGTERM
    assert not group.exists()
    assert server.run(job("b", ["no-such-program"])).exit.code == 127
    assert not (group.parent / "attempt-b").exists()

    os.kill(agent.process.pid, signal.SIGINT)
    agent.process.join()
    assert not group.parent.exists()


@pytest.mark.parametrize("fate", [None, signal.SIGKILL, signal.SIGSTOP])
def test_all_in_the_group_are_stopped_whatever_became_of_the_supervisor(
    server, agent, put_in, fate
):
    group = begin(server, "a", grace_seconds=0.3)
    polite, deaf = put_in(group / "inner"), put_in(group / "inner" / "frozen", DEAF)
    cgroup.write(group / "inner" / "frozen", {"cgroup.freeze": 1})
    if fate:
        os.kill(agent.supervisor("a"), fate)

    server.assign(stop("a"))
    server.ended("a")

    assert not group.exists()
    assert (polite.wait(5), deaf.wait(5)) == (-signal.SIGTERM, -signal.SIGKILL)


def test_a_group_is_killed_under_a_supervisor_that_cannot_be_woken(server, agent, put_in):
    group = begin(server, "a", DEAF)
    stranger, supervisor = put_in(group, DEAF), agent.supervisor("a")
    (ice := group.parent / "ice").mkdir()
    cgroup.write(ice, {"cgroup.procs": supervisor, "cgroup.freeze": 1})

    server.assign(stop("a", max_grace_seconds=0))

    assert stranger.wait(5) == -signal.SIGKILL
    cgroup.write(ice, {"cgroup.freeze": 0})
    assert server.ended("a").exit.code == 128 + signal.SIGKILL


def test_attempts_end_properly_after_isolation_is_turned_on_and_off(server, start_agent, put_in):
    agent = start_agent()
    outside = begin(server, "plain")
    agent.options["isolate"] = ["gpus"]
    server.restart(agent)
    group = begin(server, "fenced", beside=["plain"])
    leftover = put_in(group.parent / "attempt-lost" / "inner")
    agent.options["isolate"] = []

    server.restart(agent)

    assert leftover.wait(5) == -signal.SIGKILL
    assert not (group.parent / "attempt-lost").exists()
    assert outside == group_of(agent.process.pid) and cgroup.is_populated(group)
    assert not server.inventory.isolation
    stranger = put_in(group)
    os.kill(agent.supervisor("fenced"), signal.SIGKILL)
    server.assign(stop("plain"), stop("fenced"))
    assert server.ended("plain").exit.code == 128 + signal.SIGTERM
    server.ended("fenced")
    assert stranger.wait(5) == -signal.SIGTERM
    assert not group.parent.exists()


def test_an_agent_leaves_the_groups_of_another_alone(server, agent, start_agent):
    group = begin(server, "a")
    agent.kill()
    wait_until(lambda: not server._outbox)

    start_agent("other", isolate=["gpus"])
    others = begin(server, "a")
    server.assign()
    server.ended("a")

    assert others.parent != group.parent
    assert all(is_alive(process.pid) for process in cgroup.processes(group))
    assert cgroup.is_populated(group)


def test_a_node_that_cannot_make_a_group_closes_and_runs_nothing(server, agent, tmp_path):
    tree = begin(server, "a").parent
    cgroup.write(tree, {"cgroup.max.descendants": 1})

    server.assign(keep("a"), job("b", f"touch {tmp_path}/ran"))

    assert server.ended("b").exit.node_fault
    assert f"{tree}/attempt-b" in server.inventory_at_end["b"].trouble
    assert not (tmp_path / "ran").exists()
    cgroup.write(tree, {"cgroup.max.descendants": "max"})
    wait_until(lambda: not server.inventory.trouble)


def test_a_tree_that_was_removed_is_made_again(server, agent):
    Path((agent.data_dir / "cgroups").read_text()).rmdir()

    assert server.run(job("a", "true")).exit.node_fault
    wait_until(lambda: not server.inventory.trouble)
    assert "attempt-b" in str(begin(server, "b"))


def test_a_command_starts_in_a_group_that_has_been_killed_before(server, agent):
    """Some kernels kill a child that is born in such a group."""
    group = Path((agent.data_dir / "cgroups").read_text()) / "attempt-a"
    group.mkdir()
    cgroup.kill(group)

    assert begin(server, "a") == group


@pytest.mark.skipif(
    ":memory:" not in Path("/proc/self/cgroup").read_text(), reason="memory is not on cgroup v1"
)
def test_memory_is_refused_on_the_hybrid_layout(server, start_agent):
    agent = start_agent(isolate=["gpus", "memory"], wait=False)
    agent.process.join()

    (line,) = agent.error_lines
    assert line.startswith("cannot isolate memory: this machine binds controllers to cgroup v1")
    assert "systemd.unified_cgroup_hierarchy=1" in line
    assert not server.hellos
