"""One computed answer for all who ask at about the same time."""

import asyncio
import gzip
import hashlib
import time
from collections.abc import Awaitable, Callable
from typing import Final, Generic, NamedTuple, Self, TypeVar

T = TypeVar("T")

# After each computation it rests this many times as long, so that however many ask, answering
# takes about a tenth of a core at most.
_REST: Final = 9
# One that was slow for another reason, such as a frozen store, must not be kept for minutes.
_LONGEST_REST_SECONDS: Final = 5.0


def fresh_until(cost_seconds: float) -> float:
    """Until when, by the monotonic clock, to keep what has just been computed."""
    return time.monotonic() + min(_REST * cost_seconds, _LONGEST_REST_SECONDS)


class Body(NamedTuple):
    """A response, plain and compressed, with its ETag."""

    plain: bytes
    gzipped: bytes
    tag: str

    @classmethod
    def of(cls, plain: bytes) -> Self:
        tag = hashlib.blake2b(plain, digest_size=16).hexdigest()
        return cls(plain, gzip.compress(plain, compresslevel=3), f'W/"{tag}"')


class ResponseCache(Generic[T]):
    """Shares one computed response among all who ask at about the same time.

    `compute` never runs twice at once, and runs only when somebody asks.
    """

    def __init__(self, compute: Callable[[], Awaitable[T]]) -> None:
        self._compute = compute
        self._task: asyncio.Task[T] | None = None
        self._stale_at = 0.0

    async def get(self) -> T:
        if not self._task or (self._task.done() and time.monotonic() >= self._stale_at):
            self._task = asyncio.create_task(self._timed())
        # A caller whose token is revoked meanwhile leaves alone.
        return await asyncio.shield(self._task)

    async def _timed(self) -> T:
        began = time.monotonic()
        body = await self._compute()
        self._stale_at = fresh_until(time.monotonic() - began)
        return body
