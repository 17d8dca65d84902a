"""Reading the output of all of an array's members as one stream."""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Final

from instance_manager.client.driver import ClientDriver
from instance_manager.client.output import Labeller, Lines
from instance_manager.client.stream import Stream
from instance_manager.common.errors import GimError, NotFound, Unavailable

log = logging.getLogger(__name__)

_MAX_FOLLOWED: Final = 64  # each takes a call, and a thread or a task

# A member's label with some of its output, an error, or None when a worker has no more to read.
_Item = tuple[bytes, bytes] | Exception | None


class _Workers:
    """Each worker reads one member after another. They hold no reference to the reader, so
    dropping that stops them."""

    def __init__(
        self,
        driver: ClientDriver,
        members: Sequence[str],
        read: Callable[[str], Stream[bytes]],
        check_server: Callable[[str], Awaitable[object]],
    ) -> None:
        self._driver, self._members = driver, iter(members)
        self._read, self._check_server = read, check_server
        self.arrived = driver.new_queue(_MAX_FOLLOWED + 1)
        self.open: set[Stream[bytes]] = set()
        self.is_stopped = self.has_found_any = False
        self.failure: GimError | None = None

    async def work(self) -> None:
        last: _Item = None
        try:
            for member in self._members:
                if self.is_stopped:
                    return
                await self._copy(member)
        except Exception as error:
            last = error
        await self._put(last)

    async def _copy(self, member: str) -> None:
        """One member's trouble does not keep the others from being read."""
        label, lines = f"[{member}] ".encode(), Lines()
        self.open.add(stream := self._read(member))
        try:
            async with contextlib.aclosing(stream):
                async for chunk in stream:
                    if self.is_stopped:
                        return
                    await self._put((label, lines.add(chunk)))
            self.has_found_any = True
        except NotFound as error:  # It has been purged, or has no such attempt.
            self.failure = self.failure or error
        except Unavailable as error:
            await self._check_server(member)
            log.warning("%s: %s", member, error)
            self.failure = Unavailable("some members' logs are out of reach; try again later")
        finally:
            self.open.discard(stream)
        await self._put((label, lines.end()))

    async def _put(self, item: _Item) -> None:
        if not self.is_stopped:
            await self._driver.put(self.arrived, item)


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
        self._workers = workers = _Workers(driver, members, read, check_server)
        self._working = min(len(members), _MAX_FOLLOWED if follow else 1)
        if follow and len(members) > _MAX_FOLLOWED:
            log.warning("following %d members at a time, in order of index", _MAX_FOLLOWED)
        self._cancels = [driver.spawn(workers.work(), "gim-logs") for _ in range(self._working)]

    async def _next(self) -> bytes | None:
        workers = self._workers
        while self._working:
            item: _Item = await self._driver.get(workers.arrived)
            if item is None or isinstance(item, Exception):
                self._working -= 1
                if item:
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
        workers = self._workers
        workers.is_stopped = True
        with contextlib.suppress(RuntimeError):  # The event loop may have closed.
            for cancel in self._cancels:
                cancel()
        # A thread cannot be cancelled, so it is freed from its call or from the full queue.
        for stream in list(workers.open):
            stream._is_closed = True
            stream._hang_up()
        while not workers.arrived.empty():
            workers.arrived.get_nowait()

    __del__ = _stop
