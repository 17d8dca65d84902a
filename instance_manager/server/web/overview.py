"""All that the page shows, as one JSON document of bounded size."""

import asyncio

from instance_manager.server.leader.election_loop import ElectionLoop
from instance_manager.server.leader.leader import Leader
from instance_manager.server.web.formatting import to_json
from instance_manager.server.web.gpu_map import GpuMap
from instance_manager.server.web.lists.workload_lists import lists_of
from instance_manager.server.web.machines import instance_table, pool_table
from instance_manager.server.web.recent_events import RecentEvents
from instance_manager.server.web.response_cache import Body


class Overview:
    """Builds the JSON document that the web page draws.

    The document holds no timestamp, so it stays the same, and browsers can keep it, until the fleet
    changes.
    """

    def __init__(self, election_loop: ElectionLoop) -> None:
        self._election_loop = election_loop
        self._map, self._events = GpuMap(), RecentEvents()

    async def compute(self) -> Body:
        """One call at a time. Raises StorageError on a standby, or without the store."""
        return await asyncio.to_thread(self._document, self._election_loop.leader())

    def _document(self, leader: Leader) -> Body:
        pools = leader.pools.listing()
        cluster, pressure = leader.loop.cluster, leader.queue_queries.pressure()
        snapshot = cluster.snapshots.get()
        rest = {
            "cluster": cluster.id,
            "paused": pools.paused,
            # The error itself may quote a provider's settings.
            "configRefused": bool(pools.config_error),
            "nodeCount": len(snapshot.nodes),
            "running": pressure.running_jobs,
            "queued": pressure.queued_jobs,
            "held": pressure.held_jobs,
            "requestedGpus": pressure.queued_requested_gpus,
            "blocked": dict(sorted(pressure.blocked_reasons.items())),
            **lists_of(leader).summary(),
            "pools": pool_table(pools),
            "instances": instance_table(snapshot),
            "events": self._events.table(cluster),
        }
        nodes = self._map.json(snapshot, cluster.clock.time())  # They are JSON already.
        return Body.of(f'{{"nodes":{nodes},{to_json(rest)[1:]}'.encode())
