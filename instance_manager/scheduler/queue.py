"""The workloads that wait for room, in the order in which they get it."""

import bisect
import enum
import heapq
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from instance_manager.scheduler.needs import Needs
from instance_manager.scheduler.policy import Account, accounts_of
from instance_manager.scheduler.shape import Shape, shape_of
from instance_manager.state.specs import longest_run
from instance_manager.v1.workload_pb2 import Workload

# Lower goes first: one that has preempted others, then by priority, then by age.
_Rank = tuple[bool, int, int, int]
# The same with its owner's recent usage before the age.
Turn = tuple[bool, int, float, int, int]
UsageOf = Callable[[str], float]


class Waiting(NamedTuple):
    rank: _Rank
    workload: Workload
    shape: Shape
    needs: Needs
    # Equal for workloads that fit, or fail to fit, in the same fleets.
    request: Hashable
    accounts: tuple[Account, ...]
    # The longest that it can hold its claims.
    seconds: float

    def turn(self, usage_of: UsageOf) -> Turn:
        unpromised, urgency, number, member = self.rank
        return unpromised, urgency, usage_of(self.accounts[0].name), number, member


def waiting_of(workload: Workload, needs: Needs) -> Waiting:
    spec = workload.spec
    shape, promised = shape_of(spec, workload.owner_is_admin), bool(workload.promised_nodes)
    # Ids rise with time, so they stand in for age.
    rank = not promised, -spec.priority, int(workload.array_id or workload.id), workload.array_index
    request: Hashable = workload.id
    if not workload.replicas and not promised:
        limit = spec.max_replicas_per_node
        request = shape, spec.nodes, needs.at_least, limit, spec.layers, spec.min_gpu_layers
    return Waiting(rank, workload, shape, needs, request, accounts_of(workload), longest_run(spec))


class Verdict(enum.Enum):
    NEXT = enum.auto()
    # Nothing more of this line can start: a quota, or room that is kept for others, is in the way.
    LINE_BLOCKED = enum.auto()
    # Nothing that makes this request fits.
    NO_ROOM = enum.auto()
    END_PASS = enum.auto()


_Line = list[Waiting]


def _rank(waiting: Waiting) -> _Rank:
    return waiting.rank


class Queue:
    """Workloads are grouped by request, and within that in lines of equal accounts and time limit.
    If a line's head cannot start nobody in it can, so a pass costs nothing for a line's length."""

    def __init__(self) -> None:
        self.groups: dict[Hashable, dict[Hashable, _Line]] = {}
        self.by_id: dict[str, Waiting] = {}

    def add(self, waiting: Waiting) -> None:
        lines = self.groups.setdefault(waiting.request, {})
        line = lines.setdefault((waiting.accounts, waiting.seconds), [])
        bisect.insort(line, waiting, key=_rank)
        self.by_id[waiting.workload.id] = waiting

    def discard(self, workload_id: str) -> None:
        if waiting := self.by_id.pop(workload_id, None):
            lines, key = self.groups[waiting.request], (waiting.accounts, waiting.seconds)
            del lines[key][bisect.bisect_left(lines[key], waiting.rank, key=_rank)]
            if not lines[key]:
                del lines[key]
                if not lines:
                    del self.groups[waiting.request]

    def serve(
        self, requests: Iterable[Hashable], usage_of: UsageOf, offer: Callable[[Waiting], Verdict]
    ) -> None:
        """Offer each workload with one of these requests its turn. They all stay in the queue."""
        groups = []
        for request in requests:
            heads = [(line[0].turn(usage_of), 0, line) for line in self.groups[request].values()]
            heapq.heapify(heads)
            groups.append((heads[0][0], heads))
        heapq.heapify(groups)
        while groups:
            heads = groups[0][1]
            _, position, line = heads[0]
            verdict = offer(line[position])
            if verdict is Verdict.END_PASS:
                return
            if verdict is Verdict.NEXT and position + 1 < len(line):
                heapq.heapreplace(heads, (line[position + 1].turn(usage_of), position + 1, line))
            else:
                heapq.heappop(heads)
            if heads and verdict is not Verdict.NO_ROOM:
                heapq.heapreplace(groups, (heads[0][0], heads))
            else:
                heapq.heappop(groups)

    def lines(self) -> Iterator[_Line]:
        return (line for lines in self.groups.values() for line in lines.values())

    def ahead_of(self, turn: Turn, usage_of: UsageOf, shown: int) -> tuple[int, list[Waiting]]:
        """How many workloads come before this turn, and the first few of them."""

        def key(waiting: Waiting) -> Turn:
            return waiting.turn(usage_of)

        counts = [(line, bisect.bisect_left(line, turn, key=key)) for line in self.lines()]
        firsts = heapq.nsmallest(shown, (c for c in counts if c[1]), key=lambda c: key(c[0][0]))
        merged = heapq.merge(*(line[: min(count, shown)] for line, count in firsts), key=key)
        return sum(count for _, count in counts), list(itertools.islice(merged, shown))
