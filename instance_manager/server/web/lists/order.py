"""The live workloads in the order in which they are listed, and pages of them."""

import bisect
import itertools
import json
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Final, NamedTuple

from instance_manager.common.errors import InvalidInput
from instance_manager.scheduler.explain.order import QueueLine
from instance_manager.scheduler.queue.waits import Wait
from instance_manager.server.web.lists.entries import MEMBERS, ListEntry

PAGE_ROWS: Final = 50
BAD_TOKEN: Final = "the page token is not one that a list gave; list from the start"
_SECTIONS: Final = {cause: 0 if cause is Wait.QUOTA else at for at, cause in enumerate(Wait)}
_age: Final = operator.attrgetter("age")
_id: Final = operator.attrgetter("id")

# A section, and then the start of a queue key. Section 0 is the queue itself.
_Tier = tuple[int, int, int, float]


class _Place(NamedTuple):
    """Where some workloads are listed. Within a tier, the older comes first."""

    tier: _Tier
    cause: Wait | None = None
    owner: str = ""  # whose usage the tier holds, if anyone's


_RUNNING: Final = _Place((0, 0, 0, 0))
_OUTSIDE: Final = {cause: _Place((at, 0, 0, 0), cause) for cause, at in _SECTIONS.items()}


class Listed(NamedTuple):
    """One row of a list: a workload, and how many further members of its array it stands for."""

    id: str
    more: int
    cause: Wait | None = None
    position: int = 0


class ListPage(NamedTuple):
    """A list's rows, how many it has in all if that is known, and the token for the next ones."""

    rows: list[Listed]
    total: int | None
    next: str


class Ordering:
    """The running and the waiting work at one moment. A service may be in both.

    It never changes, so all who ask at about the same time can share it.
    """

    def __init__(
        self,
        entries: Mapping[str, ListEntry],
        lines: Iterable[QueueLine],
        delayed: Mapping[str, Wait],
    ) -> None:
        self._places = places = {key: _OUTSIDE[cause] for key, cause in delayed.items()}
        self._usage: dict[str, float] = {}
        self.counts = Counter(delayed.values())
        # Many lines share a place, and many places a tier.
        queued: defaultdict[_Place, list[str]] = defaultdict(list)
        for standing, owner, cause, members in lines:
            place = _OUTSIDE[cause] if _SECTIONS[cause] else _Place((0, *standing), cause, owner)
            queued[place] += map(_id, members)
            self._usage[owner] = standing[2]
        for place, ids in queued.items():
            places.update(zip(ids, itertools.repeat(place)))
            self.counts[place.cause or Wait.OTHER] += len(ids)

        self.running: list[ListEntry] = []
        tiers: defaultdict[_Tier, list[ListEntry]] = defaultdict(list)
        for entry in sorted(entries.values(), key=_age):
            found = places.get(entry.id)
            if not found and entry.is_queued:
                found = places[entry.id] = _OUTSIDE[Wait.OTHER]
                self.counts[Wait.OTHER] += 1
            if found:
                tiers[found.tier].append(entry)
            if entry.has_replicas or not found:
                self.running.append(entry)
        self.waiting = list(itertools.chain.from_iterable(map(tiers.__getitem__, sorted(tiers))))

    def cause_of(self, workload_id: str) -> Wait | None:
        return self._places.get(workload_id, _RUNNING).cause

    def page(self, entries: list[ListEntry], is_waiting: bool, folds: bool, token: str) -> ListPage:
        """`entries` are some of `running` or of `waiting`, in order.

        A token holds the last row's sort key, not its number, so the next page begins in the right
        place even if that row and others have gone.
        """
        places = self._places if is_waiting else {}
        rows, more = _folded(entries, places) if folds else (entries, Counter())
        after = self._key_in(token) if token else ()
        start = bisect.bisect_right(rows, after, key=lambda entry: _key_of(entry, places))
        shown, next_token = rows[start : start + PAGE_ROWS], ""
        if start + PAGE_ROWS < len(rows):
            last = shown[-1]
            place = places.get(last.id, _RUNNING)
            # Past its whole array, or the row would come again once its first member had gone.
            age = last.age | (MEMBERS - 1) if folds else last.age
            next_token = json.dumps([*place.tier, age, place.owner], separators=(",", ":"))
        return ListPage([self.listed(one, more[one.id]) for one in shown], len(rows), next_token)

    def front(self, most: int) -> tuple[list[Listed], int]:
        """The first rows of `waiting`, then the first of as many other owners, so that one user's
        flood hides nobody. Also returns the number of rows in all."""
        rows, more = _folded(self.waiting, self._places)
        firsts = {entry.owner: entry for entry in reversed(rows)}
        for entry in rows[:most]:
            firsts.pop(entry.owner, None)
        others = sorted(firsts.values(), key=lambda entry: _key_of(entry, self._places))
        return [self.listed(one, more[one.id]) for one in rows[:most] + others[:most]], len(rows)

    def listed(self, entry: ListEntry, more: int) -> Listed:
        cause, position = self.cause_of(entry.id), 0
        if cause and not _SECTIONS[cause]:
            places = self._places
            key = _key_of(entry, places)
            position = bisect.bisect_right(self.waiting, key, key=lambda e: _key_of(e, places))
        return Listed(entry.id, more, cause, position)

    def _key_in(self, token: str) -> tuple[float, ...]:
        try:
            section, is_plain, urgency, usage, age, owner = json.loads(token)
            # An owner's usage changes all the time, and takes all of their work along.
            usage = self._usage.get(owner, float(usage))
            return int(section), int(is_plain), int(urgency), usage, int(age)
        except (ValueError, TypeError, OverflowError, RecursionError):
            raise InvalidInput(BAD_TOKEN) from None


def _key_of(entry: ListEntry, places: Mapping[str, _Place]) -> tuple[float, ...]:
    return *places.get(entry.id, _RUNNING).tier, entry.age


def _folded(
    entries: list[ListEntry], places: Mapping[str, _Place]
) -> tuple[list[ListEntry], Counter[str]]:
    """One entry for each run of an array's members in one tier, and by id how many follow it."""
    rows, more = list[ListEntry](), Counter[str]()
    for array_id, run in itertools.groupby(entries, operator.attrgetter("array_id")):
        if not array_id:
            rows += run
            continue
        for _, members in itertools.groupby(run, lambda one: places.get(one.id, _RUNNING).tier):
            first, *rest = members
            rows.append(first)
            more[first.id] = len(rest)
    return rows, more
