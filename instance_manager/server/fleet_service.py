"""FleetService: nodes and instances."""

import asyncio
from collections.abc import AsyncGenerator, Callable

from instance_manager.controller.loop import ControlLoop
from instance_manager.controller.workloads import Caller
from instance_manager.server.feed import Feed
from instance_manager.server.paging import page_of
from instance_manager.server.sessions import Sessions
from instance_manager.server.watching import watch
from instance_manager.state.bookings import claim_of
from instance_manager.state.instance_storage import InstanceStorage
from instance_manager.state.restored import resume
from instance_manager.state.snapshot import Snapshot, bookings_on
from instance_manager.state.tables import NODES, InstanceTable
from instance_manager.v1 import fleet_service_pb2 as api
from instance_manager.v1.instance_pb2 import Instance


class FleetService:
    def __init__(
        self,
        loop: ControlLoop,
        feed: Feed,
        sessions: Sessions,
        instances_of: Callable[[str], InstanceStorage],
    ) -> None:
        self._cluster, self._instances_of = loop.cluster, instances_of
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
        def list_page() -> api.ListInstancesReply:
            found, version = self._instances_of(
                request.cluster_id or self._cluster.id
            )._index.select()
            items, token, version = page_of(
                request, found, version, lambda key: Instance.FromString(found[key])
            )
            return api.ListInstancesReply(instances=items, next_page_token=token, version=version)

        return await asyncio.to_thread(list_page)

    async def WatchNodes(
        self, request: api.WatchNodesRequest, _: Caller
    ) -> AsyncGenerator[api.WatchNodesReply]:
        async for batch in watch(self._cluster.storage, self._feed, request, NODES):
            reply = api.WatchNodesReply(version=batch.version)
            for change, node in batch.events:
                if node:
                    node.ClearField("key_hash")
                reply.events.add(
                    version=change.version, name=change.key, deleted=not node, node=node
                )
            yield reply

    async def WatchInstances(
        self, request: api.WatchInstancesRequest, _: Caller
    ) -> AsyncGenerator[api.WatchInstancesReply]:
        table = InstanceTable(request.cluster_id or self._cluster.id)
        async for batch in watch(self._cluster.storage, self._feed, request, table):
            reply = api.WatchInstancesReply(version=batch.version)
            for (version, _table, key, _value), found in batch.events:
                reply.events.add(
                    version=version, instance_id=key, deleted=not found, instance=found
                )
            yield reply

    async def Resume(self, request: api.ResumeRequest, _: Caller) -> api.ResumeReply:
        return api.ResumeReply(was_paused=await asyncio.to_thread(resume, self._cluster.storage))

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
