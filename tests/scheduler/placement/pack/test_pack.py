import itertools
import random

import numpy as np
import pytest

from instance_manager.common.units import GIB
from instance_manager.scheduler.placement.pack import strategy as pack_strategy
from instance_manager.scheduler.placement.pack.cost_model import NodePrices
from instance_manager.scheduler.placement.pack.fragmentation import expected_waste, market_value
from instance_manager.scheduler.placement.pack.premiums import Premiums
from instance_manager.scheduler.placement.scorer import Scorer
from instance_manager.scheduler.placement.strategies import STRATEGIES
from instance_manager.scheduler.resources.node_table import NodeTable
from instance_manager.scheduler.resources.request import request_of
from instance_manager.scheduler.scheduler import Scheduler, scheduler_with
from instance_manager.v1.workload_pb2 import WorkloadSpec
from tests.support.slow import slow
from tests.support.world import ADMIN, KEY, World, inventory, submission

# It changes no ranking, but its presence sends every placement through the filters and the chain.
INDIFFERENT = Scorer("indifferent", 1, lambda candidates: np.zeros(len(candidates)))


def unscored(plan):
    """An added scorer shows among the recorded scores, even if it decides nothing."""
    decisions = [d._replace(place=[p._replace(scores=()) for p in d.place]) for d in plan.decisions]
    return plan._replace(decisions=decisions)


def teach(world, *requests):
    """Have these requests make up the mix, and leave the fleet as it was."""
    for workload in world.loop.workloads.submit([submission(**r) for r in requests] * 32, ADMIN):
        world.loop.workloads.cancel(workload.id, ADMIN)


@pytest.fixture
def world():
    return World()


def test_a_gap_that_a_common_size_fills_is_hardly_wasted():
    waste = expected_waste(((30, 0.5), (50, 0.5)))

    assert waste[29] == pytest.approx(29)
    assert waste[30] < 1
    assert waste[45] == pytest.approx(15, abs=1)


def test_a_small_size_is_cheap_when_more_gaps_want_it_than_it_can_fill():
    scarce, plentiful = (market_value(((20, small), (80, 1 - small))) for small in (0.1, 0.9))

    assert scarce[20] < 5 and scarce[80] > 95
    assert plentiful[20] == pytest.approx(20, abs=1)


@pytest.mark.parametrize("share", [0.1, 0.125, 0.25, 0.333, 0.5])
def test_equal_shares_fill_one_gpu_before_they_open_the_next(world, share):
    world.add_node("a", 2)
    world.add_node("b", 2)

    jobs = [world.submit(gpus=share) for _ in range(int(1 / share))]

    assert len({world.gpus_of(job)[0] for job in jobs}) == 1


@pytest.mark.parametrize("ask", [lambda s: {"gpus": s}, lambda s: {"gpu_memory": f"{80 * s:g}GiB"}])
def test_a_share_leaves_a_gap_that_the_mix_can_use_rather_than_the_smallest(world, ask):
    for name in "ab":
        world.add_node(name, 1)
    world.submit(gpus=0.6, gpu_uuids=["a-0"])
    world.submit(gpus=0.3, gpu_uuids=["b-0"])
    teach(world, ask(0.4))

    assert world.nodes_of(world.submit(**ask(0.3))) == ["b"]


def test_cpu_work_goes_where_it_strands_no_gpu(world):
    world.add_node("a", 4, cpus=32)
    world.add_node("b", 1, cpus=32)
    teach(world, {"gpus": 1, "cpus": 8})

    assert world.nodes_of(world.submit(gpus=0, cpus=16)) == ["b"]


def test_cpu_work_prefers_a_node_with_no_gpu_before_anything_is_known(world):
    world.add_node("a", 4, cpus=16)
    world.add_node("b", 0, cpus=16)

    assert world.nodes_of(world.submit(gpus=0, cpus=8)) == ["b"]


@pytest.mark.parametrize("taught", [{"gpus": 1}, {"gpus": 4}])
def test_a_small_job_keeps_a_whole_node_free(world, taught):
    world.add_node("a", 4)
    world.add_node("b", 4)
    world.submit(gpu_uuids=["b-0"])
    teach(world, taught)

    assert world.nodes_of(world.submit(gpus=1)) == ["b"]


def test_small_work_spares_the_one_node_that_is_nearest_to_empty(world):
    for name in "abcdefghij":
        world.add_node(name, 4)
        for slot in range(1 if name == "a" else 3):
            world.queue(gpu_uuids=[f"{name}-{slot}"])
    world.settle()
    teach(world, {"gpus": 1, "cpus": 1})

    assert world.nodes_of(world.submit(gpus=0, cpus=1)) == ["b"]


def test_work_spares_the_largest_node_before_any_request_has_needed_it(world):
    for name in "abcd":
        world.add_node(name, 2, cpus=128 if name == "a" else 96)

    assert world.nodes_of(world.submit(gpus=2, cpus=8)) == ["b"]


def test_a_cordoned_node_does_not_count_as_room_for_large_work(world):
    for name in "abcdefghij":
        world.add_node(name, 1)
    for name in "defghij":
        world.queue(gpu_uuids=[f"{name}-0"])
    world.settle()
    table, premiums = NodeTable(), Premiums()

    def premium_of_a():
        table.sync(world.snapshot, world.snapshot.nodes.keys())
        premiums.follow_records(table)
        return premiums.of(request_of(WorkloadSpec(), False))[0]

    assert premium_of_a() == 0
    for name in "bc":
        world.loop.fleet.cordon(name, True)
    assert premium_of_a() > 0


def test_premiums_that_follow_each_move_equal_those_worked_out_afresh(world):
    for number in range(12):
        world.add_node(f"n{number}", 2 ** (number % 4))
    world.loop.fleet.cordon("n3", True)
    table, following, dice = NodeTable(), Premiums(), random.Random(0)
    table.sync(world.snapshot, world.snapshot.nodes.keys())
    following.follow_records(table)
    whole = request_of(WorkloadSpec(), False)

    for _ in range(200):
        free = table.free[column := dice.randrange(12)]
        free = free._replace(gpu_idle=tuple(dice.random() < 0.5 for _ in free.gpu_idle))
        table.set_free(column, free)
        following.move(column, free)
        (afresh := Premiums()).follow_records(table)
        for request in whole, whole._replace(share=500):
            assert following.of(request).tolist() == afresh.of(request).tolist()


@pytest.mark.parametrize(("wanted", "other"), [("T4", "b"), ("H100", "a")])
def test_work_that_takes_any_model_spares_the_one_that_others_need(world, wanted, other):
    world.add_node("a", 2, model="T4")
    world.add_node("b", 2, model="H100")
    teach(world, {"gpus": f"{wanted}:1"})

    assert world.nodes_of(world.submit(gpus=1)) == [other]


def test_locality_adds_to_pack(world):
    world.add_node("a", 2)
    world.add_node("b", 2, artifacts=["llama"])

    assert world.nodes_of(world.submit(gpus=1, artifact="llama")) == ["b"]


def test_scaling_down_empties_the_least_busy_node(world):
    world.add_node("a", 2)
    world.add_node("b", 4)
    service = world.serve(gpus=1, replicas=3, strategy="pack")
    assert sorted(world.nodes_of(service)) == ["a", "a", "b"]

    world.scale(service, 2)

    assert world.nodes_of(service) == ["a", "a"]


def test_a_node_that_comes_or_falls_silent_has_no_other_node_scored_again(world, monkeypatch):
    for name in "abc":
        world.add_node(name, 2)
    teach(world, {"gpus": 1})
    world.submit(gpus=1)
    monkeypatch.setattr(pack_strategy, "CostTable", None)

    world.add_node("d", 2)
    world.silent.add("a")
    world.advance(30)

    assert world.nodes_of(world.submit(gpus=1)) == ["b"]


def test_bytes_on_several_gpus_may_take_idle_and_shared_ones_together(world):
    world.add_node("a", 2)
    world.submit(gpu_memory="10GiB")
    teach(world, {"gpu_memory": "70GiB"}, {"gpu_memory": "60GiB"})

    assert world.gpus_of(world.submit(gpus=2, gpu_memory="20GiB")) == ["a-0", "a-1"]


def test_tables_that_have_grown_choose_as_fresh_ones_do(world):
    for number in range(12):
        world.add_node(f"n{number}", 8)
    draw, cached, placed = random.Random(1), Scheduler(), 0
    for _ in range(16):
        for _ in range(10):
            world.queue(gpus=draw.randrange(1, 60) / 100, cpus=draw.randrange(1, 300) / 100)

        plan = cached.plan(world.snapshot, 0)

        assert plan == Scheduler().plan(world.snapshot, 0)
        placed += len(plan.decisions)
        world.settle()
    assert placed == 160


@pytest.mark.parametrize("failing_call", range(1, 6))
def test_a_failure_while_scoring_is_reported_and_spoils_no_other_placement(
    world, monkeypatch, failing_call
):
    for name in "ab":
        world.add_node(name, 2)
    for _ in range(6):
        world.queue(gpus=1)
    worth, calls = NodePrices.worth, itertools.count(1)

    def fail_once(*arguments):
        if next(calls) == failing_call:
            raise MemoryError
        return worth(*arguments)

    monkeypatch.setattr(NodePrices, "worth", fail_once)

    plan = Scheduler().plan(world.snapshot, 0)

    booked = [uuid for d in plan.decisions for uuid, _ in d.place[0].parts[0].gpus]
    assert sorted(booked) == ["a-0", "a-1", "b-0", "b-1"]
    assert ["MemoryError" in problem for problem in plan.problems] == [True]


def test_a_strategy_that_chooses_a_taken_gpu_does_not_get_it(world):
    world.add_node("a", 2)
    first, second = (world.queue(gpus=1) for _ in range(2))
    stubborn = STRATEGIES["pack"]()._replace(fast_path=lambda *_: (0, [0]))

    plan = scheduler_with(stubborn).plan(world.snapshot, 0)

    assert [decision.workload_id for decision in plan.decisions] == [first]
    assert plan.problems[0].startswith(f"workload {second} was passed over")


def random_node(draw, name):
    def gpu():
        return draw.choice(
            [
                *[{}] * 6,
                {"model": "T4", "memory_bytes": 15 * GIB + 7},
                {"memory_bytes": 40 * GIB - 1},
                {"memory_bytes": None},
                {"foreign_bytes": 30 * GIB, "foreign_pids": [1]},
                {"unified_memory": True},
                {"mig_parent": "card"},
                {"unavailable": "fell off the bus"},
            ]
        )

    count = draw.choice([0, 1, 2, 4, 8])
    return inventory(
        name,
        [gpu()] * count if draw.random() < 0.5 else [gpu() for _ in range(count)],
        cpus=draw.choice([8, 64]),
        memory=draw.choice([64, 512]) * GIB,
        labels={"rack": draw.choice("12")},
    )


def random_request(draw):
    gpus = draw.choice(
        [
            {"gpus": 0},
            {"gpus": draw.choice([1, 1, 2, 4]), "mix_gpu_models": draw.random() < 0.3},
            {"gpus": draw.choice([0.1, 0.333, 0.5, 0.999])},
            {"gpus": draw.choice([1, 1, 2]), "gpu_memory": f"{draw.choice([1, 15, 40, 80])}GiB"},
            {"gpus": draw.choice(["t4:0.5", "t4:1", "h100:0.5", "h100:2"])},
            {"gpus": 0.5, "gpu_uuids": [f"n{draw.randrange(12)}-{draw.randrange(2)}"]},
        ]
    )
    host = draw.choice([{}, {"cpus": draw.choice([1, 6])}, {"cpus": 2, "memory": "30GiB"}])
    more = draw.choice([{}, {}, {}, {"nodes": 2}, {"replicas": 3}, {"node_labels": {"rack": "1"}}])
    return gpus | host | ({} if "gpu_uuids" in gpus else more)


@pytest.mark.parametrize("steps", [30, slow(100)])
@pytest.mark.parametrize(
    ("seed", "strategy"),
    [(1, "pack"), *(slow(seed, "pack") for seed in (0, 2, 3)), slow(4, "binpack"), (5, "spread")],
)
def test_fast_paths_and_caches_choose_as_a_fresh_chain_does(
    world, monkeypatch, strategy, seed, steps
):
    if seed % 2:
        # Tables this small overflow many times.
        monkeypatch.setattr(pack_strategy, "_MAX_REQUESTS", 5)
        monkeypatch.setattr(pack_strategy, "_SPARE_STATES", 4)
    draw, cached, live, placed = random.Random(seed), Scheduler(), [], 0
    for step in range(steps):
        if step < 8 or draw.random() < 0.1:
            name = f"n{draw.randrange(12)}"
            if name not in world.attempts:
                world.loop.join(name, KEY, random_node(draw, name))
                world.attempts[name] = {}
        live += [world.queue(strategy=strategy, **random_request(draw)) for _ in range(2)]
        snapshot, now = world.snapshot, world.clock.now

        plan = cached.plan(snapshot, now)

        assert unscored(plan) == unscored(Scheduler(scorers=[INDIFFERENT]).plan(snapshot, now))
        assert not plan.problems
        placed += len(plan.decisions)
        world.settle()
        while len(live) > 24:
            world.loop.workloads.cancel(live.pop(draw.randrange(len(live))), ADMIN)
        world.settle()
    assert placed > steps / 2
