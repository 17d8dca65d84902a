"""The client: everything that the `gim` command does, from Python."""

import contextlib
import functools
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self

from instance_manager.client.connection import Connection, Patience
from instance_manager.client.lease import Lease, lease_of, renewing
from instance_manager.client.output import copy_output
from instance_manager.common.credentials import load_credentials
from instance_manager.common.errors import InvalidInput, Unavailable
from instance_manager.v1 import fleet_service_pb2 as fleet
from instance_manager.v1 import workload_service_pb2 as api
from instance_manager.v1.fleet_service_pb2_grpc import FleetServiceStub
from instance_manager.v1.instance_pb2 import Instance
from instance_manager.v1.workload_pb2 import Workload
from instance_manager.v1.workload_service_pb2_grpc import WorkloadServiceStub

log = logging.getLogger(__name__)

# A workload, its id, or its name.
Reference = Workload | str | int


def _workloads(method: str) -> Callable[[Any], Any]:
    return lambda channel: getattr(WorkloadServiceStub(channel), method)


def _fleet(method: str) -> Callable[[Any], Any]:
    return lambda channel: getattr(FleetServiceStub(channel), method)


def _text(workload: Reference) -> str:
    text = workload.id if isinstance(workload, Workload) else str(workload)
    return text.encode(errors="replace").decode()


def _given(options: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in options.items() if value is not None}


class Client:
    """Talks to a server. Errors are subclasses of GimError. Safe to share between threads.

    `credentials` is a file; the default is the one that GIM_CREDENTIALS names, or else the
    local server's.
    """

    def __init__(self, credentials: str | os.PathLike[str] | None = None) -> None:
        self._connection = Connection(load_credentials(credentials))

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, command: Sequence[str], **options: object) -> Workload:
        """Queue a workload. Options are a workload file's keys: `gpus="H100:2"`, `time="2h"`."""
        # Imported here, as pydantic would slow the start of every other command.
        from instance_manager.client.request import submission_of

        return self._submit([submission_of({"command": command, **_given(options)})], False)[0]

    def apply(self, path: str | os.PathLike[str]) -> list[Workload]:
        """Submit all of a file's workloads, or none. A live service of the same name is updated."""
        from instance_manager.client.request import submissions_in

        return self._submit(submissions_in(Path(path)), True)

    def run(
        self, command: Sequence[str], *, output: BinaryIO | None = None, **options: object
    ) -> Workload:
        """Submit, copy the output (by default to standard output), and return the finished job.

        An interruption cancels the job.
        """
        workload = self.submit(command, **options)
        try:
            copy_output(self.logs, workload, output or sys.stdout.buffer)
            return self.wait(workload)
        except BaseException:
            self.cancel(workload)
            raise

    @contextlib.contextmanager
    def lease(
        self, *, timeout: float | None = None, expires_after: float = 30, **options: object
    ) -> Iterator[Lease]:
        """Wait for GPUs, and hold them for the length of the `with` block.

        Options are those of `submit` that say what to claim. The lease renews itself, and ends
        `expires_after` seconds after this process dies. Raises TimeoutError after `timeout`.
        """
        from instance_manager.client.request import submission_of

        spec = submission_of({**_given(options), "inherit_env": False}).spec
        spec.kind, spec.lease_seconds = spec.LEASE, expires_after
        (queued,) = self._submit([api.Submission(spec=spec)], False)
        request = api.LeaseRequest(workload=queued.id)
        renew = functools.partial(self._connection.call, _workloads("RenewLease"), request)
        try:
            with renewing(renew, expires_after) as lost:
                yield lease_of(self.wait(queued, until="running", timeout=timeout), lost)
        finally:
            with contextlib.suppress(Unavailable):  # It will expire.
                self._connection.call(_workloads("ReleaseLease"), request)

    def show(self, workload: Reference) -> Workload:
        request = api.GetWorkloadRequest(workload=_text(workload))
        found: Workload = self._connection.call(_workloads("GetWorkload"), request)
        return found

    def wait(
        self,
        workload: Reference,
        *,
        until: Literal["finished", "running"] = "finished",
        timeout: float | None = None,
    ) -> Workload:
        """Outlasts restarts of the server. Raises TimeoutError after `timeout` seconds."""
        if until not in ("finished", "running"):
            raise InvalidInput(f"cannot wait until {until!r}; use 'finished' or 'running'")
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        current = workload if isinstance(workload, Workload) else self.show(workload)
        goal = api.WaitWorkloadRequest.Until.Value(until.upper())
        request, patience = api.WaitWorkloadRequest(workload=current.id, until=goal), Patience()
        while not current.finished_at:
            left = None if timeout is None else max(deadline - time.monotonic(), 0.1)
            try:
                reached: Workload = self._connection.call(_workloads("WaitWorkload"), request, left)
                return reached
            except Unavailable:
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"workload {current.id} is not {until} yet") from None
                patience.wait()
        return current

    def cancel(self, workload: Reference) -> Workload:
        """Returns at once; the processes then get their grace period."""
        request = api.CancelWorkloadRequest(workload=_text(workload))
        cancelled: Workload = self._connection.call(_workloads("CancelWorkload"), request)
        return cancelled

    def scale(self, service: Reference, replicas: int) -> Workload:
        request = api.ScaleWorkloadRequest(workload=_text(service), replicas=replicas)
        scaled: Workload = self._connection.call(_workloads("ScaleWorkload"), request)
        return scaled

    def logs(
        self, workload: Reference, *, follow: bool = False, replica: int = 0, part: int = 0
    ) -> Iterator[bytes]:
        """Standard output and error, interleaved. `follow` goes on until the workload has
        finished, and resumes where it left off if the server or the node goes away."""
        workload_id = (workload if isinstance(workload, Workload) else self.show(workload)).id
        request = api.ReadLogRequest(
            workload=workload_id, follow=follow, replica=replica, part=part
        )
        patience = Patience()
        while True:
            try:
                for chunk in self._connection.stream(_workloads("ReadLog"), request):
                    expected = request.offset if chunk.attempt_id == request.attempt_id else 0
                    if chunk.offset > expected:
                        log.warning(
                            "%d bytes of output are no longer kept", chunk.offset - expected
                        )
                    if chunk.notice:
                        log.warning("%s", chunk.notice)
                    request.attempt_id = chunk.attempt_id
                    request.offset = chunk.offset + len(chunk.data)
                    patience.reset()
                    yield chunk.data
                return
            except Unavailable:
                if not follow:
                    raise
                patience.wait()

    def queue(self) -> list[Workload]:
        """The workloads that have not finished, oldest first."""
        pages = self._pages(_workloads("ListWorkloads"), api.ListWorkloadsRequest())
        return [workload for page in pages for workload in page.workloads]

    def nodes(self) -> list[fleet.NodeStatus]:
        pages = self._pages(_fleet("ListNodes"), fleet.ListNodesRequest())
        return [node for page in pages for node in page.nodes]

    def instances(self, *, cluster: str = "") -> list[Instance]:
        """gim's own, or those that an outside autoscaler keeps under its cluster id."""
        request = fleet.ListInstancesRequest(cluster_id=_text(cluster))
        pages = self._pages(_fleet("ListInstances"), request)
        return [instance for page in pages for instance in page.instances]

    def pools(self) -> fleet.ListPoolsReply:
        reply: fleet.ListPoolsReply = self._connection.call(
            _fleet("ListPools"), fleet.ListPoolsRequest()
        )
        return reply

    def request_capacity(self, pool: str, machines: int) -> None:
        """Keep at least this many machines in the pool, until asked again. 0 withdraws it."""
        request = fleet.RequestCapacityRequest(pool=_text(pool), machines=machines)
        self._connection.call(_fleet("RequestCapacity"), request)

    def cordon(self, node: str) -> None:
        """Close the node to new work."""
        request = fleet.CordonNodeRequest(node=_text(node), cordoned=True)
        self._connection.call(_fleet("CordonNode"), request)

    def uncordon(self, node: str) -> None:
        """Open the node again, ending any drain."""
        self._connection.call(_fleet("CordonNode"), fleet.CordonNodeRequest(node=_text(node)))

    def drain(self, node: str, *, deadline: float | None = None) -> None:
        """Start emptying the node. After `deadline` seconds, what still runs there is stopped."""
        request = fleet.DrainNodeRequest(node=_text(node), deadline_seconds=deadline)
        self._connection.call(_fleet("DrainNode"), request)

    def remove_node(self, node: str) -> None:
        """Forget the node for good. You vouch that nothing runs there any more."""
        self._connection.call(_fleet("RemoveNode"), fleet.RemoveNodeRequest(node=_text(node)))

    def clear_gpu(self, uuid: str) -> None:
        """Put a quarantined GPU back in use."""
        self._connection.call(_fleet("ClearGpu"), fleet.ClearGpuRequest(uuid=_text(uuid)))

    def resume(self) -> bool:
        """Let a restored store launch and terminate machines. Returns whether it was paused."""
        return bool(self._connection.call(_fleet("Resume"), fleet.ResumeRequest()).was_paused)

    def _submit(self, submissions: list[api.Submission], update: bool) -> list[Workload]:
        request = api.SubmitRequest(submissions=submissions, update_services=update)
        return list(self._connection.call(_workloads("Submit"), request).workloads)

    def _pages(self, method: Callable[[Any], Any], request: Any) -> Iterator[Any]:
        while True:
            page = self._connection.call(method, request)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token
