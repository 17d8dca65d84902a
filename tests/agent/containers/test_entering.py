"""Tasks and terminals in real containers."""

import signal

import pytest

from instance_manager.v1.workload_pb2 import Environment, Interactive
from tests.agent.harness import job, stop
from tests.agent.task_client import TERMINAL, attach, execute, send_signal
from tests.support.registry import needs_apptainer, needs_registry

pytestmark = [needs_apptainer, needs_registry]
FACTS = (
    'echo "$(id -u; pwd; echo $HOME $OWN $PATH $LD_LIBRARY_PATH; cat /app/marker; '
    'grep -E "^(Cap|NoNew)" /proc/self/status; md5sum < /proc/self/mounts)"'
)


@pytest.mark.parametrize(
    "owner", ["nobody", pytest.param("no-such-account", marks=pytest.mark.slow)]
)
def test_a_task_sees_what_the_command_sees_and_may_do_no_more(node, image, machine, owner):
    script = f"{FACTS} > /tmp/facts; echo > /tmp/ready; cd /; exec sleep 60"
    environment = Environment(working_dir=str(machine.shared))
    node.assign(job(owner, script, owner=owner, environment=environment, **image))
    node.running(owner)  # Apptainer is still setting the container up.

    waits = "until [ -e /tmp/ready ]; do sleep 0.01; done"
    done = execute(node, owner, f"{waits}; {FACTS}; cat /tmp/facts >&2").finished()
    assert b"of the image" in done.output, (done.exit, done.refusal)
    assert done.output.decode() == done.error.decode()
    assert execute(node, owner, ["python3"]).finished().exit.code == 127

    waiting = execute(node, owner, "tty; exec sleep 60", **TERMINAL).sees(b"/dev/pts/")
    node.assign(stop(owner))
    assert (node.ended(owner).exit.code, waiting.finished().exit.code) == (143, 129)


def test_a_shell_in_a_container_has_a_terminal_and_stops_at_once(node, image):
    script = "trap 'echo caught' INT; echo first; read x; exec sh"
    fields = {"interactive": Interactive(**TERMINAL), "grace_seconds": 600}
    node.assign(job("shell", script, **fields, **image))
    node.running("shell")

    client = attach(node, "shell").sees(b"first")
    client.type(b"\x03")
    client.sees(b"caught").type(b"\ncat /app/marker; sh -c 'echo $(stty size); exec sleep 60'\n")
    client.sees(b"of the image").sees(b"30 100").type(b"\x1a")
    client.sees(b"Stopped")
    node.assign(stop("shell"))

    assert client.finished().exit == node.ended("shell").exit
    assert client.output.count(b"caught") == 1


@pytest.mark.slow
def test_a_task_does_not_keep_a_container_whose_command_has_ended(node, image):
    script = "until [ -e /tmp/go ]; do sleep 0.01; done; exit 4"
    node.assign(job("over", script, gpus=node.uuids[:1], grace_seconds=600, **image))
    node.running("over")

    deaf = execute(
        node, "over", "trap '' HUP TERM; echo > /tmp/go; while :; do read x; done", stdin=True
    )

    assert (node.ended("over").exit.code, deaf.finished().exit.code) == (4, 137)


def test_signals_reach_the_work_in_a_container_and_not_apptainer(node, image):
    traps = "; ".join(f"trap 'echo {name}' {name}" for name in ("HUP", "USR1", "TERM"))
    script = f"{traps}; echo ready; until read x; do :; done; cat /app/marker"
    node.assign(job("work", script, interactive=Interactive(stdin=True), **image))
    node.running("work")
    assert send_signal(node, "work", "CONT").signalled == 1  # It waits for the command to start.

    client = attach(node, "work").sees(b"ready")
    assert send_signal(node, "work", "USR1").signalled == 1
    client.sees(b"USR1")
    assert send_signal(node, "work", "TERM", "all").signalled == 1
    client.sees(b"TERM").send(signal=signal.SIGHUP)
    client.sees(b"HUP").type(b"\n")
    assert client.finished().output == b"ready\nUSR1\nTERM\nHUP\nof the image\n"
