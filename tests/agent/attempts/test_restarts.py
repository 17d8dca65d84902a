"""Work outlives the agent, and nothing runs twice."""

import json
import os
import shutil
import signal
import socket
from pathlib import Path

import pytest

import instance_manager
from instance_manager.v1.workload_pb2 import Part, Readiness
from tests.agent.harness import is_alive, job, keep, stop
from tests.support.slow import slow
from tests.support.waiting import wait_until

HOLD = "echo $$; exec sleep 60"


def edit_record(agent, attempt_id, **fields):
    path = agent.data_dir / "unfinished" / f"{attempt_id}.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("ending", [slow(signal.SIGINT), signal.SIGKILL])
def test_running_job_is_adopted_after_a_restart(server, start_agent, ending):
    agent = start_agent(new_interpreter=ending == signal.SIGINT)
    server.assign(job("long", HOLD, gpus=server.uuids, port_variables=["PORT"]))
    pid, before = int(server.first_line("long")), server.running("long")
    launcher = agent.child("gim-launcher").pid
    os.kill(agent.process.pid, ending)
    agent.process.join()
    wait_until(lambda: not is_alive(launcher))
    server.restart(agent)
    assert server.reports[-1].applied_version == 0
    assert server.status("long") == before and is_alive(pid)
    assert server.inventories[0] == server.inventory
    assert server.run(stop("long")).exit.code == 143


def test_package_replaced_underneath_disturbs_nothing(server, start_agent, tmp_path):
    installed = tmp_path / "site" / "instance_manager"
    shutil.copytree(Path(instance_manager.__file__).parent, installed)
    start_agent(
        variables={"PYTHONPATH": str(installed.parent), "PYTHONSAFEPATH": "1"}, new_interpreter=True
    )
    server.assign(job("before", HOLD))
    server.running("before")
    for module in installed.rglob("*.py"):
        module.write_text("raise SystemExit('half upgraded')")
    server.assign(stop("before"), job("after", "exit 6"))
    assert (server.ended("before").exit.code, server.ended("after").exit.code) == (143, 6)


def test_exit_while_the_agent_is_down_is_reported(server, start_agent, tmp_path):
    agent = start_agent()
    script = f"until [ -e {tmp_path}/go ]; do sleep 0.01; done; echo done; exit 7"
    server.assign(job("quiet", script))
    server.running("quiet")

    def finish():
        (tmp_path / "go").touch()
        wait_until(lambda: not is_alive(agent.supervisor("quiet")))

    server.restart(agent, finish)
    status = server.run(keep("quiet"))
    assert (status.exit.code, status.log_tail) == (7, b"done\n")


def test_time_limit_holds_while_the_agent_is_down(server, start_agent):
    agent = start_agent()
    server.assign(job("slow", HOLD, time_limit_seconds=0.4))
    pid = int(server.first_line("slow"))
    server.restart(agent, lambda: wait_until(lambda: not is_alive(pid)))
    assert server.run(keep("slow")).exit.timed_out


def test_finished_attempt_never_starts_again(server, start_agent, tmp_path):
    agent = start_agent()
    once = job("once", f"echo ran >> {tmp_path}/launches; exit 5")
    first = server.run(once)
    server.assign()
    assert server.status("once") is None
    server.restart(agent)
    assert server.run(once) == first
    assert (tmp_path / "launches").read_text() == "ran\n"


def test_attempt_written_down_but_never_launched_still_runs(server, start_agent):
    agent = start_agent()
    launcher = wait_until(lambda: agent.child("gim-launcher")).pid
    os.kill(launcher, signal.SIGSTOP)
    server.assign(job("late", "echo ran"))
    wait_until((agent.data_dir / "unfinished" / "late.json").exists)

    def lose_the_exec_spec():
        os.kill(launcher, signal.SIGKILL)
        wait_until(lambda: not is_alive(launcher))

    server.restart(agent, lose_the_exec_spec)
    assert server.run(job("late", "echo ran")).log_tail == b"ran\n"


def test_older_set_stops_nothing_after_a_restart(server, start_agent):
    agent = start_agent()
    server.version = 10
    server.assign(job("kept", HOLD))
    server.running("kept")
    server.restart(agent)
    server.send(version=3)
    wait_until(lambda: any("ignored" in line for line in agent.error_lines))
    assert server.status("kept").ready


def test_adopted_service_is_ready_in_the_first_report(server, start_agent):
    agent = start_agent()
    server.assign(job("web", HOLD, port_variables=["PORT"], readiness=Readiness()))
    with socket.create_server(("127.0.0.1", server.running("web").ports[0])):
        server.when("web", lambda status: status.ready)
        server.restart(agent, server.reports.clear)
        assert server.reports[0].attempts[0].ready


def test_survivors_of_a_dead_supervisor_hold_the_claim(server, start_agent):
    agent = start_agent()
    daemon = "(setsid env -i sh -c \"trap '' TERM; echo \\$\\$; exec sleep 60 >&- 2>&-\" &)"
    server.assign(job("orphaned", f"{daemon}; sleep 60", grace_seconds=60))
    pid = int(server.first_line("orphaned"))
    os.kill(agent.supervisor("orphaned"), signal.SIGKILL)
    server.when("orphaned", lambda status: "supervisor died" in status.detail)
    server.beats(5)
    assert server.status("orphaned").state == Part.RUNNING
    server.restart(agent, lambda: edit_record(agent, "orphaned", grace_seconds=0))
    status = server.ended("orphaned")
    assert not is_alive(pid) and not status.exit.HasField("code")


def test_an_adopted_supervisor_that_dies_before_the_start_is_the_nodes_fault(server, start_agent):
    """As on a full disk, which refuses the start record."""
    agent = start_agent()
    server.assign(job("early", HOLD))
    server.running("early")
    supervisor = agent.supervisor("early")
    server.restart(agent, (agent.data_dir / "attempts/early/start.json").unlink)

    os.kill(supervisor, signal.SIGKILL)

    assert server.ended("early").exit.node_fault


@pytest.mark.parametrize("trouble", ["reboot", "reused PID"])
def test_process_that_only_has_an_attempts_pid_is_left_alone(server, start_agent, trouble):
    agent = start_agent()
    server.assign(job("gone", HOLD))
    pid = int(server.first_line("gone"))

    def disown():
        """Make the records describe an earlier process that had the same PID."""
        supervisor = agent.supervisor("gone")
        os.kill(supervisor, signal.SIGKILL)
        wait_until(lambda: not is_alive(supervisor))
        if trouble == "reboot":
            edit_record(agent, "gone", boot_id="an earlier boot")
        else:
            edit_record(agent, "gone", mark=12345)
            start = agent.data_dir / "attempts" / "gone" / "start.json"
            start.write_text(json.dumps(json.loads(start.read_text()) | {"command": [pid, 1]}))

    server.restart(agent, disown)
    status = server.run(keep("gone"))
    assert is_alive(pid)
    os.kill(pid, signal.SIGKILL)
    assert ("restarted" in status.exit.reason) == (trouble == "reboot")
    assert not status.exit.HasField("code")


def test_secrets_reach_neither_the_disk_nor_a_command_line(server, start_agent):
    agent = start_agent()
    server.assign(job("secret", HOLD, environment={"variables": {"KEY": "hunter2"}}))
    server.running("secret")
    files = [path for path in agent.data_dir.rglob("*") if path.is_file()]
    files.append(Path(f"/proc/{agent.supervisor('secret')}/cmdline"))
    assert not [path for path in files if b"hunter2" in path.read_bytes()]
