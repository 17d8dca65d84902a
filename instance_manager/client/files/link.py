"""A client's way to FileService."""

import random
from collections.abc import Awaitable, Callable
from typing import Any, Final

from instance_manager.client.connection import Connection
from instance_manager.client.driver import ClientDriver
from instance_manager.client.rpc import Rpc
from instance_manager.common.errors import Unavailable
from instance_manager.v1 import file_service_pb2 as api

# Long enough for a server to restart, or for a standby to take over.
_RETRY_SECONDS: Final = 30.0
# A leader that cannot reach its file store has tried for itself, and the outage may be long. So
# a transfer that has not begun is soon given up.
_REFUSED_SECONDS: Final = 1.0
_LONGEST_PAUSE_SECONDS: Final = 1.0


class ClientLink:
    """The client's `FileLink`. With a workload's id, it is about that workload's files."""

    def __init__(self, connection: Connection, workload_id: str = "") -> None:
        self.scope = api.FileScope(workload_id=workload_id)
        self._connection = connection
        self._is_sending = False

    async def call(self, name: str, request: Any) -> Any:
        return await self._connection.call(Rpc(api, name), request)

    async def put_chunks(
        self, next_message: Callable[[], Awaitable[api.PutChunksRequest | None]]
    ) -> None:
        self._is_sending = True
        await self._connection.send_stream(Rpc(api, "PutChunks"), next_message)

    async def get_chunks(
        self, request: api.GetChunksRequest, take: Callable[[bytes], Awaitable[None]]
    ) -> None:
        call, reply = await self._connection.open_stream(Rpc(api, "GetChunks"), request)
        try:
            while reply is not None:
                await take(reply.chunk)
                reply = await self._connection.read(call)
        finally:
            call.cancel()

    async def wait_to_retry(self, error: Unavailable, stalled_seconds: float) -> None:
        # The connection raises kinds of its own for whatever is not the leader's answer.
        is_answer = type(error) is Unavailable
        if is_answer and stalled_seconds >= (
            _RETRY_SECONDS if self._is_sending else _REFUSED_SECONDS
        ):
            raise error
        if stalled_seconds >= _RETRY_SECONDS:
            raise Unavailable(
                "the server went away while files were being moved; run the command again once "
                "it is back"
            )
        pause = min(0.1 + stalled_seconds / 2, _LONGEST_PAUSE_SECONDS)
        await self._connection.driver.sleep(pause * random.uniform(0.5, 1))


async def offload_whole(driver: ClientDriver, slow: Callable[[], Any]) -> Any:
    """A cancellation waits for the function, as its caller then closes the folder that it uses."""
    results = []

    async def run() -> None:
        results.append(await driver.offload(slow))

    await driver.uninterrupted(run())
    return results[0]
