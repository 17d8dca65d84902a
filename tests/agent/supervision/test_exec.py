"""Commands that are started in a running attempt."""

import os
import pwd
import random
import signal

import pytest

from instance_manager.agent.supervision.tasks import MAX_TASKS
from instance_manager.v1.stream_service_pb2 import Data, Offsets
from instance_manager.v1.workload_pb2 import Environment, Part, TerminalSize
from tests.agent.harness import is_alive, job, keep, stop
from tests.agent.task_client import TERMINAL, attach, execute
from tests.support.cgroups import group_of, needs_cgroups
from tests.support.waiting import wait_until

FACTS = 'echo $(id -u) $(umask) "$(pwd)" $SECRET $CUDA_VISIBLE_DEVICES; grep locks /proc/$$/limits'


def begin(server, name, script="exec sleep 60", **fields):
    server.assign(job(name, script, **fields))
    server.running(name)


def pid_of(client):
    return int(client.sees(b"\n").output.split()[0])


@pytest.mark.parametrize("folder", ["", "/usr", "/no/such/folder"])
def test_it_runs_as_the_attempt_does_and_its_code_is_its_own(node, folder):
    name = f"like{len(folder)}-{'x' * 110}"  # Too long for a socket's address.
    uid = pwd.getpwnam("nobody").pw_uid if os.geteuid() == 0 else os.geteuid()
    environment = Environment(
        variables={"SECRET": "hush"}, working_dir=folder, umask=0o27, umask_uid=uid
    )
    fields = {"owner": "nobody", "environment": environment, "gpus": node.uuids[1:]}
    begin(node, name, f'echo "$({FACTS})"; cd /; exec sleep 60', **fields)

    done = execute(node, name, f"{FACTS}; echo oops > /dev/stderr; exit 3").finished()

    assert done.output.startswith(f"{uid} 0027 ".encode())
    wait_until(lambda: b"".join(each.data for each in node.log(name)).endswith(done.output))
    assert (done.error, done.exit.code) == (b"oops\n", 3)
    assert node.status(name).state == Part.RUNNING


def test_a_missing_program_is_127_with_a_reason(node):
    begin(node, "missing")
    done = execute(node, "missing", ["no-such-program"]).finished()
    assert done.exit.code == 127
    assert "'no-such-program' was not found" in done.exit.reason


def test_more_than_every_buffer_passes_through_unchanged(node):
    begin(node, "bulk")
    data = random.randbytes(7 * 2**20)
    client = execute(node, "bulk", ["cat"], stdin=True)
    client.type(data)
    client.send(end=True)
    assert client.finished().output == data
    assert (client.exit.code, client.taken) == (0, len(data))


def test_a_task_starts_once_and_a_new_client_takes_over_where_it_says(node):
    begin(node, "again")
    first = execute(node, "again", "echo start; cat", stdin=True, acknowledges=False)
    first.type(b"one\n")
    first.sees(b"start\none\n")

    second = execute(node, "again", "echo twice", task_id=first.task_id, resume=Offsets(output=6))
    wait_until(lambda: second.taken == 4)  # Or a client whose window is full would wait for ever.
    second.sees(b"one\n").send(data=Data(data=b"e\ntwo\n", offset=2))
    second.send(end=True)

    assert (second.opened.input_offset, second.finished().output) == (4, b"one\ntwo\n")
    assert "another client" in first.finished().refusal.message


def test_a_terminal_is_the_accounts_and_passes_on_sizes_keys_and_signals(node):
    begin(node, "terminal", owner="nobody")
    script = (
        "trap 'stty size' WINCH; trap 'echo interrupted' INT; trap 'exit 5' USR1; "
        "[ -O $(tty) ] && echo $TERM $(stty size) > /dev/tty; while :; do read x; done"
    )
    client = execute(node, "terminal", script, **TERMINAL).sees(b"xterm 30 100\r\n")
    client.send(resize=TerminalSize(rows=40, columns=120))
    client.sees(b"40 120").type(b"\x03")
    client.sees(b"interrupted").send(signal=signal.SIGUSR1)
    assert client.finished().exit.code == 5


def test_the_end_of_input_reaches_a_program_on_a_terminal(node):
    begin(node, "ctrl-d")
    client = execute(node, "ctrl-d", ["wc", "-c"], **TERMINAL)
    client.type(b"a\nbc")
    client.send(end=True)
    assert client.finished().output.endswith(b"4\r\n")


def test_a_task_whose_client_stays_away_is_hung_up_and_then_killed(node):
    begin(node, "left")
    script = "(trap '' HUP; exec sh -c 'echo $$ $PPID; exec sleep 60') & wait"
    client = execute(node, "left", script, detach_seconds=0.01)
    deaf, shell = map(int, client.sees(b"\n").output.split())
    client.leave()
    wait_until(lambda: not is_alive(shell))
    wait_until(lambda: not is_alive(deaf))

    late = execute(node, "left", [], task_id=client.task_id).finished()
    assert (late.exit.code, node.status("left").state) == (129, Part.RUNNING)
    assert "nobody was attached" in late.exit.reason


def test_tasks_end_with_the_attempt_however_deaf_or_slow_their_clients(node, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    begin(node, "ends", f"read x < {gate}; exit 4", grace_seconds=600)
    shell = execute(node, "ends", "trap '' TERM; echo $$; exec sleep 60")
    flood = execute(node, "ends", ["yes"], acknowledges=False)
    pid = pid_of(shell)
    wait_until(lambda: len(flood.output) >= 2**20)

    gate.write_text("\n")

    assert node.ended("ends").exit.code == 4
    assert not is_alive(pid)
    assert (shell.finished().exit.code, shell.exit.reason) == (129, "its attempt ended")
    assert len(flood.finished().output) < 1.5 * 2**20


def test_what_cannot_have_a_task_says_why(node):
    begin(
        node, "stopping", "trap 'echo told' TERM; echo; while :; do sleep 1; done", grace_seconds=60
    )
    node.first_line("stopping")
    assert "-i or -t" in attach(node, "stopping").finished().refusal.message
    node.assign(stop("stopping"), job("lease", None, gpus=node.uuids[:1]))
    node.running("lease")

    assert "is stopping" in execute(node, "stopping", "true").finished().refusal.message
    assert "a lease" in execute(node, "lease", "true").finished().refusal.message
    node.assign(stop("stopping", max_grace_seconds=0))


def test_an_attempt_has_a_bounded_number_of_tasks(node):
    begin(node, "many")
    for _ in range(MAX_TASKS):
        client = execute(node, "many", ["sleep", "60"])
        wait_until(lambda client=client: client.opened is not None)
        client.leave()
    assert "already runs" in execute(node, "many", "true").finished().refusal.message


@needs_cgroups
def test_a_task_is_in_the_attempts_group_and_outlives_the_agent(server, start_agent):
    agent = start_agent(isolate=["gpus"])
    begin(server, "grouped", "echo $$; exec sleep 60")
    client = execute(server, "grouped", "echo $$; read x; echo $x", stdin=True)
    assert group_of(pid_of(client)) == group_of(int(server.first_line("grouped")))
    assert group_of(pid_of(client)) != group_of(agent.supervisor("grouped"))

    server.restart(agent)
    server.assign(keep("grouped"))
    back = execute(
        server, "grouped", [], task_id=client.task_id, resume=Offsets(output=client.offset)
    )
    back.type(b"still here\n")
    assert back.finished().output == b"still here\n"
