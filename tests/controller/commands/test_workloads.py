import datetime

import pytest

from instance_manager import (
    AlreadyExists,
    InvalidInput,
    NotFound,
    PermissionDenied,
    Workload,
    WrongState,
)
from instance_manager.controller.commands.auth import Caller
from instance_manager.v1.workload_service_pb2 import UpdateWorkloadRequest
from tests.support.world import ADMIN, latest_finished, submission

QUEUED, RUNNING = Workload.QUEUED, Workload.RUNNING


@pytest.fixture
def world(world):
    world.add_node("a", 4)
    return world


def update(world, job, **changes):
    world.loop.workloads.update(UpdateWorkloadRequest(workload=job, **changes), ADMIN)
    world.settle()


def states(world, *ids):
    return [world.get(key).state for key in ids]


def test_a_held_job_waits_until_it_is_released_and_can_be_changed_only_until_then(world):
    job = world.submit(hold=True)
    update(world, job, priority=7, time_limit_seconds=60)
    assert states(world, job) == [Workload.HELD]

    update(world, job, held=False)

    assert (world.starts[0].time_limit_seconds, world.get(job).spec.priority) == (60, 7)
    with pytest.raises(WrongState, match="not waiting"):
        update(world, job, held=True)


def test_a_job_does_not_start_before_its_start_time(world):
    start = datetime.datetime.fromtimestamp(world.clock.now + 5, datetime.UTC)
    job = world.submit(start=start.isoformat())

    world.advance(4)
    assert states(world, job) == [QUEUED]
    world.advance(1)
    assert states(world, job) == [RUNNING]


def test_a_dependant_starts_when_all_that_it_needs_has_succeeded_across_a_restart(world):
    first, second = world.submit(), world.submit(name="second")
    dependant = world.submit(after=[first, "second"])

    world.exit(first)
    world.restart()
    assert world.reason(dependant) == f"waiting for {first}, {second} to finish"
    world.exit(second)

    assert states(world, dependant, world.submit(after=first)) == [RUNNING] * 2


def test_a_failure_cancels_the_chain_of_dependants_with_the_reason(world):
    first = world.submit()
    second = world.submit(after=first)
    third, cleanup = world.submit(after=second), world.submit(after_any=second)

    world.exit(first, 1)

    assert [world.get(key).reason for key in (second, third)] == [
        f"its dependency {first} failed",
        f"its dependency {second} was cancelled",
    ]
    assert states(world, third, cleanup) == [Workload.CANCELLED, RUNNING]


def test_an_unknown_dependency_is_refused_and_one_in_the_same_submit_is_found(world):
    with pytest.raises(NotFound):
        world.submit(after="99")

    both = [submission(name="prepare"), submission(after="prepare")]
    first, second = world.loop.workloads.submit(both, ADMIN)

    assert second.spec.dependencies[0].workload == first.id


def test_an_arrays_members_start_independently_up_to_its_limit(world):
    array = world.submit(array="0-9%2", gpus=1, env={"SHARED": "yes"})
    report = world.submit(after=array)

    for index in range(10):
        assert len(world.starts) == min(index + 2, 10)
        world.exit(f"{array}_{index}")

    told = [order.environment.variables for order in world.starts[:10]]
    assert sorted((v["GIM_ARRAY_INDEX"], v["SHARED"]) for v in told) == [
        (str(n), "yes") for n in range(10)
    ]
    assert states(world, array, report) == [Workload.SUCCEEDED, RUNNING]


def test_an_array_is_cancelled_as_one_and_only_what_did_not_succeed_is_resubmitted(world):
    array = world.submit(array="1,3,5", name="sweep", env={"KEPT": "yes"})
    world.exit(f"{array}_3")

    world.cancel("sweep")
    assert world.get(array).reason == "1 succeeded, 2 cancelled"
    again = world.loop.workloads.resubmit(array, ADMIN, "")
    world.settle()

    assert again.members == [f"{again.id}_1", f"{again.id}_5"]
    assert world.starts[-1].environment.variables["KEPT"] == "yes"


def test_only_its_owner_can_resubmit_a_workload_and_only_once_it_has_finished(world):
    ada = Caller("ada", is_admin=False)
    job = world.submit(caller=ada)

    with pytest.raises(WrongState):
        world.loop.workloads.resubmit(job, ada, "")
    world.exit(job)
    with pytest.raises(PermissionDenied):
        world.loop.workloads.resubmit(job, ADMIN, "")


def test_a_users_job_is_still_a_users_when_an_admin_of_that_name_resubmits_it(world):
    world.exit(job := world.submit(caller=ADMIN._replace(is_admin=False), name="train"))

    again = world.loop.workloads.resubmit("train", ADMIN, "")

    assert (again.id != job, again.owner, again.owner_is_admin) == (True, ADMIN.name, False)


def test_a_repeated_submit_with_the_same_key_makes_one_workload(world):
    (first,) = world.loop.workloads.submit([submission()], ADMIN, key="k")
    world.restart()

    (second,) = world.loop.workloads.submit([submission()], ADMIN, key="k")

    assert (second.id, len(world.snapshot.workloads)) == (first.id, 1)
    with pytest.raises(AlreadyExists):
        world.loop.workloads.submit([submission(gpus=1)], ADMIN, key="k")


def test_finished_work_is_listed_latest_first_and_then_forgotten_without_a_trace(world):
    world.configure(keep_finished="2h")
    (job,) = world.loop.workloads.submit([submission(name="n", env={"A": "b"})], ADMIN, key="k")
    array = world.submit(array="0-1", project="p", name="sweep")
    for key in (f"{array}_1", job.id, f"{array}_0"):
        world.exit(key)
        world.clock.now += 1800

    def history(project=""):
        return [w.id for w in latest_finished(world.storage, world.clock.now, "", project)]

    assert (history(), history("p")) == (
        [f"{array}_0", job.id, f"{array}_1"],
        [f"{array}_0", f"{array}_1"],
    )
    world.clock.now += 3700
    world.settle()
    assert history() == [f"{array}_0"]

    world.clock.now += 3600
    world.settle()
    left = {name for name, entries in world.storage._read(None)[0].items() if entries}
    about_work = {"arrays", "environments", "log_tails", "own_names", "submit_keys"}
    assert [name for name in left if name in about_work or name.startswith("finished")] == []


def test_a_preemptor_that_is_held_gives_up_its_promise(world):
    world.submit(gpus=4, preemptible=True)
    world.obeys_stop = False
    urgent = world.submit(gpus=4, priority=5)
    assert world.get(urgent).promised_nodes == ["a"]

    update(world, urgent, held=True)

    assert world.get(urgent).promised_nodes == []


def test_an_array_with_no_member_waiting_cannot_be_held(world):
    with pytest.raises(WrongState):
        update(world, world.submit(array="0-1"), held=True)


def test_a_user_may_have_only_so_many_workloads_waiting(world):
    ada = Caller("ada", is_admin=False)
    world.configure(max_waiting_per_user=3)
    world.add_node("a", 1)
    running = world.submit(gpus=1, caller=ada)
    world.submit(gpus=1, array="1-3", caller=ada)

    with pytest.raises(InvalidInput, match="3 workloads waiting, and ada has 3"):
        world.queue(caller=ada)
    assert world.submit(gpus=1, hold=True)
    world.exit(running)
    assert world.submit(gpus=1, caller=ada)


def test_an_array_too_large_to_cancel_in_one_commit_is_refused(world):
    with pytest.raises(InvalidInput, match="32 MiB"):
        world.queue(command=["echo", "x" * 4000], array="0-9999")


def test_a_users_token_with_an_admins_name_does_not_own_the_admins_work(world):
    world.serve()

    with pytest.raises(PermissionDenied):
        world.serve(command=["mine"], caller=ADMIN._replace(is_admin=False))


@pytest.mark.parametrize("user", ["ada", ADMIN.name])
def test_an_admin_who_changes_a_users_service_passes_on_no_variable_of_their_shell(
    world, monkeypatch, user
):
    monkeypatch.setenv("WHOSE", "the user's")
    world.serve(inherit_env=True, caller=Caller(user, is_admin=False))
    monkeypatch.setenv("WHOSE", "the admin's")

    world.serve(inherit_env=True, command=["v2"])

    assert b"WHOSE=the user's" in world.starts[-1].environment.inherited
    assert world.starts[-1].command == ["v2"]


def test_rolling_back_does_not_undo_a_restart(world):
    service = world.serve(gpus=1)
    before = world.attempts_of(service)
    world.loop.workloads.restart(service, ADMIN)
    for command in (["other"], ["work"]):
        world.queue(kind="service", name="web", gpus=1, command=command)

    world.advance(10)
    assert len(after := world.attempts_of(service)) == 1 and after != before
