"""A trace's fleet in a real store, under the real control loop, with no agents."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from instance_manager.controller.loop import ControlLoop
from instance_manager.controller.workloads import Caller
from instance_manager.simulation.trace import WHOLE, Arrival, TraceNode
from instance_manager.v1.node_pb2 import Gpu, Inventory
from instance_manager.v1.workload_pb2 import Environment, Resources, WorkloadSpec
from storage import Storage

# The trace gives shares and no sizes. With a multiple of 1,000 bytes, no share is rounded.
_GPU_BYTES: Final = 16 * 10**9
_CALLER: Final = Caller("simulator", is_admin=True)


class Spot(NamedTuple):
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


def inventory_of(node: TraceNode, name: str) -> Inventory:
    gpus = [
        Gpu(uuid=f"{name}/{i}", index=i, model=node.model, memory_bytes=_GPU_BYTES, fake=True)
        for i in range(node.gpus)
    ]
    return Inventory(cpu_milli=node.cpu_milli, memory_bytes=node.memory_bytes, gpus=gpus)


def spec_of(arrival: Arrival, strategy: str) -> WorkloadSpec:
    resources = Resources(
        cpu_milli=arrival.cpu_milli,
        memory_bytes=arrival.memory_bytes,
        gpus=arrival.gpus,
        gpu_share_milli=arrival.gpu_milli % WHOLE,
        gpu_models=arrival.models,
    )
    return WorkloadSpec(command=["true"], resources=resources, strategy=strategy)


class SimulatedFleet:
    def __init__(self, storage: Storage, nodes: Sequence[TraceNode]) -> None:
        self.clock = SimulatedClock()
        self.loop = ControlLoop(storage, clock=self.clock)
        # Ties go to the first name, which in a trace should be the first row.
        self._nodes = {f"node-{row:08}": node for row, node in enumerate(nodes)}
        for name, node in self._nodes.items():
            self.loop.join(name, "simulated node key", inventory_of(node, name))

    def submit(self, arrival: Arrival, strategy: str) -> str:
        submission = (spec_of(arrival, strategy), Environment())
        return self.loop.workloads.submit([submission], _CALLER)[0].id

    def withdraw(self, workload_id: str) -> None:
        self.loop.workloads.cancel(workload_id, _CALLER)

    def spot_of(self, workload_id: str) -> Spot | None:
        """Where the store says that the workload is."""
        workload = self.loop.cluster.snapshots.get().workloads[workload_id].value
        if not workload.replicas:
            return None
        part = workload.replicas[0].parts[0]
        indexes = tuple(int(gpu.uuid.rpartition("/")[2]) for gpu in part.claim.gpus)
        return Spot(self._nodes[part.node].name, indexes)
