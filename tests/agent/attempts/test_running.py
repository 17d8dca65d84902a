"""What an attempt starts with, and how it ends."""

import os
import pwd
import signal
import socket
import sys
from pathlib import Path

import pytest

from instance_manager.common.units import GIB
from instance_manager.common.workloads.variables import users_variables
from instance_manager.v1.agent_pb2 import Assignment
from instance_manager.v1.workload_pb2 import Environment, Part, Readiness
from tests.agent.harness import is_alive, job, keep, stop
from tests.support.waiting import wait_until

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="switching accounts needs root")
DEAF = "trap '' TERM; echo $$; sleep 60"


def variables_of(node, attempt_id, **fields):
    output = node.run(job(attempt_id, ["env", "-0"], **fields)).log_tail
    return dict(entry.split(b"=", 1) for entry in output.split(b"\0") if entry)


def test_exit_code_and_both_streams_are_reported(node):
    status = node.run(job("streams", "echo out; echo err >&2; exit 3"))
    assert (status.exit.code, status.log_tail) == (3, b"out\nerr\n")
    assert 0 < status.started_at <= status.exit.at


def test_death_by_signal_reads_as_a_shell_gives_it(node):
    assert node.run(job("signalled", "kill -KILL $$")).exit.code == 137


def test_missing_program_ends_with_127_and_is_named(node):
    status = node.run(job("missing", ["no-such-program", "x"]))
    assert (status.exit.code, status.log_tail) == (127, b"")
    assert "'no-such-program' was not found" in status.exit.reason
    statuses = [s for report in node.reports for s in report.attempts if s.attempt_id == "missing"]
    assert Part.RUNNING not in {status.state for status in statuses}


@pytest.mark.parametrize(("name", "command"), [("folder", ["/"]), ("nul", ["echo", "a\0b"])])
def test_program_that_cannot_start_ends_with_126(node, name, command):
    status = node.run(job(name, command))
    assert status.exit.code == 126
    assert status.exit.reason.startswith("cannot start")


def test_id_that_is_a_path_is_refused(node):
    assert node.run(job("../escape", "true")).exit.code == 126
    assert not (node.agent.data_dir / "escape").exists()


def test_assigned_gpus_override_the_submitters(node):
    environment = Environment(
        variables={"CUDA_VISIBLE_DEVICES": "0,1"}, inherited=[b"CUDA_VISIBLE_DEVICES=7"]
    )
    one = variables_of(node, "one-gpu", gpus=node.uuids[1:], environment=environment)
    none = variables_of(node, "no-gpu", environment=environment)
    assert one[b"CUDA_VISIBLE_DEVICES"] == node.uuids[1].encode()
    assert none[b"CUDA_VISIBLE_DEVICES"] == b""


def test_variables_override_inherited_ones_and_any_bytes_survive(node):
    environment = Environment(variables={"A": "é"}, inherited=[b"A=old", b"B=\xff=\n"])
    variables = variables_of(node, "layers", environment=environment)
    assert (variables[b"A"], variables[b"B"]) == ("é".encode(), b"\xff=\n")


def test_work_gets_nothing_else_of_the_agents_environment(node):
    expected = "CUDA_VISIBLE_DEVICES GIM_OWN_VARIABLES HOME LANG LOGNAME PATH PWD"
    expected += " PYTHONUNBUFFERED USER"
    assert sorted(variables_of(node, "bare")) == expected.encode().split()


def test_paths_of_the_submitters_machine_give_way_to_the_nodes_own(node, tmp_path):
    lacking = ("HOME", "TMPDIR", "SHELL", "XDG_RUNTIME_DIR", "TEMP")
    inherited = [f"{name}=/Users/me" for name in lacking]
    inherited += ["XDG_CACHE_HOME=/Users/me/.cache", "XDG_DATA_HOME=/new", f"TMP={tmp_path}"]
    environment = Environment(inherited=map(os.fsencode, inherited), variables={"TEMP": "/chosen"})

    found = variables_of(node, "laptop", environment=environment)

    account = pwd.getpwuid(os.geteuid())
    found = {name.decode(): value.decode() for name, value in found.items()}
    assert (found["HOME"], found["SHELL"]) == (account.pw_dir, account.pw_shell)
    assert Path(found["TMPDIR"]).is_dir()
    assert not found.keys() & {"XDG_RUNTIME_DIR", "XDG_CACHE_HOME"}
    users = {"TMP": str(tmp_path), "TEMP": "/chosen", "XDG_DATA_HOME": "/new"}
    assert users_variables(found) == users | {"PWD": found["PWD"]}


def test_the_umask_applies_only_under_the_submitters_own_uid(node):
    def umask_with(name, **fields):
        return node.run(job(name, "umask", environment=Environment(**fields))).log_tail

    assert umask_with("own-uid", umask=0o057, umask_uid=os.geteuid()) == b"0057\n"
    assert umask_with("no-mask", umask=0, umask_uid=os.geteuid()) == b"0000\n"
    agents = umask_with("not-sent")
    assert umask_with("other-uid", umask=0o057, umask_uid=os.geteuid() + 1) == agents != b"0000\n"


def test_work_inherits_only_standard_streams_and_reads_no_input(node):
    status = node.run(job("descriptors", "cat; readlink /proc/$$/fd/0; ls /proc/$$/fd"))
    assert status.log_tail.split() == [b"/dev/null", b"0", b"1", b"2"]


def test_no_signal_starts_out_ignored(node):
    status = node.run(job("signals", ["grep", "-E", "Sig(Ign|Blk)", "/proc/self/status"]))
    # The C library keeps signals 32 and 33 to itself.
    assert [int(mask, 16) % 2**31 for mask in status.log_tail.split()[1::2]] == [0, 0]


def test_each_port_variable_gets_its_own_reported_port(node):
    status = node.run(job("ports", "echo $PORT $MEET", port_variables=["PORT", "MEET"]))
    assert list(map(int, status.log_tail.split())) == status.ports
    assert len(set(status.ports)) == 2


def test_work_starts_in_the_submitters_folder(node, tmp_path):
    status = node.run(job("here", "pwd", environment=Environment(working_dir=str(tmp_path))))
    assert status.log_tail.decode() == f"{tmp_path}\n"


def test_missing_folder_gives_a_scratch_folder_and_a_line_in_the_log(node):
    status = node.run(job("elsewhere", "pwd", environment=Environment(working_dir="/no/such")))
    note, scratch = status.log_tail.decode().splitlines()
    assert "/no/such" in note and note.endswith(scratch)
    assert status.exit.code == 0 and not Path(scratch).exists()


@needs_root
def test_root_agent_drops_privileges_before_entering_the_folder(node, tmp_path):
    tmp_path.chmod(0o700)
    script = "id -u > /dev/stdout; id -G; echo $USER"
    environment = Environment(working_dir=str(tmp_path))
    fields = {"owner": "nobody", "owner_is_admin": False, "environment": environment}
    note, *lines = node.run(job("nobody", script, **fields)).log_tail.decode().splitlines()
    nobody = pwd.getpwnam("nobody")
    assert "Permission denied" in note
    assert lines == [str(nobody.pw_uid), str(nobody.pw_gid), "nobody"]


@needs_root
def test_missing_program_is_127_even_if_part_of_path_is_closed(node, tmp_path):
    tmp_path.chmod(0o700)
    environment = Environment(variables={"PATH": f"{tmp_path}:/bin"})
    status = node.run(job("closed", ["no-such-program"], owner="nobody", environment=environment))
    assert status.exit.code == 127


@pytest.mark.parametrize("owner", ["root", "no-such-account"])
def test_non_admin_never_runs_as_the_agent(node, owner):
    status = node.run(job(f"as-{owner}", "echo ran", owner=owner, owner_is_admin=False))
    assert (status.exit.code, status.log_tail) == (126, b"")
    assert "admin" in status.exit.reason


def test_stop_lets_the_command_exit_by_itself(node):
    node.assign(job("tidy", "trap 'echo bye; exit 0' TERM; echo up; sleep 60 & wait"))
    node.first_line("tidy")
    status = node.run(stop("tidy"))
    assert (status.exit.code, status.log_tail) == (0, b"up\nbye\n")


def test_stop_kills_after_the_grace_period(node):
    node.assign(job("deaf", DEAF, grace_seconds=0.1))
    node.first_line("deaf")
    assert node.run(stop("deaf")).exit.code == 137


def test_attempt_left_out_of_the_set_is_stopped(node):
    node.assign(job("dropped", "echo $$; exec sleep 60"))
    pid = int(node.first_line("dropped"))
    node.assign()
    assert node.ended("dropped").exit.code == 143
    assert not is_alive(pid)


def test_daemonised_child_is_gone_before_the_end_is_reported(node, tmp_path):
    pid_file = tmp_path / "pid"
    daemon = f"(setsid env -i sh -c \"trap '' TERM; echo \\$\\$ > {pid_file}; sleep 60\" &)"
    script = f"{daemon}; until [ -s {pid_file} ]; do sleep 0.01; done; exit 4"
    assert node.run(job("daemon", script, grace_seconds=0.1)).exit.code == 4
    assert not is_alive(int(pid_file.read_text()))


def test_time_limit_stops_the_command(node):
    status = node.run(job("slow", "sleep 60", time_limit_seconds=0.2))
    assert (status.exit.code, status.exit.timed_out) == (143, True)
    assert status.exit.at - status.started_at >= 0.2


def test_terminated_supervisor_never_reports_success(node):
    node.assign(job("shutdown", "trap 'exit 0' TERM; echo up; sleep 60 & wait"))
    node.first_line("shutdown")
    os.kill(node.agent.supervisor("shutdown"), signal.SIGTERM)
    assert node.ended("shutdown").exit.code == 143


def test_held_gpu_is_not_given_out_until_its_processes_are_gone(node):
    gpu = node.uuids[:1]
    node.assign(job("holder", DEAF, gpus=gpu, grace_seconds=60))
    pid = int(node.first_line("holder"))
    node.assign(job("next", "true", gpus=gpu))
    node.beats(2)
    assert node.status("next").state == Part.ASSIGNED
    assert "holder" in node.status("next").detail
    os.killpg(pid, signal.SIGKILL)
    assert node.ended("next").exit.code == 0


def test_shares_run_together_only_while_they_fit(node):
    names = ["share-1", "share-2", "share-3"]
    node.assign(*(job(name, "sleep 60", gpus=node.uuids[1:], memory=40 * GIB) for name in names))
    node.running("share-1")
    node.running("share-2")
    assert node.status("share-3").detail.startswith("waiting for attempt")


def test_gpu_that_the_node_lacks_is_the_nodes_fault(node):
    status = node.run(job("stranger", "echo ran", gpus=["GPU-unknown"]))
    assert (status.exit.code, status.log_tail) == (126, b"")
    assert "GPU-unknown" in status.exit.reason and status.exit.node_fault


def test_waiting_part_starts_only_when_told(node):
    node.assign(Assignment(attempt_id="follower", action=Assignment.WAIT))
    assert node.status("follower").state == Part.ASSIGNED
    assert node.run(job("follower", "echo ran")).log_tail == b"ran\n"


@pytest.mark.parametrize("action", [keep, stop])
def test_unknown_attempt_has_ended_and_stays_ended(node, action):
    name = f"unknown-{action.__name__}"
    assert not node.run(action(name)).exit.HasField("code")
    node.assign()
    assert node.run(job(name, "echo ran")).log_tail == b""


def test_older_set_is_ignored(node):
    node.assign(job("current", "sleep 60"))
    node.send(job("stale", "true"), version=node.version - 1)
    assert node.log("stale")[0].missing
    assert node.running("current").ready


def test_lease_on_fake_gpus_runs_at_once_and_ends_when_stopped(node):
    node.assign(job("lease", None, gpus=node.uuids))
    assert node.running("lease").ready
    assert node.run(stop("lease")).exit.code == 0


def test_killed_launcher_is_replaced(node):
    launcher = node.agent.child("gim-launcher").pid
    os.kill(launcher, signal.SIGKILL)
    wait_until(lambda: not is_alive(launcher))
    assert node.run(job("relaunched", "true")).exit.code == 0


def test_service_is_ready_only_while_its_http_check_passes(node, tmp_path):
    serve = f"exec {sys.executable} -m http.server -b 127.0.0.1 -d {tmp_path} $PORT"
    readiness = Readiness(http_path="/is ready")
    node.assign(job("web", serve, port_variables=["PORT"], readiness=readiness))
    assert not node.when("web", lambda status: "404" in status.detail).ready
    (tmp_path / "is ready").touch()
    assert node.when("web", lambda status: status.ready).detail == ""
    (tmp_path / "is ready").unlink()
    assert "404" in node.when("web", lambda status: not status.ready).detail


def test_tcp_check_needs_only_a_listener(node):
    node.assign(job("tcp", "sleep 60", port_variables=["PORT"], readiness=Readiness()))
    status = node.when("tcp", lambda status: "refused" in status.detail)
    assert not status.ready
    with socket.create_server(("127.0.0.1", status.ports[0])):
        assert node.when("tcp", lambda status: status.ready).state == Part.RUNNING


def test_an_attempt_that_is_to_linger_is_stopped_only_afterwards(node):
    node.assign(job("a", "exec sleep 100"))
    node.running("a")

    node.assign(Assignment(attempt_id="a", action=Assignment.STOP, linger_seconds=100))
    assert node.status("a").ready
    node.assign(Assignment(attempt_id="a", action=Assignment.STOP, linger_seconds=0.01))

    assert node.ended("a").exit.code == 143
