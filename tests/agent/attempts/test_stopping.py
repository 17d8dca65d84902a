"""Cutting a grace period short, and telling an exit that was asked for from one that was not."""

import json
import os
import signal
import subprocess

import pytest

from instance_manager.common.units import GIB
from instance_manager.v1.workload_pb2 import Part
from tests.agent.harness import is_alive, job, stop
from tests.agent.stand_in import LOST
from tests.support.processes import until_exists
from tests.support.slow import slow
from tests.support.waiting import wait_until

CENTURY = 36_500 * 86_400
DEAF = "trap '' TERM; echo $$; sleep 60"
TIDY = "trap 'exit 0' TERM; echo $$; sleep 60 & wait"


def start_deaf(server, name, script=DEAF):
    server.assign(job(name, script, grace_seconds=CENTURY))
    return int(server.first_line(name))


def test_max_grace_of_zero_kills_at_once_and_overrides_linger(node):
    start_deaf(node, "forced")
    exit = node.run(stop("forced", max_grace_seconds=0, linger_seconds=100)).exit
    assert (exit.code, exit.unprompted) == (137, False)


def test_max_grace_can_arrive_and_fall_while_the_attempt_is_stopping(node):
    pid = start_deaf(node, "falling")
    for cap in ({}, {"max_grace_seconds": 100}):
        node.assign(stop("falling", **cap))
        node.beats(3)
        assert is_alive(pid)
    assert node.run(stop("falling", max_grace_seconds=0.01)).exit.code == 137


def test_max_grace_leaves_time_to_exit_and_never_lengthens_the_grace(node):
    node.assign(job("tidy", TIDY), job("brief", DEAF, grace_seconds=0.05))
    node.first_line("tidy"), node.first_line("brief")
    node.assign(stop("tidy", max_grace_seconds=100), stop("brief", max_grace_seconds=100))
    assert (node.ended("tidy").exit.code, node.ended("brief").exit.code) == (0, 137)


def test_max_grace_reaches_an_orphan_that_dropped_its_mark(node):
    orphan = "(setsid bash -c \"ulimit -x 1; trap '' TERM; echo \\$\\$; exec sleep 60\" &)"
    pid = start_deaf(node, "orphan", f"{orphan}; sleep 60")
    node.run(stop("orphan", max_grace_seconds=0))
    assert not is_alive(pid)


def test_max_grace_applies_to_the_survivors_of_a_dead_supervisor(node):
    pid = start_deaf(node, "survivor")
    os.kill(node.agent.supervisor("survivor"), signal.SIGKILL)
    node.when("survivor", lambda status: "supervisor died" in status.detail)
    node.run(stop("survivor", max_grace_seconds=0))
    assert not is_alive(pid)


def test_max_grace_ends_an_attempt_whose_supervisor_is_frozen(node):
    pid = start_deaf(node, "frozen")
    supervisor = node.agent.supervisor("frozen")
    os.kill(supervisor, signal.SIGSTOP)
    node.run(stop("frozen", max_grace_seconds=0))
    wait_until(lambda: not is_alive(pid) and not is_alive(supervisor))


def test_max_grace_survives_a_restart_with_no_word_from_the_server(server, start_agent):
    agent = start_agent()
    start_deaf(server, "deaf")
    server.assign(stop("deaf", max_grace_seconds=0.5))
    wait_until(lambda: json.loads((agent.data_dir / "unfinished/deaf.json").read_text())["kill_at"])
    server.restart(agent)
    assert server.ended("deaf").exit.code == 137


@pytest.mark.parametrize("driver_fails", [False, slow(True)])
def test_overdue_lease_ends_and_its_gpu_stays_out_of_use(server, start_agent, driver, driver_fails):
    start_agent(fake_gpus="", variables=driver.variables, probe_seconds=0.02)
    server.assign(job("lease", None, gpus=driver.uuids[:1]))
    server.running("lease")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as holder:
        driver.set(0, processes={holder.pid: GIB})
        server.assign(stop("lease", max_grace_seconds=100))
        assert server.when("lease", lambda status: status.detail).state == Part.RUNNING
        if driver_fails:
            driver.set_driver(all=LOST)
        server.run(stop("lease", max_grace_seconds=0))
        inventory = server.inventory_at_end["lease"]
        assert inventory.probe_error if driver_fails else inventory.gpus[0].foreign_pids
        assert holder.poll() is None


def test_exit_is_unprompted_only_if_nothing_had_asked_for_it(node):
    assert node.run(job("finished", "true")).exit.unprompted
    assert not node.run(job("timed", TIDY, time_limit_seconds=0.1)).exit.unprompted
    node.assign(job("asked", TIDY))
    node.first_line("asked")
    exit = node.run(stop("asked")).exit
    assert (exit.code, exit.unprompted) == (0, False)


def test_exit_is_unprompted_if_the_stop_finds_only_leftovers(node):
    node.assign(job("leftovers", "trap '' TERM; sleep 60 & echo $$", grace_seconds=CENTURY))
    pid = int(node.first_line("leftovers"))
    wait_until(lambda: not is_alive(pid))
    exit = node.run(stop("leftovers", max_grace_seconds=0)).exit
    assert (exit.code, exit.unprompted) == (0, True)


def test_exit_is_unprompted_if_it_came_before_the_supervisor_read_the_stop(node, tmp_path):
    node.assign(job("raced", until_exists(tmp_path / "go")))
    pid, supervisor = int(node.first_line("raced")), node.agent.supervisor("raced")
    os.kill(supervisor, signal.SIGSTOP)
    node.assign(stop("raced"))
    (tmp_path / "go").touch()
    wait_until(lambda: not is_alive(pid))
    os.kill(supervisor, signal.SIGCONT)
    assert node.ended("raced").exit.unprompted
