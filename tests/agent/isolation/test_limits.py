from pathlib import PurePath

import pytest

from instance_manager.agent.attempts.manager import _claimed
from instance_manager.agent.isolation import limits
from instance_manager.agent.isolation.limits import Claimed, NodeSize
from instance_manager.common.units import GIB, MIB
from instance_manager.v1.agent_pb2 import Assignment
from instance_manager.v1.node_pb2 import Gpu
from instance_manager.v1.workload_pb2 import Claim, GpuClaim

BOTH = ("memory", "cpus")
NODE = NodeSize(8000, 64 * GIB, machine_memory_bytes=100 * GIB, tasks=4000)
NEITHER = PurePath("spare-memory/spare-cpus")


@pytest.mark.parametrize(
    ("kinds", "claim", "pool"),
    [
        (BOTH, Claimed(1, 1), "."),
        (BOTH, Claimed(0, 1), "spare-cpus"),
        (BOTH, Claimed(1, 0), "spare-memory"),
        (BOTH, Claimed(), "spare-memory/spare-cpus"),
        (["cpus"], Claimed(), "spare-cpus"),
        (["memory"], Claimed(0, 1), "."),
        (["gpus"], Claimed(), "."),
    ],
)
def test_an_attempt_is_pooled_for_each_enforced_thing_that_it_did_not_claim(kinds, claim, pool):
    assert limits.place(kinds, "a", claim).parent == PurePath(pool)
    assert PurePath(pool) in limits.pool_limits(kinds, [claim], NODE)


def test_only_what_was_asked_for_is_limited():
    claim = Claimed(1500, GIB)
    assert limits.attempt_limits(["gpus"], claim, NODE) == {}
    assert limits.attempt_limits(["cpus"], claim, NODE) == {
        "cpu.max": "150000 100000",
        "cpu.weight": 151,
        "pids.max": 1000,
    }
    assert limits.attempt_limits(["memory"], claim, NODE) == {
        "memory.max": GIB,
        "memory.swap.max": 0,
        "memory.oom.group": 1,
        "pids.max": 1000,
    }


@pytest.mark.parametrize("milli", [1, 3, 9, 10, 11, 512_000])
def test_any_claim_of_cpus_is_within_the_kernels_bounds(milli):
    values = limits.attempt_limits(["cpus"], Claimed(milli), NODE)
    quota, period = map(int, values["cpu.max"].split())
    assert quota >= 1000 and period <= 10**6 and 1 <= values["cpu.weight"] <= 10_000
    assert quota / period == pytest.approx(milli / 1000, rel=0.001)


def test_pools_get_what_is_unclaimed():
    pools = limits.pool_limits(BOTH, [Claimed(2000, 4 * GIB), Claimed(1000), Claimed()], NODE)
    assert pools[NEITHER.parent] == {"memory.max": 60 * GIB, "cpu.weight": 101}
    assert pools[NEITHER]["cpu.max"] == pools[PurePath("spare-cpus")]["cpu.max"] == "500000 100000"


def test_pools_keep_a_little_on_a_node_that_is_claimed_in_full():
    pools = limits.pool_limits(BOTH, [Claimed(8000, 64 * GIB)], NODE)
    assert pools[NEITHER.parent]["memory.max"] == 64 * MIB
    assert pools[NEITHER]["cpu.max"] == "80000 100000"


def test_unclaimed_work_leaves_memory_to_the_agent_when_all_is_offered():
    pools = limits.pool_limits(BOTH, [Claimed()] * 10, NODE._replace(memory_bytes=100 * GIB))
    assert pools[NEITHER.parent]["memory.max"] == 98 * GIB - 256 * MIB - 40 * MIB


@pytest.mark.parametrize(
    ("memory", "offloaded", "gpu", "limit"),
    [
        (8, 0, "card", 8),
        (8, 5, "card", 8),
        (5, 5, "card", 0),
        (8, 0, "chip", 10),
        (0, 0, "chip", 0),
    ],
)
def test_layers_and_unified_memory_add_to_a_limit_but_set_none(memory, offloaded, gpu, limit):
    claim = Claim(memory_bytes=memory, gpus=[GpuClaim(uuid=gpu, memory_bytes=2)])
    gpus = [Gpu(uuid="card"), Gpu(uuid="chip", unified_memory=True)]
    assert _claimed(Assignment(claim=claim, offloaded_bytes=offloaded), gpus).memory_bytes == limit
