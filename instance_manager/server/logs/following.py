"""Which attempts a request for a log means, and going on from each to the next."""

import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable

from instance_manager.common.errors import InvalidInput, NotFound
from instance_manager.common.units import plural
from instance_manager.common.workloads.attempts import all_attempts, attempt_number
from instance_manager.server.logs.reading import LogReading, LogSources
from instance_manager.v1.workload_pb2 import Part, Replica, Workload
from instance_manager.v1.workload_service_pb2 import LogChunk, ReadLogRequest

# Returns the workload once it passes the test, or has finished.
_Wait = Callable[[Callable[[Workload], bool]], Awaitable[Workload]]


async def read_log(
    sources: LogSources, workload: Workload, request: ReadLogRequest, wait: _Wait
) -> AsyncGenerator[LogChunk]:
    _check_position(workload, request)
    attempts = _attempts(workload, request)
    resumed = next((each for each in attempts if each.attempt_id == request.attempt_id), None)
    # Attempts that were placed up to this time are not read, or not again.
    passed = attempts[-2].placed_at if len(attempts) > 1 else -1.0

    def unread(workload: Workload) -> Replica | None:
        later = (each for each in _attempts(workload, request) if each.placed_at > passed)
        # Until it has started it has no output, and its agent may not have heard of it.
        return next(
            (each for each in later if each.parts[request.part].state != Part.ASSIGNED), None
        )

    replica, offset = (resumed, request.offset) if resumed else (unread(workload), 0)
    lines = request.tail_lines if request.HasField("tail_lines") and not resumed else None
    while True:
        if replica:
            reading = LogReading(sources, workload.id, replica, request.part, offset)
            async with contextlib.aclosing(reading.chunks(request.follow, lines)) as chunks:
                async for chunk in chunks:
                    yield chunk
            passed = replica.placed_at
        if not request.follow or (replica and request.attempt):
            return
        if not (replica := unread(await wait(lambda workload: bool(unread(workload))))):
            return
        offset, lines = 0, None


def _attempts(workload: Workload, request: ReadLogRequest) -> list[Replica]:
    return [
        replica
        for replica in all_attempts(workload)
        if replica.index == request.replica
        and request.part < len(replica.parts)
        and request.attempt in (0, attempt_number(replica))
    ]


def _check_position(workload: Workload, request: ReadLogRequest) -> None:
    spec = workload.spec
    if workload.members:
        raise InvalidInput(
            f"{workload.id} is an array; name a member, such as {workload.members[0]}"
        )
    numbers = [attempt_number(r) for r in all_attempts(workload) if r.index == request.replica]
    if request.replica >= spec.replicas and not numbers:
        raise NotFound(
            f"workload {workload.id} has no replica {request.replica}; `gim show` lists them"
        )
    if request.part >= spec.nodes:
        raise NotFound(f"workload {workload.id} spans {plural(spec.nodes, 'node')}, counted from 0")
    latest = max(numbers, default=0)
    may_come = request.follow and request.attempt > latest and not workload.finished_at
    if request.attempt and request.attempt not in numbers and not may_come:
        is_old = request.attempt < latest
        cause = "is too old to be listed" if is_old else f"does not exist, as it has had {latest}"
        raise NotFound(
            f"attempt {request.attempt} of workload {workload.id} {cause}; `gim show` lists them"
        )
