"""Following a job that has input or a terminal, through each of its attempts."""

import contextlib
import time
from typing import Final

from instance_manager.cli.commands.workloads import exit_code_of, saying_why_it_waits
from instance_manager.cli.output.render import say
from instance_manager.cli.streams import terminal
from instance_manager.cli.streams.console import Console, Left
from instance_manager.client.client import Client
from instance_manager.client.driver import finish
from instance_manager.client.logs import LogReader
from instance_manager.common.errors import GimError, Unavailable, WrongState
from instance_manager.common.units import format_duration
from instance_manager.v1.stream_service_pb2 import OpenStream, TaskTarget
from instance_manager.v1.workload_pb2 import Part, Workload
from instance_manager.v1.workload_service_pb2 import ReadLogRequest

_POLL_SECONDS: Final = 0.05


def attach(client: Client, job: Workload, *, is_new: bool) -> int:
    """Returns the exit code. Leaving a job that `is_new` and has no terminal raises
    KeyboardInterrupt, on which `gim run` cancels it."""
    console = Console(client._calls._connection, job.spec.interactive)
    shown = ReadLogRequest(workload=job.id)
    while True:
        with saying_why_it_waits(client, job):
            job = client.wait(job, until="running")
        if job.finished_at:
            _show_rest_of_log(client, job, shown)
            return exit_code_of(job)
        attempt_id = max(job.replicas, key=lambda replica: replica.placed_at).attempt_id
        if shown.attempt_id:
            say(f"job {job.id} has started again")
        request = OpenStream(workload=job.id, attempt_id=attempt_id, task=TaskTarget())
        if is_new:
            request.task.resume.SetInParent()
        try:
            console.run(request)
        except Left as left:
            if is_new and not console.is_raw:
                raise KeyboardInterrupt from None
            say(_how_to_return(job))
            return 128 + left.number if left.number else 0
        except GimError as error:
            if not isinstance(error, WrongState) or _runs(client, job, attempt_id):
                say(str(error))  # It is not raised, as the job may now be another client's.
                return 1
        shown.attempt_id, shown.offset = attempt_id, console.stream.received.output
        while _runs(client, job, attempt_id):
            time.sleep(_POLL_SECONDS)


def _runs(client: Client, job: Workload, attempt_id: str) -> bool:
    with contextlib.suppress(Unavailable):
        return any(
            replica.attempt_id == attempt_id and replica.parts[0].state != Part.ENDED
            for replica in client.show(job).replicas
        )
    return True


def _show_rest_of_log(client: Client, job: Workload, shown: ReadLogRequest) -> None:
    """A short job may end before its stream opens, and any job while its stream is down."""

    async def request() -> ReadLogRequest:
        return shown

    async def copy() -> None:
        async with contextlib.aclosing(LogReader(client._calls._connection, request)) as log:
            while (data := await log._next()) is not None:
                terminal.write_all(1, data)

    if job.ended:
        with contextlib.suppress(Unavailable):
            finish(copy())


def _how_to_return(job: Workload) -> str:
    seconds = job.spec.interactive.detach_seconds
    limit = f" within {format_duration(seconds)}" if seconds else ""
    return f"detached from job {job.id}; `gim attach {job.id}` takes it up again{limit}"
