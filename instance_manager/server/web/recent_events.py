"""The latest events. They are followed, as the store keeps too many to read at each look."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Final

from google.protobuf.message import DecodeError

from instance_manager.server.web.words import Row, clipped
from instance_manager.state.feed import edits_since
from instance_manager.state.tables import EVENTS
from storage import Storage, TooFarBehind

_MAX_ROWS: Final = 100


class RecentEvents:
    def __init__(self) -> None:
        self._version: int | None = None
        self._rows: list[Row] = []

    def table(self, storage: Storage) -> Row:
        if self._version is not None:
            with contextlib.suppress(TooFarBehind):
                edits, version = edits_since(storage, self._version, frozenset({EVENTS.name}))
                return self._advance(edits.get(EVENTS.name, {}).values(), self._rows, version)
        entries, version = storage.get_all(EVENTS.name)
        return self._advance(entries.values(), [], version)

    def _advance(self, entries: Iterable[tuple[Any, int]], older: list[Row], version: int) -> Row:
        self._rows = list(itertools.islice(itertools.chain(_rows(entries), older), _MAX_ROWS))
        self._version = version
        return {"rows": self._rows, "total": len(self._rows)}


def _rows(entries: Iterable[tuple[Any, int]]) -> Iterator[Row]:
    for value, version in sorted(entries, key=lambda entry: -entry[1]):
        try:
            event = EVENTS.decode(value, version).value if value else None
        except (DecodeError, TypeError):
            continue
        # Only admins are told of tokens, and every reader gets the same view.
        if event and event.kind != "token":
            yield {
                "at": event.at,
                "actor": event.actor,
                "kind": event.kind,
                "name": clipped(event.name),
                "action": clipped(event.action),
                "reason": clipped(event.reason),
            }
