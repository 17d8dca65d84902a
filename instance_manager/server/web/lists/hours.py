"""The ids of the work that finished in each hour, without reading a busy hour again and again."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Final

from gim_storage import Storage, TooFarBehind
from instance_manager.state.change_feed import edits_since
from instance_manager.state.tables import finished_in

# An hour with fewer ids is as quick to read as to follow.
KEPT_FROM: Final = 2_000
_KEPT_HOURS: Final = 4


class _Hour:
    """One hour's ids and index entries, as of a version of the store."""

    def __init__(self) -> None:
        self.version = 0
        # The oldest first. One that has gone since leaves None in its place.
        self.listed: list[tuple[str, str] | None] = []
        self.places: dict[str, int] = {}

    def apply(self, edits: Mapping[str, tuple[Any, int]], version: int) -> None:
        for key in sorted(edits, key=lambda key: (edits[key][1], len(key), key)):
            if key in self.places:
                self.listed[self.places[key]] = None
            if (entry := edits[key][0]) is not None:
                self.places[key] = len(self.listed)
                self.listed.append((key, str(entry)))
        self.version = version


class FinishedHours:
    """Keeps the busy hours that were last asked for, as the store gives an hour only whole.

    It is for one thread at a time.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._kept: dict[int, _Hour] = {}

    def latest_first(self, hour: int, after: str) -> Iterator[tuple[str, str]]:
        """Ids with their index entries. They begin after that id, if the hour has it."""
        found = self._caught_up(hour)
        if len(found.listed) >= KEPT_FROM:
            self._kept[hour] = found
            if len(self._kept) > _KEPT_HOURS:
                del self._kept[next(iter(self._kept))]
        places = reversed(range(found.places.get(after, len(found.listed))))
        return filter(None, map(found.listed.__getitem__, places))

    def _caught_up(self, hour: int) -> _Hour:
        table = finished_in(hour).name
        if known := self._kept.pop(hour, None):
            with contextlib.suppress(TooFarBehind):
                edits, version = edits_since(self.storage, known.version, frozenset({table}))
                known.apply(edits.get(table, {}), version)
                return known
        (fresh := _Hour()).apply(*self.storage.get_all(table))
        return fresh
