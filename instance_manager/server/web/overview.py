"""All that the page shows, as one JSON document of bounded size."""

import asyncio
from typing import cast

from instance_manager.controller.finding import Caller
from instance_manager.server.duty import Duty
from instance_manager.server.fleet_service import FleetService
from instance_manager.server.leading import Leader
from instance_manager.server.web.gpu_map import GpuMap
from instance_manager.server.web.machines import instance_table, pool_table
from instance_manager.server.web.recent_events import RecentEvents
from instance_manager.server.web.shared import Body
from instance_manager.server.web.waiting import WaitingList
from instance_manager.server.web.words import to_json
from instance_manager.v1.fleet_service_pb2 import ListPoolsReply, ListPoolsRequest


class Overview:
    """It holds no time of its own, so the document stays the same until the fleet changes."""

    def __init__(self, duty: Duty) -> None:
        self._duty = duty
        self._map, self._waiting, self._events = GpuMap(), WaitingList(), RecentEvents()

    async def compute(self) -> Body:
        """One call at a time. Raises StorageError on a standby, or without the store."""
        leader = self._duty.leader()
        fleet = cast(FleetService, leader.servicers["FleetService"])
        pools = await fleet.ListPools(ListPoolsRequest(), Caller("", is_admin=False))
        return await asyncio.to_thread(self._document, leader, pools)

    def _document(self, leader: Leader, pools: ListPoolsReply) -> Body:
        cluster, pressure = leader.loop.cluster, leader.insight.pressure()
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
            "queue": self._waiting.table(leader.insight, snapshot),
            "pools": pool_table(pools),
            "instances": instance_table(snapshot),
            "events": self._events.table(cluster.storage),
        }
        # The nodes are JSON already.
        return Body.of(f'{{"nodes":{self._map.json(snapshot)},{to_json(rest)[1:]}'.encode())
