import pytest

from instance_manager import InvalidInput, Workload
from instance_manager.common.capabilities import KEEP
from instance_manager.common.errors import WrongState
from instance_manager.v1.agent_pb2 import CollectStatus
from instance_manager.v1.workload_pb2 import Part
from tests.support.world import ADMIN

A, B, C = (letter * 64 for letter in "abc")
LOST_SECONDS, COLLECT_SECONDS = 125, 600


@pytest.fixture
def world(world):
    for name in "ab":
        world.add_node(name, 1, capabilities=[KEEP])
    return world


def answer(world, owed, tree_id=None, **fields):
    if tree_id is not None:
        fields |= {"state": CollectStatus.STORED, "tree_id": tree_id}
    world.attempts[owed.node][owed.attempt_id].collect.CopyFrom(CollectStatus(**fields))
    world.settle()


def end(world, job, code=0):
    world.exit(job, code)
    return world.get(job).owed[-1]


def trees(world, job):
    return [kept.tree_id for kept in world.get(job).kept]


def test_success_and_dependants_wait_for_the_files_and_the_gpu_does_not(world):
    job = world.submit(gpus=1, keep="out", node="a")
    dependant, other = world.submit(after=job), world.submit(gpus=1, node="a")

    owed = end(world, job)

    states = [world.get(each).state for each in (job, dependant, other)]
    assert states == [Workload.RUNNING, Workload.QUEUED, Workload.RUNNING]
    assert "storing its kept files from a" in world.reason(job)
    with pytest.raises(WrongState):
        world.loop.fleet.remove("a")
    answer(world, owed, A)
    assert (world.get(job).state, world.get(job).exit_code) == (Workload.SUCCEEDED, 0)
    assert world.get(dependant).state == Workload.RUNNING


def test_a_retry_waits_for_the_files_and_finding_none_keeps_the_checkpoint(world):
    job = world.submit(keep="out", retries=2)
    owed = end(world, job, 1)
    world.advance(30)
    assert len(world.starts) == 1

    answer(world, owed, A)
    answer(world, end(world, job, 1), "", detail="there was nothing at 'out'")
    world.advance(30)

    assert [start.kept_trees for start in world.starts] == [[""], [A], [A]]


def test_a_cancelled_job_finishes_once_stored_and_a_resubmit_goes_on_from_there(world):
    world.cancel(job := world.submit(keep="out"))
    assert world.get(job).state == Workload.STOPPING

    answer(world, world.get(job).owed[0], A)
    world.loop.workloads.resubmit(job, ADMIN, "")
    world.settle()

    assert world.get(job).state == Workload.CANCELLED
    assert world.starts[-1].kept_trees == [A]


def test_progress_and_a_new_leader_move_the_deadline_and_a_stall_fails_the_job(world):
    owed = end(world, job := world.submit(keep="out", retries=3), 1)
    world.advance(COLLECT_SECONDS - 10)
    answer(world, owed, sent_bytes=2)
    world.advance(COLLECT_SECONDS - 10)
    answer(world, owed, sent_bytes=1, folder="/work", detail="the disk is full")
    assert f"from {owed.node} (the disk is full)" in world.reason(job)
    world.advance(COLLECT_SECONDS - 10)
    world.restart()
    world.advance(COLLECT_SECONDS - 10)
    assert world.get(job).state == Workload.QUEUED

    world.advance(30)

    assert world.get(job).state == Workload.FAILED
    assert f"(the disk is full); they are in /work on {owed.node}" in world.get(job).reason
    assert job not in world.snapshot.workloads


def test_the_time_for_which_the_server_was_frozen_does_not_count(world):
    owed = end(world, job := world.submit(keep="out"))
    world.advance(5)
    world.clock.now += 2 * COLLECT_SECONDS
    world.advance(5)

    answer(world, owed, A)

    assert world.get(job).state == Workload.SUCCEEDED


def test_a_lost_node_is_not_waited_for_and_its_late_files_replace_no_newer_ones(world):
    job = world.submit(keep="out", retries=1)
    late = end(world, job, 1)
    world.silent.add(late.node)
    world.advance(LOST_SECONDS)
    answer(world, end(world, job), B)
    assert world.get(job).state == Workload.SUCCEEDED

    world.silent.clear()
    answer(world, late, A)

    assert trees(world, job) == [B]
    assert job not in world.snapshot.workloads


def test_a_job_whose_results_are_on_a_lost_node_fails_and_gets_them_if_that_returns(world):
    owed = end(world, job := world.submit(keep="out"))
    world.silent.add(owed.node)
    world.advance(LOST_SECONDS)
    assert world.get(job).state == Workload.FAILED
    assert "the node is lost" in world.get(job).reason

    world.silent.clear()
    answer(world, owed, A)

    assert (world.get(job).state, trees(world, job)) == (Workload.FAILED, [A])


def test_a_job_whose_results_are_on_a_lost_node_uses_a_retry(world):
    job = world.submit(keep="out", retries=2)
    answer(world, end(world, job, 1), A)
    world.advance(30)
    world.silent.add(end(world, job).node)
    world.advance(LOST_SECONDS)
    assert [start.kept_trees for start in world.starts] == [[""], [A], [A]]
    assert [replica.failures for replica in world.get(job).replicas] == [2]

    answer(world, end(world, job), B)

    assert (world.get(job).state, trees(world, job)) == (Workload.SUCCEEDED, [B])


def test_a_gang_whose_results_are_on_lost_nodes_uses_only_one_retry(world):
    world.exit(job := world.submit(keep="out", nodes=2, gpus=1, retries=1), 0)
    world.exit(job, 0, part=1)
    world.silent.update("ab")

    world.advance(LOST_SECONDS)

    assert (world.get(job).state, world.get(job).ended[0].failures) == (Workload.QUEUED, 1)


@pytest.mark.parametrize(("retries", "state"), [(0, Workload.FAILED), (1, Workload.QUEUED)])
def test_a_gang_cannot_succeed_without_the_files_of_a_part_that_ended_first(world, retries, state):
    job = world.submit(keep="out", nodes=2, gpus=1, retries=retries)
    world.silent.add(end(world, job).node)
    world.obeys_stop = False
    world.advance(LOST_SECONDS)

    (other,) = (world.attempts[name] for name in {"a", "b"} - world.silent)
    for status in other.values():
        world.end_attempt(status.attempt_id, 0)
        status.exit.unprompted = True
    world.settle()
    answer(world, world.get(job).owed[-1], A)

    assert world.get(job).state == state


@pytest.mark.parametrize(("keep", "state"), [([], Workload.SUCCEEDED), (["out"], Workload.QUEUED)])
def test_a_lead_that_has_finished_cannot_succeed_without_another_parts_files(world, keep, state):
    job, world.obeys_stop = world.submit(keep=keep, nodes=2, gpus=1, lead_only=True), False
    lead, other = world.nodes_of(job)
    (status,) = world.attempts[lead].values()
    status.state, status.exit.code, status.exit.unprompted = Part.ENDED, 0, True
    world.settle()
    for owed in world.get(job).owed:
        answer(world, owed, A)

    world.silent.add(other)
    world.advance(LOST_SECONDS / 2)
    world.loop.fleet.remove(other)
    world.settle()

    assert world.get(job).state == state


def test_a_replica_that_loses_one_node_goes_on_from_the_files_of_the_others(world):
    job = world.submit(keep="out", nodes=2, gpus=1, retries=1)
    world.silent.add(world.nodes_of(job)[1])
    world.add_node("c", 1, capabilities=[KEEP])
    world.add_node("d", 1, capabilities=[KEEP])
    world.obeys_stop = False
    world.advance(LOST_SECONDS)
    world.obeys_stop = True
    world.settle()
    assert len(world.starts) == 2

    answer(world, world.get(job).owed[0], C)

    assert [(start.rank, start.kept_trees) for start in world.starts[2:]] == [
        (0, [C, ""]),
        (1, [C, ""]),
    ]


def test_an_attempt_that_never_ran_owes_nothing(world):
    world.silent.update("ab")
    job = world.submit(keep="out")
    world.cancel(job)
    world.silent.clear()
    world.settle()

    assert (world.get(job).state, world.starts) == (Workload.CANCELLED, [])


def test_a_service_cannot_keep_files(world):
    with pytest.raises(InvalidInput, match="only a job"):
        world.serve(keep="out")
