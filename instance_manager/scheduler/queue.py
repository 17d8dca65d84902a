"""The workloads that wait for room, in the order in which they get it."""

import bisect
import heapq
from collections.abc import Callable, Hashable
from typing import NamedTuple

from instance_manager.v1.workload_pb2 import Workload


class Rank(NamedTuple):
    """Lower goes first: by priority, then by age, for which ids stand in."""

    urgency: int
    id_length: int
    workload_id: str


def rank_of(workload: Workload) -> Rank:
    return Rank(-workload.spec.priority, len(workload.id), workload.id)


class Queue:
    """Workloads that ask for the same share a line. If its head does not fit, nobody in it does,
    so a pass costs what the number of lines does, however long they are."""

    def __init__(self) -> None:
        self._lines: dict[Hashable, list[Rank]] = {}
        self._places: dict[str, tuple[Hashable, Rank]] = {}
        # The ledger's count of gains when each line was last refused.
        self._refused_at: dict[Hashable, int] = {}

    def add(self, request: Hashable, rank: Rank) -> None:
        bisect.insort(self._lines.setdefault(request, []), rank)
        self._places[rank.workload_id] = request, rank

    def discard(self, workload_id: str) -> None:
        if place := self._places.pop(workload_id, None):
            request, rank = place
            line = self._lines[request]
            del line[bisect.bisect_left(line, rank)]
            if not line:
                del self._lines[request]
                self._refused_at.pop(request, None)

    def serve(self, gains: int | None, try_to_place: Callable[[str], bool]) -> None:
        """Offer room to each workload in order. Only a later snapshot takes one out.

        With no count of gains, earlier refusals are neither heeded nor added to.
        """
        heads = [
            (line[0], 0, line, request)
            for request, line in self._lines.items()
            if gains is None or self._refused_at.get(request) != gains
        ]
        heapq.heapify(heads)
        while heads:
            rank, position, line, request = heapq.heappop(heads)
            if not try_to_place(rank.workload_id):
                if gains is not None:
                    self._refused_at[request] = gains
            elif position + 1 < len(line):
                heapq.heappush(heads, (line[position + 1], position + 1, line, request))
