"""The server is upgraded, and then the agent."""

import signal
from collections.abc import Mapping
from pathlib import Path

from instance_manager import Workload
from instance_manager.common import procfs
from tests.support.cgroups import CAN_ISOLATE, remove_trees
from tests.support.waiting import wait_until
from tools.check_upgrade.fleet import TIMEOUT_SECONDS, WORK, Fleet
from tools.check_upgrade.steps import (
    both_daemons_stop_cleanly,
    gim_check_finds_nothing,
    running_work_is_undisturbed,
    start_the_released_fleet,
)
from tools.release import ROOT

DEAF = f"trap '' TERM; {WORK}"

PYTHON_CLIENT = """
from instance_manager import Client, Workload
with Client() as client:
    job = client.submit(["sh", "-c", "echo hello; exit 3"], gpus="A100:1")
    assert client.wait(job, timeout=30).exit_code == 3
    assert b"".join(client.logs(job)) == b"hello\\n"
    job = client.wait(client.submit(["sleep", "60"], gpus="A100:1"), until="running", timeout=30)
    client.cancel(job)
    assert client.wait(job, timeout=30).state == Workload.CANCELLED
"""


def submit_work_with_the_released_client(fleet: Fleet) -> None:
    """Four workloads take the four H100s, so `queued` waits for one. `child` waits for `parent`."""
    workloads: Mapping[str, Mapping[str, object]] = {
        "failing": {"gpus": "H100:1"},
        "cancelled": {"gpus": "H100:1"},
        "parent": {"gpus": "H100:1"},
        "service": {"gpus": "H100:1", "kind": "service", "port": True},
        "unattended": {},
        "queued": {"gpus": "H100:1"},
        "child": {"after": "parent"},
    }
    script = ["from instance_manager import Client", "client = Client()"]
    for name, options in workloads.items():
        script.append(f"client.submit({fleet.work(name)!r}, name={name!r}, **{options!r})")
    fleet.python(fleet.released, "-c", "\n".join(script))
    for name in workloads.keys() - {"queued", "child"}:
        fleet.wait_until_running(name)


def waiting_work_still_waits(fleet: Fleet) -> None:
    for name in ("queued", "child"):
        assert fleet.client.show(name).state == Workload.QUEUED and not fleet.runs(name), name


def the_new_client_runs_plain_work(fleet: Fleet) -> None:
    _run_plain_work(fleet, ROOT)


def the_released_client_runs_plain_work(fleet: Fleet) -> None:
    _run_plain_work(fleet, fleet.released)


def _run_plain_work(fleet: Fleet, code: Path) -> None:
    """Submit, wait, read logs and cancel, from Python and from the command line."""
    fleet.python(code, "-c", PYTHON_CLIENT)
    job = fleet.gim(code, "submit", "--gpus", "A100:1", "--", "echo", "hello").strip()
    fleet.gim(code, "wait", job)
    assert fleet.gim(code, "logs", job) == "hello\n"
    job = fleet.gim(code, "submit", "--gpus", "A100:1", "--", "sleep", "60").strip()
    fleet.client.wait(job, until="running", timeout=TIMEOUT_SECONDS)
    fleet.gim(code, "cancel", job)
    assert fleet.client.wait(job, timeout=TIMEOUT_SECONDS).state == Workload.CANCELLED


def upgrade_the_server(fleet: Fleet) -> None:
    fleet.stop("server")
    fleet.start_server(ROOT)
    fleet.daemons["agent"].wait_for("reconnected")


def upgrade_the_agent(fleet: Fleet) -> None:
    """One job exits while no agent runs, so the new agent has only the released one's files."""
    fleet.stop("agent")
    fleet.finish("unattended", 5)
    wait_until(lambda: not procfs.find(fleet.pids["unattended"]))
    fleet.start_agent(ROOT)
    fleet.expect_end("unattended", Workload.FAILED, 5)


def adopted_work_exits_and_can_be_cancelled(fleet: Fleet) -> None:
    fleet.finish("failing", 7)
    fleet.expect_end("failing", Workload.FAILED, 7)
    assert b"".join(fleet.client.logs("failing")) == b"began\nended\n"
    fleet.client.cancel("cancelled")
    fleet.expect_end("cancelled", Workload.CANCELLED, 128 + signal.SIGTERM)


def waiting_work_runs(fleet: Fleet) -> None:
    for name in ("queued", "parent", "child"):
        fleet.finish(name)
        fleet.expect_end(name, Workload.SUCCEEDED, 0)


def start_work_that_ignores_sigterm(fleet: Fleet) -> None:
    """`finishing` is for a later step, which needs one more supervisor of the release."""
    for name in ("deaf", "deafer", "finishing"):
        fleet.client.submit(fleet.work(name, DEAF), name=name, grace="36500d")
        fleet.wait_until_running(name)


def a_forced_cancel_is_not_sent_to_the_released_server(fleet: Fleet) -> None:
    refusal = fleet.gim(ROOT, "cancel", "--force", "deaf", exit_code=1)
    assert "upgrade" in refusal, refusal
    assert not fleet.client.show("deaf").HasField("outcome")


def named_resources_and_labels_are_not_sent_to_the_released_server(fleet: Fleet) -> None:
    for arguments in (
        ("submit", "--resources", "fpga=1", "true"),
        ("submit", "--labels", "team=a", "true"),
        ("queue", "--labels", "team=a"),
        ("history", "--labels", "team=a"),
    ):
        refusal = fleet.gim(ROOT, *arguments, exit_code=1)
        assert "upgrade" in refusal, refusal


def a_forced_cancel_says_that_the_released_agent_cannot_comply(fleet: Fleet) -> None:
    refusal = fleet.gim(ROOT, "cancel", "--force", "deaf", exit_code=1)
    assert "the agent on a is too old" in refusal, refusal
    assert procfs.find(fleet.pids.pop("deaf"))


def the_new_agent_kills_work_under_released_supervisors(fleet: Fleet) -> None:
    """`deaf` was cancelled by force before the agent's upgrade, and `deafer` is now."""
    fleet.gim(ROOT, "cancel", "--force", "deafer")
    for name in ("deaf", "deafer"):
        fleet.expect_end(name, Workload.CANCELLED, 128 + signal.SIGKILL)


def a_drain_does_not_rerun_what_finished_under_a_released_supervisor(fleet: Fleet) -> None:
    _, supervisor, *_ = procfs.lineage(fleet.pids["finishing"])
    fleet.daemons["agent"].freeze()
    fleet.finish("finishing")
    wait_until(lambda: not procfs.find(supervisor.pid))
    fleet.client.drain("a", deadline=0)
    wait_until(lambda: fleet.client.show("finishing").replicas[0].stop_cause)
    fleet.daemons["agent"].thaw()
    fleet.expect_end("finishing", Workload.SUCCEEDED, 0)


def turn_isolation_on_if_this_account_can(fleet: Fleet) -> None:
    """The steps after this one end attempts that have no cgroup, and start some that have one."""
    if CAN_ISOLATE:
        fleet.stop("agent")
        fleet.cleanup.callback(remove_trees, fleet.agent_paths[0] / "agent")
        fleet.start_agent(ROOT, "--isolate", "gpus")
        assert "/attempt-" in fleet.gim(ROOT, "run", "cat", "/proc/self/cgroup")


def a_released_supervisors_time_limit_cannot_be_changed(fleet: Fleet) -> None:
    refusal = fleet.gim(ROOT, "update", "parent", "--time", "1h", exit_code=1)
    assert "started before the agent on a was upgraded" in refusal, refusal


def exec_says_why_it_cannot_enter_a_released_supervisors_attempt(fleet: Fleet) -> None:
    refusal = fleet.gim(ROOT, "exec", "parent", "--", "true", exit_code=1)
    assert "earlier release" in refusal, refusal


def the_release_can_still_open_the_store(fleet: Fleet) -> None:
    fleet.gim(fleet.released, "backup", "plain.backup", "--data-dir", "server")


def the_release_refuses_the_store_and_its_backup(fleet: Fleet) -> None:
    """The store holds a forced cancel by now, which that release would ignore."""
    fleet.gim(ROOT, "backup", "newer.backup", "--data-dir", "server")
    for command in (
        ("backup", "refused.backup", "--data-dir", "server"),
        ("restore", "newer.backup", "--data-dir", "restored"),
    ):
        refusal = fleet.gim(fleet.released, *command, exit_code=1)
        assert "has format 2" in refusal, refusal


STEPS = (
    start_the_released_fleet,
    submit_work_with_the_released_client,
    start_work_that_ignores_sigterm,
    the_new_client_runs_plain_work,
    a_forced_cancel_is_not_sent_to_the_released_server,
    named_resources_and_labels_are_not_sent_to_the_released_server,
    upgrade_the_server,
    running_work_is_undisturbed,
    the_released_client_runs_plain_work,
    waiting_work_still_waits,
    gim_check_finds_nothing,
    the_release_can_still_open_the_store,
    a_forced_cancel_says_that_the_released_agent_cannot_comply,
    the_release_refuses_the_store_and_its_backup,
    upgrade_the_agent,
    a_released_supervisors_time_limit_cannot_be_changed,
    exec_says_why_it_cannot_enter_a_released_supervisors_attempt,
    the_new_agent_kills_work_under_released_supervisors,
    turn_isolation_on_if_this_account_can,
    running_work_is_undisturbed,
    waiting_work_still_waits,
    adopted_work_exits_and_can_be_cancelled,
    waiting_work_runs,
    running_work_is_undisturbed,
    a_drain_does_not_rerun_what_finished_under_a_released_supervisor,
    gim_check_finds_nothing,
    both_daemons_stop_cleanly,
)
