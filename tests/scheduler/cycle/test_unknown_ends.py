"""Backfill where jobs have no time limits."""

import collections

import pytest


def test_the_node_with_the_fewest_jobs_is_held_and_not_the_one_with_the_most_idle_gpus(world):
    for name in "ab":
        world.add_node(name, 4)
    for slot in range(2):
        world.submit(gpu_uuids=[f"a-{slot}"])
    first = world.submit(gpus=4)
    second = world.submit(gpus=4)

    assert world.nodes_of(world.submit(gpus=1)) == ["a"]
    world.exit(first)
    assert world.nodes_of(second) == ["b"]


def test_a_node_with_gpus_to_spare_is_held_before_one_that_must_empty(world):
    world.add_node("a", 2)
    world.add_node("b", 4)
    world.submit(gpu_uuids=["a-0"])
    for slot in range(3):
        world.submit(gpu_uuids=[f"b-{slot}"])
    world.submit(gpus=2)

    assert world.nodes_of(world.submit(gpus=1)) == ["a"]


def test_the_gpus_that_are_idle_already_are_among_those_held(world):
    world.add_node("a", 4)
    jobs = [world.submit(gpu_uuids=[f"a-{slot}"]) for slot in range(3)]
    large = world.submit(gpus=2)

    assert world.reason(world.submit(gpus=1)) == f"room is held for workload {large}"
    world.exit(jobs[2])
    assert world.gpus_of(large) == ["a-2", "a-3"]


def test_work_may_use_what_the_blocked_job_will_leave(world):
    world.add_node("a", 2, cpus=16)
    world.submit(gpus=2, cpus=8)
    world.submit(gpus=2, cpus=8)

    assert world.nodes_of(world.submit(gpus=0, cpus=8)) == ["a"]


@pytest.mark.parametrize("ends", ["oldest", "by turns"])
@pytest.mark.parametrize(
    ("small", "per_node", "large"),
    [
        ({"gpus": 1}, 4, {"gpus": 4}),
        ({"gpus": 1}, 4, {"gpus": 2}),
        ({"gpus": 1}, 4, {"gpus": 3, "nodes": 2}),
        ({"gpus": 0.5}, 8, {"gpus": 3}),
        ({"gpus": 0.25}, 16, {"gpus": 0.7}),
        ({"gpus": 0, "cpus": 4}, 4, {"gpus": 0, "cpus": 12}),
        ({"gpus": 0, "cpus": 4}, 4, {"gpus": 1, "cpus": 12}),
        ({"gpus": 1}, 4, {"exclusive": True}),
    ],
)
def test_an_endless_stream_of_small_work_does_not_starve_a_large_job(
    world, small, per_node, large, ends
):
    """It starts at the latest when the jobs that were there before it have ended."""
    for name in "ab":
        world.add_node(name, 4, cpus=16)
    jobs = collections.deque(world.queue(**small) for _ in range(2 * per_node))
    world.settle()
    blocked = world.submit(**large)
    assert not world.nodes_of(blocked)

    for turn in range(4 * per_node):
        jobs.append(world.submit(**small))
        running = [job for job in jobs if world.nodes_of(job)]
        if world.nodes_of(blocked):
            break
        jobs.remove(ending := running[-1 if ends == "by turns" and turn % 2 else 0])
        world.exit(ending)

    assert world.nodes_of(blocked)
