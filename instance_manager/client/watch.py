"""Watches that outlast their server."""

import itertools
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

from instance_manager.client.connection import Backoff, Connection, Replies
from instance_manager.client.failures import HistoryGone
from instance_manager.client.rpc import Rpc
from instance_manager.client.stream import Stream
from instance_manager.common.errors import InvalidInput, Unavailable

M = TypeVar("M")


class WatchUpdate(NamedTuple, Generic[M]):
    """What a watch yields: a listing of everything, or the changes that one commit made.

    A listing has `is_listing` set, and replaces all that came before it. `changed` holds records
    by id, or nodes by name. `removed` holds the keys that have left the listing; a workload that
    leaves is in `changed` too, as it ended. Pass `version` as `since` to watch on from here.
    """

    version: int
    is_listing: bool
    changed: dict[str, M]
    removed: frozenset[str]


class Subject(NamedTuple):
    """One kind of watch: its RPC, and where its events keep the record and the record's key."""

    rpc: Rpc
    field: str
    key: Callable[[Any], str]


class Watch(Stream[WatchUpdate[M]]):
    """Follows a listing's changes, and lists again whenever the store no longer has them.

    `listing` returns a version, and the records by key.
    """

    def __init__(
        self,
        connection: Connection,
        subject: Subject,
        request: Any,
        listing: Callable[[], Awaitable[tuple[int, dict[str, M]]]],
        since: int | None,
    ) -> None:
        if since is not None:
            if not 0 <= since < 2**63:
                raise InvalidInput(f"{since} is not a version; pass one that a watch gave")
            request.since_version = since
        self._subject, self._request, self._listing = subject, request, listing
        self._replies = Replies(connection, subject.rpc, request)
        self._backoff = Backoff(connection.driver)
        self._ready: deque[WatchUpdate[M]] = deque()
        self._unconfirmed: list[Any] = []

    async def _next(self) -> WatchUpdate[M]:
        while not self._ready:
            try:
                await (self._read() if self._request.HasField("since_version") else self._list())
            except HistoryGone:
                self._hang_up()
                self._request.ClearField("since_version")
            except Unavailable:
                self._hang_up()
                await self._backoff.wait()
        return self._ready.popleft()

    def _hang_up(self) -> None:
        self._replies.hang_up()
        self._unconfirmed = []

    async def _list(self) -> None:
        self._request.since_version, records = await self._listing()
        self._ready.append(WatchUpdate(self._request.since_version, True, records, frozenset()))

    async def _read(self) -> None:
        """A large commit spans replies, and a new call repeats it whole. So its events are held
        back until a reply's version confirms that they are all here."""
        if (reply := await self._replies.read()) is None:
            raise Unavailable("the server ended the watch")
        self._backoff.reset()
        events = [*self._unconfirmed, *reply.events]
        self._unconfirmed = [event for event in events if event.version > reply.version]
        confirmed = (event for event in events if event.version <= reply.version)
        commits = itertools.groupby(confirmed, lambda event: event.version)
        self._ready += (self._update(*commit) for commit in commits)
        self._request.since_version = reply.version

    def _update(self, version: int, events: Iterable[Any]) -> WatchUpdate[M]:
        field, by_key = self._subject.field, {self._subject.key(e): e for e in events}
        changed = {key: getattr(e, field) for key, e in by_key.items() if e.HasField(field)}
        removed = frozenset(key for key, event in by_key.items() if event.deleted)
        return WatchUpdate(version, False, changed, removed)
