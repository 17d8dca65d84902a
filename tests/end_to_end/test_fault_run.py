"""The fault run takes minutes. Here its witness and its verdict show that they can object."""

import subprocess

import pytest

from instance_manager import Workload
from instance_manager.v1.workload_pb2 import Replica
from tests.support.waiting import wait_until
from tools.fault_run.jobs import WITNESS, Job, Line, read_ledger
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
