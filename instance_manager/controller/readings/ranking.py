"""Finding the parts that use the most, from the index of claims and without describing the rest."""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Final

from instance_manager.controller.readings.recent import CurrentUse, RecentReadings
from instance_manager.controller.readings.series import MEASURES
from instance_manager.state.claims import ClaimEntry
from instance_manager.v1.workload_pb2 import Workload

# The lower comes first.
Standing = float | str


def _greatest(field: str) -> Callable[[Workload, CurrentUse | None], Standing]:
    def standing(_: Workload, use: CurrentUse | None) -> float:
        figure = getattr(use.latest, field) if use else math.nan
        return 1 if math.isnan(figure) else -figure

    return standing


# By the value of `ListReadingsRequest.first_by`.
STANDINGS: Final[Mapping[str, Callable[[Workload, CurrentUse | None], Standing]]] = {
    **{field: _greatest(field) for field in MEASURES},
    "gpu_idle_seconds": lambda _, use: -use.idle_seconds if use else 0,
    "owner": lambda workload, _: workload.owner,
    "workload_id": lambda *_: 0,
}


def first_claims(
    held: Sequence[tuple[str, ClaimEntry]],
    workloads: Mapping[str, Workload],
    readings: RecentReadings,
    field: str,
    count: int,
) -> list[tuple[Standing, str, ClaimEntry]]:
    """The first of these claims, each with its standing and node. Ties keep the given order."""
    standing_of = STANDINGS[field]
    ranked = (
        (standing_of(workloads[c.workload_id], readings.current(node, c.attempt_id)), node, c)
        for node, c in held
    )
    return heapq.nsmallest(count, ranked, key=lambda each: each[0])
