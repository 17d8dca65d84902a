"""FleetService: nodes and instances."""

import asyncio

from instance_manager.controller.workloads import Caller
from instance_manager.server.feed import Feed
from instance_manager.server.paging import page_of
from instance_manager.server.sessions import Sessions
from instance_manager.state.bookings import claim_of
from instance_manager.state.snapshot import Snapshot, bookings_on
from instance_manager.v1 import fleet_service_pb2 as api


class FleetService:
    def __init__(self, feed: Feed, sessions: Sessions) -> None:
        self._feed, self._sessions = feed, sessions

    async def ListNodes(self, request: api.ListNodesRequest, _: Caller) -> api.ListNodesReply:
        snapshot = await self._feed.fresh()
        items, token, version = await asyncio.to_thread(
            page_of, request, snapshot.nodes, snapshot.version, lambda n: self._status(snapshot, n)
        )
        return api.ListNodesReply(nodes=items, next_page_token=token, version=version)

    async def ListInstances(
        self, request: api.ListInstancesRequest, _: Caller
    ) -> api.ListInstancesReply:
        snapshot = await self._feed.fresh()
        records = snapshot.instances
        items, token, version = await asyncio.to_thread(
            page_of, request, records, snapshot.version, lambda key: records[key].value
        )
        return api.ListInstancesReply(instances=items, next_page_token=token, version=version)

    def _status(self, snapshot: Snapshot, name: str) -> api.NodeStatus:
        session = self._sessions.get(name)
        status = api.NodeStatus(
            node=snapshot.nodes[name].value, usage=session.usage if session else ()
        )
        status.node.ClearField("key_hash")
        for booking in bookings_on(snapshot, name):
            status.holders.add(
                workload_id=booking.workload_id,
                owner=snapshot.workloads[booking.workload_id].value.owner,
                claim=claim_of(booking.cpu_milli, booking.memory_bytes, booking.gpus),
            )
        return status
