"""A trace's fleet in a real store, under the real control loop, with no agents."""

import functools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Final, NamedTuple

from gim_storage import Storage
from instance_manager.common.errors import InvalidInput
from instance_manager.common.fake_gpus import fake_parent
from instance_manager.controller.commands.auth import Caller
from instance_manager.controller.commands.submit import Resolved, Submit, SubmitKey
from instance_manager.controller.loop import ControlLoop
from instance_manager.scheduler.placement.strategies import STRATEGIES, Strategy
from instance_manager.scheduler.scheduler import Scheduler, scheduler_with
from instance_manager.simulation.baselines import best_fit, fgd
from instance_manager.simulation.trace import GPU_BYTES, WHOLE, Arrival, TraceNode
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.specs import checked_spec
from instance_manager.state.tables import WORKLOADS
from instance_manager.state.transactions import Transaction
from instance_manager.v1.node_pb2 import Gpu, Inventory
from instance_manager.v1.workload_pb2 import Environment, Resources, Workload, WorkloadSpec

_CALLER: Final = Caller("simulator", is_admin=True)
_BASELINES: Final[Mapping[str, Callable[[Sequence[TraceNode], Sequence[Arrival]], Strategy]]] = {
    "fgd": fgd,
    "best-fit": best_fit,
}


class Spot(NamedTuple):
    """Where a workload was placed: the trace's name for the node, and the GPUs' indexes."""

    node: str
    gpus: tuple[int, ...]


class SimulatedClock:
    """The monotonic clock stands still, so that no node is ever found silent."""

    def __init__(self) -> None:
        self.now = 0.0

    def time(self) -> float:
        return self.now

    def monotonic(self) -> float:
        return 0.0


def check_strategy(name: str) -> None:
    if name not in (known := [*STRATEGIES, *_BASELINES]):
        raise InvalidInput(f"there is no strategy {name[:40]!r}; use {', '.join(known)}")


def scheduler_for(strategy: str, nodes: Sequence[TraceNode], trace: Sequence[Arrival]) -> Scheduler:
    """Only a baseline is shown the trace."""
    check_strategy(strategy)
    baseline = _BASELINES.get(strategy)
    return scheduler_with(baseline(nodes, trace) if baseline else STRATEGIES[strategy]())


def shuffled(nodes: Sequence[TraceNode], seed: int) -> list[TraceNode]:
    return random.Random(seed).sample(nodes, len(nodes))


def copies_of(nodes: Sequence[TraceNode], names: Sequence[str]) -> list[TraceNode]:
    """A new node like each of the named ones."""
    # An export puts an apostrophe before a name that a spreadsheet would misread.
    by_name = {node.name.removeprefix("'"): node for node in nodes} | {n.name: n for n in nodes}
    if unknown := [name for name in names if name not in by_name]:
        raise InvalidInput(
            f"there is no node {unknown[0][:100]!r} to copy; give a name from the column sn, "
            f"such as {nodes[0].name[:100]!r}"
        )
    return [by_name[name]._replace(name=f"{name} (added {n})") for n, name in enumerate(names, 1)]


def _inventory(node: TraceNode, name: str) -> Inventory:
    model, parent = node.model, fake_parent(node.model)
    gpus = [
        Gpu(
            uuid=f"{name}/{i}",
            index=i,
            model=model,
            memory_bytes=GPU_BYTES,
            fake=True,
            mig_parent=parent,
        )
        for i in range(node.gpus)
    ]
    return Inventory(
        cpu_milli=node.cpu_milli,
        memory_bytes=node.memory_bytes,
        gpus=gpus,
        named_resources=dict(node.named),
    )


@functools.lru_cache(maxsize=4096)
def _checked(arrival: Arrival, time_limit: int) -> Resolved:
    resources = Resources(
        cpu_milli=arrival.cpu_milli,
        memory_bytes=arrival.memory_bytes,
        gpus=arrival.gpus,
        gpu_share_milli=arrival.gpu_milli % WHOLE,
        gpu_models=arrival.models,
        named_resources=dict(arrival.named),
    )
    spec = WorkloadSpec(command=["true"], resources=resources, time_limit_seconds=time_limit)
    return Resolved(checked_spec(spec), Environment(), ())


class SimulatedFleet:
    """Submits a trace's workloads to a real control loop, and ends them in the agents' place."""

    def __init__(self, storage: Storage, nodes: Sequence[TraceNode], scheduler: Scheduler) -> None:
        self.clock = SimulatedClock()
        self.loop = ControlLoop(storage, scheduler, clock=self.clock)
        # A trace has one owner, and no agents, services, leases, dependencies or pools.
        self.loop.only_schedule()
        # Ties go to the first name, which in a trace should be the first row.
        self._nodes = {f"node-{row:08}": node for row, node in enumerate(nodes)}
        for name, node in self._nodes.items():
            self.loop.join(name, "simulated node key", _inventory(node, name))

    @property
    def snapshot(self) -> Snapshot:
        return self.loop.cluster.snapshots.get()

    def submit(self, arrival: Arrival, time_limit: int = 0) -> str:
        """Store it as the server would. A request is checked only the first time that it comes."""
        cluster, work = self.loop.cluster, [_checked(arrival._replace(name=""), time_limit)]

        def decide(snapshot: Snapshot) -> tuple[Transaction, list[Workload]]:
            submit = Submit(cluster.storage, snapshot, _CALLER, self.clock.now)
            return submit.decide(work, False, SubmitKey())

        return cluster.change(decide)[0].id

    def withdraw(self, workload_id: str) -> None:
        self.loop.workloads.cancel(workload_id, _CALLER)

    def spot_of(self, workload_id: str) -> Spot | None:
        """Where the store says that the workload is."""
        record = self.snapshot.workloads.get(workload_id)
        if not record or not record.value.replicas:
            return None
        part = record.value.replicas[0].parts[0]
        indexes = tuple(int(gpu.uuid.rpartition("/")[2]) for gpu in part.claim.gpus)
        return Spot(self._nodes[part.node].name, indexes)

    def finish(self, workload_id: str) -> None:
        """Delete its record. That is all the scheduler sees of a job that succeeds, and an agent's
        report would add much to a replay's time."""
        self.loop.cluster.storage.commit([WORKLOADS.delete(workload_id)])
