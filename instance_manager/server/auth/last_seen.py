"""The tokens as the store last had them, for the one answer that must not need the store."""

import asyncio
import contextlib
import threading
from typing import Final

from google.protobuf.message import DecodeError

from gim_storage import Storage, StorageError, TooFarBehind
from instance_manager.controller.commands.tokens import digest
from instance_manager.state.change_feed import edits_since
from instance_manager.state.tables import TOKENS
from instance_manager.v1.cluster_pb2 import Token

_LOOK_SECONDS: Final = 0.25


class LastSeenTokens:
    """A copy of the tokens' table that follows the store, on a leader and a standby alike.

    It cannot know of a revocation during an outage, so it may guard only a server's own metrics.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage, self._lock = storage, threading.Lock()
        self._entries, self._version = self._all()

    async def lookup(self, secret: str) -> Token | None:
        entry = self._entries.get(digest(secret).hex())
        with contextlib.suppress(DecodeError, TypeError):
            return TOKENS.decode(entry, 0).value if entry else None
        return None

    async def include(self, secret: str) -> None:
        """Catch up at once with a token that is known to be good, if it is that new."""
        if not await self.lookup(secret):
            await asyncio.to_thread(self._catch_up)

    def follow(self, stop: threading.Event) -> None:
        while not stop.wait(_LOOK_SECONDS):
            with contextlib.suppress(StorageError):  # The election loop reports it.
                self._catch_up()

    def _catch_up(self) -> None:
        with self._lock:
            try:
                edits, self._version = edits_since(self._storage, self._version, [TOKENS.name])
            except TooFarBehind:
                self._entries, self._version = self._all()
                return
            for key, (value, _) in edits.get(TOKENS.name, {}).items():
                if value is None:
                    self._entries.pop(key, None)
                else:
                    self._entries[key] = value

    def _all(self) -> tuple[dict[str, bytes | str], int]:
        entries, version = self._storage.get_all(TOKENS.name)
        return {key: entry.value for key, entry in entries.items()}, version
