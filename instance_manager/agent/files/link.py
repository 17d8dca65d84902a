"""Reaching FileService on whichever server leads now."""

import asyncio
import contextlib
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Final, Self

import grpc

from instance_manager.common import channels
from instance_manager.common.credentials import Credentials
from instance_manager.common.errors import Unauthenticated, Unavailable, WrongState
from instance_manager.common.grpc_status import CODES, OWN_ERROR
from instance_manager.common.units import format_duration
from instance_manager.v1 import file_service_pb2 as api
from instance_manager.v1.file_service_pb2_grpc import FileServiceStub

# An attempt holds its GPUs while it waits for its files, so the wait has an end.
RETRY_SECONDS: Final = 600.0
_CALL_SECONDS: Final = 120.0
_LONGEST_PAUSE_SECONDS: Final = 5.0
# A refused token is the node's trouble, and it may be renewed in time.
_ERRORS: Final = {code: kind for kind, code in CODES.items() if kind is not Unauthenticated}


class LeaderAddress:
    """Where the agent's control stream was last welcomed, and how this node proves its name."""

    def __init__(self, node_name: str, node_key: str) -> None:
        self._node_name, self._node_key = node_name, node_key
        self.place: tuple[Credentials, str] | None = None

    def found_at(self, credentials: Credentials, address: str) -> None:
        self.place = credentials, address

    def link(
        self,
        workload_id: str,
        attempt_id: str,
        on_trouble: Callable[[str], None] = lambda _: None,
        retry_seconds: float = RETRY_SECONDS,
    ) -> "AgentLink":
        """A link for one attempt's files. `on_trouble` is told why a call is being tried again."""
        scope = api.FileScope(
            workload_id=workload_id,
            attempt_id=attempt_id,
            node_name=self._node_name,
            node_key=self._node_key,
        )
        return AgentLink(self, scope, on_trouble, retry_seconds)


class AgentLink:
    """The agent's `FileLink`, for use in `async with`.

    It connects at its first call. The connection is its own, so that no assignment or heartbeat
    waits behind a large file.
    """

    def __init__(
        self,
        leader: LeaderAddress,
        scope: api.FileScope,
        on_trouble: Callable[[str], None],
        retry_seconds: float,
    ) -> None:
        self.scope, self.made_at = scope, time.monotonic()
        self._leader, self._on_trouble, self._retry_seconds = leader, on_trouble, retry_seconds
        self._channel: Any = None
        self._metadata: object = ()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._hang_up()

    async def call(self, name: str, request: Any) -> Any:
        with _own_errors():
            return await self._start(name, request, timeout=_CALL_SECONDS)

    async def put_chunks(
        self, next_message: Callable[[], Awaitable[api.PutChunksRequest | None]]
    ) -> None:
        with _own_errors():
            await channels.write_all(self._start("PutChunks"), next_message)

    async def get_chunks(
        self, request: api.GetChunksRequest, take: Callable[[bytes], Awaitable[None]]
    ) -> None:
        with _own_errors():
            call = self._start("GetChunks", request)
            try:
                while (reply := await call.read()) is not grpc.aio.EOF:
                    await take(reply.chunk)
            finally:
                call.cancel()

    async def wait_to_retry(self, error: Unavailable, stalled_seconds: float) -> None:
        if stalled_seconds >= self._retry_seconds:
            raise Unavailable(f"{error}; gave up after {format_duration(self._retry_seconds)}")
        self._on_trouble(f"{error}; trying again")
        await self._hang_up()
        pause = min(0.1 + stalled_seconds / 2, _LONGEST_PAUSE_SECONDS)
        await asyncio.sleep(pause * random.uniform(0.5, 1))

    def _start(self, name: str, *request: Any, **options: Any) -> Any:
        if self._channel is None:
            if self._leader.place is None:
                raise Unavailable("this node has not reached a server yet")
            credentials, address = self._leader.place
            self._channel = channels.open_channel(grpc.aio, credentials, address)
            self._metadata = channels.call_metadata(credentials)
        method = getattr(FileServiceStub(self._channel), name)
        return method(*request, metadata=self._metadata, **options)

    async def _hang_up(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            await channel.close()


@contextlib.contextmanager
def _own_errors() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        code = error.code()
        if OWN_ERROR in map(tuple, error.trailing_metadata() or ()):
            raise _ERRORS.get(code, Unavailable)(error.details()) from None
        if code == grpc.StatusCode.UNIMPLEMENTED:
            raise WrongState("the server has no file store; upgrade it") from None
        raise Unavailable("the server does not answer") from None
