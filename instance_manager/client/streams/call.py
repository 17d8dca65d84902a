"""One call of StreamService.Open."""

import contextlib
import queue
from typing import Any, Final

from instance_manager.client.connection import Connection
from instance_manager.client.rpc import Rpc
from instance_manager.v1 import stream_service_pb2 as api
from instance_manager.v1.stream_service_pb2 import Frame, Opened, OpenStream

CHUNK_BYTES: Final = 128 * 2**10


class StreamCall:
    """An open stream. Put frames in `outbox` to send them, and always close it."""

    def __init__(self, connection: Connection, call: Any, outbox: Any, opened: Opened) -> None:
        self._connection, self._call = connection, call
        self.outbox, self.opened = outbox, opened
        self.is_closed = False

    @classmethod
    async def open(cls, connection: Connection, request: OpenStream, room: int = 0) -> "StreamCall":
        """`room` is how many frames the outbox holds. 0 means no limit."""
        outboxes = []

        def frames() -> Any:
            outboxes.append(outbox := connection.driver.new_queue(room))
            outbox.put_nowait(Frame(open=request))
            return connection.driver.items_of(outbox)

        try:
            call, first = await connection.open_two_way(Rpc(api, "Open"), frames)
            return cls(connection, call, outboxes.pop(), first.opened)
        finally:
            for unused in outboxes:
                _shut(unused)

    async def read(self) -> Frame | None:
        """None after the last."""
        frame: Frame | None = await self._connection.read(self._call)
        return frame

    def close(self) -> None:
        self.is_closed = True
        self._call.cancel()
        _shut(self.outbox)


def _shut(outbox: Any) -> None:
    """Wake both whoever waits for room in it and whoever waits for a frame."""
    with contextlib.suppress(queue.Empty):
        while not outbox.empty():
            outbox.get_nowait()
    with contextlib.suppress(queue.Full):
        outbox.put_nowait(None)
