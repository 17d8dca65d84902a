"""A node that cannot start work closes itself, and no job is blamed."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from instance_manager.common.units import GIB, MIB
from instance_manager.v1.workload_pb2 import Environment
from tests.agent import agent_main
from tests.agent.harness import is_alive, job, keep, stop
from tests.agent.small_disk import small_disk
from tests.support.processes import until_exists
from tests.support.slow import slow
from tests.support.waiting import wait_until

# An agent that checks its disk often, and one that finds trouble only by starting an attempt.
WATCHFUL, UNWARY = {"probe_seconds": 0.02}, {"probe_seconds": 0.2}
PRINT_30_MIB = f"head -c {30 * MIB} /dev/zero"


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "agent") as disk:
        yield disk


def assert_refused(server, attempt_id, words, **fields):
    status = server.run(job(attempt_id, "echo ran", **fields))
    assert status.exit.node_fault and words in status.exit.reason and not status.log_tail
    assert server.inventory_at_end[attempt_id].trouble


def assert_recovers(server):
    wait_until(lambda: not server.inventory.trouble)
    status = server.run(job("afterwards", "echo ran"))
    assert (status.exit.code, status.log_tail) == (0, b"ran\n")


@pytest.mark.parametrize(
    ("fault", "words"),
    [("full", "No space"), ("out_of_inodes", "No space"), ("read_only", "Read-only")],
)
def test_bad_disk_closes_the_node_until_it_is_well(server, disk, start_agent, fault, words):
    start_agent(**UNWARY)
    with getattr(disk, fault)():
        assert_refused(server, "refused", words)
        assert words in server.inventory.trouble
    assert_recovers(server)


def test_idle_node_notices_that_its_data_folder_is_gone(server, start_agent):
    agent = start_agent(**WATCHFUL)
    away = agent.data_dir.rename(agent.data_dir.with_name("away"))
    agent.data_dir.touch()
    wait_until(lambda: "cannot write its data folder" in server.inventory.trouble)
    assert_refused(server, "refused", "Not a directory")
    agent.data_dir.unlink()
    away.rename(agent.data_dir)
    assert_recovers(server)


def test_node_stays_closed_while_there_is_only_a_little_room(server, disk, start_agent):
    start_agent(**WATCHFUL)
    with disk.full():
        wait_until(lambda: server.inventory.trouble)
        os.truncate(disk.path / "filler", (disk.path / "filler").stat().st_size - MIB // 8)
        server.beats(15)
        assert [bool(each.trouble) for each in server.inventories] == [False, True]
    assert_recovers(server)


@pytest.mark.parametrize("fault", ["full", slow("read_only")])
def test_exit_on_a_bad_disk_is_reported_once_even_across_a_restart(
    server, disk, start_agent, tmp_path, fault
):
    agent = start_agent(**WATCHFUL)
    script = f"echo ran >> {tmp_path}/runs; until [ -e {tmp_path}/go ]; do sleep 0.01; done; exit 7"
    server.assign(job("once", script), job("cancelled", "exec sleep 60"))
    server.running("once"), server.running("cancelled")
    agent.kill()
    (disk.path / "agent.lock").write_text("")  # Or its block would be there for the next agent.
    with getattr(disk, fault)():
        server.restart(agent)
        assert server.hellos[-1].inventory.trouble
        (tmp_path / "go").touch()
        server.assign(keep("once"), stop("cancelled"))
        first = server.ended("once").exit
        assert (first.code, first.node_fault, server.ended("cancelled").exit.code) == (
            7,
            False,
            143,
        )
        server.restart(agent)
        assert server.run(job("once", script)).exit == first
    assert_recovers(server)
    wait_until(lambda: not is_alive(agent.supervisor("once")))
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_exit_record_that_cannot_be_saved_still_ends_the_attempt(server, start_agent):
    agent = start_agent()
    in_the_way = agent.data_dir / "attempts/blocked/outcome.json"
    assert server.run(job("blocked", f"mkdir {in_the_way}; exit 7")).exit.code == 7


def test_new_agent_on_a_full_disk_waits_for_room_to_save_its_key(server, disk, start_agent):
    with disk.full():
        agent = start_agent(wait=False, **WATCHFUL)
        wait_until(lambda: any("waiting for room" in line for line in agent.error_lines))
        assert not server.hellos
    server.connected()
    assert_recovers(server)


def test_output_larger_than_the_disk_costs_only_output(server, disk, start_agent):
    start_agent(**WATCHFUL)
    status = server.run(job("chatty", f"{PRINT_30_MIB}; exit 3"))
    assert status.exit.code == 3 and b"output is being dropped" in status.log_tail
    server.assign(job("endless", f"{PRINT_30_MIB}; touch {disk.path}/printed; exec sleep 60"))
    wait_until((disk.path / "printed").exists)
    assert server.run(stop("endless")).exit.code == 143
    assert server.run(job("next", f"head -c {MIB} /dev/zero; echo kept")).log_tail[-5:] == b"kept\n"
    assert not any(inventory.trouble for inventory in server.inventories)


def test_cap_on_ended_attempts_output_holds_at_each_end(server, start_agent):
    agent = start_agent()

    def run_and_list(name):
        # The files are sparse, so they take no room.
        server.run(job(name, f"truncate -s {GIB} {agent.data_dir}/attempts/{name}/output.0"))
        return sorted(path.parent.name for path in agent.data_dir.glob("attempts/*/output.*"))

    assert [run_and_list(name) for name in "abc"] == [["a"], ["a", "b"], ["b", "c"]]
    server.restart(agent)
    run_and_list("d")
    wait_until(lambda: not (agent.data_dir / "attempts/b/output.0").exists())
    assert run_and_list("e") == ["d", "e"]


def test_full_temporary_directory_is_the_nodes_fault(server, start_agent, tmp_path):
    with small_disk(tmp_path / "tmp") as disk:
        start_agent(variables={"TMPDIR": str(tmp_path / "tmp")}, **UNWARY)
        server.run(job("first", "true"))
        with disk.out_of_inodes():
            assert_refused(server, "refused", "temporary directory is full")
        wait_until(lambda: not server.inventory.trouble)


@pytest.mark.parametrize("ports", [[], ["PORT"]])
def test_agent_out_of_descriptors_loses_no_exit(server, start_agent, tmp_path, ports):
    agent = start_agent(**UNWARY)
    server.assign(job("running", until_exists(tmp_path / "go")))
    server.running("running")
    limits = resource.prlimit(agent.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(agent.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    (tmp_path / "go").touch()
    server.assign(keep("running"), job("refused", "true", port_variables=ports))
    wait_until(lambda: "open files" in server.inventory.trouble)
    resource.prlimit(agent.process.pid, resource.RLIMIT_NOFILE, limits)
    assert server.ended("running").exit.code == 0
    refused = server.ended("refused").exit
    assert refused.node_fault or refused.code == 0
    assert_recovers(server)


def test_supervisor_that_cannot_set_itself_up_says_why(server, start_agent):
    agent = start_agent(**UNWARY)
    server.run(job("first", "true"))
    launcher = psutil.Process(agent.child("gim-launcher").pid)
    limits = launcher.rlimit(resource.RLIMIT_NOFILE)
    launcher.rlimit(resource.RLIMIT_NOFILE, (10, limits[1]))
    assert_refused(server, "refused", "Too many open files")
    launcher.rlimit(resource.RLIMIT_NOFILE, limits)
    assert_recovers(server)


def test_agent_out_of_pids_refuses_work_and_lives(server, tmp_path):
    if os.geteuid() or not shutil.which("setpriv"):
        pytest.skip("limiting processes needs root, to run the agent under a spare account")
    # Root is exempt from the limit. The capability lets the account read this checkout.
    account = ["setpriv", "--reuid=54321", "--regid=54321", "--clear-groups"]
    account += ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    if subprocess.run([*account, "true"]).returncode:
        pytest.skip("switching accounts is not permitted here")

    def limit(pid, processes):
        subprocess.run([*account, "prlimit", f"--pid={pid}", f"--nproc={processes}:"], check=True)

    options = json.dumps({"fake_gpus": "none", **UNWARY})
    program = [sys.executable, "-BP", agent_main.__file__, tmp_path / "agent", server.credentials]
    with psutil.Popen([*account, *program, options]) as agent:
        try:
            server.connected()
            (launcher,) = agent.children()
            limit(agent.pid, 1), limit(launcher.pid, 1)
            assert_refused(server, "no-supervisor", "temporarily unavailable")
            launcher.kill()
            wait_until(lambda: not is_alive(launcher.pid))
            assert_refused(server, "no-launcher", "temporarily unavailable")
            limit(agent.pid, 1000)
            assert_recovers(server)
        finally:
            agent.kill()


def test_launcher_that_cannot_start_closes_the_node(server, start_agent, tmp_path):
    agent = start_agent(variables={"PYTHONPATH": str(tmp_path)}, new_interpreter=True, **UNWARY)
    launcher = wait_until(lambda: agent.child("gim-launcher")).pid
    (spoiler := tmp_path / "sitecustomize.py").write_text("import os; os._exit(1)")
    os.kill(launcher, signal.SIGKILL)
    wait_until(lambda: not is_alive(launcher))
    assert_refused(server, "refused", "cannot start it")
    spoiler.unlink()
    assert_recovers(server)


def test_a_jobs_own_errors_close_nothing(node):
    bad_folder = Environment(working_dir="/no/such", working_dir_required=True)
    jobs = [
        job("no-program", ["no-such-program"]),
        job("no-folder", "true", environment=bad_folder),
        job("too-long", ["true", "x" * MIB]),
        job("no-room", "echo > /dev/full"),
        job("parricide", "kill -KILL $PPID"),
    ]
    node.assign(*jobs)
    assert not any(node.ended(each.attempt_id).exit.node_fault for each in jobs)
    assert not any(inventory.trouble for inventory in node.inventories)
