"""Reading a workload's output."""

import logging
from collections.abc import Awaitable, Callable

from instance_manager.client.connection import Backoff, Connection, Replies
from instance_manager.client.rpc import Rpc
from instance_manager.client.stream import Stream
from instance_manager.common.errors import Unavailable
from instance_manager.v1 import workload_service_pb2 as api
from instance_manager.v1.workload_pb2 import Workload

log = logging.getLogger(__name__)


def default_replica(workload: Workload) -> int:
    """A job's first, or the first that a service still runs."""
    is_service = workload.spec.kind == workload.spec.SERVICE
    return min((replica.index for replica in workload.replicas if is_service), default=0)


class LogReader(Stream[bytes]):
    """One process's output. If it follows the log, it resumes where it left off when its call
    breaks. `label` goes before what it has to say of the log."""

    def __init__(
        self, connection: Connection, request: api.ReadLogRequest, label: str = ""
    ) -> None:
        self._connection, self._request, self._label = connection, request, label
        self._replies = Replies(connection, Rpc(api, "ReadLog"), request)

    async def _next(self) -> bytes | None:
        backoff = Backoff(self._connection.driver)
        while not self._is_closed:
            try:
                chunk = await self._replies.read()
            except Unavailable:
                if not self._request.follow or self._is_closed:
                    raise
                self._hang_up()
                await backoff.wait()
            else:
                if chunk is None:
                    break
                if data := self._advance(chunk):
                    return data
        return None

    def _hang_up(self) -> None:
        self._replies.hang_up()

    def _advance(self, chunk: api.LogChunk) -> bytes:
        """Move the request past the chunk, and return its data."""
        request, is_same = self._request, chunk.attempt_id == self._request.attempt_id
        if chunk.attempt and request.attempt_id and not is_same:
            log.info("%sshowing attempt %d", self._label, chunk.attempt)
        # A server that numbers attempts also explains gaps.
        if not chunk.attempt and (missing := chunk.offset - request.offset * is_same) > 0:
            cause = "they were dropped at the log's cap, or their node does not answer"
            log.warning("%s%d bytes of output are missing: %s", self._label, missing, cause)
        if chunk.notice:
            log.warning("%s%s", self._label, chunk.notice)
        request.attempt_id, request.offset = chunk.attempt_id, chunk.offset + len(chunk.data)
        return chunk.data


class LazyReader(Stream[bytes]):
    """A stream that is chosen at the first read, as choosing may take a call."""

    def __init__(self, choose: Callable[[], Awaitable[Stream[bytes]]]) -> None:
        self._choose = choose
        self._chosen: Stream[bytes] | None = None

    async def _next(self) -> bytes | None:
        self._chosen = self._chosen or await self._choose()
        return await self._chosen._next()

    def _hang_up(self) -> None:
        if self._chosen:
            self._chosen._hang_up()

    async def aclose(self) -> None:
        await super().aclose()
        if self._chosen:
            await self._chosen.aclose()
