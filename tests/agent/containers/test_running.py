"""Attempts in real containers. Each costs a quarter of a second, so one checks several things."""

import os
import pwd
import subprocess
from pathlib import Path

import pytest

from instance_manager.common import procfs
from instance_manager.common.capabilities import CONTAINERS
from instance_manager.v1.workload_pb2 import Environment, Mount
from tests.agent.harness import job, keep, stop
from tests.support.registry import needs_apptainer, needs_registry
from tests.support.waiting import wait_until

pytestmark = [needs_apptainer, needs_registry]
AWKWARD = 'it\'s "$HOME" `id`, a\\nb\nc\\'


def lines(status):
    return status.log_tail.decode().splitlines()


def test_variables_and_arguments_arrive_unchanged_and_steer_only_the_command(node, image, machine):
    inherited = {"PATH": "/host", "PYTHONPATH": "lib", "SHARED": "shell", "TOKEN": AWKWARD}
    named = {"NAMED": AWKWARD, "APPTAINER_BIND": f"{machine.top}:/outside"}
    environment = Environment(
        inherited=[f"{k}={v}".encode() for k, v in inherited.items()], variables=named
    )
    script = (
        'printf "%s|" "$0" "$NAMED" "$TOKEN" "$OWN" $SHARED $PATH "$PYTHONPATH" '
        "$CUDA_VISIBLE_DEVICES; test -e /outside || exit 7"
    )
    command, gpus = ["sh", "-c", script, AWKWARD], node.uuids[1:]

    status = node.run(job("words", command, gpus=gpus, environment=environment, **image))

    expected = [AWKWARD, AWKWARD, AWKWARD, 'a $b "c"', "image", "/bin", "", *gpus, ""]
    assert status.log_tail.decode().split("|") == expected
    assert status.exit.code == 7


def test_without_a_command_the_images_own_runs_in_its_own_folder(node, image, machine):
    environment = Environment(working_dir=str(machine.shared))
    status = node.run(job("entry", [], environment=environment, **image))
    assert (lines(status), status.exit.code) == (["entered", "of the image"], 0)


def test_mounts_and_the_jobs_folder_show_nothing_of_the_agent(node, image, machine):
    mounts = [Mount(source=str(machine.shared), target='/a,b:"c', read_only=True)]
    script = (
        "echo kept > result; cd /a,b*; cat result; touch new 2>&- || echo read-only; "
        f"for d in . {machine.shared} /proc/$PPID/root{machine.shared}; do ls $d/agent; "
        "cat $d/agent.yaml; done 2>&-; true"
    )
    environment = Environment(working_dir=str(machine.shared))

    status = node.run(job("mounts", script, environment=environment, mounts=mounts, **image))

    assert (lines(status), status.exit.code) == (["kept", "read-only"], 0)
    assert (machine.shared / "result").read_text() == "kept\n"


@pytest.mark.parametrize(
    ("leads_to", "words"),
    [("..", "--allow-mount"), ("agent", "gim's own files"), ("nowhere", "No such file")],
)
def test_a_link_does_not_get_round_the_rules_for_mounts(node, image, machine, leads_to, words):
    (link := machine.shared / f"link-{len(leads_to)}").symlink_to(leads_to)
    status = node.run(job(link.name, "true", mounts=[Mount(source=str(link))], **image))
    assert (status.exit.code, status.exit.node_fault) == (126, False)
    assert words in status.exit.reason


def test_a_system_folder_does_not_hide_the_image(node, image):
    environment = Environment(working_dir="/")
    note, marker = lines(node.run(job("root", "cat /app/marker", environment=environment, **image)))
    assert "'/' is not mounted" in note
    assert marker == "of the image"


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_another_account_runs_the_image_with_room_to_write_and_no_one_else_reads_it(
    node, image, machine
):
    script = (
        "for d in /tmp /var/tmp $HOME /dev/shm; do touch $d/$$ && rm $d/$$ && "
        "[ $(stat -f -c '%b * %S' $d | xargs expr) -gt 100000000 ] || exit; done; "
        "echo $(id -u) $APPTAINER_CONTAINER; sleep 60"
    )
    environment = Environment(variables={"TOKEN": "hush-hush"})
    fields = {"owner": "nobody", "owner_is_admin": False, "environment": environment}
    node.assign(job("nobody", script, **fields, **image))

    uid, image_file = node.first_line("nobody").split()
    assert int(uid) == pwd.getpwnam("nobody").pw_uid
    assert subprocess.run(["cat", image_file], user=4321, capture_output=True).returncode
    for process in procfs.descendants(machine.agent.supervisor("nobody")):
        assert b"hush-hush" not in Path(f"/proc/{process.pid}/cmdline").read_bytes()
    node.assign(stop("nobody"))
    assert node.ended("nobody").exit.code == 143


def test_a_missing_program_is_127(node, image):
    status = node.run(job("missing", ["no-such-program"], **image))
    assert status.exit.code == 127
    assert "'no-such-program' was not found in the container" in status.exit.reason


@pytest.mark.slow
def test_a_stop_signals_once_and_keeps_the_image_until_the_work_has_gone(node, image, machine):
    """The outer shell dies of the signal at once, as a wrapper script does."""
    saver = (
        "trap 'echo term; n=1' TERM; echo up; until [ $n ]; do sleep 0.05; done 2>&-; "
        "sleep 0.3; cat /app/marker"
    )
    node.assign(job("saver", ["sh", "-c", 'sh -c "$0"; true', saver], **image))
    assert node.first_line("saver") == "up"
    node.restart(machine.agent)
    node.assign(keep("saver"))
    node.running("saver")

    node.assign(stop("saver"))

    status = node.ended("saver")
    assert (lines(status), status.exit.code) == (["up", "term", "of the image"], 143)


@pytest.mark.slow
def test_a_command_that_ignores_its_time_limit_is_killed(node, image):
    limits = {"time_limit_seconds": 0.5, "grace_seconds": 0.2}
    status = node.run(job("stubborn", "trap '' TERM; sleep 60", **limits, **image))
    assert status.exit.timed_out


@pytest.mark.slow
def test_a_runtime_that_breaks_is_the_nodes_fault_until_it_is_mended(node, image, machine):
    assert node.run(job("own-255", "echo ERROR: mine; exit 255", **image)).exit.code == 255
    whole = machine.runtime.read_text()
    machine.runtime.write_text("#!/bin/sh\necho 'a library is missing' >&2; exit 127\n")
    try:
        status = node.run(job("broken", "true", **image))
        assert status.exit.node_fault
        assert "a library is missing" in status.exit.reason
        assert CONTAINERS not in node.inventory_at_end["broken"].capabilities
        assert node.run(job("plain", "true")).exit.code == 0
    finally:
        machine.runtime.write_text(whole)
    wait_until(lambda: CONTAINERS in node.inventory.capabilities)
