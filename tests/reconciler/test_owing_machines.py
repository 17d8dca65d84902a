"""A machine is terminated only once it has handed over what it owes, or has had its time."""

import pytest

from instance_manager import Workload
from instance_manager.common.capabilities import KEEP
from instance_manager.v1.agent_pb2 import CollectStatus
from tests.support.cloud import CloudWorld, pool

COLLECT = {"collect": "100s"}
# Each makes a pool want its one machine gone.
CAUSES = {
    "idle": [pool(idle_timeout="1s")],
    "maximum lowered": [pool(max_machines=0)],
    "settings changed": [pool(gpus="H100:4")],
    "pool removed": [],
}


def ended_job(**options):
    world = CloudWorld(pool(), timeouts=COLLECT)
    world.reported = {"capabilities": [KEEP]}
    job = world.submit(gpus=1, **options)
    world.advance(5)
    (node,) = world.nodes_of(job)
    world.exit(job)
    return world, job, node


@pytest.mark.parametrize("pools", CAUSES.values(), ids=CAUSES)
def test_a_machine_stays_until_its_kept_files_are_stored(pools):
    world, job, node = ended_job(keep="out")
    world.reconfigure(*pools, timeouts=COLLECT)
    world.skip(80)
    assert world.cloud.machines

    (status,) = world.attempts[node].values()
    status.collect.CopyFrom(CollectStatus(state=CollectStatus.STORED, tree_id="a" * 64))
    world.skip(20)

    assert (world.get(job).state, world.cloud.machines) == (Workload.SUCCEEDED, {})


def test_files_that_never_come_fail_the_job_and_leak_no_machine():
    world, job, _ = ended_job(keep="out")
    world.reconfigure(timeouts=COLLECT)

    world.skip(130)

    assert (world.get(job).state, world.cloud.machines) == (Workload.FAILED, {})


@pytest.mark.parametrize("sends_them", [True, False])
def test_a_machine_stays_for_its_logs_until_they_are_sent_or_overdue(sends_them):
    world, _, node = ended_job()
    world.owing_logs.add(node)
    world.reconfigure(timeouts=COLLECT)
    world.skip(50)
    assert world.cloud.machines

    if sends_them:
        world.owing_logs.clear()
    world.skip(20 if sends_them else 80)

    assert not world.cloud.machines


def test_a_new_leader_waits_to_hear_whether_a_machine_owes_logs():
    world, _, node = ended_job()
    world.silent.add(node)
    world.restart()
    world.reconfigure(timeouts=COLLECT)
    world.skip(10)
    assert world.cloud.machines

    world.silent.clear()
    world.skip(20)

    assert not world.cloud.machines
