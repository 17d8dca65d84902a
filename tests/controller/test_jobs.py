import pytest

from instance_manager import AlreadyExists, InvalidInput, NotFound, Workload, WrongState
from instance_manager.controller.agents.assignments import assignments_for
from instance_manager.controller.commands.auth import Caller
from instance_manager.v1.agent_pb2 import Report
from tests.support.world import ADMIN, World, submission


def test_a_job_runs_and_then_leaves_the_live_tables(storage):
    world = World(storage)
    world.add_node("a", 1)
    job = world.submit(gpus=1, env={"SECRET": "s"})
    assert world.get(job).state == Workload.RUNNING
    assert world.starts[0].environment.variables["SECRET"] == "s"

    world.exit(job)

    assert (world.get(job).state, world.get(job).exit_code) == (Workload.SUCCEEDED, 0)
    assert not world.snapshot.workloads


def test_a_cancelled_jobs_gpu_is_held_until_its_processes_are_gone(world):
    world.add_node("a", 1)
    first, second = world.submit(gpus=1), world.submit(gpus=1)
    world.obeys_stop = False

    world.cancel(first)
    assert (world.get(first).state, world.gpus_of(second)) == (Workload.STOPPING, [])

    world.exit(first)
    assert (world.get(first).state, world.gpus_of(second)) == (Workload.CANCELLED, ["a-0"])


def test_cancelling_a_finished_job_leaves_its_outcome(world):
    world.add_node("a")
    job = world.submit()
    world.exit(job)

    world.cancel(job)

    assert world.get(job).state == Workload.SUCCEEDED


def test_a_failed_job_is_retried_after_a_back_off_until_its_retries_run_out(world):
    world.add_node("a")
    job = world.submit(retries=1)

    world.exit(job, 3)
    assert "exited with code 3" in world.reason(job)
    assert len(world.starts) == 1
    world.advance(1)
    world.exit(job, 4)

    assert (world.get(job).state, world.get(job).exit_code) == (Workload.FAILED, 4)


def test_one_failed_part_stops_its_gang_and_gives_the_job_its_code(world):
    world.add_node("a", 1)
    world.add_node("b", 1)
    job = world.submit(gpus=1, nodes=2)

    world.exit(job, 5, part=1)

    assert (world.get(job).state, world.get(job).exit_code) == (Workload.FAILED, 5)


def test_a_job_of_several_replicas_succeeds_when_the_last_has(world):
    world.add_node("a", 1)
    job = world.submit(gpus=1, replicas=2, min_replicas=1)

    world.exit(job, replica=0)
    assert world.get(job).state == Workload.RUNNING
    world.exit(job, replica=1)

    assert (world.get(job).state, len(world.starts)) == (Workload.SUCCEEDED, 2)


def test_an_attempt_counts_as_gone_only_in_a_report_that_knew_of_it(world):
    world.add_node("a", 1)
    before = world.snapshot.version
    world.silent.add("a")
    job = world.submit(gpus=1)

    world.loop.report("a", Report(applied_version=before))
    world.settle()
    assert world.get(job).state == Workload.STARTING

    world.loop.report("a", Report(applied_version=world.snapshot.version))
    world.settle()
    assert world.get(job).state == Workload.FAILED


def test_a_name_means_the_callers_own_latest_workload(world):
    ada = Caller("ada", is_admin=False)
    world.submit(name="train")
    latest = world.submit(name="train")
    world.submit(name="train", caller=ada)

    assert world.get("train").id == latest
    with pytest.raises(NotFound, match="someone else's job needs its id"):
        world.loop.workloads.find(world.snapshot, "train", Caller("bob", is_admin=False))


def test_a_job_does_not_hide_the_callers_service_of_the_same_name(world):
    service = world.serve("chat")
    world.submit(name="chat")

    assert world.get("chat").id == service


def test_applying_from_another_folder_restarts_nothing(world, tmp_path, monkeypatch):
    service = world.serve()
    monkeypatch.chdir(tmp_path)

    assert world.get(world.serve()).revision == 0
    assert (world.serve(working_dir="."), world.get(service).revision) == (service, 1)


def test_large_environments_are_sent_a_few_at_a_time(world):
    world.add_node("a")
    world.queue(replicas=20, env={"LARGE": "x" * 900_000})
    world.loop.run_once()

    assert assignments_for(world.storage, world.snapshot, "a")["a"].ByteSize() < 4 * 2**20
    world.settle()
    assert len(world.starts) == 20


def test_a_services_name_is_taken_until_it_is_cancelled(world):
    first = world.serve()
    again = [submission(kind="service", name="web")]

    with pytest.raises(AlreadyExists):
        world.loop.workloads.submit(again, ADMIN)
    world.cancel(first)
    assert world.loop.workloads.submit(again, ADMIN)[0].id != first


def test_only_a_service_scales_and_not_below_its_minimum(world):
    with pytest.raises(WrongState):
        world.scale(world.submit(), 2)
    with pytest.raises(InvalidInput, match="min_replicas"):
        world.scale(world.serve(replicas=3, min_replicas=2), 1)


@pytest.mark.parametrize(
    "options",
    [
        {"command": []},
        {"command": ["a\0b"]},
        {"command": ["x" * 300_000]},
        {"replicas": 0},
        {"replicas": 2, "min_replicas": 3},
        {"replicas": 2_000_000},
        {"gpus": 0.5, "gpu_memory": "1G"},
        {"gpus": 1000},
        {"memory": "999999T"},
        {"name": "x" * 200},
        {"env": {"A=B": "c"}},
    ],
)
def test_a_bad_spec_keeps_its_whole_batch_out(world, options):
    version = world.snapshot.version

    with pytest.raises(InvalidInput, match="workload 2 of 2"):
        world.loop.workloads.submit([submission(), submission(**options)], ADMIN)
    assert world.snapshot.version == version
