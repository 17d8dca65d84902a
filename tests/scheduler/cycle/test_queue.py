import pytest

from instance_manager import PermissionDenied, Workload, WrongState
from instance_manager.controller.commands.auth import Caller
from instance_manager.controller.commands.reservations import cancel_reservation, reserve
from instance_manager.scheduler.placement.placer import Placer
from instance_manager.state.snapshot import reservations_of
from instance_manager.state.usage import usage_so_far
from instance_manager.v1.queue_service_pb2 import CreateReservationRequest
from tests.support.cloud import CloudWorld, pool
from tests.support.slow import slow
from tests.support.world import ADMIN, submission

ADA, BOB = Caller("ada", is_admin=False), Caller("bob", is_admin=False)


def running(world, *ids):
    return [world.get(key).state == Workload.RUNNING for key in ids]


def reserve_for_ada(world, gpus, starts_in, lasting=3600):
    request = CreateReservationRequest(user="ada", gpus=gpus, duration_seconds=lasting)
    request.start = world.clock.now + starts_in
    return reserve(world.loop.cluster, request)


def test_among_equal_priorities_the_user_who_has_used_less_goes_first(world):
    world.add_node("a", 1)
    first, second = (world.submit(gpus=1, caller=ADA) for _ in range(2))
    bobs = world.submit(gpus=1, caller=BOB)

    world.advance(10)
    world.exit(first)

    assert running(world, second, bobs) == [False, True]


def test_work_that_arrives_together_starts_in_turn_and_not_past_a_held_node(world):
    world.add_node("a", 4)
    early, large, late = (world.queue(gpus=count) for count in (1, 4, 1))
    urgent = world.queue(gpus=1, priority=5)

    plan = world.scheduler().plan(world.snapshot, world.clock.now)
    world.settle()

    assert [decision.workload_id for decision in plan.decisions] == [urgent, early]
    assert running(world, large, late) == [False, False]


def test_work_whose_placement_was_not_committed_is_placed_again(world):
    world.add_node("a", 1)
    job, scheduler = world.queue(gpus=1), world.scheduler()

    plans = [scheduler.plan(world.snapshot, world.clock.now) for _ in range(2)]

    assert [decision.workload_id for decision in plans[0].decisions] == [job]
    assert plans[1] == plans[0]


def test_past_usage_fades_and_the_total_does_not(world):
    world.configure(usage_half_life="10s")
    world.add_node("a", 2)
    job = world.submit(gpus=2, caller=ADA, project="vision")
    world.advance(10)
    world.exit(job)

    (usage,) = usage_so_far(world.snapshot, world.clock.now + 20, 10)

    assert (usage.user, usage.project) == ("ada", "vision")
    assert (usage.gpu_seconds, usage.recent_gpu_seconds) == (20, 5)


def test_only_an_admin_may_pass_the_priority_ceiling(world):
    world.configure(max_user_priority=5)

    with pytest.raises(PermissionDenied, match="above 5"):
        world.submit(priority=6, caller=ADA)
    assert world.get(world.submit(priority=6)).spec.priority == 6


def test_a_large_job_at_the_head_is_not_starved_by_small_ones(world):
    world.add_node("a", 8)
    early = [world.submit(gpus=1) for _ in range(2)]
    large = world.submit(gpus=8, priority=100)

    late = world.submit(gpus=1, priority=1)
    assert world.reason(late) == f"room is held for workload {large}"
    for job in early:
        world.exit(job)

    assert running(world, large, late) == [True, False]


def test_work_goes_ahead_where_it_cannot_delay_the_head(world):
    world.add_node("a", 8)
    world.add_node("small", 1)
    world.submit(gpus=4, time="1h")
    world.submit(gpus=7)

    spare, elsewhere, too_many = (world.submit(gpus=1) for _ in range(3))
    too_long, short = world.submit(gpus=1, time="61m"), world.submit(gpus=1, time="50m")
    no_gpu = world.submit(cpus=1)

    assert running(world, spare, elsewhere, short, no_gpu) == [True] * 4
    assert running(world, too_many, too_long) == [False] * 2
    assert "--time of at most 59m" in world.reason(too_long)


def test_nothing_is_held_for_a_job_that_services_will_always_keep_out(world):
    world.add_node("a", 8)
    world.serve(gpus=1)
    world.submit(gpus=8, priority=1)

    assert running(world, world.submit(gpus=7)) == [True]


@pytest.mark.parametrize("jobs", [1_000, slow(10_000)])
def test_blocked_jobs_are_not_tried_again_until_room_appears(world, monkeypatch, jobs):
    world.add_node("a", 2)
    world.submit(gpus=2)
    world.loop.workloads.submit([submission(gpus=1 + n % 2) for n in range(jobs)], ADMIN)
    world.loop.run_once()
    tries = []
    monkeypatch.setattr(Placer, "place", lambda *arguments: tries.append(arguments) or ())

    world.queue(gpus=1)
    world.clock.now += 1
    world.loop.run_once()

    assert tries == []


def test_a_gang_preempts_one_job_and_starts_only_once_it_has_gone(world):
    world.add_node("a", 2)
    low = world.submit(gpus=2, preemptible=True)
    world.add_node("b", 2)
    world.obeys_stop = False

    gang = world.submit(gpus=2, nodes=2, priority=5)
    rival = world.submit(gpus=1, priority=9, time="1s")
    assert "preempted on a, b is stopping" in world.reason(gang)
    assert world.nodes_of(gang) == world.nodes_of(rival) == []

    world.exit(low, 143)
    assert running(world, gang, rival) == [True, False]
    assert world.get(low).state == Workload.QUEUED


def test_a_service_gives_up_exactly_the_replicas_needed_and_never_its_minimum(world):
    world.add_node("a", 8)
    service = world.serve(gpus=1, replicas=8, min_replicas=6)

    jobs = [world.submit(gpus=1, priority=1)]
    assert world.get(service).ready_replicas == 7
    jobs += [world.submit(gpus=1, priority=1) for _ in range(2)]

    assert (running(world, *jobs), world.get(service).ready_replicas) == ([True, True, False], 6)


@pytest.mark.parametrize(("needed", "stopped"), [(1, [1]), (2, [4]), (4, [4]), (5, [1, 4])])
def test_the_fewest_and_smallest_victims_are_taken(world, needed, stopped):
    world.add_node("a", 8)
    jobs = [(size, world.submit(gpus=size, preemptible=True)) for size in (1, 1, 4, 1, 1)]

    assert running(world, world.submit(gpus=needed, priority=1)) == [True]
    assert sorted(size for size, job in jobs if world.get(job).ended) == stopped


@pytest.mark.parametrize(
    ("other", "newcomer"),
    [
        ({}, {"priority": 1}),
        ({"preemptible": True}, {}),
        ({"preemptible": True}, {"priority": 1, "gpus": 2}),
    ],
)
def test_nothing_is_preempted_unless_it_is_marked_is_lower_and_would_make_room(
    world, other, newcomer
):
    world.add_node("a", 2)
    jobs = world.submit(gpus=1), world.submit(gpus=1, **other)

    world.submit(**{"gpus": 1, **newcomer})

    assert running(world, *jobs) == [True, True]


def test_an_urgent_job_replaces_its_own_teams_within_the_quota(world):
    world.configure(project_quotas={"team": {"gpus": 3}})
    world.add_node("a", 8)
    low = world.submit(gpus=2, project="team", preemptible=True)
    world.obeys_stop = False

    high = world.submit(gpus=2, project="team", priority=1)
    assert world.nodes_of(high) == []
    world.exit(low, 143)

    assert running(world, low, high) == [False, True]
    assert world.reason(low) == "over the quota of project team: 2 of 3 GPUs, and it needs 2"


def test_quotas_limit_each_user_and_hold_up_nobody_else(world):
    world.configure(user_quotas={"*": {"running_jobs": 1}, "bob": {"gpus": "1.5"}})
    world.add_node("a", 8)

    adas = [world.queue(gpus=1, caller=ADA) for _ in range(2)]
    bobs = [world.queue(gpus=0.5, caller=BOB) for _ in range(4)]
    world.settle()

    assert running(world, *adas, *bobs) == [True, False, True, True, True, False]


def test_two_schedulers_cannot_pass_a_quota_together(world):
    world.configure(user_quotas={"ada": {"gpus": 1}})
    world.add_node("a", 1)
    world.add_node("b", 1)
    world.queue(gpu_uuids="a-0", caller=ADA)
    commit = world.decide()

    world.submit(gpu_uuids="b-0", caller=ADA, priority=1)

    assert commit() == 0


def test_a_lost_nodes_claims_leave_the_quota(world):
    world.configure(user_quotas={"ada": {"gpus": 1}})
    world.add_node("a", 1)
    world.submit(gpus=1, caller=ADA)
    world.add_node("b", 1)
    second = world.submit(gpus=1, caller=ADA)

    world.silent.add("a")
    world.advance(121)

    assert world.nodes_of(second) == ["b"]


def test_a_job_whose_lost_node_returns_waits_for_its_quota_again(world):
    world.configure(user_quotas={"ada": {"running_jobs": 1}})
    world.add_node("a", 2)
    first = world.submit(gpu_uuids="a-0,a-1", gpus=1, retries=1, caller=ADA)
    world.add_node("b", 1)
    second = world.submit(gpus=1, caller=ADA)
    world.silent.add("a")
    world.advance(121)

    world.silent.clear()
    world.obeys_stop = False
    world.advance(2)
    world.obeys_stop = True
    world.settle()

    assert running(world, first, second) == [False, True]


@pytest.mark.parametrize(
    "blocked", [{"hold": True}, {"start": "+1h"}, {"after": "1"}, {"project": "p"}]
)
def test_no_machine_is_launched_for_work_that_may_not_start(blocked):
    world = CloudWorld(pool(), queue={"project_quotas": {"p": {"gpus": 0}}})
    world.submit(hold=True)

    world.submit(gpus=1, **blocked)

    assert world.cloud.calls["launch"] == 0


def test_others_work_that_could_run_into_a_reservation_waits(world):
    world.add_node("a", 8)
    made = reserve_for_ada(world, 8, starts_in=420).reservation

    long, short = (
        world.submit(gpus=8, time="5h", caller=BOB),
        world.submit(gpus=4, time="5m", caller=BOB),
    )
    own = world.submit(gpus=4, caller=ADA)

    assert running(world, long, short, own) == [False, True, True]
    for job in (short, own):
        world.exit(job)
    assert f"reserved for ada ({made.id})" in world.reason(long)
    cancel_reservation(world.loop.cluster, made.id)
    world.settle()
    assert running(world, long) == [True]


def test_a_reservation_leaves_the_other_gpus_alone_and_ends_by_itself(world):
    world.add_node("a", 3)
    reserve_for_ada(world, 2, starts_in=0, lasting=5)

    first, second = (world.submit(gpus=1, caller=BOB) for _ in range(2))
    assert running(world, first, second) == [True, False]

    world.advance(5)
    assert (running(world, second), dict(reservations_of(world.snapshot))) == ([True], {})


def test_overbooking_is_refused_and_busy_gpus_are_taken_last(world):
    world.add_node("a", 3)
    holder = world.submit(gpu_uuids="a-0")

    assert reserve_for_ada(world, 2, starts_in=100).overlapping_workloads == []
    with pytest.raises(WrongState, match="only 1 such GPU"):
        reserve_for_ada(world, 2, starts_in=3000)
    assert reserve_for_ada(world, 3, starts_in=3700).overlapping_workloads == [holder]


def test_a_placement_decided_before_a_reservation_does_not_land(world):
    world.add_node("a", 1)
    world.queue(gpus=1, caller=BOB)
    commit = world.decide()

    reserve_for_ada(world, 1, starts_in=60)

    assert commit() == 0


def test_a_hold_does_not_lock_an_owner_out_of_their_reservation(world):
    world.add_node("a", 4)
    reserve_for_ada(world, 2, starts_in=0)
    world.submit(gpus=2, caller=BOB)
    world.submit(gpus=2, priority=1, caller=BOB)

    assert running(world, world.submit(gpus=2, caller=ADA)) == [True]


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_nominated_job_whose_room_was_lost_waits_for_other_jobs_and_stops_nobody_else(
    world, is_restarted
):
    world.obeys_stop, world.may_shrink = False, True
    world.add_node("a", 3, cpus=8)
    world.submit(gpus=1, cpus=2, preemptible=True)
    steady = world.submit(gpus=1, cpus=4)
    urgent = world.submit(gpus=2, cpus=4, priority=5)
    assert list(world.get(urgent).promised_nodes) == ["a"]
    if is_restarted:
        world.restart()
    world.add_node("a", 3, cpus=6)
    world.add_node("b", 1)

    assert world.nodes_of(world.submit(gpus=1)) == ["b"]
    world.obeys_stop = True
    world.exit(steady)
    assert world.nodes_of(urgent) == ["a"]


def test_nothing_is_preempted_for_room_that_is_on_its_way(world):
    for name in "ab":
        world.add_node(name, 4)
    large = [world.submit(gpus=4, preemptible=True) for _ in range(2)]
    world.obeys_stop = False

    for _ in range(2):
        world.submit(gpus=1, priority=5)

    assert sorted(running(world, *large)) == [False, True]


def test_several_urgent_jobs_preempt_on_one_node_at_once(world):
    world.add_node("a", 4)
    small = [world.submit(gpus=1, preemptible=True) for _ in range(4)]
    world.obeys_stop = False

    for _ in range(3):
        world.submit(gpus=1, priority=5)

    assert sum(running(world, *small)) == 1


def test_a_job_that_may_not_preempt_does_not_hide_its_like_that_may(world):
    world.add_node("a", 4)
    world.submit(gpus=4, preemptible=True)
    reserve_for_ada(world, 4, starts_in=0)

    jobs = [world.submit(gpus=4, priority=5, caller=caller) for caller in (BOB, ADA)]

    assert running(world, *jobs) == [False, True]


def test_a_large_job_is_not_starved_of_quota_by_its_owners_small_ones(world):
    world.configure(user_quotas={"ada": {"gpus": 2}})
    world.add_node("a", 8)
    early = [world.submit(gpus=1, caller=ADA) for _ in range(2)]
    world.submit(gpus=3, priority=9, caller=ADA)  # It can never run, and holds nothing up.
    large, late = world.submit(gpus=2, priority=5, caller=ADA), world.submit(gpus=1, caller=ADA)

    world.exit(early[0])
    assert (
        world.reason(late) == f"what is left of the quota of user ada is saved for workload {large}"
    )
    world.exit(early[1])

    assert running(world, large, late) == [True, False]


@pytest.mark.parametrize("yields", [{"preemptible": True}, {"min_replicas": 1}])
def test_room_is_held_beside_a_service_that_can_be_preempted(world, yields):
    world.add_node("a", 4)
    world.serve(gpus=1, replicas=2, **yields)
    first, second = (world.submit(gpus=1) for _ in range(2))
    large, small = world.submit(gpus=3, priority=1), world.submit(gpus=1)

    world.exit(first)
    assert running(world, small) == [False]
    world.exit(second)

    assert running(world, large) == [True]


def test_nothing_is_held_beside_a_service_that_cannot_spare_enough(world):
    world.add_node("a", 4)
    world.serve(gpus=1, replicas=2, min_replicas=1)
    world.submit(gpus=1)

    large, small = world.submit(gpus=4, priority=1), world.submit(gpus=1)

    assert running(world, large, small) == [False, True]


def test_a_reservations_owner_takes_the_reserved_gpus_first(world):
    world.add_node("a", 2)
    blocker = world.submit(gpu_uuids="a-0")
    reserve_for_ada(world, 1, starts_in=0)
    world.cancel(blocker)

    own, others = world.submit(gpus=1, caller=ADA), world.submit(gpus=1, caller=BOB)

    assert (world.gpus_of(own), world.gpus_of(others)) == (["a-1"], ["a-0"])


def test_a_pool_grows_for_work_that_only_a_reservation_keeps_waiting():
    world = CloudWorld(pool())
    world.add_node("a", 2)
    reserve_for_ada(world, 2, starts_in=0)

    job = world.submit(gpus=2, caller=BOB)
    world.advance(5)

    assert (running(world, job), len(world.cloud.machines)) == ([True], 1)


def test_a_pool_grows_for_work_behind_a_job_that_its_machines_cannot_hold():
    world = CloudWorld(pool())
    world.add_node("a", 8)
    world.submit(gpus=1)

    large, small = world.submit(gpus=8), world.submit(gpus=2)
    world.advance(5)

    assert (running(world, large, small), len(world.cloud.machines)) == ([False, True], 1)


@pytest.mark.parametrize(
    ("holder", "large"),
    [
        ({}, {"gpus": 6, "caller": ADA}),
        ({}, {"gpus": 6, "node_labels": {"no": "such"}}),
        ({"kind": "service", "name": "web"}, {"gpus": 6}),
    ],
)
def test_no_quota_is_saved_up_for_a_job_that_could_never_start(world, holder, large):
    world.configure(project_quotas={"p": {"gpus": 8}}, user_quotas={"ada": {"gpus": 4}})
    world.add_node("a", 16)
    world.submit(gpus=4, project="p", **holder)
    world.submit(project="p", priority=1, **large)

    assert running(world, world.submit(gpus=1, project="p", caller=BOB)) == [True]
