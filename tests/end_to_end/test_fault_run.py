"""The fault run takes minutes. Here its witness and its verdict show that they can object."""

import contextlib
import os
import subprocess
from collections import defaultdict

import psutil
import pytest

from instance_manager import Workload
from instance_manager.v1.queue_pb2 import Usage
from instance_manager.v1.queue_service_pb2 import UsageReport
from instance_manager.v1.workload_pb2 import Replica
from tests.support.processes import processes_in
from tests.support.waiting import wait_until
from tools.fault_run.jobs import WITNESS, Job, Line, read_ledger
from tools.fault_run.serving import SERVICE, Request, judge_requests
from tools.fault_run.usage import judge_usage
from tools.fault_run.users import Session, install_scripts, judge_session, leftovers
from tools.fault_run.verdict import Verdict

JOB = Job(Workload(), asked_at=10, acknowledged_at=11)
SUCCEEDED = Workload(state=Workload.SUCCEEDED, ended=[Replica(attempt_id="a")])
RAN = [Line("started", "a", 12), Line("finished", "a", 13)]


def violations(record, lines, failovers=(), may_lose=True):
    verdict = Verdict(failovers, may_lose)
    verdict.add("job", JOB, record, lines)
    return verdict.violations


def test_the_witness_reports_a_shared_gpu_and_a_repeated_attempt(tmp_path):
    env = {"GIM_WORKLOAD_NAME": "job", "GIM_ATTEMPT_ID": "a", "CUDA_VISIBLE_DEVICES": "GPU-1"}
    with subprocess.Popen([*WITNESS, tmp_path, "60"], env=env) as first:
        wait_until(lambda: read_ledger(tmp_path))
        subprocess.run([*WITNESS, tmp_path, "0"], env=env, check=True)
        first.kill()

    assert violations(SUCCEEDED, read_ledger(tmp_path)["job"])[:2] == [
        "job: attempt a ran twice",
        "job: attempt a found its GPU locked by another",
    ]


@pytest.mark.parametrize(
    ("record", "lines"), [(None, []), (SUCCEEDED, [Line("started", "b", 11), *RAN])]
)
def test_only_a_redis_failover_at_the_time_excuses_a_loss_or_a_rerun(record, lines):
    assert violations(record, lines, failovers=[(0, 9), (20, 30)])
    assert not violations(record, lines, failovers=[(9, 20)])


def test_nothing_excuses_a_loss_when_the_replica_confirms_commits():
    assert violations(None, [], failovers=[(9, 20)], may_lose=False)


def test_a_job_must_succeed_both_in_the_store_and_in_fact():
    assert not violations(SUCCEEDED, RAN)
    assert violations(SUCCEEDED, RAN[:1])
    assert violations(Workload(state=Workload.FAILED), RAN)


def test_a_cancelled_job_must_end_so_unless_a_failover_undid_the_cancel():
    def judged(state, failovers=()):
        verdict = Verdict(failovers, may_lose=True)
        verdict.add("job", JOB._replace(cancelled=(14, 15)), Workload(state=state), RAN[:1])
        return verdict.violations

    assert not judged(Workload.CANCELLED)
    assert judged(Workload.SUCCEEDED, [(0, 13)])
    assert not judged(Workload.FAILED, [(0, 14)])


@pytest.mark.parametrize(
    ("served", "failure", "outages", "is_wrong"),
    [
        (1, "", [], False),
        (0, "", [], True),
        (2, "", [(0, 99)], True),
        (1, "502", [(0, 9)], True),
        (1, "502", [(0, 10)], False),
    ],
)
def test_a_request_is_processed_once_and_fails_only_in_a_fault(served, failure, outages, is_wrong):
    verdict, ledger = Verdict([], True), {SERVICE: [], "r": [Line("served", "a", 10)] * served}
    judge_requests(verdict, [Request("r", 10, 11, failure)], ledger, Workload(), outages)
    assert bool(verdict.violations) == is_wrong


@pytest.mark.parametrize(("account", "ledger", "wrong"), [(10, 10, 0), (20, 10, 1), (0, 20, 2)])
def test_usage_is_counted_exactly_once(account, ledger, wrong):
    spec, attempt = {"resources": {"gpus": 2}}, Replica(placed_at=10, parts=[{}])
    verdict, job = Verdict([], True), Workload(spec=spec, ended=[attempt], finished_at=15)
    report = UsageReport(gpus=[{"held_gpu_seconds": ledger}])
    judge_usage(verdict, [job], [Usage(gpu_seconds=account)], report)
    assert len(verdict.violations) == wrong


def test_the_shell_witness_leaves_a_process_and_shows_a_second_start(tmp_path):
    install_scripts(tmp_path)
    env = {"PATH": os.environ["PATH"], "GIM_ATTEMPT_ID": "a"}
    try:
        for _ in range(2):
            done = subprocess.run(["sh", "task.sh", "exec-0.1", "0", "3"], cwd=tmp_path, env=env)
            assert done.returncode == 3
        wait_until(lambda: len(leftovers(tmp_path, ["a"])) >= 2)
    finally:
        wait_until(lambda: len(processes_in(tmp_path, "3600")) == 2)
        for process in processes_in(tmp_path):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    verdict, session = Verdict([], True), Session(None, None, tmp_path, "exec", 0)
    judge_session(verdict, session, None, read_ledger(tmp_path))
    assert verdict.violations == ["exec-0.1: it started twice in one attempt"]


def test_what_a_user_saw_counts_unless_a_failover_lost_the_job():
    def judged(record):
        verdict, session = Verdict([(9, 20)], True), Session(None, None, None, "exec", 0)
        session.job, session.problems = JOB, ["wrong"]
        judge_session(verdict, session, record, defaultdict(list, {"exec-0": RAN}))
        return verdict.violations

    assert judged(SUCCEEDED) == ["exec-0: wrong"]
    assert judged(None) == []


@pytest.mark.parametrize(
    ("old", "new"), [("", ""), ("with 4", "with 3"), ("1: 2\n", ""), ("0: 5\n", "0: 5\n0: 5\n")]
)
def test_a_step_must_give_each_line_once_and_the_highest_exit_code(tmp_path, old, new):
    lines = "".join(f"{task}: {second}\n" for second in range(1, 7) for task in (1, 0))
    (tmp_path / "sbatch-0.out").write_text(f"{lines}srun exited with 4\n".replace(old, new))
    (session := Session(None, None, tmp_path, "sbatch", 0)).check_step()
    assert bool(session.problems) == bool(old)
