"""Following and changing workloads."""

import functools
import math
import time
from collections.abc import Iterable, Mapping
from typing import Any, Final, Literal

from instance_manager.client.array_logs import ArrayLogReader
from instance_manager.client.calls.base import (
    Calls,
    as_labels,
    as_text,
    check_same,
    new_key,
    state_numbers,
)
from instance_manager.client.connection import Backoff
from instance_manager.client.logs import LazyReader, LogReader, default_replica
from instance_manager.client.options import Reference
from instance_manager.client.rpc import Rpc
from instance_manager.client.stream import Stream
from instance_manager.client.watch import Subject, Watch, WatchUpdate
from instance_manager.common.errors import InvalidInput, Unavailable
from instance_manager.common.units import in_words, parse_duration
from instance_manager.v1 import workload_service_pb2 as api
from instance_manager.v1.workload_pb2 import Workload

_rpc = functools.partial(Rpc, api)

_CHANGES: Final = Subject(_rpc("WatchWorkloads"), "workload", lambda event: event.workload.id)
_GOALS: dict[str, dict[str, Any]] = {
    "finished": {},
    "running": {"until": api.WaitWorkloadRequest.RUNNING},
    "rolled out": {"rolled_out": True},
}


class WorkloadCalls(Calls):
    """The calls about workloads that have been submitted."""

    async def show(self, workload: Reference) -> Workload:
        request = api.GetWorkloadRequest(workload=as_text(workload))
        found: Workload = await self._call(_rpc("GetWorkload"), request)
        return found

    async def wait(
        self,
        workload: Reference,
        *,
        until: Literal["finished", "running", "rolled out"] = "finished",
        timeout: float | None = None,
    ) -> Workload:
        """Outlasts restarts of the server. Raises TimeoutError after `timeout` seconds.

        "rolled out" is for a service, and raises WrongState if a new replica fails.
        """
        if until not in _GOALS:
            goals = in_words(map(repr, _GOALS), "or")
            raise InvalidInput(f"cannot wait until {until!r}; use {goals}")
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        current = workload if isinstance(workload, Workload) else await self.show(workload)
        request, backoff = (
            api.WaitWorkloadRequest(workload=current.id, **_GOALS[until]),
            Backoff(self._driver),
        )
        while not current.finished_at:
            left = None if timeout is None else max(deadline - time.monotonic(), 0.1)
            try:
                reached: Workload = await self._call(_rpc("WaitWorkload"), request, left)
                check_same(current, reached)
                return reached
            except Unavailable:
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"workload {current.id} is not {until} yet") from None
                await backoff.wait()
        return current

    async def cancel(
        self, workload: Reference, *, reason: str = "", force: bool = False
    ) -> Workload:
        """Returns at once. The processes then get their grace period, or with `force`, SIGKILL."""
        if isinstance(workload, Workload):
            check_same(workload, await self.show(workload))
        request = api.CancelWorkloadRequest(
            workload=as_text(workload), reason=as_text(reason), force=force
        )
        cancelled: Workload = await self._call(_rpc("CancelWorkload"), request)
        return cancelled

    async def cancel_all(
        self,
        *,
        user: str | None = None,
        all_users: bool = False,
        name: str | None = None,
        project: str | None = None,
        states: Iterable[str] = (),
        reason: str = "",
        force: bool = False,
    ) -> list[str]:
        """Cancel all that match, and return their ids. Only an admin may reach other users'."""
        # An empty filter would match everything.
        if empty := [
            k for k, v in {"user": user, "name": name, "project": project}.items() if v == ""
        ]:
            raise InvalidInput(f"the {empty[0]} is empty, so nothing was cancelled")
        if user and all_users:
            raise InvalidInput("name one user, or all users, but not both")
        request = api.CancelWorkloadsRequest(
            owner=as_text(user or ""),
            all_owners=all_users,
            name=as_text(name or ""),
            project=as_text(project or ""),
            states=state_numbers(states),
            reason=as_text(reason),
            force=force,
        )
        return list((await self._call(_rpc("CancelWorkloads"), request, None)).ids)

    async def requeue(self, job: Reference, *, hold: bool = False) -> Workload:
        """Stop a running job, and queue it again under the same id with no failure counted.

        Returns at once. Of an array, the members that are running are requeued. Raises WrongState
        if nothing is running.
        """
        request = api.RequeueWorkloadRequest(
            workload=as_text(job), hold=hold, idempotency_key=new_key()
        )
        rpc = _rpc("RequeueWorkload")
        requeued: Workload = await self._connection.call_until_answered(rpc, request)
        return requeued

    async def restart(self, service: Reference) -> Workload:
        """Replace a service's replicas one by one, with the same spec and environment."""
        request = api.RestartWorkloadRequest(workload=as_text(service))
        restarted: Workload = await self._call(_rpc("RestartWorkload"), request)
        return restarted

    async def rollback(self, service: Reference) -> Workload:
        """Go back to the last version that was fully rolled out before the present one.

        The count and the access rules stay as they are. Raises WrongState if there is none.
        """
        request = api.RollBackWorkloadRequest(workload=as_text(service), idempotency_key=new_key())
        rpc = _rpc("RollBackWorkload")
        rolled_back: Workload = await self._connection.call_until_answered(rpc, request)
        return rolled_back

    async def scale(self, service: Reference, replicas: int) -> Workload:
        request = api.ScaleWorkloadRequest(workload=as_text(service), replicas=replicas)
        scaled: Workload = await self._call(_rpc("ScaleWorkload"), request)
        return scaled

    def logs(
        self,
        workload: Reference,
        *,
        follow: bool = False,
        replica: int | None = None,
        part: int = 0,
        attempt: int | None = None,
        tail: int | None = None,
    ) -> Stream[bytes]:
        """Standard output and error, interleaved. `follow` goes on until the workload has
        finished, and resumes where it left off if the server or the node goes away. The default
        replica is a job's first, or the first that a service still runs.

        `attempt` counts from 1, and the default is the latest. `tail` begins that many lines before
        the end. An array gives all of its members' lines, each after the member's id.
        """

        def reader(workload_id: str, index: int, label: str = "") -> LogReader:
            request = api.ReadLogRequest(
                workload=workload_id,
                follow=follow,
                replica=index,
                part=part,
                attempt=attempt or 0,
                tail_lines=tail,
            )
            return LogReader(self._connection, request, label)

        async def choose() -> Stream[bytes]:
            for name, value, least in (("attempt", attempt, 1), ("tail", tail, 0)):
                if value is not None and not least <= value < 2**32:
                    raise InvalidInput(f"`{name}` must be a count from {least}, not {value}")
            found = workload if isinstance(workload, Workload) else await self.show(workload)
            index = default_replica(found) if replica is None else replica
            if not found.members:
                return reader(found.id, index)
            return ArrayLogReader(
                self._driver,
                found.members[:],
                lambda member: reader(member, index, f"{member}: "),
                self.show,
                follow,
            )

        return LazyReader(choose)

    async def queue(
        self,
        *,
        user: str = "",
        project: str = "",
        states: Iterable[str] = (),
        labels: Mapping[str, str] | None = None,
        name: str = "",
        array: Reference = "",
    ) -> list[Workload]:
        """The workloads that have not finished, oldest first. `array` is an array's id."""
        request = api.ListWorkloadsRequest(
            owner=as_text(user), project=as_text(project), labels=as_labels(labels)
        )
        request.name, request.array_id = as_text(name), as_text(array)
        request.states.extend(state_numbers(states))
        pages = await self._pages(_rpc("ListWorkloads"), request)
        return [workload for page in pages for workload in page.workloads]

    def watch_workloads(
        self, *, labels: Mapping[str, str] | None = None, since: int | None = None
    ) -> Stream[WatchUpdate[Workload]]:
        """A listing of the unfinished workloads, or none with `since`, and then every change.

        It outlasts restarts and failovers. If the history is gone, it yields a new listing.
        """

        async def listing() -> tuple[int, dict[str, Workload]]:
            request = api.ListWorkloadsRequest(labels=as_labels(labels))
            pages = await self._pages(_rpc("ListWorkloads"), request)
            return pages[0].version, {each.id: each for page in pages for each in page.workloads}

        request = api.WatchWorkloadsRequest(labels=as_labels(labels))
        return Watch(self._connection, _CHANGES, request, listing, since)

    async def hold(self, workload: Reference) -> Workload:
        return await self._update(workload, held=True)

    async def release(self, workload: Reference) -> Workload:
        return await self._update(workload, held=False)

    async def update(
        self, workload: Reference, *, priority: int | None = None, time: str | None = None
    ) -> Workload:
        """Change a workload that is waiting, or the time limit of a job that runs."""
        limit = None if time is None else parse_duration(str(time))
        return await self._update(workload, priority=priority, time_limit_seconds=limit)

    async def _update(self, workload: Reference, **changes: Any) -> Workload:
        request = api.UpdateWorkloadRequest(workload=as_text(workload), **changes)
        updated: Workload = await self._call(_rpc("UpdateWorkload"), request)
        return updated
