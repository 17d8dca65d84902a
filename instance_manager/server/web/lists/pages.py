"""Cutting a page out of a list."""

import bisect
import itertools
import json
import operator
from collections import Counter
from collections.abc import Iterator
from typing import Final, NamedTuple

from instance_manager.common.errors import InvalidInput
from instance_manager.scheduler.explain.order import QueueOrder
from instance_manager.scheduler.queue.waits import Wait
from instance_manager.server.web.lists.entries import MEMBERS, ListEntry
from instance_manager.server.web.lists.filter import ListFilter
from instance_manager.server.web.lists.live import Rank, Tier, by_age

PAGE_ROWS: Final = 50
BAD_TOKEN: Final = "the page token is not one that a list gave; list from the start"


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


class Selection:
    """The rows that a filter leaves of a list."""

    def __init__(self, tiers: list[Tier], wanted: ListFilter, order: QueueOrder) -> None:
        self._order, self._folds, self._more = order, wanted.folds_arrays, Counter[str]()
        self._tiers = [(tier, self._folded(wanted.select(tier.entries))) for tier in tiers]
        self.total = sum(len(rows) for _, rows in self._tiers)

    def page(self, token: str) -> ListPage:
        """A token holds the last row's sort key, not its number, so the next page begins in the
        right place even if that row and others have gone."""
        rest = self._after(*self._key_in(token)) if token else self._after()
        shown, next_token = list(itertools.islice(rest, PAGE_ROWS)), ""
        if next(rest, None):
            tier, last = shown[-1]
            # Past its whole array, or the row would come again once its first member had gone.
            age = last.age | (MEMBERS - 1) if self._folds else last.age
            owner = last.owner if tier.position else ""
            next_token = json.dumps([*tier.rank[:3], age, owner], separators=(",", ":"))
        return ListPage([self._listed(*row) for row in shown], self.total, next_token)

    def front(self, most: int) -> list[Listed]:
        """The first rows, then the first of as many other owners, so that a flood hides nobody."""
        rest = self._after()
        shown = list(itertools.islice(rest, most))
        owners = {entry.owner for _, entry in shown}
        for tier, entry in rest:
            if entry.owner not in owners and len(shown) < 2 * most:
                owners.add(entry.owner)
                shown.append((tier, entry))
        return [self._listed(*row) for row in shown]

    def _folded(self, entries: list[ListEntry]) -> list[ListEntry]:
        if not self._folds:
            return entries
        rows: list[ListEntry] = []
        for array_id, run in itertools.groupby(entries, operator.attrgetter("array_id")):
            members = list(run)
            if array_id:
                rows.append(members[0])
                self._more[members[0].id] = len(members) - 1
            else:
                rows += members
        return rows

    def _after(self, rank: Rank = (-1, 0, 0, 0), age: int = 0) -> Iterator[tuple[Tier, ListEntry]]:
        for tier, rows in self._tiers:
            if tier.rank >= rank:
                start = bisect.bisect_right(rows, age, key=by_age) if tier.rank == rank else 0
                yield from zip(itertools.repeat(tier), rows[start:])

    def _listed(self, tier: Tier, entry: ListEntry) -> Listed:
        if not tier.position:
            return Listed(entry.id, self._more[entry.id], tier.cause)
        position = tier.position + bisect.bisect_left(tier.entries, entry.age, key=by_age)
        return Listed(
            entry.id, self._more[entry.id], self._order.cause_in_queue(entry.id), position
        )

    def _key_in(self, token: str) -> tuple[Rank, int]:
        try:
            section, is_plain, urgency, age, owner = json.loads(token)
            # An owner's usage changes all the time, and takes all of their work along.
            usage = self._order.usage_of(str(owner)) if owner else 0
            return (int(section), int(is_plain), int(urgency), usage), int(age)
        except (ValueError, TypeError, OverflowError, RecursionError):
            raise InvalidInput(BAD_TOKEN) from None
