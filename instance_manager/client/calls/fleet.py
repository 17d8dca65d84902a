"""Nodes, instances and pools."""

import functools
from typing import Final

from instance_manager.client.calls.base import Calls, as_text
from instance_manager.client.options import Reference
from instance_manager.client.rpc import Rpc
from instance_manager.client.stream import Stream
from instance_manager.client.watch import Subject, Watch, WatchUpdate
from instance_manager.v1 import fleet_service_pb2 as api
from instance_manager.v1.instance_pb2 import Instance
from instance_manager.v1.node_pb2 import Node

_rpc = functools.partial(Rpc, api)

_NODES: Final = Subject(_rpc("WatchNodes"), "node", lambda event: event.name)
_INSTANCES: Final = Subject(_rpc("WatchInstances"), "instance", lambda event: event.instance_id)


class FleetCalls(Calls):
    """The calls about machines."""

    async def nodes(self) -> list[api.NodeStatus]:
        pages = await self._pages(_rpc("ListNodes"), api.ListNodesRequest())
        return [node for page in pages for node in page.nodes]

    def watch_nodes(self, *, since: int | None = None) -> Stream[WatchUpdate[Node]]:
        """As `watch_workloads`, for the nodes' own records, without their holders or readings."""

        async def listing() -> tuple[int, dict[str, Node]]:
            pages = await self._pages(_rpc("ListNodes"), api.ListNodesRequest())
            return pages[0].version, {s.node.name: s.node for page in pages for s in page.nodes}

        return Watch(self._connection, _NODES, api.WatchNodesRequest(), listing, since)

    async def instances(self, *, cluster: str = "") -> list[Instance]:
        """gim's own, or those that an outside autoscaler keeps under its cluster id."""
        return list((await self._list_instances(cluster))[1].values())

    def watch_instances(
        self, *, cluster: str = "", since: int | None = None
    ) -> Stream[WatchUpdate[Instance]]:
        """As `watch_workloads`, for gim's own instances or an outside autoscaler's."""
        request = api.WatchInstancesRequest(cluster_id=as_text(cluster))
        listing = functools.partial(self._list_instances, cluster)
        return Watch(self._connection, _INSTANCES, request, listing, since)

    async def pools(self) -> api.ListPoolsReply:
        reply: api.ListPoolsReply = await self._call(_rpc("ListPools"), api.ListPoolsRequest())
        return reply

    async def readings(
        self, workload: Reference = "", *, user: str = "", project: str = "", history: bool = False
    ) -> list[api.PartReadings]:
        """What each part of running work holds and uses. `history` is for one workload or array."""
        request = api.ListReadingsRequest(
            workload=as_text(workload),
            owner=as_text(user),
            project=as_text(project),
            history=history,
        )
        pages = await self._pages(_rpc("ListReadings"), request)
        return [part for page in pages for part in page.parts]

    async def top(
        self, by: str, count: int, workload: Reference = "", *, user: str = "", project: str = ""
    ) -> api.ListReadingsReply:
        """The first `count` of `readings` by a field such as "gpu_percent", with totals of them
        all. On a large fleet it costs the server far less."""
        request = api.ListReadingsRequest(
            workload=as_text(workload),
            owner=as_text(user),
            project=as_text(project),
            first_by=as_text(by),
            page_size=count,
        )
        reply: api.ListReadingsReply = await self._call(_rpc("ListReadings"), request)
        return reply

    async def request_capacity(self, pool: str, machines: int) -> None:
        """Keep at least this many machines in the pool, until asked again. 0 withdraws it."""
        request = api.RequestCapacityRequest(pool=as_text(pool), machines=machines)
        await self._call(_rpc("RequestCapacity"), request)

    async def cordon(self, node: str, *, reason: str = "") -> None:
        """Close the node to new work."""
        request = api.CordonNodeRequest(node=as_text(node), cordoned=True, reason=as_text(reason))
        await self._call(_rpc("CordonNode"), request)

    async def uncordon(self, node: str) -> None:
        """Open the node again, ending any drain."""
        await self._call(_rpc("CordonNode"), api.CordonNodeRequest(node=as_text(node)))

    async def drain(self, node: str, *, deadline: float | None = None, reason: str = "") -> None:
        """Start emptying the node. After `deadline` seconds, what still runs there is stopped."""
        request = api.DrainNodeRequest(
            node=as_text(node), deadline_seconds=deadline, reason=as_text(reason)
        )
        await self._call(_rpc("DrainNode"), request)

    async def remove_node(self, node: str, *, reason: str = "") -> None:
        """Forget the node for good. You vouch that nothing runs there any more."""
        request = api.RemoveNodeRequest(node=as_text(node), reason=as_text(reason))
        await self._call(_rpc("RemoveNode"), request)

    async def clear_gpu(self, uuid: str) -> None:
        """Put a quarantined GPU back in use."""
        await self._call(_rpc("ClearGpu"), api.ClearGpuRequest(uuid=as_text(uuid)))

    async def resume(self) -> bool:
        """Let a restored store launch and terminate machines. Returns whether it was paused."""
        return bool((await self._call(_rpc("Resume"), api.ResumeRequest())).was_paused)

    async def _list_instances(self, cluster: str) -> tuple[int, dict[str, Instance]]:
        request = api.ListInstancesRequest(cluster_id=as_text(cluster))
        pages = await self._pages(_rpc("ListInstances"), request)
        return pages[0].version, {i.instance_id: i for page in pages for i in page.instances}
