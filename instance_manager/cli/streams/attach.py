"""Following a job that has input or a terminal, through each of its attempts."""

import contextlib
import os
import time
from typing import Final

from instance_manager.cli.output.following import exit_code_of, saying_why_it_waits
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
    # How far the output has been shown, and the attempt of which all has been.
    shown, whole = ReadLogRequest(workload=job.id), ""
    while True:
        with saying_why_it_waits(client, job):
            job = client.wait(job, until="running")
        if job.finished_at:
            if any(replica.attempt_id != whole for replica in job.ended):
                _show_rest_of_log(client, shown)
            return exit_code_of(job)
        # An attempt counts as running until the server hears of its end.
        if (attempt_id := _running_attempt(job)) in ("", shown.attempt_id):
            time.sleep(_POLL_SECONDS)
            continue
        if shown.attempt_id and job.spec.interactive.stdin and not os.isatty(0):
            # With the rest of the input, or none, it might well succeed.
            raise WrongState(f"job {job.id} has started again, and its input cannot be sent twice")
        if shown.attempt_id:
            say(f"job {job.id} has started again")
        request = OpenStream(workload=job.id, attempt_id=attempt_id, task=TaskTarget())
        if is_new:
            request.task.resume.SetInParent()
        try:
            console.run(request)
            whole = attempt_id
        except Left as left:
            if is_new and not console.is_raw:
                raise KeyboardInterrupt from None
            say(_how_to_return(job))
            return 128 + left.number if left.number else 0
        except GimError as error:
            if (
                not isinstance(error, WrongState)
                or _running_attempt(client.show(job)) == attempt_id
            ):
                say(str(error))  # It is not raised, as the job may now be another client's.
                return 1
        shown.attempt_id, shown.offset = attempt_id, console.stream.received.output


def _running_attempt(job: Workload) -> str:
    running = (each for each in job.replicas if each.parts[0].state == Part.RUNNING)
    latest = max(running, key=lambda replica: replica.placed_at, default=None)
    return latest.attempt_id if latest else ""


def _show_rest_of_log(client: Client, shown: ReadLogRequest) -> None:
    """A short job may end before its stream opens, and any job while its stream is down."""
    log = LogReader(client._calls._connection, shown)
    with contextlib.suppress(Unavailable, StopAsyncIteration):
        while True:
            terminal.write_all(1, finish(log.__anext__()))


def _how_to_return(job: Workload) -> str:
    seconds = job.spec.interactive.detach_seconds
    limit = f" within {format_duration(seconds)}" if seconds else ""
    return f"detached from job {job.id}; `gim attach {job.id}` takes it up again{limit}"
