import pytest

from gim_storage import MAX_WRITES
from gim_storage.wrapped import WrappedStorage
from instance_manager import NotFound, Workload
from instance_manager.controller.commands.reservations import reserve
from instance_manager.state.snapshot import reservations_of
from instance_manager.state.tables import FINISHED, FINISHED_HOURS, finished_in
from instance_manager.v1.queue_service_pb2 import CreateReservationRequest
from tests.support.clocks import JumpingClock
from tests.support.world import ADMIN, World, latest_finished

HOUR, DAY, YEAR = 3_600, 86_400, 365 * 86_400


@pytest.fixture
def world(world):
    world.clock = JumpingClock()
    world.clock.now = 50 * YEAR
    world.restart()
    world.add_node("a", 4)
    return world


def finish(world, code=0, **options):
    world.exit(job := world.submit(**options), code)
    return job


def history(world):
    return [workload.id for workload in latest_finished(world.storage, world.clock.time(), "", "")]


def let_pass(world, seconds):
    world.clock.now += seconds
    world.settle()


def test_the_largest_purge_is_spread_over_small_commits_and_work_goes_on_meanwhile(world):
    class Counting(WrappedStorage):
        largest = 0

        def after_commit(self, writes, result):
            self.largest = max(self.largest, len(writes))

    hour, replicas = (
        int(world.clock.now // HOUR),
        [{"index": n, "parts": [{}]} for n in range(2_000)],
    )
    done = Workload(state=Workload.SUCCEEDED, finished_at=world.clock.now, ended=replicas)
    for number in range(1_000, 1_101):
        done.id = str(number)
        world.storage.commit([FINISHED.put(done.id, done), finished_in(hour).put(done.id, "root/")])
    world.storage = Counting(world.storage)
    world.restart()
    world.settle()
    world.clock.now += 31 * DAY

    job = world.queue(gpus=1)
    world.loop.heard("a")
    world.loop.run_once()
    assert world.nodes_of(job) == ["a"]
    assert 0 < len(history(world)) < 101
    world.settle()
    assert history(world) == []
    assert world.storage.largest < MAX_WRITES / 20


@pytest.mark.parametrize("jump", [YEAR, -YEAR])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_jump_of_the_clock_deletes_no_history_and_hides_no_job(world, jump, restarts):
    before = finish(world)
    let_pass(world, 2 * HOUR)
    world.clock.jump = jump
    if restarts:
        world.restart()
    during = finish(world)
    for _ in range(4):
        let_pass(world, 35)
    world.clock.jump = 0
    after = finish(world)
    let_pass(world, 35)
    assert history(world) == [after, during, before]

    let_pass(world, 31 * DAY)
    # One that finished while the clock was ahead is kept until that time has come.
    assert history(world) == [during] * (jump > 0)
    assert len(world.storage.get_all(FINISHED_HOURS.name)[0]) == (jump > 0)


def test_a_cluster_that_began_with_its_clock_ahead_lists_and_purges_later_work():
    world = World()
    world.clock = JumpingClock()
    world.clock.jump = YEAR
    world.restart()
    world.add_node("a")
    world.clock.jump = 0
    job = finish(world)
    let_pass(world, 2 * HOUR)
    assert history(world) == [job]
    let_pass(world, 30 * DAY)
    assert history(world) == []


def test_a_clock_that_stays_ahead_is_believed_after_a_day(world):
    job = finish(world)
    world.clock.jump = YEAR
    let_pass(world, 35)
    let_pass(world, DAY - 60)
    assert history(world) == [job]
    let_pass(world, 60)
    assert history(world) == []


def test_a_jump_of_the_clock_ends_no_reservation(world):
    reserve(world.loop.cluster, CreateReservationRequest(user="u", gpus=1, duration_seconds=HOUR))
    world.clock.jump = YEAR
    let_pass(world, 35)
    world.clock.jump = 0
    let_pass(world, 35)
    assert list(reservations_of(world.snapshot)) == ["r1"]
    let_pass(world, HOUR)
    assert list(reservations_of(world.snapshot)) == []


@pytest.mark.parametrize("last_ends_at_once", [False, True])
def test_an_array_has_failed_for_as_long_as_it_is_known(world, last_ends_at_once):
    world.configure(keep_finished="10m")
    array = world.submit(array="0-2", name="sweep")
    world.exit(f"{array}_0", 1)
    world.exit(f"{array}_1", 0)
    let_pass(world, 300)
    if last_ends_at_once:
        world.exit(f"{array}_2", 0)
    let_pass(world, 400)
    with pytest.raises(NotFound):
        world.get(f"{array}_1")
    if not last_ends_at_once:
        world.exit(f"{array}_2", 0)

    assert history(world) == [f"{array}_2"]
    assert (world.get(array).state, world.get(array).exit_code) == (Workload.FAILED, 1)
    assert world.get(world.submit(after=array)).state == Workload.CANCELLED
    again = world.loop.workloads.resubmit(array, ADMIN, "")
    assert again.members == [f"{again.id}_0"]

    world.cancel(again.id)
    let_pass(world, 700)
    left = ("finished_workloads", "arrays", "environments", "log_tails", "own_names")
    assert {table: keys for table in left if (keys := world.storage.get_all(table)[0])} == {}


def test_a_failed_array_whose_last_member_expires_during_a_wait_is_still_purged(world):
    world.configure(keep_finished="10m")
    array = world.submit(array="0-1")
    world.exit(f"{array}_0", 1)
    let_pass(world, 300)
    world.exit(f"{array}_1", 0)
    let_pass(world, 400)
    running = world.submit()

    world.clock.now += 300
    world.queue(after=running)  # Until it has been read, no failure may be purged.
    world.settle()
    let_pass(world, 60)

    assert [world.storage.get_all(table)[0] for table in (FINISHED.name, "arrays")] == [{}, {}]


def test_a_damaged_record_in_the_history_hides_no_other_and_is_purged_in_its_turn(world):
    damaged, sound = finish(world), finish(world)
    world.storage.update(FINISHED.name, damaged, b"\xff")
    assert history(world) == [sound]
    let_pass(world, 31 * DAY)
    assert world.storage.get_all(FINISHED.name)[0] == {}
