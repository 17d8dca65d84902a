"""Answering Prometheus, whether or not the store answers."""

import asyncio
import contextlib
from types import SimpleNamespace
from typing import Any, Final

from prometheus_client import CollectorRegistry, generate_latest

from gim_storage import StorageError
from instance_manager.server.auth.authorizer import Authorizer
from instance_manager.server.auth.last_seen import LastSeenTokens
from instance_manager.server.auth.roles import READERS
from instance_manager.server.leader.election_loop import ElectionLoop
from instance_manager.server.transport.dispatch import Interrupted
from instance_manager.server.web.response_cache import Body, ResponseCache

_LOOK_SECONDS: Final = 0.25


class Scrapes:
    """Gives a server's own metrics at any time, and the fleet's while the store answers.

    The fleet's are only for a token that has been checked in the ordinary way.
    """

    def __init__(
        self, election_loop: ElectionLoop, own: CollectorRegistry, last_seen: LastSeenTokens
    ) -> None:
        self._election_loop, self._own = election_loop, own
        self._last_seen, self._without_store = last_seen, Authorizer(last_seen.lookup)
        fleet: Any = SimpleNamespace(collect=election_loop.collect_fleet)
        self._fleet = ResponseCache(lambda: asyncio.to_thread(generate_latest, fleet))

    async def answer(self, authorization: str) -> Body:
        # Its own are made on the event loop, as every shared thread may be waiting for the store.
        if (fleet := await self._fleet_if_store_answers(authorization)) is not None:
            return Body.of(generate_latest(self._own) + fleet)
        async with self._without_store.admit(authorization, READERS):
            return Body.of(generate_latest(self._own))

    async def _fleet_if_store_answers(self, authorization: str) -> bytes | None:
        """A large fleet's gauges take a while, so it is the store that is timed, not they."""
        if not self._election_loop.has_store():
            return None
        task = asyncio.create_task(self._admitted_fleet(authorization))
        try:
            while not (await asyncio.wait([task], timeout=_LOOK_SECONDS))[0]:
                if self._election_loop.is_store_silent():
                    return None
            with contextlib.suppress(StorageError, Interrupted):
                return task.result()
            return None
        finally:
            task.cancel()

    async def _admitted_fleet(self, authorization: str) -> bytes:
        async with self._election_loop.authorizer.admit(authorization, READERS):
            await self._last_seen.include(authorization.partition(" ")[2])
            return await self._fleet.get()
