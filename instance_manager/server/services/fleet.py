"""FleetService: nodes and instances."""

from collections.abc import AsyncGenerator, Callable, Mapping

from gim_storage import Change
from instance_manager.common.errors import InvalidInput, NotFound
from instance_manager.controller.commands.auth import Caller
from instance_manager.controller.loop import ControlLoop
from instance_manager.server.agents.sessions import Sessions
from instance_manager.server.lanes import in_lane
from instance_manager.server.queries.pools import PoolQueries
from instance_manager.server.services.fleet_readings import ReadingsListing
from instance_manager.server.transport.pagination import Pager
from instance_manager.server.transport.watch import Topic, Watches
from instance_manager.state.gpus import reserved_gpus
from instance_manager.state.instances.storage import InstanceStorage, serialized_instances
from instance_manager.state.restore_pause import resume
from instance_manager.state.snapshot import Snapshot, claims_on
from instance_manager.state.tables import NODES, InstanceTable, copy_of
from instance_manager.v1 import fleet_service_pb2 as api
from instance_manager.v1.instance_pb2 import Instance
from instance_manager.v1.node_pb2 import Node


class FleetService:
    """Answers the calls about nodes, instances, pools and readings."""

    def __init__(
        self,
        loop: ControlLoop,
        watches: Watches,
        sessions: Sessions,
        pools: PoolQueries,
        instances_of: Callable[[str], InstanceStorage],
    ) -> None:
        self._cluster, self._fleet, self._instances_of = loop.cluster, loop.fleet, instances_of
        self._loop, self._watches, self._sessions, self._pools = loop, watches, sessions, pools
        self._node_pager, self._instance_pager = Pager(), Pager()
        self._readings = ReadingsListing(loop)

    async def ListNodes(self, request: api.ListNodesRequest, _: Caller) -> api.ListNodesReply:
        def list_page() -> api.ListNodesReply:
            snapshot = self._cluster.snapshots.get()
            reserved = reserved_gpus(snapshot, self._cluster.clock.time())
            chosen = self._node_pager.choose(request, snapshot.nodes, snapshot.version)
            items, token, version = chosen.page(
                lambda name: self._status(snapshot, name, reserved.get(name, {}))
            )
            return api.ListNodesReply(nodes=items, next_page_token=token, version=version)

        return await in_lane(list_page)

    async def ListInstances(
        self, request: api.ListInstancesRequest, _: Caller
    ) -> api.ListInstancesReply:
        def list_page() -> api.ListInstancesReply:
            cluster_id = request.cluster_id or self._cluster.id
            found, version = serialized_instances(self._instances_of(cluster_id))
            chosen = self._instance_pager.choose(request, found, version, scope=cluster_id)
            items, token, version = chosen.page(lambda key: Instance.FromString(found[key]))
            return api.ListInstancesReply(instances=items, next_page_token=token, version=version)

        return await in_lane(list_page)

    async def ListPools(self, request: api.ListPoolsRequest, _: Caller) -> api.ListPoolsReply:
        return await in_lane(self._pools.listing)

    async def ListReadings(
        self, request: api.ListReadingsRequest, caller: Caller
    ) -> api.ListReadingsReply:
        return await in_lane(self._readings.page, request, caller)

    async def RequestCapacity(
        self, request: api.RequestCapacityRequest, caller: Caller
    ) -> api.RequestCapacityReply:
        if not (pool := self._loop.config.pools.get(request.pool)):
            raise NotFound(
                f"no pool with a provider is named {request.pool[:200]!r}; see `gim pools`"
            )
        if request.machines > pool.max_machines:
            raise InvalidInput(f"pool {pool.name} has a maximum of {pool.max_machines}; raise it")
        await in_lane(self._fleet.request_capacity, pool.name, request.machines, caller.name)
        return api.RequestCapacityReply()

    def WatchNodes(self, request: api.WatchNodesRequest, caller: Caller) -> AsyncGenerator[bytes]:
        topic = Topic((NODES,), api.WatchNodesReply, _add_node_event)
        return self._watches.watch(topic, request, caller.name)

    def WatchInstances(
        self, request: api.WatchInstancesRequest, caller: Caller
    ) -> AsyncGenerator[bytes]:
        table = InstanceTable(request.cluster_id or self._cluster.id)
        topic = Topic((table,), api.WatchInstancesReply, _add_instance_event)
        return self._watches.watch(topic, request, caller.name)

    async def CordonNode(self, request: api.CordonNodeRequest, caller: Caller) -> Node:
        change = request.node, request.cordoned, caller.name, request.reason
        return _public(await in_lane(self._fleet.cordon, *change))

    async def DrainNode(self, request: api.DrainNodeRequest, caller: Caller) -> Node:
        seconds = request.deadline_seconds if request.HasField("deadline_seconds") else None
        change = request.node, seconds, caller.name, request.reason
        return _public(await in_lane(self._fleet.drain, *change))

    async def ClearGpu(self, request: api.ClearGpuRequest, caller: Caller) -> Node:
        return _public(await in_lane(self._fleet.clear_gpu, request.uuid, caller.name))

    async def RemoveNode(
        self, request: api.RemoveNodeRequest, caller: Caller
    ) -> api.RemoveNodeReply:
        await in_lane(self._fleet.remove, request.node, caller.name, request.reason)
        if session := self._sessions.get(request.node):
            session.close()
        return api.RemoveNodeReply()

    async def Resume(self, request: api.ResumeRequest, caller: Caller) -> api.ResumeReply:
        storage, now = self._cluster.storage, self._cluster.clock.time()
        return api.ResumeReply(was_paused=await in_lane(resume, storage, caller.name, now))

    def _status(self, snapshot: Snapshot, name: str, reserved: Mapping[str, str]) -> api.NodeStatus:
        connection = self._sessions.connections.get(name)
        status = api.NodeStatus(
            node=_public(snapshot.nodes[name].value),
            usage=connection.usage if connection else (),
            reservations=reserved,
        )
        for claim in claims_on(snapshot, name):
            workload = snapshot.workloads[claim.workload_id].value
            replica = next(r for r in workload.replicas if r.attempt_id == claim.attempt_id)
            part = next(part for part in replica.parts if part.node == name)
            status.holders.add(
                workload_id=workload.id,
                owner=workload.owner,
                claim=part.claim,
                over_claim=part.over_claim,
            )
        return status


def _add_node_event(reply: api.WatchNodesReply, change: Change, node: Node | None) -> None:
    shown = node and _public(node)
    reply.events.add(version=change.version, name=change.key, deleted=not node, node=shown)


def _add_instance_event(
    reply: api.WatchInstancesReply, change: Change, instance: Instance | None
) -> None:
    reply.events.add(
        version=change.version, instance_id=change.key, deleted=not instance, instance=instance
    )


def _public(node: Node) -> Node:
    shown = copy_of(node)
    shown.ClearField("key_hash")
    return shown
