"""StreamService: a client's end of a stream into an attempt."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Final

from instance_manager.common.errors import GimError, InvalidInput, Unavailable, WrongState
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.commands import streams
from instance_manager.controller.commands.auth import Caller, beyond_job, check_owner
from instance_manager.controller.commands.lookup import find
from instance_manager.controller.commands.streams import Place
from instance_manager.server.agents.signal_relay import SignalRelay
from instance_manager.server.agents.stream_relay import NodeStream, StreamRelay
from instance_manager.server.auth.authorizer import counted, was_revoked
from instance_manager.server.lanes import in_lane
from instance_manager.server.snapshot_watcher import SnapshotWatcher
from instance_manager.state.events import event
from instance_manager.state.limits.check import within_limits
from instance_manager.state.tables import Record
from instance_manager.v1.agent_pb2 import StreamRequest
from instance_manager.v1.stream_service_pb2 import (
    Frame,
    Opened,
    OpenStream,
    SendSignalReply,
    SendSignalRequest,
    TaskTarget,
)
from instance_manager.v1.workload_pb2 import Workload

# For one name. Each connection through `gim forward` is one.
MAX_STREAMS: Final = 256
# 256 KiB of data or of command, and the fields around it.
MAX_FRAME_BYTES: Final = 257 * 2**10
# How long an exec runs on without its client, which is time enough for a failover.
EXEC_DETACH_SECONDS: Final = 60.0
# A script may submit a job and enter it at once.
_START_SECONDS: Final = 3.0
_KILL_SECONDS: Final = 20.0
_KEPT_TASK_USERS: Final = 10_000
_FROM_CLIENT: Final = frozenset({"data", "end", "ack", "resize", "signal", "kill"})
_FROM_NODE: Final = frozenset({"data", "error_data", "end", "ack", "exit"})


class StreamService:
    """Checks who opens a stream, records the use, and passes frames between client and node."""

    def __init__(self, cluster: Cluster, watcher: SnapshotWatcher, relay: StreamRelay) -> None:
        self._cluster, self._watcher, self._relay = cluster, watcher, relay
        self._streams: Counter[tuple[str, bool]] = Counter()
        # The open streams of each use of a port that has its event.
        self._recorded: Counter[tuple[Caller, Place, int]] = Counter()
        # Who has had an event for their durable tasks in which attempt, oldest first.
        self._task_users: dict[tuple[Caller, str], None] = {}
        self._recording = asyncio.Lock()
        self._kills: set[asyncio.Task[None]] = set()
        self._signals = SignalRelay(cluster, watcher, relay)

    async def SendSignal(self, request: SendSignalRequest, caller: Caller) -> SendSignalReply:
        return await self._signals.send(request, caller)

    async def Open(self, frames: AsyncIterator[Frame], caller: Caller) -> AsyncGenerator[Frame]:
        async with contextlib.AsyncExitStack() as stack:
            frames = aiter(frames)
            first = _checked(await anext(frames, Frame()))
            if not first.HasField("open"):
                raise InvalidInput("the stream must start with `open`")
            streams.check_target(request := first.open)
            if caller.job and not (request.workload == caller.job and request.task.task_id):
                raise beyond_job(caller.job)
            # Durable tasks are bounded by the caller's open calls, and by each node's limits.
            if not (is_durable := _is_durable(request)):
                holder = caller.name, caller.is_admin
                stack.enter_context(counted(self._streams, holder, MAX_STREAMS, "streams"))
            record, place = await self._find_running(request, caller)
            streams.check_agent(self._watcher.latest, place.node)
            await self._relay.session_of(place.node)
            # The event comes first, so that hanging up early cannot avoid it.
            use = caller, place, request.port.port
            if is_durable:
                await self._record_once(caller, record.value.id, place, request)
            elif request.HasField("task") or not self._recorded[use]:
                await in_lane(self._record, caller, record.value.id, place, request)
            stack.enter_context(counted(self._recorded, use))

            opened = Opened(workload_id=record.value.id, attempt_id=place.attempt_id)
            if request.HasField("task") and not request.task.task_id:
                opened.interactive.CopyFrom(record.value.spec.interactive)
            if request.port.hold:
                yield Frame(opened=opened)
                await self._while_running(record, place, request)
                return
            if request.task.task_id:
                stack.callback(self._kill_if_revoked, place, request.task.task_id)
            asked = _request_to_node(place, request)
            node = await stack.enter_async_context(self._relay.dialled(place.node, asked))
            passed = _relayed(frames, node, opened, place.node)
            async for frame in await stack.enter_async_context(contextlib.aclosing(passed)):
                yield frame

    async def _find_running(
        self, request: OpenStream, caller: Caller
    ) -> tuple[Record[Workload], Place]:
        def read(reference: str) -> Record[Workload]:
            found = find(self._cluster.storage, self._cluster.snapshots.get(), reference, caller)
            check_owner(caller, workload := found.workload)
            return Record(workload, found.records[0].version)

        record = await in_lane(read, request.workload)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0 if record.value.held else _START_SECONDS):
                while not (place := streams.place_of(record.value, request)):
                    await self._watcher.after_change(record.value.id, record.version)
                    record = await in_lane(read, record.value.id)
                return record, place
        # Even if the client was in this attempt before: the store may have lost its start.
        if request.attempt_id:
            raise Unavailable("this part of the attempt has yet to start")
        raise streams.not_started(record.value)

    async def _while_running(
        self, record: Record[Workload], place: Place, request: OpenStream
    ) -> None:
        request.attempt_id, key = place.attempt_id, record.value.id
        live: Record[Workload] | None = record
        with contextlib.suppress(WrongState):
            while live and streams.place_of(live.value, request):
                await self._watcher.after_change(key, live.version)
                live = self._watcher.latest.workloads.get(key)

    async def _record_once(
        self, caller: Caller, workload_id: str, place: Place, request: OpenStream
    ) -> None:
        """A job's tasks in itself are its own work, and need no event."""
        if caller.job or (use := (caller, place.attempt_id)) in self._task_users:
            return
        async with self._recording:
            if use not in self._task_users:
                await in_lane(self._record, caller, workload_id, place, request)
                self._task_users[use] = None
                if len(self._task_users) > _KEPT_TASK_USERS:
                    del self._task_users[next(iter(self._task_users))]

    def _record(self, caller: Caller, workload_id: str, place: Place, request: OpenStream) -> None:
        action, where = streams.describe_use(request), f"attempt {place.attempt_id} on {place.node}"
        logged = event(
            self._cluster.clock.time(), caller.name, "workload", workload_id, action, where
        )
        self._cluster.change(lambda _: (logged, None))

    def _kill_if_revoked(self, place: Place, task_id: str) -> None:
        if was_revoked():
            self._kills.add(task := asyncio.create_task(self._kill(place, task_id)))
            task.add_done_callback(self._kills.discard)

    async def _kill(self, place: Place, task_id: str) -> None:
        """It takes a new stream, as the old one may be full of input that nothing reads. If this
        fails, the node still stops the task for having no client."""
        request = StreamRequest(attempt_id=place.attempt_id, task=TaskTarget(task_id=task_id))
        with contextlib.suppress(GimError, TimeoutError):
            async with (
                asyncio.timeout(_KILL_SECONDS),
                self._relay.dialled(place.node, request) as node,
            ):
                await node.send(Frame(kill=True))
                async for _ in node.frames:
                    pass


async def _relayed(
    from_client: AsyncIterator[Frame], node: NodeStream, opened: Opened, name: str
) -> AsyncGenerator[Frame]:
    """The node's frames. Meanwhile the client's go to the node."""

    async def to_node() -> GimError | None:
        try:
            async for frame in from_client:
                if frame.WhichOneof("frame") in _FROM_CLIENT:
                    await node.send(_checked(frame))
        except InvalidInput as error:
            node.close()
            return error
        return None

    sending, has_ended = asyncio.create_task(to_node()), False
    try:
        async for frame in node.frames:
            kind = (frame := _checked(frame)).WhichOneof("frame")
            if kind == "refusal":
                raise (Unavailable if frame.refusal.temporary else WrongState)(
                    frame.refusal.message
                )
            if kind == "opened":
                opened.input_offset = frame.opened.input_offset
                yield Frame(opened=opened)
            elif kind in _FROM_NODE:
                has_ended = has_ended or kind in ("end", "exit")
                yield frame
        if sending.done() and (error := sending.result()):
            raise error
        if not has_ended:
            raise Unavailable(f"node {name} broke off the stream; try again")
    finally:
        sending.cancel()


def _is_durable(request: OpenStream) -> bool:
    return bool(request.task.task_id) and request.task.HasField("durable")


def _checked(frame: Frame) -> Frame:
    if frame.ByteSize() > MAX_FRAME_BYTES:
        raise InvalidInput("a command, or the data of one frame, may be at most 256 KiB")
    return within_limits(frame)


def _request_to_node(place: Place, request: OpenStream) -> StreamRequest:
    if request.HasField("port"):
        return StreamRequest(attempt_id=place.attempt_id, port=request.port)
    asked = StreamRequest(attempt_id=place.attempt_id, task=request.task)
    if request.task.command:
        asked.task.interactive.detach_seconds = 0 if _is_durable(request) else EXEC_DETACH_SECONDS
    return asked
