"""QueueService: seeing into the queue, and reserving GPUs."""

from typing import Final

from instance_manager.controller.commands.auth import Caller
from instance_manager.controller.commands.lookup import find
from instance_manager.controller.commands.reservations import cancel_reservation, reserve
from instance_manager.controller.commands.submit import next_id
from instance_manager.controller.loop import ControlLoop
from instance_manager.server.lanes import in_lane
from instance_manager.server.queries.queue import QueueQueries
from instance_manager.server.transport.pagination import DEFAULT_LIMIT, MAX_PAGE_SIZE, PAGE_BYTES
from instance_manager.state.history import search_finished
from instance_manager.state.ledger.report import usage_report
from instance_manager.state.snapshot import reservations_of
from instance_manager.state.usage import usage_so_far
from instance_manager.v1 import queue_service_pb2 as api
from instance_manager.v1.queue_pb2 import Reservation
from instance_manager.v1.workload_pb2 import Workload

# The history has no index of states, so a search for a rare one reads records in stretches.
MAX_SEARCHED: Final = 10_000
_TELLING_STATES: Final = {
    Workload.QUEUED: 0,
    Workload.HELD: 0,
    Workload.FAILED: 1,
    Workload.SUCCEEDED: 3,
}


class QueueService:
    """Answers the calls about the queue: explanations, pressure, history, usage and
    reservations."""

    def __init__(self, loop: ControlLoop, queue_queries: QueueQueries) -> None:
        self._cluster, self._workloads, self._queue_queries = (
            loop.cluster,
            loop.workloads,
            queue_queries,
        )
        self._readings = loop.readings

    async def Explain(self, request: api.ExplainRequest, caller: Caller) -> api.Explanation:
        explain = self._explain_dry_run if request.HasField("dry_run") else self._explain_stored
        return await in_lane(explain, request, caller)

    def _explain_dry_run(self, request: api.ExplainRequest, caller: Caller) -> api.Explanation:
        given = (*request.earlier, request.dry_run)
        submissions = [(s.spec, s.environment) for s in given]
        workload = self._workloads.preview(
            submissions, caller, [s.declined_defaults for s in given]
        )
        with self._queue_queries.locked_snapshot() as snapshot:
            stored = snapshot.workloads.get(workload.id)
            if stored and stored.value.submitted_at != workload.submitted_at:
                workload.id = str(next_id(self._cluster.storage))  # A real submit has taken its id.
            reply = self._queue_queries.explanation(snapshot, workload)
        reply.workload.id = ""
        reply.warnings.extend(self._workloads.warnings([workload.spec], caller))
        return reply

    def _explain_stored(self, request: api.ExplainRequest, caller: Caller) -> api.Explanation:
        storage = self._cluster.storage
        found = find(storage, self._cluster.snapshots.get(), request.workload, caller)
        # Of an array: the member that says the most.
        members = (record.value for record in found.records)
        telling = min(members, key=lambda member: _TELLING_STATES.get(member.state, 2))
        with self._queue_queries.locked_snapshot() as snapshot:
            workload = find(storage, snapshot, telling.id, caller).workload
            return self._queue_queries.explanation(snapshot, workload)

    async def GetPressure(self, request: api.GetPressureRequest, _: Caller) -> api.Pressure:
        return await in_lane(self._queue_queries.pressure)

    async def ListHistory(self, request: api.ListHistoryRequest, _: Caller) -> api.ListHistoryReply:
        def read() -> api.ListHistoryReply:
            now, reply, size = self._cluster.clock.time(), api.ListHistoryReply(), 0
            limit = min(request.limit or DEFAULT_LIMIT, MAX_PAGE_SIZE)
            found = search_finished(self._cluster.storage, now, request)
            for count, (one, token) in enumerate(found, 1):
                if one is None:
                    # Released clients, which send no states, take a short page to be the last.
                    if request.states and count >= MAX_SEARCHED:
                        reply.next_page_token = token
                        return reply
                    continue
                if (size := size + one.ByteSize()) > PAGE_BYTES and reply.workloads:
                    return reply
                reply.workloads.append(one)
                reply.next_page_token = token
                if len(reply.workloads) == limit:
                    return reply
            reply.next_page_token = ""
            return reply

        return await in_lane(read)

    async def GetUsage(self, request: api.GetUsageRequest, _: Caller) -> api.GetUsageReply:
        def read() -> api.GetUsageReply:
            snapshot, now = self._cluster.snapshots.get(), self._cluster.clock.time()
            half_life = self._workloads.policy.usage_half_life
            return api.GetUsageReply(usage=usage_so_far(snapshot, now, half_life))

        return await in_lane(read)

    async def GetUsageReport(
        self, request: api.GetUsageReportRequest, _: Caller
    ) -> api.UsageReport:
        def read() -> api.UsageReport:
            storage, snapshots = self._cluster.storage, self._cluster.snapshots
            now, so_far = self._cluster.clock.time(), self._readings.summary_so_far
            return usage_report(storage, snapshots.get, now, request, so_far)

        return await in_lane(read)

    async def CreateReservation(
        self, request: api.CreateReservationRequest, caller: Caller
    ) -> api.CreateReservationReply:
        return await in_lane(reserve, self._cluster, request, caller.name)

    async def ListReservations(
        self, request: api.ListReservationsRequest, _: Caller
    ) -> api.ListReservationsReply:
        records = reservations_of(await in_lane(self._cluster.snapshots.get)).values()
        live = (r.value for r in records if r.value.end > self._cluster.clock.time())
        return api.ListReservationsReply(reservations=sorted(live, key=lambda r: (r.start, r.id)))

    async def CancelReservation(
        self, request: api.CancelReservationRequest, caller: Caller
    ) -> Reservation:
        return await in_lane(cancel_reservation, self._cluster, request.id, caller.name)
