"""The least that exclusive work counts as in a quota, before it is known which node it gets."""

import functools

from instance_manager.scheduler.cycle.cache import SchedulerCache
from instance_manager.scheduler.placement.filters import NodeFit
from instance_manager.scheduler.resources.node_table import NodeTable, table_of
from instance_manager.scheduler.resources.request import Request
from instance_manager.state.snapshot import Snapshot


class FewestGpus:
    """How many GPUs the smallest node, or pool's machine, that could take a request has."""

    def __init__(self, cache: SchedulerCache, snapshot: Snapshot) -> None:
        self._cache, self._snapshot = cache, snapshot
        self._known: dict[Request, int] = {}

    @functools.cached_property
    def _tables(self) -> tuple[NodeTable, NodeTable]:
        cache, snapshot = self._cache, self._snapshot
        return cache.parking.empty_fleet(snapshot), table_of(cache.launchable(snapshot))

    def __call__(self, request: Request) -> int:
        if request not in self._known:
            fits = (NodeFit(table, request._replace(filtering=None)) for table in self._tables)
            counts = (
                n for fit in fits for n in fit.arrays.gpu_idle.sum(axis=0)[fit.nodes].tolist()
            )
            self._known[request] = min(counts, default=request.gpus)
        return self._known[request]
