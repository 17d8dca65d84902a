"""Listings in pages that stay well under gRPC's default limit on a message."""

import bisect
import itertools
import threading
from collections.abc import Callable, Collection
from typing import Final, Generic, NamedTuple, Protocol, TypeVar

from google.protobuf.message import Message

from instance_manager.common.errors import InvalidInput

M = TypeVar("M", bound=Message)

MAX_PAGE_SIZE: Final = 1_000
DEFAULT_LIMIT: Final = 50  # for listings of the latest few
PAGE_BYTES: Final = 2 * 2**20
_REMEMBERED_LISTINGS: Final = 16


class PageRequest(Protocol):
    """Any request for a page of a listing."""

    page_size: int
    page_token: str


class Page(NamedTuple, Generic[M]):
    """One page of a listing, with the token that asks for the next."""

    items: list[M]
    next_token: str
    # The first page's. Later pages may be newer, so a watch from here misses nothing.
    version: int


class PageKeys(NamedTuple):
    """The keys that were chosen for a page, before their records are read."""

    keys: list[str]
    has_more: bool
    version: int

    def page(self, item: Callable[[str], M | None]) -> Page[M]:
        """`item` returns None for a key that is no longer to be listed."""
        items: list[M] = []
        total, last, has_more = 0, "", self.has_more
        for key in self.keys:
            if (message := item(key)) is not None:
                if (total := total + message.ByteSize()) > PAGE_BYTES and items:
                    has_more = True
                    break
                items.append(message)
            last = key
        return Page(items, f"{self.version}:{last}" if has_more else "", self.version)


class Pager:
    """Chooses the keys for each page of a listing. Safe from any thread.

    It sorts them for the first page and remembers the order, so that a whole listing takes linear
    time. A record that is added meanwhile may be left out; a watch from the listing's version
    brings it.
    """

    def __init__(self, order: Callable[[str], str] = str) -> None:
        self._order = order
        # By scope and the first page's version. The one that was used last comes last.
        self._sorted: dict[tuple[str, int], list[str]] = {}
        self._lock = threading.Lock()

    def choose(
        self,
        request: PageRequest,
        keys: Collection[str],
        version: int,
        is_wanted: Callable[[str], bool] = lambda _: True,
        scope: str = "",
    ) -> PageKeys:
        """`keys` are all that exist at `version`. `scope` tells apart unrelated sets of keys."""
        first_version, last_key = _parsed(request.page_token) or (version, None)
        ordered, start = self._in_order(keys, (scope, min(first_version, version))), 0
        if last_key is not None:
            start = bisect.bisect_right(ordered, self._order(last_key), key=self._order)
        rest = map(ordered.__getitem__, range(start, len(ordered)))
        size = min(request.page_size or MAX_PAGE_SIZE, MAX_PAGE_SIZE)
        chosen = list(itertools.islice((k for k in rest if k in keys and is_wanted(k)), size + 1))
        return PageKeys(chosen[:size], len(chosen) > size, first_version)

    def _in_order(self, keys: Collection[str], listing: tuple[str, int]) -> list[str]:
        ordered = self._sorted.get(listing) or sorted(keys, key=self._order)
        with self._lock:
            self._sorted.pop(listing, None)
            self._sorted[listing] = ordered
            if len(self._sorted) > _REMEMBERED_LISTINGS:
                del self._sorted[next(iter(self._sorted))]
        return ordered


def workload_order(workload_id: str) -> str:
    """A key that sorts ids as numbers, with an array's members in the order of their indexes."""
    number, _, member = workload_id.partition("_")
    return number.zfill(20) + member.rjust(10)


def _parsed(token: str) -> tuple[int, str] | None:
    if not token:
        return None
    first_version, _, last_key = token.partition(":")
    if not first_version.isdecimal() or len(first_version) > 18:
        raise InvalidInput("the page token is not one that a listing gave; list from the start")
    return int(first_version), last_key
