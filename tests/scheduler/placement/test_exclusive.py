"""Exclusive work takes whole nodes. `World` checks at each pass that it has them to itself."""

import pytest

from instance_manager.common.errors import InvalidInput
from instance_manager.common.units import GIB
from instance_manager.controller.commands.reservations import reserve
from instance_manager.scheduler.demand import PendingDemand
from instance_manager.state.snapshot import usage_records
from instance_manager.v1.queue_service_pb2 import CreateReservationRequest
from tests.support.world import World


def fleet(**gpus):
    world = World()
    for name, count in gpus.items():
        world.add_node(name, count)
    return world


def test_it_gets_all_of_the_smallest_empty_node_that_fits_and_is_charged_for_that():
    world = fleet(a=8, b=[{}, {}, {"unavailable": "broken"}], c=0)

    job = world.submit(exclusive=True, gpus=1)

    claim = world.get(job).replicas[0].parts[0].claim
    assert (claim.cpu_milli, claim.memory_bytes) == (64_000, 512 * GIB)
    assert world.gpus_of(job) == ["b-0", "b-1"]
    assert world.nodes_of(world.submit(exclusive=True)) == ["c"]
    world.advance(10)
    world.exit(job)
    assert [r.value.gpu_seconds for r in usage_records(world.snapshot).values()] == [20]


@pytest.mark.parametrize("options", [{}, {"strategy": "pack"}, {"strategy": "binpack"}])
def test_work_that_claims_nothing_keeps_it_out_and_is_kept_out(options):
    world = fleet(a=2)
    before, job = world.submit(**options), world.submit(exclusive=True)
    after = world.submit(**options)
    assert "needs an empty node" in world.reason(job)
    assert f"held for workload {job}" in world.reason(after)

    world.exit(before)
    assert "taken whole" in world.reason(after)
    world.exit(job)

    assert world.nodes_of(after) == ["a"]


def test_it_waits_for_the_node_that_empties_first_and_short_work_is_backfilled_there():
    world = fleet(a=2, b=2)
    world.submit(node="a", time="2h")
    world.submit(node="b", time="1h")
    world.submit(exclusive=True)

    assert not world.nodes_of(world.submit(node="b", time="90m"))
    assert world.nodes_of(world.submit(node="b", time="10m"))
    assert world.nodes_of(world.submit(node="a"))


def test_it_preempts_all_that_is_on_a_node_and_is_preempted_by_anything():
    world = fleet(a=2)
    world.submit(preemptible=True, array="0-1")

    job = world.submit(exclusive=True, preemptible=True, priority=1)
    assert world.nodes_of(job) == ["a"]

    assert world.nodes_of(world.submit(priority=2)) == ["a"]


def test_a_quota_counts_every_gpu_that_it_takes():
    world = fleet(a=2, b=8, c=2)
    world.configure(user_quotas={"*": {"gpus": 5}})
    other = world.submit(node="c")
    first, second, third = (world.queue(exclusive=True) for _ in range(3))
    world.settle()
    assert [world.nodes_of(job) for job in (first, second)] == [["a"], []]
    assert "more GPUs than its quota leaves" in world.reason(second)
    demands, pending = [], PendingDemand(world.scheduler())
    pending.update(world.snapshot, world.clock.now)
    pending.offer(demands.append)
    assert [demand.request.constraints.most_gpus for demand in demands] == [3]

    world.exit(other)

    assert world.nodes_of(second) == ["c"]
    assert "4 of 5 GPUs, and it needs 2" in world.reason(third)


def test_it_keeps_off_a_node_with_gpus_that_are_reserved_for_others():
    world = fleet(a=2)
    reserve(
        world.loop.cluster,
        CreateReservationRequest(gpus=1, user="ada", start=world.clock.now, duration_seconds=60),
    )

    assert "reserved for ada" in world.reason(world.submit(exclusive=True))


@pytest.mark.parametrize("options", [{"gpus": 0.5}, {"gpu_memory": "1G"}, {"strategy": "pack"}])
def test_options_that_it_would_ignore_are_refused(options):
    with pytest.raises(InvalidInput, match="exclusive"):
        World().queue(exclusive=True, **options)
