"""A trace in time: workloads arrive, wait in the real queue, run for their time, and leave."""

import heapq
import itertools
import math
import statistics
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple

from gim_storage import InMemoryStorage
from instance_manager.scheduler.scheduler import Scheduler
from instance_manager.simulation.fleet import SimulatedFleet, Spot
from instance_manager.simulation.trace import WHOLE, Arrival, Stay, TraceNode, capacity_of
from instance_manager.state.follower import Follower

_SIZES: Final[Mapping[str, Callable[[Arrival], bool]]] = {
    "no_gpu": lambda arrival: not arrival.gpus,
    "share": lambda arrival: arrival.gpus == 1 and arrival.gpu_milli < WHOLE,
    "one_gpu": lambda arrival: arrival.gpus == 1 and arrival.gpu_milli == WHOLE,
    "several_gpus": lambda arrival: arrival.gpus > 1,
}


class ReplayStart(NamedTuple):
    """When and where one of the trace's workloads started."""

    row: int  # the workload's position in the trace
    at: int
    spot: Spot


class Waits(NamedTuple):
    """How long some workloads waited to start; None if there were none."""

    placed: int
    mean_wait_seconds: float | None
    p95_wait_seconds: int | None
    longest_wait_seconds: int | None


class Replay(NamedTuple):
    """Waits are those of the workloads that ran; None if none did."""

    placed: int
    waited: int
    mean_wait_seconds: float | None
    p95_wait_seconds: int | None
    longest_wait_seconds: int | None
    # From the first arrival until the last workload has left.
    utilisation_percent: float
    peak_percent: float


def replay(
    nodes: Sequence[TraceNode],
    arrivals: Sequence[Arrival],
    stays: Sequence[Stay],
    scheduler: Scheduler,
) -> Iterator[ReplayStart]:
    """The starts, in order of time. A workload that fits no node of the fleet never has one."""
    coming = deque(sorted(range(len(stays)), key=lambda row: stays[row].arrives_at))
    waiting: dict[str, int] = {}
    endings: list[tuple[int, int, str]] = []
    with InMemoryStorage() as storage:
        fleet, follower = SimulatedFleet(storage, nodes, scheduler), Follower()
        while coming or endings:
            if endings and (not coming or endings[0][0] <= stays[coming[0]].arrives_at):
                now, _, workload_id = heapq.heappop(endings)
                fleet.clock.now = now
                fleet.finish(workload_id)
            else:
                row = coming.popleft()
                fleet.clock.now = now = stays[row].arrives_at
                waiting[fleet.submit(arrivals[row], stays[row].time_limit)] = row
            if not waiting:
                continue
            fleet.loop.run_once()
            with follower.advance(fleet.snapshot) as changes:
                edited = sorted(changes.workloads)
            for workload_id in edited:
                if workload_id in waiting and (spot := fleet.spot_of(workload_id)):
                    row = waiting.pop(workload_id)
                    heapq.heappush(endings, (now + stays[row].seconds, row, workload_id))
                    yield ReplayStart(row, now, spot)


def usage_curve(
    nodes: Sequence[TraceNode],
    arrivals: Sequence[Arrival],
    stays: Sequence[Stay],
    starts: Sequence[ReplayStart],
) -> list[tuple[int, float]]:
    """Seconds since the first arrival, and the percentage of the GPUs allocated from then on."""
    first, capacity = min(stay.arrives_at for stay in stays), capacity_of(nodes)
    changes = Counter({first: 0})
    for row, at, _ in starts:
        changes[at] += arrivals[row].demand
        changes[at + stays[row].seconds] -= arrivals[row].demand
    times = sorted(changes)
    levels = itertools.accumulate(changes[at] for at in times)
    return [(at - first, 100 * level / capacity) for at, level in zip(times, levels, strict=True)]


def summarise_replay(
    stays: Sequence[Stay], starts: Sequence[ReplayStart], usage: Sequence[tuple[int, float]]
) -> Replay:
    placed, mean, p95, longest = waits_of(stays, starts)
    waited = sum(start.at > stays[start.row].arrives_at for start in starts)
    area = sum(level * (end - at) for (at, level), (end, _) in itertools.pairwise(usage))
    peak = max(level for _, level in usage)
    return Replay(placed, waited, mean, p95, longest, area / (usage[-1][0] or 1), peak)


def waits_of(stays: Sequence[Stay], starts: Iterable[ReplayStart]) -> Waits:
    if not (waits := sorted(start.at - stays[start.row].arrives_at for start in starts)):
        return Waits(0, None, None, None)
    p95 = waits[math.ceil(0.95 * len(waits)) - 1]
    return Waits(len(waits), statistics.fmean(waits), p95, waits[-1])


def waits_by_size(
    arrivals: Sequence[Arrival], stays: Sequence[Stay], starts: Sequence[ReplayStart]
) -> dict[str, Waits]:
    return {
        size: waits_of(stays, (start for start in starts if is_of_size(arrivals[start.row])))
        for size, is_of_size in _SIZES.items()
    }
