"""How a client waits: by blocking its thread here, or on an event loop in async_driver.py.

Everything else in the client is written once, as coroutines that await only a driver. The blocking
driver never suspends them, so `finish` can run one to its end with no event loop.
"""

import queue
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Protocol, TypeVar, cast

import grpc

from instance_manager.common.channels import open_channel
from instance_manager.common.credentials import Credentials

T = TypeVar("T")


class ClientDriver(Protocol):
    """All that differs between `Client` and `AsyncClient`.

    Its calls, events and queues are those of `grpc`, `threading` and `queue`, or of their
    counterparts for asyncio. Once it is closed, its calls raise ValueError.
    """

    def channel(self, address: str) -> Any: ...

    async def close(self) -> None: ...

    async def call(self, method: Any, request: Any, **options: Any) -> Any:
        """Make a unary call, and return its reply."""

    def start(self, method: Any, request: Any, **options: Any) -> Any:
        """Start a unary call, which has `add_done_callback`."""

    async def send(
        self,
        method: Any,
        next_message: Callable[[], Awaitable[Any]],
        started: Callable[[Any], None],
        **options: Any,
    ) -> None:
        """Make a call with a stream of requests, which ends at None. `started` gets the call."""

    def is_cancellation(self, error: BaseException) -> bool:
        """Whether the error means that the awaited call was cancelled, and not its caller."""

    async def result(self, call: Any) -> Any: ...

    async def read(self, stream: Any) -> Any:
        """The next reply, or None after the last."""

    async def sleep(self, seconds: float) -> None: ...

    def new_event(self) -> Any: ...

    async def wait(self, event: Any, seconds: float) -> bool:
        """Returns whether the event is set."""

    def new_queue(self, size: int = 0) -> Any: ...

    async def put(self, items: Any, item: object) -> None: ...

    async def get(self, items: Any, seconds: float | None = None) -> Any:
        """The next item, or None if none comes in time."""

    def items_of(self, items: Any) -> Any:
        """A queue's items up to the first None, as the requests of a streaming call."""

    def spawn(self, work: Coroutine[Any, Any, None], name: str) -> Callable[[], object]:
        """Run `work` in the background. Returns a function that cancels it, if it is a task."""

    async def uninterrupted(self, work: Coroutine[Any, Any, None]) -> None:
        """If the calling task is cancelled, `work` ends first."""

    async def offload(self, slow: Callable[[], T]) -> T:
        """Run a function that would hold up an event loop."""


def finish(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that awaits only a BlockingDriver."""
    try:
        work.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    raise RuntimeError(f"{work} awaited something other than its driver")


class BlockingDriver:
    """The driver of `Client`. It blocks the calling thread, and is safe from any."""

    def __init__(self, *credentials: Credentials) -> None:
        trusting = {address: each for each in credentials for address in each.addresses}
        self._channels = {a: open_channel(grpc, each, a) for a, each in trusting.items()}

    def channel(self, address: str) -> Any:
        return self._channels[address]

    async def close(self) -> None:
        for channel in self._channels.values():
            channel.close()

    async def call(self, method: Any, request: Any, **options: Any) -> Any:
        return method(request, **options)

    def start(self, method: Any, request: Any, **options: Any) -> Any:
        return method.future(request, **options)

    async def send(
        self,
        method: Any,
        next_message: Callable[[], Awaitable[Any]],
        started: Callable[[Any], None],
        **options: Any,
    ) -> None:
        reading, is_over = threading.Lock(), False

        def message() -> Any:
            with reading:
                return None if is_over else finish(cast(Any, next_message()))

        started(call := method.future(iter(message, None), **options))
        try:
            call.result()
        finally:
            call.cancel()
            with reading:  # gRPC asks from its own thread, which may outlive a broken call.
                is_over = True

    def is_cancellation(self, error: BaseException) -> bool:
        if isinstance(error, grpc.RpcError):
            return error.code() == grpc.StatusCode.CANCELLED
        return isinstance(error, grpc.FutureCancelledError)

    async def result(self, call: Any) -> Any:
        return call.result()

    async def read(self, stream: Any) -> Any:
        return next(stream, None)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def new_event(self) -> threading.Event:
        return threading.Event()

    async def wait(self, event: threading.Event, seconds: float) -> bool:
        return event.wait(seconds)

    def new_queue(self, size: int = 0) -> queue.Queue[Any]:
        return queue.Queue(size)

    async def put(self, items: queue.Queue[Any], item: object) -> None:
        items.put(item)

    async def get(self, items: queue.Queue[Any], seconds: float | None = None) -> Any:
        try:
            return items.get(timeout=seconds)
        except queue.Empty:
            return None

    def items_of(self, items: queue.Queue[Any]) -> Any:
        return iter(items.get, None)

    def spawn(self, work: Coroutine[Any, Any, None], name: str) -> Callable[[], object]:
        threading.Thread(target=finish, args=(work,), name=name, daemon=True).start()
        return lambda: None

    async def uninterrupted(self, work: Coroutine[Any, Any, None]) -> None:
        await work

    async def offload(self, slow: Callable[[], T]) -> T:
        return slow()
