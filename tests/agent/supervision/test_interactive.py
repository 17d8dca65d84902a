"""An attempt whose own command has input or a terminal."""

import random

import pytest

from instance_manager.v1.workload_pb2 import Environment, Interactive
from tests.agent.harness import job, keep, stop
from tests.agent.task_client import TERMINAL, attach
from tests.support.waiting import wait_until

BASH = ["bash", "--norc", "--noprofile"]
PROMPT = Environment(variables={"PS1": "ready> ", "HISTFILE": "/dev/null"})


def begin(server, name, command, interactive=TERMINAL, **fields):
    server.assign(job(name, command, interactive=Interactive(**interactive), **fields))
    server.running(name)


@pytest.mark.programs("bash")
def test_a_shell_has_job_control_survives_the_agent_and_stops_at_once(server, start_agent):
    agent = start_agent()
    begin(server, "shell", BASH, environment=PROMPT, grace_seconds=600)
    first = attach(server, "shell").sees(b"ready> ")
    first.type(b"sh -c 'echo in$((1+1)); exec sleep 60'\n")
    first.sees(b"in2").type(b"\x1a")
    first.sees(b"Stopped")

    server.restart(agent)
    server.assign(keep("shell"))
    second = attach(server, "shell", offset=first.offset)
    second.type(b"echo $(stty size) $(jobs | wc -l)\n")
    second.sees(b"30 100 1")
    server.assign(stop("shell"))

    assert second.finished().exit == server.ended("shell").exit
    assert first.output + second.output == server.ended("shell").log_tail


def test_a_stop_leaves_a_program_on_a_terminal_its_grace_period(node):
    script = "trap 'sleep 0.1; echo saved; exit' TERM; echo up; while :; do read x; done"
    begin(node, "grace", script)
    client = attach(node, "grace").sees(b"up")
    node.assign(stop("grace"))
    assert b"saved" in client.finished().output


def test_input_passes_through_a_pipe_with_its_end(node):
    begin(node, "pipe", ["cat"], {"stdin": True})
    data = random.randbytes(600_000)
    first = attach(node, "pipe")
    first.type(data[:200_000])
    wait_until(lambda: len(first.output) == 200_000)

    second = attach(node, "pipe", offset=first.offset)
    second.type(data[200_000:])
    second.send(end=True)

    assert first.output + second.finished().output == data
    assert second.exit.code == node.ended("pipe").exit.code == 0


def test_a_client_that_stops_reading_holds_nothing_up_and_loses_nothing(
    server, start_agent, tmp_path
):
    start_agent()
    (tmp_path / "data").write_bytes(data := random.randbytes(12 * 2**20))
    begin(server, "flood", f"read x; cat {tmp_path}/data", {"stdin": True})
    client = attach(server, "flood", reads=False)
    client.type(b"\n")

    assert server.ended("flood").exit.code == 0
    client.reading.set()
    assert client.finished().output == data


def test_the_first_client_sees_everything_and_later_ones_what_is_recent(node):
    begin(node, "replay", "seq 50000; read x", {"stdin": True})
    assert attach(node, "replay").sees(b"\n50000\n").first_offset == 0
    assert len(attach(node, "replay").sees(b"\n50000\n").output) == 64 * 2**10


def test_a_full_screen_program_is_made_to_redraw_for_a_new_client(node):
    script = r"trap 'stty size' WINCH; printf '\033[?1049hdrawn'; while :; do read x; done"
    begin(node, "screen", script)
    first = attach(node, "screen").sees(b"drawn")
    attach(node, "screen", offset=first.offset).sees(b"30 100")


def test_an_attempt_that_nobody_attaches_to_is_stopped(node):
    interactive = Interactive(**TERMINAL, detach_seconds=0.05)
    status = node.run(job("forgotten", ["cat"], interactive=interactive))
    assert status.exit.code == 143
    assert "nobody was attached" in status.exit.reason
