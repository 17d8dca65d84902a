"""Explanations, history, usage and reservations."""

import functools
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from instance_manager.client.calls.base import Calls, as_labels, as_text, state_numbers
from instance_manager.client.options import Reference
from instance_manager.client.rpc import Rpc
from instance_manager.common.errors import InvalidInput
from instance_manager.common.units import parse_duration, parse_moment
from instance_manager.v1 import queue_service_pb2 as api
from instance_manager.v1.queue_pb2 import Reservation, Usage
from instance_manager.v1.workload_pb2 import Workload

log = logging.getLogger(__name__)

_rpc = functools.partial(Rpc, api)

_FULL_PAGE = 1_000
_FINAL_STATES = (Workload.SUCCEEDED, Workload.FAILED, Workload.CANCELLED)


class QueueCalls(Calls):
    """The calls about the queue as a whole, and about why work waits in it."""

    async def why(self, workload: Reference) -> api.Explanation:
        return await self._explain(workload=as_text(workload))

    async def pressure(self) -> api.Pressure:
        request = api.GetPressureRequest()
        report: api.Pressure = await self._call(_rpc("GetPressure"), request)
        return report

    async def history(
        self,
        *,
        limit: int | None = 50,
        user: str = "",
        project: str = "",
        labels: Mapping[str, str] | None = None,
        name: str = "",
        array: Reference = "",
        since: float = 0,
        states: Iterable[str] = (),
    ) -> list[Workload]:
        """Finished workloads, the latest first. A `limit` of None means all that match.

        `array` is the id of an array, whose members are listed. `since` is the earliest time of
        finishing, in seconds since the Unix epoch.
        """
        request = api.ListHistoryRequest(
            limit=_FULL_PAGE if limit is None else limit,
            owner=as_text(user),
            project=as_text(project),
            labels=as_labels(labels),
            name=as_text(name),
            array_id=as_text(array),
            since=since,
            states=state_numbers(states),
        )
        if unfinished := [state for state in request.states if state not in _FINAL_STATES]:
            raise InvalidInput(
                f"finished work is never {Workload.State.Name(unfinished[0]).lower()}; use "
                "succeeded, failed or cancelled, or list the queue"
            )
        if limit is not None:
            reply = await self._call(_rpc("ListHistory"), request)
            found = list(reply.workloads)
            while request.states and reply.next_page_token and len(found) < limit:
                request.page_token, request.limit = reply.next_page_token, limit - len(found)
                found += (reply := await self._call(_rpc("ListHistory"), request)).workloads
            return found
        # An older server would give one page, as if that were all.
        await self._connection.check_capabilities(api.ListHistoryRequest(since=1))
        pages = await self._pages(_rpc("ListHistory"), request)
        return [workload for page in pages for workload in page.workloads]

    async def usage(self) -> list[Usage]:
        return list((await self._call(_rpc("GetUsage"), api.GetUsageRequest())).usage)

    async def usage_report(
        self, *, since: float = 0, until: float = 0, by_day: bool = False, time_zone: str = "UTC"
    ) -> api.UsageReport:
        """What was held and used in a period: by default, from the first record until now.

        Times are seconds since the Unix epoch. Days begin at midnight in `time_zone`.
        """
        request = api.GetUsageReportRequest(
            since=since, until=until, by_day=by_day, time_zone=as_text(time_zone)
        )
        report: api.UsageReport = await self._call(_rpc("GetUsageReport"), request)
        return report

    async def reserve(
        self,
        gpus: int | str,
        duration: str,
        *,
        user: str = "",
        project: str = "",
        start: str = "now",
        node: str = "",
    ) -> Reservation:
        """Keep whole GPUs for a user or a project."""
        from instance_manager.client.request.values import parse_gpus

        if (asked := parse_gpus(gpus)).share_milli or asked.whole > 2**31:
            raise InvalidInput(f"{gpus} cannot be reserved; ask for whole GPUs")
        request = api.CreateReservationRequest(
            user=as_text(user),
            project=as_text(project),
            start=0 if start == "now" else parse_moment(str(start)),
            duration_seconds=parse_duration(str(duration)),
            gpus=asked.whole,
            gpu_models=asked.models,
            node=as_text(node),
        )
        reply = await self._call(_rpc("CreateReservation"), request)
        if reply.overlapping_workloads:
            holders = ", ".join(reply.overlapping_workloads)
            log.warning("some of these GPUs may still be held at the start, by %s", holders)
        made: Reservation = reply.reservation
        return made

    async def reservations(self) -> list[Reservation]:
        request = api.ListReservationsRequest()
        return list((await self._call(_rpc("ListReservations"), request)).reservations)

    async def unreserve(self, reservation: str) -> Reservation:
        request = api.CancelReservationRequest(id=as_text(reservation))
        cancelled: Reservation = await self._call(_rpc("CancelReservation"), request)
        return cancelled

    async def _explain(self, /, **subject: Any) -> api.Explanation:
        request = api.ExplainRequest(**subject)
        reply: api.Explanation = await self._call(_rpc("Explain"), request)
        for warning in reply.warnings:
            log.warning("%s", warning)
        return reply
