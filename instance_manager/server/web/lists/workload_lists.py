"""Answers about the lists, for `GET /workloads` and the overview."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Final, NamedTuple

from instance_manager.common.cancellation import FairLock
from instance_manager.common.errors import InvalidInput
from instance_manager.controller.cluster import Cluster
from instance_manager.scheduler.explain.order import QueueOrder
from instance_manager.scheduler.queue.waits import Wait
from instance_manager.server.leader.leader import Leader
from instance_manager.server.queries.queue import QueueQueries
from instance_manager.server.web.formatting import Row
from instance_manager.server.web.lists.entries import EntryIndex
from instance_manager.server.web.lists.filter import ListFilter
from instance_manager.server.web.lists.finished import finished_page
from instance_manager.server.web.lists.hours import FinishedHours
from instance_manager.server.web.lists.live import LiveLists
from instance_manager.server.web.lists.pages import Listed, Selection
from instance_manager.server.web.lists.rows import row_of
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.tables import copy_of

_VIEWS: Final = ("running", "waiting", "finished")
_FRONT_ROWS: Final = 100
# The overview's keys for a waiting workload, each with its key in a list's row.
_FRONT_KEYS: Final = {
    **{key: key for key in ("id", "more", "name", "owner", "state", "reason")},
    **{key: key for key in ("gpus", "gpuBytes", "parts", "priority")},
    "since": "submittedAt",
}


class ListQuery(NamedTuple):
    """The parameters of `GET /workloads`."""

    view: str
    q: str = ""
    page: str = ""
    array: str = ""


class WorkloadLists:
    """The lists during one term. Its methods block, and are safe from any thread."""

    def __init__(self, cluster: Cluster, queue_queries: QueueQueries) -> None:
        self._cluster, self._queue_queries = cluster, queue_queries
        self._index, self._live, self._lock = EntryIndex(), LiveLists(), FairLock()
        self._hours, self._hours_lock = FinishedHours(cluster.storage), FairLock()

    def page(self, query: ListQuery) -> Row:
        if query.view == "ids":  # For the map, which knows only the names and owners of holders.
            return {"ids": self._running_ids(ListFilter(query.q))}
        if query.view not in _VIEWS:
            raise InvalidInput("`view` must be running, waiting or finished")
        wanted, cluster = ListFilter(query.q, query.array), self._cluster
        if query.view == "finished":
            snapshot, now = cluster.snapshots.get(), cluster.clock.time()
            with self._hours_lock:
                page, found = finished_page(self._hours, snapshot, now, wanted, query.page)
            rows = [row_of(snapshot, found[one.id], one, now) for one in page.rows]
        else:
            with self._caught_up() as (snapshot, order):
                is_waiting = query.view == "waiting"
                tiers = self._live.waiting(order) if is_waiting else self._live.running()
                page = Selection(tiers, wanted, order).page(query.page)
                rows = self._with_reasons(snapshot, page.rows)
        return {"rows": rows, "total": page.total, "next": page.next}

    def summary(self) -> Row:
        """The keys of the overview that are about the lists."""
        with self._caught_up() as (snapshot, order):
            tiers = self._live.waiting(order)
            counts = Counter({Wait.QUOTA: (over := order.count_over_quota()), Wait.ROOM: -over})
            for tier in tiers:
                counts[tier.cause or Wait.ROOM] += len(tier.entries)
            waiting = Selection(tiers, ListFilter(""), order)
            front = self._with_reasons(snapshot, waiting.front(_FRONT_ROWS))
            (running,) = self._live.running()
        rows = [{key: row[own] for key, own in _FRONT_KEYS.items()} for row in front]
        return {
            "queue": {"rows": rows, "total": waiting.total},
            "waiting": {cause: counts[cause] for cause in Wait if counts[cause]},
            "idle": sum(entry.is_flagged_idle for entry in running.entries),
        }

    def _running_ids(self, wanted: ListFilter) -> list[str]:
        with self._caught_up():
            (running,) = self._live.running()
            return [entry.id for entry in wanted.select(running.entries)]

    @contextlib.contextmanager
    def _caught_up(self) -> Iterator[tuple[Snapshot, QueueOrder]]:
        with self._lock:
            # The bulk of catching up is done while `gim why` and the like are not kept waiting.
            self._index.at(self._cluster.snapshots.get(), now := self._cluster.clock.time())
            with self._queue_queries.locked_snapshot() as snapshot:
                entries, order = self._index.at(snapshot, now), self._queue_queries.order(snapshot)
                self._live.follow(entries, self._index.take_changed(), order)
                yield snapshot, order

    def _with_reasons(self, snapshot: Snapshot, listed: list[Listed]) -> list[Row]:
        workloads = [copy_of(snapshot.workloads[one.id].value) for one in listed]
        self._queue_queries.add_reasons(snapshot, workloads, may_reuse=True)
        now = self._cluster.clock.time()
        return [row_of(snapshot, *pair, now) for pair in zip(workloads, listed, strict=True)]


_OF_TERM: Final = weakref.WeakKeyDictionary[Leader, WorkloadLists]()


def lists_of(leader: Leader) -> WorkloadLists:
    """They are made when first asked for, and go with the term."""
    return _OF_TERM.setdefault(leader, WorkloadLists(leader.loop.cluster, leader.queue_queries))
