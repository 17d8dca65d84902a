"""WorkloadService: submitting and following work."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping
from typing import Final

from gim_storage import Change
from instance_manager.common.errors import InvalidInput, WrongState
from instance_manager.controller.agents.assignments import endpoints_of
from instance_manager.controller.commands.auth import Caller, check_owner
from instance_manager.controller.commands.cancel import cancel_matching
from instance_manager.controller.commands.lookup import LookupResult, find
from instance_manager.controller.commands.requeue import requeue
from instance_manager.controller.commands.rollback import roll_back
from instance_manager.controller.commands.workloads import check_lease
from instance_manager.controller.loop import ControlLoop
from instance_manager.scheduler.queue.rollouts import is_rolled_out, rollout_failure, settled_at
from instance_manager.server.lanes import Lanes, Traffic, in_lane
from instance_manager.server.logs.following import read_log
from instance_manager.server.logs.reading import LogSources
from instance_manager.server.queries.queue import QueueQueries
from instance_manager.server.queries.readings import add_usage
from instance_manager.server.queries.traffic import add_traffic
from instance_manager.server.snapshot_watcher import SnapshotWatcher
from instance_manager.server.transport.pagination import Pager, workload_order
from instance_manager.server.transport.watch import Topic, Watches
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.specs import has_labels
from instance_manager.state.tables import FINISHED, WORKLOADS, Record, copy_of
from instance_manager.state.workload_lifecycle import FINAL_STATES, is_service
from instance_manager.v1 import workload_service_pb2 as api
from instance_manager.v1.workload_pb2 import Workload, WorkloadSpec

_Wait: Final = api.WaitWorkloadRequest
_Event = api.WatchWorkloadsReply.Event
_GOALS: Final[Mapping[int, Callable[[Workload], bool]]] = {
    _Wait.FINISHED: lambda workload: False,
    _Wait.RUNNING: lambda workload: workload.state == Workload.RUNNING,
}


class WorkloadService:
    """Answers the calls that submit, follow, change and cancel workloads."""

    def __init__(
        self,
        loop: ControlLoop,
        watcher: SnapshotWatcher,
        watches: Watches,
        logs: LogSources,
        queue_queries: QueueQueries,
    ) -> None:
        self._cluster, self._workloads, self._leases = loop.cluster, loop.workloads, loop.leases
        self._watcher, self._logs, self._queue_queries = watcher, logs, queue_queries
        self._watches, self._pager, self._lanes = watches, Pager(workload_order), Lanes()
        self._gateways, self._readings = loop.gateways, loop.readings

    async def Submit(self, request: api.SubmitRequest, caller: Caller) -> api.SubmitReply:
        def submit() -> api.SubmitReply:
            given = [(entry.spec, entry.environment) for entry in request.submissions]
            update, key = request.update_services, request.idempotency_key
            declined = [entry.declined_defaults for entry in request.submissions]
            workloads = self._workloads.submit(given, caller, update, key, declined)
            warnings = self._workloads.warnings([made.spec for made in workloads], caller)
            return api.SubmitReply(workloads=workloads, warnings=warnings)

        with self._lane_for((entry.spec for entry in request.submissions), caller):
            return await in_lane(submit)

    async def Resubmit(self, request: api.ResubmitRequest, caller: Caller) -> Workload:
        resubmit = self._workloads.resubmit
        old = await in_lane(lambda: self._find(request.workload, caller).workload)
        with self._lane_for([old.spec], caller):
            return await in_lane(resubmit, request.workload, caller, request.idempotency_key)

    async def UpdateWorkload(self, request: api.UpdateWorkloadRequest, caller: Caller) -> Workload:
        return await in_lane(self._workloads.update, request, caller)

    async def RequeueWorkload(
        self, request: api.RequeueWorkloadRequest, caller: Caller
    ) -> Workload:
        return await in_lane(requeue, self._cluster, request, caller)

    async def RestartWorkload(
        self, request: api.RestartWorkloadRequest, caller: Caller
    ) -> Workload:
        return await in_lane(self._workloads.restart, request.workload, caller)

    async def RollBackWorkload(
        self, request: api.RollBackWorkloadRequest, caller: Caller
    ) -> Workload:
        key = request.idempotency_key
        return await in_lane(roll_back, self._cluster, request.workload, caller, key)

    async def GetWorkload(self, request: api.GetWorkloadRequest, caller: Caller) -> Workload:
        def get() -> Workload:
            workload = copy_of(self._find(request.workload, caller).workload)
            if workload.state not in FINAL_STATES and not workload.members:
                with self._queue_queries.locked_snapshot() as snapshot:
                    workload = copy_of(self._workloads.find(snapshot, workload.id, caller))
                    self._queue_queries.add_reasons(snapshot, [workload])
                add_traffic(snapshot, self._gateways, workload)
                add_usage(self._readings, workload)
            if request.workload != workload.id:
                workload.warnings.extend(self._workloads.name_warnings(workload))
            return workload

        return await in_lane(get)

    async def WaitWorkload(self, request: api.WaitWorkloadRequest, caller: Caller) -> Workload:
        workload = copy_of(
            await self._wait_for_rollout(request.workload, caller)
            if request.rolled_out
            else await self._wait(request.workload, caller, _GOALS[request.until])
        )
        workload.endpoints.extend(endpoints_of(self._watcher.latest, workload))
        return workload

    async def ListWorkloads(
        self, request: api.ListWorkloadsRequest, _: Caller
    ) -> api.ListWorkloadsReply:
        is_filtered = any(not field.name.startswith("page_") for field, _ in request.ListFields())

        def listed(snapshot: Snapshot, key: str) -> Workload | None:
            record = snapshot.workloads.get(key)
            return (
                record.value
                if record and (not is_filtered or _matches(request, record.value))
                else None
            )

        def list_page() -> api.ListWorkloadsReply:
            # Sorting and filtering may read the whole queue, so they are done before the lock.
            recent = self._cluster.snapshots.get()
            chosen = self._pager.choose(
                request, recent.workloads, recent.version, lambda key: bool(listed(recent, key))
            )
            with self._queue_queries.locked_snapshot() as snapshot:
                items, token, version = chosen.page(lambda key: listed(snapshot, key))
                reply = api.ListWorkloadsReply(
                    workloads=items, next_page_token=token, version=version
                )
                is_later_page = bool(request.page_token)
                self._queue_queries.add_reasons(snapshot, reply.workloads, is_later_page)
            return reply

        return await in_lane(list_page)

    def WatchWorkloads(
        self, request: api.WatchWorkloadsRequest, caller: Caller
    ) -> AsyncGenerator[bytes]:
        topic = Topic((WORKLOADS, FINISHED), api.WatchWorkloadsReply, _add_event)
        select = functools.partial(_with_labels, dict(request.labels)) if request.labels else None
        return self._watches.watch(topic, request, caller.name, select)

    async def CancelWorkload(self, request: api.CancelWorkloadRequest, caller: Caller) -> Workload:
        cancel = self._workloads.cancel
        return await in_lane(cancel, request.workload, caller, request.reason, request.force)

    async def CancelWorkloads(
        self, request: api.CancelWorkloadsRequest, caller: Caller
    ) -> api.CancelWorkloadsReply:
        ids = await in_lane(cancel_matching, self._cluster, request, caller)
        return api.CancelWorkloadsReply(ids=ids)

    async def ScaleWorkload(self, request: api.ScaleWorkloadRequest, caller: Caller) -> Workload:
        scale = self._workloads.scale
        return await in_lane(scale, request.workload, request.replicas, caller)

    async def RenewLease(self, request: api.LeaseRequest, caller: Caller) -> Workload:
        def renew(lease: Workload) -> Workload:
            check_owner(caller, lease)
            check_lease(lease)
            self._leases.renew(lease.id)
            return lease

        # It counts from its arrival, however long the store then takes to confirm the lease.
        if known := self._watcher.latest.workloads.get(request.workload):
            renew(known.value)
        return renew(await self._wait(request.workload, caller, lambda _: True))

    async def ReleaseLease(self, request: api.LeaseRequest, caller: Caller) -> Workload:
        return await in_lane(self._workloads.release, request.workload, caller)

    async def ReadLog(
        self, request: api.ReadLogRequest, caller: Caller
    ) -> AsyncGenerator[api.LogChunk]:
        workload = await self._wait(request.workload, caller, lambda _: True)
        check_owner(caller, workload)
        wait = functools.partial(self._wait, workload.id, caller)
        async with contextlib.aclosing(read_log(self._logs, workload, request, wait)) as chunks:
            async for chunk in chunks:
                yield chunk

    def _lane_for(
        self, specs: Iterable[WorkloadSpec], caller: Caller
    ) -> contextlib.AbstractContextManager[None]:
        """A file store that hangs must not take the threads of the caller's other calls."""
        if any(spec.upload or spec.keep for spec in specs):
            return self._lanes.use(Traffic.FILE_SUBMITS, caller.name)
        return contextlib.nullcontext()

    def _find(self, reference: str, caller: Caller) -> LookupResult:
        return find(self._cluster.storage, self._cluster.snapshots.get(), reference, caller)

    async def _wait_for_rollout(self, reference: str, caller: Caller) -> Workload:
        """With no readiness check, a replica that is about to crash is ready for a moment."""
        while True:
            service = await self._wait(reference, caller, _check_rollout)
            reference, left = service.id, settled_at(service) - self._cluster.clock.time()
            if left <= 0:
                return service
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await self._wait(reference, caller, lambda w: not _check_rollout(w))

    async def _wait(
        self, reference: str, caller: Caller, is_reached: Callable[[Workload], bool]
    ) -> Workload:
        def is_over(workload: Workload) -> bool:
            return workload.state in FINAL_STATES or is_reached(workload)

        def read(reference: str) -> Record[Workload]:
            found = self._find(reference, caller)
            return Record(found.workload, found.records[0].version)

        async def until_over(record: Record[Workload]) -> Workload:
            while not is_over(workload := record.value):
                await self._watcher.after_change(workload.id, record.version)
                live = self._watcher.latest.workloads.get(workload.id)
                record = live or await in_lane(read, workload.id)
            return workload

        def next_unfinished(members: Iterator[str]) -> Record[Workload] | None:
            live = filter(None, map(self._cluster.snapshots.get().workloads.get, members))
            return next((one for one in live if one.value.state not in FINAL_STATES), None)

        first = await in_lane(read, reference)
        if not first.value.members or is_over(first.value):
            return await until_over(first)
        members = iter(first.value.members)
        while member := await in_lane(next_unfinished, members):
            if is_reached(await until_over(member)):
                break
        return (await in_lane(read, first.value.id)).value


def _check_rollout(workload: Workload) -> bool:
    """Whether the roll-out has finished. Raises if it has stalled on a failure."""
    if not is_service(workload):
        raise InvalidInput(f"workload {workload.id} is not a service, so it has no roll-out")
    if is_rolled_out(workload):
        return True
    if failure := rollout_failure(workload):
        raise WrongState(
            f"the roll-out of service {workload.spec.name} has stalled: {failure}; "
            f"see `gim logs {workload.id}`, and then roll back or apply a version that works"
        )
    return False


def _add_event(reply: api.WatchWorkloadsReply, change: Change, workload: Workload | None) -> None:
    # Leaving the live table is told by the record that arrives in the other.
    if workload:
        is_last = change.table == FINISHED.name
        reply.events.add(version=change.version, workload=workload, deleted=is_last)


def _with_labels(labels: Mapping[str, str], event: _Event) -> _Event | None:
    """The event as a watch of these labels has it. A service that has just lost one is deleted."""
    workload = event.workload
    if has_labels(workload.spec, labels):
        return event
    if workload.HasField("former_labels") and has_labels(workload.former_labels, labels):
        return _Event(version=event.version, workload=workload, deleted=True)
    return None


def _matches(request: api.ListWorkloadsRequest, workload: Workload) -> bool:
    return (
        request.owner in ("", workload.owner)
        and request.project in ("", workload.spec.project)
        and request.name in ("", workload.spec.name)
        and request.array_id in ("", workload.array_id)
        and (not request.states or workload.state in request.states)
        and (not request.labels or has_labels(workload.spec, request.labels))
    )
