"""`gim exec`, `gim run -it` and `gim attach`, through real pipes and terminals."""

import asyncio
import contextlib
import os
import random
import signal
import sys

import psutil
import pytest

from instance_manager import AsyncClient, InvalidInput, PermissionDenied, WrongState
from tests.support.fork_server import ForkedProcess
from tests.support.processes import assert_one_line_error
from tests.support.terminals import Terminal
from tests.support.waiting import wait_until

SHELL = ["--", "env", "PS1=ready> ", "sh", "-i"]
DETACH = "\x10\x11"
AWAY = b"gim: the server or the node is away; waiting for it (Ctrl-C gives up)\n"
FULL_SCREEN = """
import curses
def main(screen):
    while True:
        screen.clear()
        screen.addstr(0, 0, "size=%dx%d" % screen.getmaxyx())
        if screen.getch() == ord("q"):
            return
curses.wrapper(main)
"""


@pytest.fixture(scope="module")
def job(shared_site):
    client = shared_site.client()
    job = client.submit(
        ["sleep", "600"], gpus=1, env={"WHERE": "in"}, working_dir=shared_site.folder
    )
    yield client.wait(job, until="running").id
    client.cancel(job, force=True)


@pytest.fixture
def terminal(shared_site):
    with contextlib.ExitStack() as stack:

        def start(*arguments, site=shared_site, **options):
            return stack.enter_context(contextlib.closing(Terminal(site, *arguments, **options)))

        yield start


def piped(site, *arguments, **variables):
    """Start `gim` between two pipes. Returns it, its input and its output."""
    (their_input, ours_to), (ours_from, their_output) = os.pipe(), os.pipe()
    with os.fdopen(their_input) as stdin, os.fdopen(their_output, "w") as stdout:
        env = site.env | variables
        process = ForkedProcess(arguments, stdout, stdout, env, site.folder, stdin=stdin)
    return process, os.fdopen(ours_to, "wb", 0), os.fdopen(ours_from, "rb")


def test_exec_runs_in_the_job_and_keeps_its_code_and_its_two_outputs_apart(shared_site, job):
    done = shared_site.gim("exec", job, "--", "sh", "-c", "echo $WHERE; cat; echo oops >&2; exit 7")

    assert (done.returncode, done.stdout, done.stderr) == (7, "in\n", "oops\n")
    assert shared_site.gim("exec", job, "--", "no-such-program").returncode == 127


@pytest.mark.slow
def test_both_clients_pass_more_binary_data_than_any_buffer_holds(shared_site, job):
    data = random.Random(0).randbytes(6 * 2**20)

    async def echo():
        async with AsyncClient(shared_site.credentials) as client:
            return await client.exec(job, ["cat"], input=data)

    for done in (shared_site.client().exec(job, ["cat"], input=data), asyncio.run(echo())):
        assert (done.returncode, done.stdout == data, done.stderr) == (0, True, b"")


def test_an_interrupt_goes_to_the_command_and_leaving_ends_it(shared_site, job):
    script = "trap 'echo caught' INT; echo $$; while :; do sleep 0.02; done"
    process, stdin, output = piped(shared_site, "exec", job, "--", "sh", "-c", script)
    with stdin, output:
        pid = int(output.readline())
        process.send_signal(signal.SIGINT)
        assert output.readline() == b"caught\n"
        process.send_signal(signal.SIGINT)

        assert process.wait(30) == 130
    wait_until(lambda: not psutil.pid_exists(pid))


def test_only_the_owner_or_an_admin_may_enter_and_the_event_has_no_command(shared_site, job):
    for role in ("user", "viewer", "agent"):
        with pytest.raises(PermissionDenied):
            shared_site.client(shared_site.token(f"{role}-1", role)).exec(job, ["true"])
    admin = shared_site.client(shared_site.token("ada", "admin"))

    assert admin.exec(job, ["true", "hunter2"]).returncode == 0
    (event,) = (each for each in admin.events() if each.actor == "ada")
    assert (event.name, event.action, "hunter2" in str(event)) == (job, "exec", False)


def test_revoking_the_token_ends_the_stream_and_its_command(shared_site, job):
    file = str(shared_site.token("rob", "admin"))
    command = ["exec", job, "--", "sh", "-c", "echo $$; exec sleep 600"]
    process, stdin, output = piped(shared_site, *command, GIM_CREDENTIALS=file)
    with stdin, output:
        pid = int(output.readline())
        shared_site.client().revoke_token("rob")

        assert (process.wait(30), b"revoked" in output.read()) == (1, True)
    wait_until(lambda: not psutil.pid_exists(pid), timeout=20)


def test_what_cannot_be_entered_says_why(shared_site, job):
    client = shared_site.client()
    held, array = (
        client.submit(["true"], hold=True),
        client.submit(["true"], array="0-1", hold=True),
    )
    with pytest.raises(WrongState, match="is held"):
        client.exec(held, ["true"])
    with pytest.raises(InvalidInput, match="is an array; name a member"):
        client.exec(array, ["true"])
    with client.lease(gpus=1) as lease, pytest.raises(WrongState, match="is a lease"):
        client.exec(lease.id, ["true"])
    client.cancel(array)
    with pytest.raises(WrongState, match="has ended"):
        client.exec(client.wait(client.cancel(held)), ["true"])
    with pytest.raises(InvalidInput, match="one replica on one node"):
        client.submit(["sh"], tty=True, replicas=2)

    assert_one_line_error(shared_site.gim("exec", job, "--part", "1", "--", "true"), "1 node")
    assert_one_line_error(shared_site.gim("attach", job), "not started with -i or -t")
    assert_one_line_error(shared_site.gim("run", "-it", "sh"), "not a terminal")


def test_run_gives_a_terminal_that_resizes_and_passes_ctrl_c(terminal):
    user = terminal("run", "-it", *SHELL, size=(30, 100), TERM="vt220")
    user.expect("ready> ")
    user.type("echo $TERM $(stty size)\r")
    user.expect("vt220 30 100")
    user.type("until [ $(stty size | tr -d ' ') = 40120 ]; do sleep 0.02; done; echo re''sized\r")
    user.resize(40, 120)
    user.expect("resized")
    user.type("sh -c 'echo sleep$((1+1)); exec sleep 600'\r")
    user.expect("sleep2")
    user.type("\x03")
    user.expect("ready> ")
    user.type("exit 3\r")

    assert user.wait() == 3


def test_a_full_screen_program_is_drawn_again_after_its_client_was_killed(shared_site, terminal):
    command = ["--name", "screen", "--", sys.executable, "-c", FULL_SCREEN]
    first = terminal("run", "-it", *command, TERM="xterm")
    first.expect("size=24x80")
    first.close()

    second = terminal("attach", "screen", size=(50, 90))
    second.expect("size=50x90")
    second.type(DETACH)
    second.expect(r"\x1b\[\?1049l(?s:.*)`gim attach \d+` takes it up again within 1h")
    assert second.wait() == 0

    third = terminal("attach", "screen")
    third.expect("size=")
    third.type("q")
    assert third.wait() == 0


def test_a_closed_terminal_leaves_the_job_running_until_its_time_is_up(shared_site, terminal):
    user = terminal("run", "-it", "--name", "left", "--detach-timeout", "2s", *SHELL)
    user.expect("ready> ")
    user.hang_up()

    assert user.process.wait(30) == 128 + signal.SIGHUP
    assert "nobody was attached" in shared_site.client().wait("left").reason


def test_a_second_client_takes_over_a_job_that_was_submitted_detached(shared_site, terminal):
    job = shared_site.client().submit(SHELL[1:], interactive=True, tty=True)
    first = terminal("attach", job.id)
    first.expect("ready> ")
    second = terminal("attach", job.id)
    first.expect("another client has attached")
    second.type("exit 4\r")

    assert (first.wait(), second.wait()) == (1, 4)


def test_exec_on_a_terminal_is_ended_by_the_detach_keys(job, terminal):
    user = terminal("exec", "-it", job, *SHELL, size=(33, 77), TERM="vt100")
    user.expect("ready> ")
    user.type("echo $TERM $(stty size) $$.\r")
    pid = int(user.expect(r"vt100 33 77 (\d+)\.")[1])
    user.type(DETACH)

    assert (user.wait(), psutil.pid_exists(pid)) == (129, False)


def test_a_retry_is_not_run_without_the_input_that_the_first_attempt_took(shared_site):
    process, stdin, output = piped(shared_site, "run", "-i", "--retries", "1", "--", "sh")
    with stdin, output:
        stdin.write(b"exit 1\n")
        stdin.close()

        assert (b"cannot be sent twice" in output.read(), process.wait(30)) == (True, 1)


def test_ctrl_c_in_the_queue_cancels(shared_site, terminal):
    user = terminal("run", "-it", "--hold", *SHELL)
    user.expect("is waiting")
    user.type("\x03")

    user.expect("cancelled")
    assert user.wait() == 130


def test_a_job_that_ends_at_once_still_shows_its_output_once(shared_site):
    done = shared_site.gim("run", "-t", "--", "sh", "-c", "test -t 1 && echo hello")

    assert (done.returncode, done.stdout) == (0, "hello\n")


def test_streams_resume_through_restarts_with_no_byte_lost_or_repeated(site, terminal):
    server, agent = site.server(), site.agent("a")
    user = terminal("run", "-it", "--name", "shell", *SHELL, site=site)
    user.expect("ready> ")
    process, stdin, output = piped(site, "exec", "-i", "shell", "--", "cat")
    sent = [random.Random(seed).randbytes(30_000) for seed in range(4)]
    with stdin, output:
        stdin.write(sent[0])
        echoed = output.read(len(sent[0]))
        agent.freeze()  # What is sent now is lost with the server and the agent.
        stdin.write(sent[1])
        server.crash()
        stdin.write(sent[2])
        user.type("echo $((6*7))\r")
        agent.crash()
        site.server(), site.agent("a")
        stdin.write(sent[3])
        stdin.close()

        assert echoed + output.read().replace(AWAY, b"") == b"".join(sent)
    assert process.wait(30) == 0
    user.expect("42")
    user.type("exit\r")
    assert (user.wait(), user.shown.count(b"42\r\n")) == (0, 1)
