from collections import Counter

import pytest

from instance_manager import Workload
from instance_manager.common.units import GIB
from instance_manager.controller.agents.assignments import assignments_for, endpoints_of
from instance_manager.scheduler.cycle import scale_down
from instance_manager.scheduler.placement.scorer import Scorer
from instance_manager.scheduler.placement.scoring import Maxima
from instance_manager.scheduler.scheduler import Scheduler
from tests.support.world import ADMIN, World, submission


def fleet(world, names, gpus=1, **options):
    for name in names:
        world.add_node(name, gpus, **options)


def revisions(world, service):
    return sorted(replica.revision for replica in world.get(service).replicas)


def roll(world, service, seconds):
    """The fewest replicas that were ready at any commit on the way."""
    since = world.snapshot.version
    world.advance(seconds)
    changes, _ = world.storage.changes(since, tables=["workloads"])
    return min(Workload.FromString(c.value).ready_replicas for c in changes if c.key == service)


def test_with_its_minimum_met_a_service_takes_what_fits_and_grows_later(world):
    fleet(world, "abc")
    blocker = world.submit(gpus=1)

    service = world.serve(gpus=1, replicas=5, min_replicas=2)
    assert (world.get(service).state, world.get(service).ready_replicas) == (Workload.RUNNING, 2)

    world.exit(blocker)
    assert world.get(service).ready_replicas == 3
    world.add_node("d", 1)
    assert world.get(service).ready_replicas == 4


@pytest.mark.parametrize("minimum", [{"min_replicas": 4}, {}])
def test_below_its_minimum_a_service_claims_nothing(world, minimum):
    fleet(world, "abc")

    service = world.serve(gpus=1, replicas=5, **minimum)

    assert (world.get(service).state, world.nodes_of(service)) == (Workload.QUEUED, [])
    assert world.reason(service).startswith("room for 3 of the")


def test_a_failed_scale_up_leaves_running_replicas_alone(world):
    fleet(world, "a")
    service = world.serve(gpus=1)
    attempts = world.attempts_of(service)

    world.scale(service, 2)

    assert (world.attempts_of(service), world.get(service).state) == (attempts, Workload.DEGRADED)
    assert world.reason(service) == "1 node: 0 GPUs free, 1 needed"


def test_a_loss_below_the_minimum_leaves_the_rest_running(world):
    fleet(world, "abc")
    service = world.serve(gpus=1, replicas=3)

    world.silent.add("c")
    world.advance(121)

    assert (world.get(service).ready_replicas, len(world.starts)) == (2, 3)


def test_a_pass_with_nothing_new_changes_nothing(world):
    fleet(world, "ab")
    world.serve(gpus=1, replicas=3, min_replicas=1)
    world.submit(gpus=8)
    version = world.snapshot.version

    world.advance(30)

    assert world.snapshot.version == version


def test_a_waiting_crowd_does_not_hide_a_job_that_can_run(world):
    world.add_node("full", 1, pool="busy")
    world.add_node("empty", 1, pool="quiet")
    world.loop.workloads.submit([submission(gpus=1, pool="busy")] * 10_000, ADMIN)
    last = world.queue(gpus=1, pool="quiet")

    world.loop.run_once()

    assert world.nodes_of(last) == ["empty"]


def test_services_spread_over_nodes_and_then_share_them(world):
    fleet(world, "abc", gpus=4)

    assert Counter(world.nodes_of(world.serve(gpus=1, replicas=6))) == dict.fromkeys("abc", 2)


def test_binpack_fills_the_tightest_gpu(world):
    fleet(world, "ab", gpus=2)
    world.submit(gpu_uuids="b-1", gpus=0.5)

    assert world.gpus_of(world.serve(gpus=0.25, replicas=2, strategy="binpack")) == ["b-1"] * 2


def test_replicas_per_node_can_be_limited(world):
    fleet(world, "ab", gpus=4)

    service = world.serve(gpus=1, replicas=5, min_replicas=1, max_replicas_per_node=2)

    assert Counter(world.nodes_of(service)) == {"a": 2, "b": 2}
    assert world.reason(service) == "at most 2 replicas to a node"


def test_a_replacement_prefers_a_node_that_holds_the_artifact(world):
    fleet(world, "a")
    service = world.serve(gpus=1, artifact="org/model")
    fleet(world, "b")
    fleet(world, "c", artifacts=["org/model"])
    assert world.nodes_of(service) == ["a"]

    world.exit(service, 1)
    world.advance(1)

    assert world.nodes_of(service) == ["c"]


def test_a_crashing_replica_backs_off_for_longer_each_time(world):
    fleet(world, "a")
    service, pauses = world.serve(), []

    for _ in range(4):
        world.exit(service, 1)
        ended = world.clock.now
        while not world.nodes_of(service):
            world.advance(1)
        pauses.append(world.clock.now - ended)

    assert pauses == [1, 2, 4, 8]


def test_scaling_down_drops_unplaced_replicas_first(world):
    fleet(world, "ab")
    service = world.serve(gpus=1, replicas=4, min_replicas=1)
    attempts = world.attempts_of(service)

    world.scale(service, 2)

    assert world.attempts_of(service) == attempts


def test_scaling_down_keeps_the_healthy_replica(world):
    fleet(world, "ab")
    service = world.serve(gpus=1, replicas=2)
    world.silent.add("b")
    world.advance(21)

    world.scale(service, 1)

    assert [r.parts[0].node for r in world.get(service).replicas if not r.stop_cause] == ["a"]


def test_scaling_down_drops_the_offloaded_replica(world):
    world.add_node("a", 1, size=40 * GIB)
    world.add_node("b", 1, size=20 * GIB)
    service = world.serve(gpu_memory="40G", layers=40, min_gpu_layers=1, replicas=2)

    world.scale(service, 1)

    assert world.nodes_of(service) == ["a"]


def test_scaling_down_a_spread_does_not_empty_a_node(world):
    fleet(world, "a", gpus=2)
    service = world.serve(gpus=1, replicas=4, min_replicas=1)
    fleet(world, "b", gpus=2)

    world.scale(service, 2)

    assert world.nodes_of(service) == ["a", "b"]


def test_a_large_scale_down_is_shared_among_passes_and_stays_spread(world, monkeypatch):
    monkeypatch.setattr(scale_down, "_MOST_SCORES", 200)
    fleet(world, "abcd")
    service = world.serve(replicas=40, strategy="spread")

    world.loop.workloads.scale(service, 8, ADMIN)
    world.loop.run_once()
    assert sum(bool(replica.stop_cause) for replica in world.get(service).replicas) == 5
    world.settle()

    assert Counter(world.nodes_of(service)) == dict.fromkeys("abcd", 2)


def test_a_service_scales_to_zero_and_back(world):
    fleet(world, "ab")
    service = world.serve(gpus=1, replicas=2, min_replicas=1)

    world.scale(service, 0)
    assert (world.get(service).state, world.nodes_of(service)) == (Workload.IDLE, [])
    world.scale(service, 2)
    assert world.get(service).ready_replicas == 2


def test_with_room_a_roll_over_never_drops_a_ready_replica(world):
    fleet(world, "abcd")
    service = world.serve(gpus=1, replicas=3)

    world.serve(gpus=1, replicas=3, command=["v2"])

    assert revisions(world, service) == [0, 0, 0, 1]
    assert roll(world, service, 10) == 3
    assert (revisions(world, service), world.get(service).earlier_specs) == ([1, 1, 1], {})


def test_with_no_room_a_roll_over_goes_one_replica_at_a_time(world):
    fleet(world, "abc")
    service = world.serve(gpus=1, replicas=3)

    world.serve(gpus=1, replicas=3, command=["v2"])

    assert roll(world, service, 10) == 2
    assert revisions(world, service) == [1, 1, 1]


def test_a_version_that_crashes_stalls_the_roll_out_until_it_is_corrected(world):
    fleet(world, "abcd")
    service = world.serve(gpus=1, replicas=3)
    old = world.attempts_of(service)
    world.serve(gpus=1, replicas=3, command=["bad"])

    for _ in range(20):
        for new in world.attempts_of(service) - old:
            world.end_attempt(new, 1)
        world.settle()
        assert "roll-out stalled: replica 0 failed" in world.reason(service)
        world.advance(1)
    assert old <= world.attempts_of(service)

    world.serve(gpus=1, replicas=3, command=["good"])
    world.advance(10)
    assert revisions(world, service) == [2, 2, 2]


def test_a_version_that_never_becomes_ready_replaces_nothing(world):
    fleet(world, "abc")
    service = world.serve(gpus=1, replicas=2)

    world.serve(gpus=1, replicas=2, command=["never-ready"])
    world.advance(30)

    assert revisions(world, service) == [0, 0, 1]
    assert "the new replica 0 is not ready" in world.reason(service)


def test_a_version_that_fits_nowhere_stops_nothing(world):
    fleet(world, "ab")
    service = world.serve(gpus=1, replicas=2)

    world.serve(gpus=2, replicas=2)
    world.advance(10)

    assert revisions(world, service) == [0, 0]
    assert world.reason(service).startswith("no room for the next new replica")
    assert world.reason(service).endswith("free some room, or scale it down")


def test_an_added_scorer_and_the_maxima_decide_placement():
    cheap = Scorer(
        "cheap", 50, lambda c: [n.inventory.labels.get("price") == "low" for n in c.nodes]
    )
    chosen = []
    for scheduler in (
        Scheduler(),
        Scheduler(scorers=[cheap]),
        Scheduler(scorers=[cheap], maxima=Maxima(locality=60)),
    ):
        world = World(scheduler=scheduler)
        fleet(world, "a", artifacts=["model"])
        fleet(world, "b", labels={"price": "low"})
        chosen += world.nodes_of(world.submit(gpus=1, artifact="model"))

    assert chosen == ["a", "b", "a"]


def test_a_failing_scorer_is_reported_and_placing_goes_on(caplog):
    world = World(scheduler=Scheduler(scorers=[Scorer("broken", 1, lambda c: 1 / 0)]))
    fleet(world, "a")

    assert world.nodes_of(world.submit(gpus=1)) == ["a"]
    assert "scorer 'broken' failed" in caplog.text


def test_a_roll_out_keeps_a_service_spread(world):
    fleet(world, "ab", gpus=2)
    service = world.serve(gpus=1, replicas=2)

    world.serve(gpus=1, replicas=2, command=["v2"])
    world.advance(10)

    assert (revisions(world, service), sorted(world.nodes_of(service))) == ([1, 1], ["a", "b"])


@pytest.mark.parametrize("fewest", [0, 10])
def test_a_roll_out_does_not_offload_a_model_that_fits(world, fewest):
    world.add_node("a", 1)
    model = {"gpu_memory": "60G", "layers": 60, "min_gpu_layers": fewest}
    service = world.serve(**model)

    world.serve(**model, command=["v2"])
    world.advance(10)

    assert [(r.revision, r.gpu_layers) for r in world.get(service).replicas] == [(1, 60)]


def test_a_service_below_its_minimum_still_rolls_over(world):
    fleet(world, "ab", gpus=2)
    service = world.serve(gpus=2, replicas=2)

    world.serve(gpus=1, replicas=4)
    assert world.get(service).ready_replicas
    world.advance(10)

    assert revisions(world, service) == [1] * 4


def test_the_room_that_a_roll_out_frees_goes_to_the_successor(world):
    fleet(world, "ab")
    service = world.serve(gpus=1, replicas=2)
    job = world.submit(gpus=1, priority=1)

    world.serve(gpus=1, replicas=2, command=["v2"])
    world.advance(10)

    assert (revisions(world, service), world.nodes_of(job)) == ([1, 1], [])


def test_a_version_that_never_becomes_ready_is_said_to_stall(world):
    fleet(world, "ab")
    service = world.serve(gpus=1)
    world.serve(gpus=1, command=["never-ready"])
    assert world.reason(service).startswith("rolling out")

    world.clock.now += 601

    assert world.reason(service) == "roll-out stalled: the new replica 0 is not ready"


def test_a_replica_that_stops_for_its_successor_gets_one_though_the_minimum_has_risen(world):
    world.add_node("a", 8)
    service = world.serve(gpus=8)

    world.serve(gpus=8, replicas=2, command=["v2"])

    assert (revisions(world, service), world.get(service).state) == ([1], Workload.DEGRADED)


def test_going_back_after_a_bad_version_restarts_nothing(world):
    fleet(world, "abc")
    service = world.serve(gpus=1, replicas=2)
    healthy = world.attempts_of(service)
    world.serve(gpus=1, replicas=2, command=["never-ready"])

    world.serve(gpus=1, replicas=2)
    world.advance(10)

    assert world.attempts_of(service) == healthy


def test_a_replica_that_is_scaled_away_is_unlisted_and_lingers_and_a_cancelled_one_does_not(world):
    world.add_node("a")
    service, world.obeys_stop = world.serve(replicas=2, port=True), False

    def lingering():
        (wanted,) = assignments_for(world.storage, world.snapshot, ["a"]).values()
        return sorted(order.linger_seconds for order in wanted.assignments)

    world.scale(service, 1)
    assert (lingering(), len(endpoints_of(world.snapshot, world.get(service)))) == ([0, 2], 1)
    world.cancel(service)
    assert lingering() == [0, 2]
