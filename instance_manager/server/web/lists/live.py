"""The running and the waiting work, kept in the order in which it is listed."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Final, NamedTuple

from instance_manager.scheduler.explain.order import QueueOrder
from instance_manager.scheduler.queue.waits import Wait
from instance_manager.server.web.lists.entries import ListEntry

by_age: Final = operator.attrgetter("age")
_SECTIONS: Final = {cause: number for number, cause in enumerate(Wait, 1)}

# A section, and then the start of a queue key. Section 0 is the queue itself.
Rank = tuple[int, int, int, float]
_Members = dict[str, ListEntry]


class Tier(NamedTuple):
    """A stretch of a list in which the older workload comes first."""

    rank: Rank
    entries: list[ListEntry]
    # For work that waits outside the queue.
    cause: Wait | None = None
    # For the queue: the position of its first entry.
    position: int = 0


class LiveLists:
    """Files each live workload as running, waiting or both, reading only those that have changed.

    Fair share reorders whole groups and never their members, so a long queue is cheap to order.
    """

    def __init__(self) -> None:
        self._running: _Members = {}
        self._waiting: dict[Hashable, _Members] = {}
        self._groups: dict[str, Hashable] = {}  # by id
        self._is_whole = False

    def follow(self, entries: Mapping[str, ListEntry], edited: set[str], order: QueueOrder) -> None:
        """The entries, of which `edited` have changed, and the order must be of one snapshot."""
        moved = order.take_changed()
        changed: Iterable[str] = edited.union(moved or ())
        if moved is None or not self._is_whole:
            self._running, self._waiting, self._groups, changed = {}, {}, {}, entries
        self._is_whole = False
        for key in changed:
            self._file(key, entries.get(key), order.group_of(key))
        self._is_whole = True

    def running(self) -> list[Tier]:
        return [Tier((0, 0, 0, 0), sorted(self._running.values(), key=by_age))]

    def waiting(self, order: QueueOrder) -> list[Tier]:
        groups: defaultdict[tuple[Rank, Wait | None], list[_Members]] = defaultdict(list)
        for members in (part for one in self._waiting.values() for part in _split(one, order)):
            standing = order.standing_of(next(iter(members)))
            if isinstance(standing, Wait):
                groups[(_SECTIONS[standing], 0, 0, 0), standing].append(members)
            else:
                groups[(0, *standing), None].append(members)
        tiers, position = [], 1
        for (rank, cause), alike in sorted(groups.items()):
            entries = sorted(itertools.chain.from_iterable(g.values() for g in alike), key=by_age)
            tiers.append(Tier(rank, entries, cause, 0 if cause else position))
            position += len(entries)
        return tiers

    def _file(self, key: str, entry: ListEntry | None, group: Hashable) -> None:
        if entry and entry.is_queued:
            group = group or Wait.OTHER
        if (before := self._groups.pop(key, None)) and before != group:
            del self._waiting[before][key]
            if not self._waiting[before]:
                del self._waiting[before]
        if entry and group:
            self._groups[key] = group
            self._waiting.setdefault(group, {})[key] = entry
        if entry and (entry.has_replicas or not group):
            self._running[key] = entry
        else:
            self._running.pop(key, None)


def _split(members: _Members, order: QueueOrder) -> Iterable[_Members]:
    """Parts an array's members that its limit would let start from those behind them."""
    if not (allowed := order.next_of_array(next(iter(members)))):
        return [members]
    rest = dict(members)
    return filter(None, [{key: rest.pop(key) for key in allowed if key in rest}, rest])
