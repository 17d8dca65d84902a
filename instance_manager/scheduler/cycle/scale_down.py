"""Choosing which replicas go when a service is scaled down."""

import math
from typing import Final

from instance_manager.scheduler.cycle.start_estimate import assuming_free, free_without
from instance_manager.scheduler.placement.candidates import existing
from instance_manager.scheduler.placement.scorer import first_highest
from instance_manager.scheduler.placement.scoring import Scoring
from instance_manager.scheduler.plan import Stop
from instance_manager.scheduler.resources.node_table import NodeTable
from instance_manager.state.snapshot import Snapshot, claims_on
from instance_manager.state.workload_lifecycle import is_active
from instance_manager.v1.workload_pb2 import Replica, Workload

# Scoring one replica once takes about 10 µs.
_MOST_SCORES: Final = 20_000


def scale_down(
    table: NodeTable, snapshot: Snapshot, workload: Workload, count: int, scoring: Scoring
) -> tuple[Stop, ...]:
    """The attempts to stop so that `count` replicas go.

    Replicas are scored again after each removal, as a single ranking could take all of a spread
    service's replicas from one node. That is slow for a large service, which therefore loses only
    some of them in each pass.
    """
    active = sorted(filter(is_active, workload.replicas), key=lambda r: (r.index, r.placed_at))
    survivors = active if workload.spec.replicas else []
    for _ in range(min(count, math.ceil(_MOST_SCORES / len(survivors))) if survivors else 0):
        staying = {replica.attempt_id for replica in survivors}
        gone = [replica for replica in workload.replicas if replica.attempt_id not in staying]
        free_by_column = free_without(table, lambda c: claims_on(snapshot, table.names[c]), gone)
        with assuming_free(table, free_by_column):
            rest = Workload(
                spec=workload.spec, earlier_specs=workload.earlier_specs, replicas=survivors
            )
            rest.revision, rest.owner = workload.revision, workload.owner
            candidates = existing(table, rest, survivors)
            worst = survivors[first_highest(-scoring.worth_keeping(candidates))]
        survivors = [replica for replica in survivors if replica.index != worst.index]
    indexes = {replica.index for replica in survivors}
    return tuple((r.attempt_id, Replica.SCALED_DOWN) for r in active if r.index not in indexes)
