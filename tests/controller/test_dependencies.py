"""Dependencies are read, counted and released a few at a time, with the same outcome."""

import pytest

from instance_manager import NotFound
from instance_manager.controller import dependencies
from instance_manager.controller.commands.auth import Caller
from instance_manager.state.tables import FINISHED
from instance_manager.v1.workload_pb2 import Workload
from tests.support.world import ADMIN, World

ADA = Caller("ada", is_admin=False)


@pytest.fixture
def world(monkeypatch):
    """It has no node, so work that is released stays in the queue."""
    for limit in ("READS_PER_PASS", "COUNTS_PER_PASS", "WRITES_PER_PASS"):
        monkeypatch.setattr(dependencies, limit, 3)
    return World()


def waiting(world):
    return {k for k, record in world.snapshot.workloads.items() if record.value.awaits_dependencies}


def cancel(world, *ids):
    for workload_id in ids:
        world.loop.workloads.cancel(workload_id, ADMIN)


def test_a_wait_that_is_read_over_several_passes_ends_with_its_last_dependency(world):
    *others, last = [world.queue() for _ in range(10)]
    job = world.queue(after_any=[*others, last])
    world.loop.run_once()
    cancel(world, *others)  # Some have been read, and some have not.
    world.settle()
    assert waiting(world) == {job}

    world.cancel(last)

    assert not waiting(world)
    assert world.get(job).state == Workload.QUEUED


def test_a_short_list_is_not_read_behind_a_long_one(world):
    done = [world.queue() for _ in range(20)]
    cancel(world, *done)
    long, _ = world.queue(after_any=done), world.queue(ADA, after_any=done[0])

    world.loop.run_once()

    assert waiting(world) == {long}


def test_one_dependant_is_not_counted_behind_many(world):
    *popular, other = [world.queue() for _ in range(4)]
    many = {world.queue(after_any=popular) for _ in range(4)}
    world.submit(caller=ADA, after_any=other)
    cancel(world, *popular, other)

    world.loop.run_once()
    assert waiting(world) == many
    world.settle()
    assert not waiting(world)


def test_waits_end_by_priority_and_then_with_owners_taking_turns(world):
    first = world.queue()
    array = world.queue(array="1-12", after_any=first)
    world.queue(ADA, after_any=first)
    world.submit(after_any=first, priority=1)
    cancel(world, first)

    world.loop.run_once()
    assert waiting(world) == {f"{array}_{index}" for index in range(2, 13)}
    world.settle()
    assert not waiting(world)


def test_a_failure_is_not_purged_before_it_has_ended_every_wait(world):
    world.configure(keep_finished="1h")
    first = world.queue()
    array = world.submit(array="1-12", after=[*(world.queue() for _ in range(5)), first])
    cancel(world, first)
    world.clock.now += 3 * 3600
    world.restart()
    world.configure(keep_finished="1h")

    for _ in range(3):
        world.loop.run_once()
    assert waiting(world)
    assert FINISHED.get(world.storage, first)
    world.settle()

    assert world.get(array).state == Workload.CANCELLED


@pytest.mark.parametrize("options", [{}, {"array": "0-1"}])
def test_a_failure_that_is_due_for_the_purge_still_breaks_a_new_wait(world, options):
    world.configure(keep_finished="1h")
    cancel(world, first := world.queue(**options))
    world.settle()
    world.clock.now += 3 * 3600
    second = world.queue(after=first)

    world.settle()
    assert world.get(second).state == Workload.CANCELLED


@pytest.fixture(params=[{}, {"array": "0-1"}], ids=["job", "array"])
def expired_failure(world, request):
    world.configure(keep_finished="1h")
    cancel(world, failure := world.queue(**request.param))
    world.settle()
    world.clock.now += 2 * 3600
    return failure


def before_the_next_commit(world, monkeypatch, interloper):
    def commit(*arguments):
        monkeypatch.setattr(world.storage, "commit", real)
        interloper()
        return real(*arguments)

    real = world.storage.commit
    monkeypatch.setattr(world.storage, "commit", commit)


def test_a_submit_that_overtakes_the_purge_of_a_failure_is_cancelled(
    world, expired_failure, monkeypatch
):
    made = []
    before_the_next_commit(
        world, monkeypatch, lambda: made.append(world.queue(after=expired_failure))
    )

    world.settle()

    assert world.get(made[0]).state == Workload.CANCELLED
    with pytest.raises(NotFound):
        world.get(expired_failure)


def test_a_submit_that_the_purge_of_its_dependency_overtakes_is_refused(
    world, expired_failure, monkeypatch
):
    before_the_next_commit(world, monkeypatch, world.settle)

    with pytest.raises(NotFound, match=f"'{expired_failure}'"):
        world.queue(after=expired_failure)
    assert not world.snapshot.workloads


def test_a_wait_that_cannot_be_ended_holds_up_no_other_and_is_tried_again(world, monkeypatch):
    def end_wait(record, *rest):
        return 1 / 0 if record.value.id in bad else real(record, *rest)

    real, world.may_set_aside = dependencies._end_wait, True
    monkeypatch.setattr(dependencies, "_end_wait", end_wait)
    first = world.queue()
    bad = set([world.queue(after_any=first) for _ in range(8)][:4])
    world.cancel(first)
    assert waiting(world) == bad

    bad.clear()
    world.advance(2)

    assert not waiting(world)


def test_cancelled_waits_are_not_kept_for_as_long_as_their_dependency_lives(world):
    first = world.queue()
    for _ in range(30):
        world.cancel(world.submit(after=first))

    (watch,) = world.loop._dependencies._watches.values()
    assert len(watch.waits) < 10


@pytest.mark.parametrize(
    ("codes", "state"),
    [
        ([0], "CANCELLED"),
        ([1], "RUNNING"),
        ([0, 0], "CANCELLED"),
        ([1, 0], "RUNNING"),
        ([0, 1], "RUNNING"),
    ],
)
def test_after_a_failure_means_that_all_have_ended_and_not_all_well(world, codes, state):
    world.add_node("a")
    first = world.submit(**{"array": "0-1"} if codes[1:] else {})
    job = world.submit(after_failure=first)
    for member, code in zip(world.get(first).members or [first], codes, strict=True):
        assert waiting(world) == {job}
        world.exit(member, code)

    assert Workload.State.Name(world.get(job).state) == state
    assert (f"{first} succeeded" in world.get(job).reason) == (state == "CANCELLED")


def test_a_cancellation_counts_as_a_failure_even_once_it_has_been_purged(world):
    world.configure(keep_finished="1h")
    first, slow = world.queue(), world.queue()
    job = world.submit(after_failure=first, after_any=slow)
    world.cancel(first)
    world.clock.now += 3 * 3600
    world.advance(3)
    assert not FINISHED.get(world.storage, first)
    world.restart()

    world.cancel(slow)

    assert (world.get(job).state, waiting(world)) == (Workload.QUEUED, set())


def test_a_success_is_not_purged_before_the_wait_that_it_breaks_has_ended(world):
    world.configure(keep_finished="1h")
    world.add_node("a")
    world.exit(first := world.submit())
    world.clock.now += 3 * 3600

    assert world.get(world.submit(after_failure=first)).state == Workload.CANCELLED


def test_singletons_wait_for_all_of_their_owners_earlier_jobs_of_that_name(world):
    array = world.queue(name="x", array="0-1")
    first, second, third = (world.queue(name="x", singleton=True) for _ in range(3))
    world.queue(name="y", singleton=True)
    world.queue(name="x")
    world.submit(caller=ADA, name="x", singleton=True)
    assert waiting(world) == {first, second, third}
    assert world.reason(third) == "waiting for any earlier job named x to finish"

    world.cancel(second)
    world.cancel(f"{array}_1")
    assert waiting(world) == {first, third}
    world.restart()
    world.cancel(f"{array}_0")
    assert waiting(world) == {third}
    world.cancel(first)
    assert not waiting(world)


def test_a_singleton_array_waits_for_its_dependencies_too_and_runs_one_member_at_a_time(world):
    world.add_node("a")
    array = world.submit(name="x", singleton=True, array="0-1", after=(first := world.submit()))
    assert len(waiting(world)) == 2

    world.exit(first)

    assert world.get(array).reason == "1 queued, 1 running"
