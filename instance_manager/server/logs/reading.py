"""Reading a log from wherever it is: its node, the file store, or the tail in the store."""

import collections
import contextlib
from collections.abc import AsyncGenerator
from typing import Final, NamedTuple

from gim_storage import Storage
from instance_manager.common.errors import GimError, Unavailable
from instance_manager.common.workloads.attempts import attempt_number
from instance_manager.common.workloads.last_lines import LastLines
from instance_manager.server.agents.log_relay import LogRelay
from instance_manager.server.lanes import in_lane
from instance_manager.server.logs.archive import LogArchive
from instance_manager.server.logs.segments import DELETED, Segment, log_of
from instance_manager.state.limits.check import within_limits
from instance_manager.state.tables import LOG_TAILS, log_tail_key
from instance_manager.v1.agent_pb2 import LogRequest
from instance_manager.v1.cluster_pb2 import LogTail
from instance_manager.v1.workload_pb2 import Part, Replica
from instance_manager.v1.workload_service_pb2 import LogChunk

_CHUNK_BYTES: Final = 256 * 2**10
# An older agent sends the whole log, and this many of its last messages are searched for lines.
_SEARCHED_MESSAGES: Final = 256
# A segment may be merged into another between the listing and the read.
_LISTINGS: Final = 5
_EVERYTHING: Final = 2**63


class LogSources(NamedTuple):
    """The places that may have a log."""

    nodes: LogRelay
    archive: LogArchive
    tails: Storage


class LogReading:
    """One reader's way through the log of one part of an attempt.

    The sources hold the same bytes at the same offsets, so it can change between them anywhere.
    Where none has some output, a notice says why.
    """

    def __init__(
        self, sources: LogSources, workload_id: str, replica: Replica, rank: int, offset: int
    ) -> None:
        self._sources, self._replica, self._part = sources, replica, replica.parts[rank]
        self._log = log_of(workload_id, replica.attempt_id, rank)
        self._tail_key = log_tail_key(workload_id, replica.index, rank)
        self._offset = offset
        # What has been learned of the sources so far.
        self._segments: list[Segment] = []
        self._store_answers, self._node_answers, self._node_has_it = True, False, False

    async def chunks(self, follow: bool, tail_lines: int | None) -> AsyncGenerator[LogChunk]:
        tail = await self._stored_tail()
        # Without an exit code, the agent may have lost the attempt and reported no tail.
        sure_tail = tail if self._part.exit.HasField("code") else None
        if tail_lines is not None:
            self._offset = await self._start_of_last(tail_lines, tail, sure_tail)
            yield self._chunk(self._offset, b"")  # A reader that resumes must not count again.
        if not (sure_tail and sure_tail.offset <= self._offset):
            async with contextlib.aclosing(self._live(follow, sure_tail)) as chunks:
                async for chunk in chunks:
                    if chunk is None:
                        return
                    yield chunk
        if tail:
            if tail.offset + len(tail.data) > self._offset:
                yield self._chunk(tail.offset, tail.data)
            return
        is_over = self._part.state == Part.ENDED or self._replica.stop_cause == Replica.NODE_LOST
        if not is_over and (follow or not self._offset):
            raise Unavailable(
                f"node {self._part.node} has not handed over the log; try again later"
            )
        if self._part.started_at and not self._has_read_last_segment():
            which = "any later output" if self._offset else "this attempt's output"
            notice = f"{which} is out of reach: {self._why_unreachable()}"
            yield self._chunk(self._offset, b"", notice)

    async def _live(self, follow: bool, tail: LogTail | None) -> AsyncGenerator[LogChunk | None]:
        """What the node has, and what the file store has before the tail. None says that the node
        has sent it all."""
        nodes, node = self._sources.nodes, self._part.node
        until = tail.offset if tail else _EVERYTHING
        if not nodes.is_connected(node):  # Nobody should wait for a node that is not needed.
            async for chunk in self._from_store(until, past_gaps=False):
                yield chunk
            if self._has_read_last_segment() or self._offset >= until:
                return
        request = LogRequest(
            attempt_id=self._replica.attempt_id, offset=self._offset, follow=follow
        )
        async with nodes.ask(node, request) as upload:
            self._node_answers = upload is not None
            if upload and not upload.missing:
                self._node_has_it = True
                async for sent in upload.messages:
                    if (message := within_limits(sent)).end:
                        yield None
                    if message.offset > self._offset:
                        async for chunk in self._from_store(message.offset):
                            yield chunk
                    yield self._chunk(message.offset, message.data)
                self._node_answers = self._node_has_it = False
        async for chunk in self._from_store(until):
            yield chunk

    async def _from_store(self, until: int, past_gaps: bool = True) -> AsyncGenerator[LogChunk]:
        for _ in range(_LISTINGS):
            for segment in await self._list():
                if segment.end <= self._offset:
                    continue
                if segment.start >= until or (segment.start > self._offset and not past_gaps):
                    return
                if (data := await self._get(segment)) is None:
                    break
                data = data[: until - segment.start]
                for at in range(max(0, self._offset - segment.start), len(data) or 1, _CHUNK_BYTES):
                    yield self._chunk(segment.start + at, data[at : at + _CHUNK_BYTES])
            else:
                return
            if not self._store_answers:
                return

    async def _start_of_last(self, count: int, tail: LogTail | None, sure: LogTail | None) -> int:
        if sure:
            start = LastLines(count).feed(sure.offset, sure.data)
            if start is not None or not sure.offset:
                return start or 0
        if (start := await self._start_on_node(count)) is not None:
            return start
        lines, searched = LastLines(count), _EVERYTHING
        if tail and tail.data:
            start, searched = lines.feed(tail.offset, tail.data), tail.offset
        for _ in range(_LISTINGS):
            for segment in reversed(await self._list() if start is None else []):
                if start is None and segment.size and segment.start < searched:
                    if (data := await self._get(segment)) is None:
                        break
                    data, searched = data[: searched - segment.start], segment.start
                    start = await in_lane(lines.feed, searched, data)
            else:
                break
        return start or 0

    async def _start_on_node(self, count: int) -> int | None:
        pieces = collections.deque[tuple[int, bytes]](maxlen=_SEARCHED_MESSAGES)
        request = LogRequest(attempt_id=self._replica.attempt_id, tail_lines=count)
        async with self._sources.nodes.ask(self._part.node, request, is_patient=False) as upload:
            if upload and not upload.missing:
                async for sent in upload.messages:
                    if (message := within_limits(sent)).HasField("tail_offset"):
                        return message.tail_offset
                    if message.data:
                        pieces.append((message.offset, message.data))
        lines = LastLines(count)
        for offset, data in reversed(pieces):
            if (start := await in_lane(lines.feed, offset, data)) is not None:
                return start
        return None

    async def _stored_tail(self) -> LogTail | None:
        if self._part.state != Part.ENDED:
            return None
        record = await in_lane(LOG_TAILS.get, self._sources.tails, self._tail_key)
        is_ours = record and record.value.attempt_id == self._replica.attempt_id
        return record.value if record and is_ours else None

    async def _list(self) -> list[Segment]:
        """A file store that has failed is not asked again, as each try may take many seconds."""
        try:
            if self._store_answers:
                self._segments = await in_lane(self._sources.archive.segments, self._log)
        except GimError:
            self._store_answers = False
        return self._segments if self._store_answers else []

    async def _get(self, segment: Segment) -> bytes | None:
        try:
            return await in_lane(self._sources.archive.store.get, segment.key)
        except GimError:
            self._store_answers = False
            return None

    def _has_read_last_segment(self) -> bool:
        last = self._segments[-1] if self._segments else None
        is_final = last and last.kind and (last.kind != DELETED or self._part.state == Part.ENDED)
        return bool(last and is_final and self._offset >= last.end)

    def _chunk(self, offset: int, data: bytes, notice: str = "") -> LogChunk:
        """Move past this data. What the reader has already is left out, and a gap is explained."""
        if offset > self._offset:
            notice = f"{offset - self._offset} bytes of output {self._why_missing()}"
        start = max(offset, self._offset)
        data = data[start - offset :]
        self._offset = start + len(data)
        attempt_id, number = self._replica.attempt_id, attempt_number(self._replica)
        return LogChunk(
            data=data, offset=start, attempt_id=attempt_id, attempt=number, notice=notice
        )

    def _why_missing(self) -> str:
        """Of the output from the reader's offset on."""
        later = next((each for each in self._segments if each.start > self._offset), None)
        if not self._store_answers or not (later or self._node_has_it):
            return f"are out of reach: {self._why_unreachable()}"
        is_deleted = later and later.kind == DELETED
        cause = "deleted for their age, to make room" if is_deleted else "dropped at the log's cap"
        if self._node_answers:
            return f"are no longer kept: they were {cause}"
        return f"were {cause}; node {self._part.node}, which may have a copy, does not answer"

    def _why_unreachable(self) -> str:
        node = "has deleted old output" if self._node_answers else "does not answer"
        store = "has no copy" if self._store_answers else "does not answer"
        if self._node_has_it:
            return f"the file store {store}"
        return f"node {self._part.node} {node}, and the file store {store}"
