"""Signals to real processes, on request and before the time limit."""

import math
import time

import pytest

from instance_manager.agent.supervision.warning_timer import WarningTimer
from instance_manager.common.workloads.signals import parse_warn_signal
from instance_manager.v1.agent_pb2 import Assignment, LeadTimer
from tests.agent.harness import job, stop
from tests.agent.task_client import execute, send_signal
from tests.support.waiting import wait_until


def listener(file, name, then=":"):
    """A script that notes its name when it is ready, and again for each SIGUSR1."""
    note = f"echo {name} >> {file}"
    return f"trap '{note}' USR1; {then} & {note}; while :; do sleep 60 & wait $!; done"


def notes(file, count):
    wait_until(lambda: file.exists() and len(file.read_text().split()) >= count)
    found = sorted(file.read_text().split())
    file.unlink()
    return found


def test_each_target_reaches_its_processes_once(node, tmp_path):
    file = tmp_path / "notes"
    node.assign(
        job("a", listener(file, "command", f"({listener(file, 'child')})"), grace_seconds=0)
    )
    node.running("a")
    task = execute(node, "a", listener(file, "task", f"({listener(file, 'helper')})"))
    everyone = notes(file, 4)

    for _ in range(2):
        assert send_signal(node, "a", "USR1", key="repeated").signalled == 1
    assert notes(file, 1) == ["command"]
    assert send_signal(node, "a", "USR1", "tasks").signalled >= 2
    assert notes(file, 2) == ["helper", "task"]
    assert send_signal(node, "a", "USR1", "all").signalled >= 4
    assert notes(file, 4) == everyone

    send_signal(node, "a", "RTMIN+2")
    assert node.ended("a").exit.code == 128 + 36
    assert send_signal(node, "a", "USR1").refusal.temporary
    task.finished()


def test_a_part_that_only_holds_warns_its_tasks_by_its_leads_limit(node, tmp_path):
    file, warning = tmp_path / "notes", parse_warn_signal("all:USR1@1h")
    node.assign(job("held", ["sleep", "60"], holds_only=True, warn_signal=warning))
    node.running("held")
    task = execute(node, "held", listener(file, "task"))
    notes(file, 1)

    timer = LeadTimer(started_at=time.time() - 30, time_limit_seconds=3630)
    node.assign(Assignment(attempt_id="held", action=Assignment.KEEP, lead_timer=timer))
    assert notes(file, 1) == ["task"]
    node.assign(stop("held"))
    assert node.ended("held").exit.code == 143
    task.finished()


def test_the_warning_needs_no_agent_and_comes_again_after_an_extension(node, tmp_path):
    file, warning = tmp_path / "notes", parse_warn_signal("USR1@1h")
    node.assign(job("w", listener(file, "w"), warn_signal=warning, time_limit_seconds=3600.7))
    node.running("w")
    node.restart(node.agent, meanwhile=lambda: notes(file, 2))

    limits = {"time_limit_changed": True, "time_limit_seconds": 3600.8, "grace_seconds": 10}
    node.assign(Assignment(attempt_id="w", action=Assignment.KEEP, **limits))
    assert notes(file, 1) == ["w"]


@pytest.mark.parametrize(
    ("limit", "due"), [(600, 1510), (91, 1001), (90, 1030), (20, 1010), (0, math.inf)]
)
def test_a_warning_longer_than_the_limit_leaves_time_to_install_a_handler(limit, due):
    timer = WarningTimer(90)
    timer.start(1000, limit)
    assert timer.due == due


def test_only_a_longer_limit_brings_another_warning():
    timer = WarningTimer(90)
    timer.start(0, 600)
    timer.note_sent()
    for limit, due in ((600, math.inf), (590, math.inf), (900, 810)):
        timer.set_limit(limit)
        assert timer.due == due
    timer.cancel()
    assert timer.due == math.inf


@pytest.mark.parametrize(("age", "start"), [(25, 985), (4, 1006), (-500, 1010), (3600, 940)])
def test_a_part_counts_from_its_leads_start_within_reason(age, start):
    timer = WarningTimer(90)
    timer.start(1000, 600)
    timer.follow_lead(1010, age, 600)
    timer.follow_lead(2000, 0, 600)  # The agent has restarted, and the clock was set meanwhile.
    assert timer.due == start + 510
