"""The front of the queue, with the reasons."""

import heapq
import itertools
from collections import defaultdict
from typing import Final, NamedTuple

from instance_manager.server.insight import Insight
from instance_manager.server.web.words import Row, clipped, title
from instance_manager.state.snapshot import Snapshot, changes_between
from instance_manager.state.tables import copy_of
from instance_manager.v1.workload_pb2 import Workload

_WAITING: Final = frozenset({Workload.QUEUED, Workload.HELD, Workload.DEGRADED})
_FRONT_ROWS: Final = 100
# Behind the front comes each other owner's first, so that one user's flood hides nobody.
_MAX_ROWS: Final = 200


class _Line(NamedTuple):
    """A workload, or those members of an array that wait alike. Lower goes first."""

    is_held: bool
    urgency: int
    number: int
    owner: str


class WaitingList:
    """Follows the snapshots, so that it reads only the workloads that have changed."""

    def __init__(self) -> None:
        self._snapshot: Snapshot | None = None
        self._lines: dict[str, _Line] = {}  # by id
        self._members: dict[_Line, tuple[str, ...]] = {}
        self._by_owner: defaultdict[str, set[_Line]] = defaultdict(set)

    def table(self, insight: Insight, recent: Snapshot) -> Row:
        # The bulk of catching up is done while `gim why` and the like are not kept waiting.
        self._follow(recent)
        with insight.looking() as snapshot:
            self._follow(snapshot)
            groups = [self._members[line] for line in self._front()]
            firsts = [copy_of(snapshot.workloads[ids[0]].value) for ids in groups]
            insight.add_reasons(snapshot, firsts)
        rows = [_row(first, len(ids)) for first, ids in zip(firsts, groups, strict=True)]
        return {"rows": rows, "total": len(self._members)}

    def _front(self) -> list[_Line]:
        front = heapq.nsmallest(_FRONT_ROWS, self._members)
        others = self._by_owner.keys() - {line.owner for line in front}
        firsts = (min(self._by_owner[owner]) for owner in others)
        return front + heapq.nsmallest(_MAX_ROWS - len(front), firsts)

    def _follow(self, snapshot: Snapshot) -> None:
        changes, self._snapshot = changes_between(self._snapshot, snapshot), snapshot
        edited = changes.workloads if changes else {*self._lines, *snapshot.workloads}
        left = {self._lines.pop(key) for key in edited if key in self._lines}
        joined: defaultdict[_Line, list[str]] = defaultdict(list)
        for key in edited:
            if (record := snapshot.workloads.get(key)) and record.value.state in _WAITING:
                line = self._lines[key] = _line_of(record.value)
                joined[line].append(key)
        for line in left.union(joined):
            stayed = (key for key in self._members.get(line, ()) if key not in edited)
            ids = sorted(itertools.chain(stayed, joined.get(line, ())), key=lambda k: (len(k), k))
            self._set(line, tuple(ids))

    def _set(self, line: _Line, ids: tuple[str, ...]) -> None:
        lines = self._by_owner[line.owner]
        if ids:
            self._members[line] = ids
            lines.add(line)
            return
        del self._members[line]
        lines.remove(line)
        if not lines:
            del self._by_owner[line.owner]


def _line_of(workload: Workload) -> _Line:
    number = int(workload.array_id or workload.id)
    return _Line(workload.held, -workload.spec.priority, number, workload.owner)


def _row(workload: Workload, members: int) -> Row:
    spec, need = workload.spec, workload.spec.resources
    return {
        "id": workload.id,
        "more": members - 1,
        "name": title(workload),
        "owner": workload.owner,
        "state": Workload.State.Name(workload.state).lower(),
        "gpus": need.gpu_share_milli / 1000 or need.gpus,
        "gpuBytes": need.gpu_memory_bytes,
        "parts": spec.replicas * spec.nodes,
        "priority": spec.priority,
        "since": workload.submitted_at,
        "reason": clipped(workload.reason),
    }
