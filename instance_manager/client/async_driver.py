"""How `AsyncClient` waits: on the running event loop, through `grpc.aio`."""

import asyncio
import contextlib
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Final, TypeVar

import grpc

from instance_manager.common.channels import open_channel, write_all
from instance_manager.common.credentials import Credentials

T = TypeVar("T")

_CLOSED: Final = "the client is closed"


class AsyncDriver:
    """The `ClientDriver` of `AsyncClient`. It belongs to the event loop of its first call."""

    def __init__(self, *credentials: Credentials) -> None:
        self._credentials = {address: each for each in credentials for address in each.addresses}
        # A channel is tied to the loop that opens it, and none may be running yet.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._background: set[asyncio.Task[None]] = set()
        self._must_finish: set[asyncio.Task[None]] = set()
        self._streams: weakref.WeakSet[Any] = weakref.WeakSet()
        self._is_closed = False

    def channel(self, address: str) -> Any:
        if self._is_closed:
            raise ValueError(_CLOSED)
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise RuntimeError("this AsyncClient belongs to another event loop; make one for each")
        if address not in self._channels:
            self._channels[address] = open_channel(grpc.aio, self._credentials[address], address)
        return self._channels[address]

    async def close(self) -> None:
        try:
            # A task that was cancelled just now gets its turn to start cancelling its job.
            await asyncio.sleep(0)
            while self._must_finish:
                await asyncio.wait(self._must_finish)
                await asyncio.sleep(0)
        finally:
            self._is_closed = True
            for stream in list(self._streams):  # Older releases of gRPC leave these open.
                stream.cancel()
            for channel in self._channels.values():
                await channel.close()

    async def call(self, method: Any, request: Any, **options: Any) -> Any:
        return await self.result(method(request, **options))

    def start(self, method: Any, request: Any, **options: Any) -> Any:
        return method(request, **options)

    async def send(
        self,
        method: Any,
        next_message: Callable[[], Awaitable[Any]],
        started: Callable[[Any], None],
        **options: Any,
    ) -> None:
        started(call := method(**options))
        await self.result(write_all(call, next_message))

    def is_cancellation(self, error: BaseException) -> bool:
        task = asyncio.current_task()
        return isinstance(error, asyncio.CancelledError) and not (task and task.cancelling())

    async def result(self, call: Awaitable[Any]) -> Any:
        try:
            return await call
        except asyncio.CancelledError as error:
            # Closing a channel cancels its calls, which is not the same as cancelling their tasks.
            if self._is_closed and self.is_cancellation(error):
                raise ValueError(_CLOSED) from None
            raise

    async def read(self, stream: Any) -> Any:
        self._streams.add(stream)
        reply = await self.result(stream.read())
        return None if reply is grpc.aio.EOF else reply

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def new_event(self) -> asyncio.Event:
        return asyncio.Event()

    async def wait(self, event: asyncio.Event, seconds: float) -> bool:
        await _within(seconds, event.wait())
        return event.is_set()

    def new_queue(self, size: int = 0) -> asyncio.Queue[Any]:
        return asyncio.Queue(size)

    async def put(self, items: asyncio.Queue[Any], item: object) -> None:
        await items.put(item)

    async def get(self, items: asyncio.Queue[Any], seconds: float | None = None) -> Any:
        return await _within(seconds, items.get())

    async def items_of(self, items: asyncio.Queue[Any]) -> Any:
        while (item := await items.get()) is not None:
            yield item

    def spawn(self, work: Coroutine[Any, Any, None], name: str) -> Callable[[], object]:
        return _kept_in(self._background, asyncio.create_task(work, name=name)).cancel

    async def uninterrupted(self, work: Coroutine[Any, Any, None]) -> None:
        task, cancelled = _kept_in(self._must_finish, asyncio.create_task(work)), None
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancelled = error
        try:
            task.result()
        finally:
            if cancelled:
                raise cancelled

    async def offload(self, slow: Callable[[], T]) -> T:
        return await asyncio.to_thread(slow)


def _kept_in(tasks: set[asyncio.Task[None]], task: asyncio.Task[None]) -> asyncio.Task[None]:
    tasks.add(task)
    task.add_done_callback(tasks.discard)
    return task


async def _within(seconds: float | None, work: Awaitable[T]) -> T | None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return await work
    return None
