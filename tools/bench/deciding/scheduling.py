"""How fast `Scheduler.plan` places work, in CPU time.

Throughput: Alibaba's default trace (GIM_TRACE_DIR names its folder) arrives on its own fleet, and
on ten copies of that, until demand is 90% of the GPUs, so that next to nothing is refused. A new
scheduler plans after every BATCH arrivals, and each plan is committed. Counted: every call of
`plan`, which loads the fleet, reads the new workloads, catches up with its own commits and prices
each new mix. Not counted: submits, commits and the making of snapshots, which are the store's.
The first release, which comes from git, does the same in turns with us, batch by batch. Of five
seeds, or with --quick three, the one with the median ratio counts.

Named resources: the same, with two of them declared by every node and claimed by every arrival.
Each rate is divided by the release's beside it before the two are compared.

Against Ray: one plan by a new scheduler for 1,000 requests of 90 shapes on 1,000 free 8-GPU nodes,
beside Ray's ResourceDemandScheduler, in this process, on the same. Ray takes minutes, so --quick
gives it a fifth of the nodes and requests, for which there is no target.
"""

import dataclasses
import gc
import itertools
import logging
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from gim_storage import InMemoryStorage
from instance_manager.common.units import GIB
from instance_manager.controller.plan_apply import plan_transactions
from instance_manager.scheduler.placement.strategies import STRATEGIES
from instance_manager.scheduler.scheduler import Scheduler
from instance_manager.simulation.fleet import SimulatedFleet, scheduler_for, shuffled
from instance_manager.simulation.trace import WHOLE, Arrival, TraceNode, capacity_of
from instance_manager.state.transactions import commit_transactions
from tools.bench.deciding.packing import arrival_sequence, read_trace
from tools.bench.deciding.released_pack import SLOW_RATE, ReleasedPack, released_pack
from tools.bench.report import Row, at_least, faster, main, skipping
from tools.needs import need_ray
from tools.release import RELEASE

BATCH = 100
# Times the release's rate: 8,000 a second, in a slow spell too.
RATE_GOAL = round(8_000 / SLOW_RATE, 2)
NAMED_GOAL = 0.7
RAY_GOAL = 300
SEED = 42
NODE = TraceNode("", 96_000, 768 * GIB, 8, "H100")
SHAPES = [
    Arrival("", cpus * 1000, memory * GIB, gpus, milli, ())
    for (gpus, milli), cpus, memory in itertools.product(
        [(1, 250), (1, 500), (1, WHOLE), (2, WHOLE), (4, WHOLE), (8, WHOLE)],
        [1, 2, 4, 8, 16],
        [4, 16, 64],
    )
]


def with_named_resources(
    nodes: Sequence[TraceNode], arrivals: Sequence[Arrival], seed: int
) -> tuple[list[TraceNode], list[Arrival]]:
    """Every arrival claims both. On average each is about as scarce as the GPUs."""
    draws = random.Random(seed)
    return (
        [n._replace(named=(("disk_gb", 400 * n.gpus), ("rdma", 25 * n.gpus))) for n in nodes],
        [
            arrival._replace(
                named=(("disk_gb", draws.choice((50, 200, 500))), ("rdma", draws.choice((5, 25))))
            )
            for arrival in arrivals
        ],
    )


def placements_per_second(
    copies: int,
    batch: int,
    seed: int = SEED,
    named: bool = False,
    between: Callable[[], None] = lambda: None,
) -> float:
    """`between` is called after each plan."""
    nodes, trace = read_trace("default")
    nodes = shuffled(nodes * copies, seed)
    arrivals = arrival_sequence(trace, seed, capacity_of(nodes) * 9 // 10)
    if named:
        nodes, arrivals = with_named_resources(nodes, arrivals, seed)
    scheduler, placed, seconds = Scheduler(), 0, 0.0
    with InMemoryStorage() as storage:
        fleet = SimulatedFleet(storage, nodes, Scheduler())
        # The last, empty batch has the scheduler catch up with the commit before it.
        for first in range(0, len(arrivals) + batch, batch):
            submitted = {fleet.submit(arrival) for arrival in arrivals[first : first + batch]}
            snapshot = fleet.snapshot
            start = time.process_time()
            plan = scheduler.plan(snapshot, 0)
            seconds += time.process_time() - start
            between()
            placed += commit_transactions(storage, snapshot, plan_transactions(snapshot, plan, 0))
            for refused in submitted - {decision.workload_id for decision in plan.decisions}:
                fleet.withdraw(refused)
    return placed / seconds


def our_seconds(strategy: str, requests: Sequence[Arrival]) -> float:
    nodes = [NODE] * len(requests)
    with InMemoryStorage() as storage:
        fleet = SimulatedFleet(storage, nodes, Scheduler())
        for request in requests:
            fleet.submit(request)
        scheduler, snapshot = scheduler_for(strategy, nodes, ()), fleet.snapshot
        gc.collect()
        start = time.process_time()
        plan = scheduler.plan(snapshot, 0)
        seconds = time.process_time() - start
    if len(plan.decisions) != len(requests):
        sys.exit(f"{strategy} placed only {len(plan.decisions)} requests: {plan.problems}")
    return seconds


def ray_seconds(requests: Sequence[Arrival]) -> float:
    from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
    from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
    from ray.autoscaler.v2.schema import AutoscalerInstance
    from ray.autoscaler.v2.utils import ResourceRequestUtil
    from ray.core.generated.autoscaler_pb2 import NodeState, NodeStatus
    from ray.core.generated.instance_manager_pb2 import Instance

    logging.getLogger("ray").setLevel(logging.ERROR)

    def resources(of: Arrival | TraceNode, gpus: float) -> dict[str, float]:
        return {"CPU": of.cpu_milli / 1000, "memory": of.memory_bytes, "GPU": gpus}

    whole = resources(NODE, NODE.gpus)
    instances = [
        AutoscalerInstance(
            name,
            NodeState(
                node_id=name.encode(),
                ray_node_type_name="gpu",
                total_resources=whole,
                available_resources=whole,
                status=NodeStatus.RUNNING,
            ),
            Instance(instance_id=name, instance_type="gpu", status=Instance.RAY_RUNNING),
        )
        for name in map(str, range(len(requests)))
    ]
    asked = [ResourceRequestUtil.make(resources(r, r.demand / WHOLE)) for r in requests]
    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs={"gpu": NodeTypeConfig("gpu", 0, len(instances), resources=whole)},
        resource_requests=ResourceRequestUtil.group_by_count(asked),
        current_instances=instances,
    )
    gc.collect()
    start = time.process_time()
    reply = ResourceDemandScheduler().schedule(request)
    seconds = time.process_time() - start
    if reply.infeasible_resource_requests or reply.to_launch:
        sys.exit("Ray did not place every request on the nodes that it was given.")
    return seconds


def beside_the_release(
    release: ReleasedPack, copies: int, seeds: Sequence[int], named: bool = False
) -> tuple[float, float]:
    """Our rate and the release's, which never has named resources."""
    pairs = []
    for seed in seeds:
        release.start(copies, seed)
        ours = placements_per_second(copies, BATCH, seed, named, release.step)
        pairs.append((ours, theirs := release.finish()))
        print(f"Seed {seed}: {ours:,.0f} /s, {ours / theirs:.2f}x the release", file=sys.stderr)
    return sorted(pairs, key=lambda pair: pair[0] / pair[1])[len(pairs) // 2]


def rate_rows(quick: bool) -> Iterator[Row]:
    nodes, count = len(read_trace("default")[0]), 3 if quick else 5
    # A seed used twice would find its prices cached.
    seeds = itertools.count(SEED + 1)
    with released_pack() as release:
        for copies in (1,) if quick else (1, 10):
            (ours, theirs), (named, theirs_then) = (
                beside_the_release(release, copies, [*itertools.islice(seeds, count)], is_named)
                for is_named in (False, True)
            )
            name, peer = f"pack on {nodes * copies:,} nodes", f"commit {RELEASE}"
            yield at_least(f"{name}, batches of {BATCH}", ours, peer, theirs, "/s", RATE_GOAL)
            named *= theirs / theirs_then
            yield at_least(
                "The same with two named resources", named, "none", ours, "/s", NAMED_GOAL
            )
    singly = placements_per_second(1, 1)
    print(f"With a plan for each arrival, on one fleet: {singly:,.0f} /s", file=sys.stderr)


def ray_rows(quick: bool) -> Iterator[Row]:
    need_ray()
    turns = range(1 if quick else 3)
    requests = list(itertools.islice(itertools.cycle(SHAPES), 200 if quick else 1000))
    ours = {s: statistics.median(our_seconds(s, requests) for _ in turns) for s in STRATEGIES}
    ray = ray_seconds(requests)
    for strategy, seconds in ours.items():
        name = f"{strategy}, {len(requests):,} requests"
        row = faster(name, seconds * 1000, ray * 1000, RAY_GOAL)
        yield dataclasses.replace(row, target="none at this size", met=True) if quick else row


def measure(quick: bool) -> list[Row]:
    rows: list[Row] = []
    with skipping("scheduling, pack's rate", rows):
        rows += rate_rows(quick)
    with skipping("scheduling, beside Ray", rows):
        rows += ray_rows(quick)
    return rows


if __name__ == "__main__":
    main(measure)
