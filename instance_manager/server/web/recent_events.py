"""The latest events. They are followed, as the store keeps too many to read at each look."""

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any, Final

from gim_storage import Storage, TooFarBehind
from instance_manager.controller.cluster import Cluster
from instance_manager.server.queries.titles import add_titles
from instance_manager.server.web.formatting import Row, clipped
from instance_manager.state.change_feed import edits_since
from instance_manager.state.events import latest_of
from instance_manager.state.tables import EVENTS
from instance_manager.v1.cluster_pb2 import Event

_MAX_ROWS: Final = 100


class RecentEvents:
    """The web page's table of the latest events."""

    def __init__(self) -> None:
        self._version: int | None = None
        self._rows: list[Row] = []

    def table(self, cluster: Cluster) -> Row:
        entries, older, version = self._news(cluster.storage)
        # Every reader gets the same view, so it is not an admin's.
        newer = list(itertools.islice(latest_of(entries, is_admin=False), _MAX_ROWS))
        add_titles(cluster.storage, cluster.snapshots.get(), newer)
        self._rows, self._version = [*map(_row, newer), *older][:_MAX_ROWS], version
        return {"rows": self._rows, "total": len(self._rows)}

    def _news(self, storage: Storage) -> tuple[Iterable[tuple[Any, int]], list[Row], int]:
        """The entries to add, the rows that still hold, and the version that they reach."""
        if self._version is not None:
            with contextlib.suppress(TooFarBehind):
                edits, version = edits_since(storage, self._version, frozenset({EVENTS.name}))
                return edits.get(EVENTS.name, {}).values(), self._rows, version
        entries, version = storage.get_all(EVENTS.name)
        return entries.values(), [], version


def _row(event: Event) -> Row:
    texts = {field: clipped(getattr(event, field)) for field in ("name", "action", "reason")}
    return {"at": event.at, "actor": event.actor, "kind": event.kind, "title": event.title, **texts}
