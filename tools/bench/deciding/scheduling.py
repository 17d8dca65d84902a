"""How fast `Scheduler.plan` places work, in CPU time.

Throughput: Alibaba's default trace (GIM_TRACE_DIR names its folder) arrives on its own fleet, and
on ten copies of that, until demand is 90% of the GPUs, so that next to nothing is refused. A new
scheduler plans after every BATCH arrivals, and each plan is committed. Counted: every call of
`plan`, which loads the fleet, reads the new workloads, catches up with its own commits and prices
each new mix. Not counted: submits, commits and the making of snapshots, which are the store's.
The figure is the median of five seeds, or with --quick of three.

Named resources: the same, with two of them declared by every node and claimed by every arrival.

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
from collections.abc import Sequence

from gim_storage import InMemoryStorage
from instance_manager.common.units import GIB
from instance_manager.controller.plan_apply import plan_transactions
from instance_manager.scheduler.placement.strategies import STRATEGIES
from instance_manager.scheduler.scheduler import Scheduler
from instance_manager.simulation.fleet import SimulatedFleet, scheduler_for, shuffled
from instance_manager.simulation.trace import WHOLE, Arrival, TraceNode, capacity_of
from instance_manager.state.transactions import commit_transactions
from tools.bench.deciding.packing import arrival_sequence, read_trace
from tools.bench.report import Row, at_least, faster, main, median_rate

BATCH = 100
RATE_GOAL = 8_000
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


def placements_per_second(copies: int, batch: int, seed: int = SEED, named: bool = False) -> float:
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
    try:
        from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
        from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
        from ray.autoscaler.v2.schema import AutoscalerInstance
        from ray.autoscaler.v2.utils import ResourceRequestUtil
        from ray.core.generated.autoscaler_pb2 import NodeState, NodeStatus
        from ray.core.generated.instance_manager_pb2 import Instance
    except ImportError:
        sys.exit("Ray is not installed; run `pip install --group ray`.")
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


def named_beside_plain(copies: int, seeds: Sequence[int]) -> Row:
    """The two take turns, so that a change in the machine's speed touches both alike."""
    plain, named = [], []
    for seed in seeds:
        plain.append(placements_per_second(copies, BATCH, seed))
        named.append(placements_per_second(copies, BATCH, seed + 100, named=True))
    name = f"pack on {len(read_trace('default')[0]) * copies:,} nodes, two named resources"
    ours, without = statistics.median(named), statistics.median(plain)
    return at_least(name, ours, "with none", without, "/s", NAMED_GOAL)


def measure(quick: bool) -> list[Row]:
    rows, turns = [], range(1 if quick else 3)
    for copies in (1,) if quick else (1, 10):
        # A seed used twice would find its prices cached.
        seeds = range(SEED + copies, SEED + copies + (3 if quick else 5))
        rates = [placements_per_second(copies, BATCH, seed) for seed in seeds]
        name = f"pack on {len(read_trace('default')[0]) * copies:,} nodes, batches of {BATCH}"
        rows.append(median_rate(name, rates, RATE_GOAL))
        rows.append(named_beside_plain(copies, range(seeds.start + 100, seeds.stop + 100)))
    singly = placements_per_second(1, 1)
    print(f"With a plan for each arrival, on one fleet: {singly:,.0f} /s", file=sys.stderr)

    requests = list(itertools.islice(itertools.cycle(SHAPES), 200 if quick else 1000))
    ours = {s: statistics.median(our_seconds(s, requests) for _ in turns) for s in STRATEGIES}
    ray = ray_seconds(requests)
    for strategy, seconds in ours.items():
        name = f"{strategy}, {len(requests):,} requests"
        row = faster(name, seconds * 1000, ray * 1000, RAY_GOAL)
        rows.append(
            dataclasses.replace(row, target="none at this size", met=True) if quick else row
        )
    return rows


if __name__ == "__main__":
    main(measure)
