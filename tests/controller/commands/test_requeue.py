"""A requeued job runs again under its id, however its attempt ends."""

import pytest

from instance_manager.common.errors import PermissionDenied, WrongState
from instance_manager.controller.commands.auth import Caller
from instance_manager.controller.commands.requeue import requeue as requeue_job
from instance_manager.v1.workload_pb2 import Exit, Part, Replica, Workload
from instance_manager.v1.workload_service_pb2 import RequeueWorkloadRequest, UpdateWorkloadRequest
from tests.support.world import ADMIN, World


@pytest.fixture
def world():
    world = World()
    world.add_node("a", 2)
    return world


def requeue(world, job, caller=ADMIN, **fields):
    requeue_job(world.loop.cluster, RequeueWorkloadRequest(workload=job, **fields), caller)
    world.settle()


def restarts(world, *jobs):
    return [replica.restarts for job in jobs for replica in world.get(job).replicas]


@pytest.mark.parametrize("preempted", [False, True])
@pytest.mark.parametrize(
    "exit", [Exit(code=0, unprompted=True), Exit(code=1), Exit(code=143, timed_out=True)]
)
def test_it_runs_again_however_it_exits(world, exit, preempted):
    job, world.obeys_stop = world.submit(gpus=2, preemptible=True), False
    urgent = preempted and world.submit(gpus=2, priority=1)
    (first,) = world.attempts_of(job)
    requeue(world, job)

    world.attempts["a"][first].state = Part.ENDED
    world.attempts["a"][first].exit.CopyFrom(exit)
    world.settle()
    if urgent:
        world.exit(urgent)

    again = world.get(job)
    assert (again.state, again.replicas[0].failures) == (Workload.RUNNING, 0)
    assert again.ended[0].stop_cause == (Replica.PREEMPTED if preempted else Replica.REQUEUED)
    assert world.starts[-1].environment.variables["GIM_RESTART_COUNT"] == "1"


def test_a_held_one_waits_for_its_release(world):
    requeue(world, job := world.submit(), hold=True)
    assert world.get(job).state == Workload.HELD

    world.loop.workloads.update(UpdateWorkloadRequest(workload=job, held=False), ADMIN)
    world.settle()

    assert restarts(world, job) == [1]


def test_a_repeat_stops_neither_the_next_attempt_nor_a_member_that_has_started_since(world):
    array = world.submit(array="0-2", gpus=1)
    requeue(world, array, idempotency_key="k")
    world.advance(1)
    world.exit(f"{array}_0")
    world.restart()

    requeue(world, array, idempotency_key="k")
    assert restarts(world, f"{array}_1", f"{array}_2") == [1, 0]

    requeue(world, f"{array}_2", idempotency_key="another")
    assert restarts(world, f"{array}_1", f"{array}_2") == [1, 1]


def test_only_ones_own_running_job_can_be_requeued(world):
    world.exit(done := world.submit())
    refusals = {
        done: "gim resubmit",
        world.submit(hold=True): "not running",
        world.serve(): "not a job",
    }
    for job, words in refusals.items():
        with pytest.raises(WrongState, match=words):
            requeue(world, job)
    with pytest.raises(PermissionDenied):
        requeue(world, world.submit(), Caller("ada", is_admin=False))
