"""WorkloadService: submitting and following work."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Final

from instance_manager.common.errors import InvalidInput, NotFound
from instance_manager.common.units import plural
from instance_manager.controller.assignments import endpoints_of
from instance_manager.controller.loop import ControlLoop
from instance_manager.controller.workloads import Caller, check_lease, check_owner
from instance_manager.scheduler.demand import lacks_room
from instance_manager.scheduler.scheduler import Scheduler
from instance_manager.server.feed import Feed
from instance_manager.server.logs import LogRelay
from instance_manager.server.paging import page_of
from instance_manager.server.pool_reports import PoolReports
from instance_manager.server.watching import watch
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.tables import FINISHED, WORKLOADS, copy_of
from instance_manager.state.workload_lifecycle import FINAL_STATES, latest_attempts
from instance_manager.v1 import workload_service_pb2 as api
from instance_manager.v1.workload_pb2 import Part, Replica, Workload

_Wait: Final = api.WaitWorkloadRequest
_GOALS: Final[Mapping[int, Callable[[Workload], bool]]] = {
    _Wait.FINISHED: lambda workload: False,
    _Wait.RUNNING: lambda workload: workload.state == Workload.RUNNING,
}


class WorkloadService:
    def __init__(self, loop: ControlLoop, feed: Feed, logs: LogRelay, pools: PoolReports) -> None:
        self._pools = pools
        self._cluster, self._workloads = loop.cluster, loop.workloads
        self._leases, self._feed, self._logs = loop.leases, feed, logs
        # A scheduler of its own, so that explaining never holds up placing.
        self._explainer = Scheduler()
        self._explaining = threading.Lock()

    async def Submit(self, request: api.SubmitRequest, caller: Caller) -> api.SubmitReply:
        def submit() -> list[Workload]:
            submissions = [(entry.spec, entry.environment) for entry in request.submissions]
            self._pools.check_exist({spec.pool for spec, _ in submissions})
            return self._workloads.submit(submissions, caller, request.update_services)

        return api.SubmitReply(workloads=await asyncio.to_thread(submit))

    async def GetWorkload(self, request: api.GetWorkloadRequest, caller: Caller) -> Workload:
        def get() -> Workload:
            with self._explaining:
                snapshot = self._cluster.snapshots.get()
                workload = copy_of(self._workloads.find(snapshot, request.workload, caller))
                self._explain(snapshot, [workload])
            return workload

        return await asyncio.to_thread(get)

    async def WaitWorkload(self, request: api.WaitWorkloadRequest, caller: Caller) -> Workload:
        if request.until not in _GOALS:
            raise InvalidInput("`until` has a value that this server does not know")
        workload = copy_of(await self._wait(request.workload, caller, _GOALS[request.until]))
        workload.endpoints.extend(endpoints_of(self._feed.latest, workload))
        return workload

    async def ListWorkloads(
        self, request: api.ListWorkloadsRequest, _: Caller
    ) -> api.ListWorkloadsReply:
        def list_page() -> api.ListWorkloadsReply:
            with self._explaining:
                snapshot = self._cluster.snapshots.get()
                live = snapshot.workloads
                items, token, version = page_of(
                    request, live, snapshot.version, lambda k: live[k].value, lambda k: (len(k), k)
                )
                reply = api.ListWorkloadsReply(
                    workloads=items, next_page_token=token, version=version
                )
                self._explain(snapshot, reply.workloads)
            return reply

        return await asyncio.to_thread(list_page)

    async def WatchWorkloads(
        self, request: api.WatchWorkloadsRequest, _: Caller
    ) -> AsyncGenerator[api.WatchWorkloadsReply]:
        # Leaving the live table is told by the record that arrives in the other.
        async for batch in watch(self._cluster.storage, self._feed, request, WORKLOADS, FINISHED):
            reply = api.WatchWorkloadsReply(version=batch.version)
            for change, workload in batch.events:
                if workload:
                    is_last = change.table == FINISHED.name
                    reply.events.add(version=change.version, workload=workload, deleted=is_last)
            yield reply

    async def CancelWorkload(self, request: api.CancelWorkloadRequest, caller: Caller) -> Workload:
        return await asyncio.to_thread(self._workloads.cancel, request.workload, caller)

    async def ScaleWorkload(self, request: api.ScaleWorkloadRequest, caller: Caller) -> Workload:
        scale = self._workloads.scale
        return await asyncio.to_thread(scale, request.workload, request.replicas, caller)

    async def RenewLease(self, request: api.LeaseRequest, caller: Caller) -> Workload:
        lease = await self._wait(request.workload, caller, lambda _: True)
        check_owner(caller, lease)
        check_lease(lease)
        self._leases.renew(lease.id)
        return lease

    async def ReleaseLease(self, request: api.LeaseRequest, caller: Caller) -> Workload:
        return await asyncio.to_thread(self._workloads.release, request.workload, caller)

    async def ReadLog(
        self, request: api.ReadLogRequest, caller: Caller
    ) -> AsyncGenerator[api.LogChunk]:
        workload = await self._wait(request.workload, caller, lambda _: True)
        check_owner(caller, workload)
        _check_position(workload, request)

        def unread(workload: Workload) -> Replica | None:
            latest = latest_attempts(workload).get(request.replica)
            if not latest or latest.placed_at <= read_up_to:
                return None
            # Until it has started it has no output, and its agent may not have heard of it.
            parts = latest.parts[request.part : request.part + 1]
            return latest if any(part.state != Part.ASSIGNED for part in parts) else None

        read_up_to = -1.0
        attempts = (*workload.replicas, *workload.ended)
        resumed = next((r for r in attempts if r.attempt_id == request.attempt_id), None)
        replica, offset = (resumed, max(0, request.offset)) if resumed else (unread(workload), 0)
        while True:
            if replica and request.part < len(replica.parts):
                chunks = self._logs.read(workload.id, replica, request.part, offset, request.follow)
                async with contextlib.aclosing(chunks):
                    async for chunk in chunks:
                        yield chunk
            if not request.follow:
                return
            read_up_to = replica.placed_at if replica else read_up_to
            workload = await self._wait(workload.id, caller, lambda w: bool(unread(w)))
            replica, offset = unread(workload), 0
            if not replica:
                return

    async def _wait(
        self, reference: str, caller: Caller, is_reached: Callable[[Workload], bool]
    ) -> Workload:
        snapshot = await self._feed.fresh()
        workload = await asyncio.to_thread(self._workloads.find, snapshot, reference, caller)
        while workload.state not in FINAL_STATES and not is_reached(workload):
            snapshot = await self._feed.after(snapshot.version)
            if record := snapshot.workloads.get(workload.id):
                workload = record.value
            else:
                find = self._workloads.find
                workload = await asyncio.to_thread(find, snapshot, workload.id, caller)
        return workload

    def _explain(self, snapshot: Snapshot, workloads: Sequence[Workload]) -> None:
        live = [workload for workload in workloads if workload.state not in FINAL_STATES]
        if not live:
            return
        now = self._cluster.clock.time()
        reasons = self._explainer.explain(snapshot, live, now)
        waiting = [workload for workload in live if lacks_room(self._explainer, workload.id)]
        outlooks = dict(
            zip((w.id for w in waiting), self._pools.outlooks(snapshot, waiting, now), strict=True)
        )
        for workload, reason in zip(live, reasons, strict=True):
            outlook = outlooks.get(workload.id, "")
            # With pools that grow, having no node is normal, and no cause for advice.
            parts = (workload.reason, reason if snapshot.nodes or not outlook else "", outlook)
            workload.reason = "; ".join(filter(None, parts))
            workload.endpoints.extend(endpoints_of(snapshot, workload))


def _check_position(workload: Workload, request: api.ReadLogRequest) -> None:
    spec = workload.spec
    if request.replica >= spec.replicas and request.replica not in latest_attempts(workload):
        raise NotFound(
            f"workload {workload.id} has no replica {request.replica}; `gim show` lists them"
        )
    if request.part >= spec.nodes:
        raise NotFound(f"workload {workload.id} spans {plural(spec.nodes, 'node')}, counted from 0")
