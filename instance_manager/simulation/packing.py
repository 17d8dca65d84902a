"""How full a fleet gets: each workload has one try, in order, and nothing ever leaves."""

from collections.abc import Iterable, Iterator, Sequence

from instance_manager.simulation.fleet import SimulatedFleet, Spot
from instance_manager.simulation.trace import Arrival, TraceNode
from storage import InMemoryStorage


def pack_in_order(
    nodes: Sequence[TraceNode], arrivals: Iterable[Arrival], strategy: str
) -> Iterator[Spot | None]:
    """Where each arrival went. They are submitted one by one, so the scheduler sees no future."""
    with InMemoryStorage() as storage:
        fleet = SimulatedFleet(storage, nodes)
        for arrival in arrivals:
            workload_id = fleet.submit(arrival, strategy)
            fleet.loop.run_once()
            if not (spot := fleet.spot_of(workload_id)):
                fleet.withdraw(workload_id)
            yield spot
