"""Answers about the lists, from one ordering that all who ask share."""

import time
import weakref
from typing import Final, NamedTuple

from instance_manager.common.cancellation import FairLock
from instance_manager.common.errors import InvalidInput
from instance_manager.controller.cluster import Cluster
from instance_manager.server.leader.leader import Leader
from instance_manager.server.queries.queue import QueueQueries
from instance_manager.server.web.formatting import Row
from instance_manager.server.web.lists.entries import EntryIndex
from instance_manager.server.web.lists.filter import ListFilter
from instance_manager.server.web.lists.finished import finished_page
from instance_manager.server.web.lists.order import Listed, Ordering
from instance_manager.server.web.lists.rows import row_of
from instance_manager.server.web.response_cache import fresh_until
from instance_manager.state.tables import copy_of

_VIEWS: Final = ("running", "waiting", "finished")
_FRONT_ROWS: Final = 100
_FRONT_KEYS: Final = (
    *("id", "more", "name", "owner", "state", "gpus", "gpuBytes", "parts", "priority", "reason"),
)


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
        self._index, self._lock = EntryIndex(), FairLock()
        self._latest: tuple[Ordering, float] | None = None

    def page(self, query: ListQuery) -> Row:
        if query.view not in _VIEWS:
            raise InvalidInput("`view` must be running, waiting or finished")
        wanted, folds = ListFilter(query.q, query.array), not query.array
        if query.view == "finished":
            cluster = self._cluster
            snapshot, now = cluster.snapshots.get(), cluster.clock.time()
            page, found = finished_page(cluster.storage, snapshot, now, wanted, folds, query.page)
            rows = [row_of(snapshot, found[one.id], one, now) for one in page.rows]
        else:
            ordering, is_waiting = self._ordering(), query.view == "waiting"
            entries = ordering.waiting if is_waiting else ordering.running
            matches = wanted.select(entries, ordering.cause_of)
            page = ordering.page(matches, is_waiting, folds, query.page)
            rows = self._live_rows(page.rows)
        return {"rows": rows, "total": page.total, "next": page.next}

    def summary(self) -> Row:
        """The keys of the overview that are about the lists."""
        ordering = self._ordering()
        front, total = ordering.front(_FRONT_ROWS)
        rows = [
            {key: row[key] for key in _FRONT_KEYS} | {"since": row["submittedAt"]}
            for row in self._live_rows(front)
        ]
        return {
            "queue": {"rows": rows, "total": total},
            "waiting": dict(sorted(ordering.counts.items())),
            "idle": sum(entry.is_flagged_idle for entry in ordering.running),
        }

    def _ordering(self) -> Ordering:
        with self._lock:
            if not self._latest or time.monotonic() >= self._latest[1]:
                # The bulk of catching up is done while `gim why` and the like are not kept waiting.
                self._index.at(self._cluster.snapshots.get(), now := self._cluster.clock.time())
                began = time.thread_time()
                with self._queue_queries.locked_snapshot() as snapshot:
                    waits = self._queue_queries.waits(snapshot)
                ordering = Ordering(self._index.at(snapshot, now), *waits)
                self._latest = ordering, fresh_until(time.thread_time() - began)
            return self._latest[0]

    def _live_rows(self, listed: list[Listed]) -> list[Row]:
        """What has finished since it was put in order is left out."""
        with self._queue_queries.locked_snapshot() as snapshot:
            live = [one for one in listed if one.id in snapshot.workloads]
            workloads = [copy_of(snapshot.workloads[one.id].value) for one in live]
            self._queue_queries.add_reasons(snapshot, workloads, may_reuse=True)
        now = self._cluster.clock.time()
        return [row_of(snapshot, *pair, now) for pair in zip(workloads, live, strict=True)]


_OF_TERM: Final = weakref.WeakKeyDictionary[Leader, WorkloadLists]()


def lists_of(leader: Leader) -> WorkloadLists:
    """They are made when first asked for, and go with the term."""
    return _OF_TERM.setdefault(leader, WorkloadLists(leader.loop.cluster, leader.queue_queries))
