"""Reading the output of all of an array's members as one stream."""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, Final

from instance_manager.client.driver import ClientDriver
from instance_manager.client.output import Labeller, Lines
from instance_manager.client.stream import Stream
from instance_manager.common.errors import GimError, NotFound, Unavailable

log = logging.getLogger(__name__)

# Each takes a call, and a thread or a task.
_MAX_FOLLOWED: Final = 64
_READ_AHEAD: Final = 8

# A member's label with some of its output, an error, or None at a member's end.
_Item = tuple[bytes, bytes] | Exception | None


class _Workers:
    """Each worker reads one member after another into a queue. They hold no reference to the
    reader, so dropping that stops them."""

    def __init__(
        self,
        driver: ClientDriver,
        read: Callable[[str], Stream[bytes]],
        check_server: Callable[[str], Awaitable[object]],
    ) -> None:
        self._driver, self._read, self._check_server = driver, read, check_server
        self.open: set[Stream[bytes]] = set()
        self.is_stopped = self.has_found_any = False
        self.failure: GimError | None = None

    async def work(self, members: Iterator[str], queue: Any) -> None:
        try:
            for member in members:
                if self.is_stopped:
                    return
                await self._copy(member, queue)
                await self._put(queue, None)
        except Exception as error:
            await self._put(queue, error)

    async def _copy(self, member: str, queue: Any) -> None:
        """One member's trouble does not keep the others from being read."""
        label, lines = f"[{member}] ".encode(), Lines()
        self.open.add(stream := self._read(member))
        try:
            async with contextlib.aclosing(stream):
                async for chunk in stream:
                    await self._put(queue, (label, lines.add(chunk)))
            self.has_found_any = True
        except NotFound as error:  # It has been purged, or has no such attempt.
            self.failure = self.failure or error
        except Unavailable as error:
            if self.is_stopped:
                return
            await self._check_server(member)
            log.warning("%s: %s", member, error)
            self.failure = Unavailable("some members' logs are out of reach; try again later")
        finally:
            self.open.discard(stream)
        await self._put(queue, (label, lines.end()))

    async def _put(self, queue: Any, item: _Item) -> None:
        if not self.is_stopped:
            await self._driver.put(queue, item)


class ArrayLogReader(Stream[bytes]):
    """Labels each line with its member's id. Members come one after another, or, when they are
    followed, many at a time."""

    def __init__(
        self,
        driver: ClientDriver,
        members: Sequence[str],
        read: Callable[[str], Stream[bytes]],
        check_server: Callable[[str], Awaitable[object]],
        follow: bool,
    ) -> None:
        self._driver, self._labeller = driver, Labeller()
        self._workers = workers = _Workers(driver, read, check_server)
        self._ended, self._members = 0, len(members)
        count = min(len(members), _MAX_FOLLOWED if follow else _READ_AHEAD)
        if follow:
            self._queues = [driver.new_queue(count)]
            shares = [(iter(members), self._queues[0])] * count
            if len(members) > count:
                log.warning("following %d members at a time, in order of index", count)
        else:  # The members are dealt out in turn, and their queues are read in the same turn.
            self._queues = [driver.new_queue(4) for _ in range(count)]
            shares = [(iter(members[n::count]), queue) for n, queue in enumerate(self._queues)]
        self._cancels = [driver.spawn(workers.work(*share), "gim-logs") for share in shares]

    async def _next(self) -> bytes | None:
        workers = self._workers
        while self._ended < self._members:
            item: _Item = await self._driver.get(self._queues[self._ended % len(self._queues)])
            if item is None:
                self._ended += 1
            elif isinstance(item, Exception):
                self._ended, workers.failure = self._members, None
                self._stop()
                raise item
            elif data := self._labeller.labelled(*item):
                return data
        is_excused = isinstance(workers.failure, NotFound) and workers.has_found_any
        if workers.failure and not is_excused:
            raise workers.failure
        return None

    def _hang_up(self) -> None:
        """The workers go on, so that a read which was cancelled loses nothing."""

    async def aclose(self) -> None:
        await super().aclose()
        self._stop()

    def _stop(self) -> None:
        self._workers.is_stopped = True
        with contextlib.suppress(RuntimeError):  # The event loop may have closed.
            for cancel in self._cancels:
                cancel()
        # A thread cannot be cancelled, so it is freed from its call or from a full queue.
        for stream in list(self._workers.open):
            stream._is_closed = True
            stream._hang_up()
        for queue in self._queues:
            while not queue.empty():
                queue.get_nowait()

    __del__ = _stop
