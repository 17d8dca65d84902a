"""The workloads that wait for room, in the order in which they get it."""

import bisect
import enum
import heapq
import itertools
from collections import Counter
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
    # Nothing more that makes this request can start.
    NO_ROOM = enum.auto()
    END_PASS = enum.auto()


_Line = list[Waiting]
# A line's next workload: its turn, its position, and the line.
_Head = tuple[Turn, int, _Line]


def _rank(waiting: Waiting) -> _Rank:
    return waiting.rank


class _Group:
    """The workloads that make one request: by urgency, then by owner, then in lines of equal
    accounts and time limit. If a line's head cannot start, nobody in that line can."""

    def __init__(self) -> None:
        self.classes: dict[tuple[bool, int], dict[str, dict[Hashable, _Line]]] = {}
        self.seconds: Counter[float] = Counter()

    def add(self, waiting: Waiting) -> None:
        owners = self.classes.setdefault(waiting.rank[:2], {})
        lines = owners.setdefault(waiting.accounts[0].name, {})
        bisect.insort(lines.setdefault((waiting.accounts, waiting.seconds), []), waiting, key=_rank)
        self.seconds[waiting.seconds] += 1

    def remove(self, waiting: Waiting) -> None:
        owners, key = self.classes[waiting.rank[:2]], (waiting.accounts, waiting.seconds)
        lines = owners[waiting.accounts[0].name]
        del lines[key][bisect.bisect_left(lines[key], waiting.rank, key=_rank)]
        self.seconds[waiting.seconds] -= 1
        if not self.seconds[waiting.seconds]:
            del self.seconds[waiting.seconds]
        if not lines[key]:
            del lines[key]
            if not lines:
                del owners[waiting.accounts[0].name]
                if not owners:
                    del self.classes[waiting.rank[:2]]

    def tiers(self, usage_of: UsageOf) -> Iterator[list[_Head]]:
        """Heaps of the lines that differ only in age, in order. Later ones are seldom needed."""
        for _, owners in sorted(self.classes.items()):
            for _, equals in itertools.groupby(sorted(owners, key=usage_of), usage_of):
                lines = (line for owner in equals for line in owners[owner].values())
                yield sorted((line[0].turn(usage_of), 0, line) for line in lines)


class Queue:
    """A pass costs what the number of different requests does, however many make each."""

    def __init__(self) -> None:
        self.groups: dict[Hashable, _Group] = {}
        self.by_id: dict[str, Waiting] = {}

    def add(self, waiting: Waiting) -> None:
        if not (group := self.groups.get(waiting.request)):
            group = self.groups[waiting.request] = _Group()
        group.add(waiting)
        self.by_id[waiting.workload.id] = waiting

    def discard(self, workload_id: str) -> None:
        if waiting := self.by_id.pop(workload_id, None):
            (group := self.groups[waiting.request]).remove(waiting)
            if not group.classes:
                del self.groups[waiting.request]

    def serve(
        self, requests: Iterable[Hashable], usage_of: UsageOf, offer: Callable[[Waiting], Verdict]
    ) -> None:
        """Offer each workload with one of these requests its turn. They all stay in the queue."""
        groups = []
        for request in requests:
            heads = next(tiers := self.groups[request].tiers(usage_of))
            groups.append((heads[0][0], heads, tiers))
        heapq.heapify(groups)
        while groups:
            _, heads, tiers = groups[0]
            _, position, line = heads[0]
            verdict = offer(line[position])
            if verdict is Verdict.END_PASS:
                return
            if verdict is Verdict.NEXT and position + 1 < len(line):
                heapq.heapreplace(heads, (line[position + 1].turn(usage_of), position + 1, line))
            else:
                heapq.heappop(heads)
            if verdict is not Verdict.NO_ROOM and (heads := heads or next(tiers, [])):
                heapq.heapreplace(groups, (heads[0][0], heads, tiers))
            else:
                heapq.heappop(groups)

    def heads_of(self, request: Hashable, usage_of: UsageOf) -> Iterator[tuple[Turn, Waiting]]:
        return (
            (t, line[0]) for tier in self.groups[request].tiers(usage_of) for t, _, line in tier
        )

    def ahead_of(self, turn: Turn, usage_of: UsageOf, shown: int) -> tuple[int, list[Waiting]]:
        """How many workloads come before this turn, and the first few of them."""
        count, rank, first = 0, (*turn[:2], *turn[3:]), list[Waiting]()
        classes = (item for group in self.groups.values() for item in group.classes.items())
        for urgency, owners in classes:
            for owner, lines in owners.items():
                if (tier := (*urgency, usage_of(owner))) < turn[:3]:
                    count += sum(map(len, lines.values()))
                elif tier == turn[:3]:
                    count += sum(bisect.bisect_left(one, rank, key=_rank) for one in lines.values())

        def note(waiting: Waiting) -> Verdict:
            first.append(waiting)
            return Verdict.NEXT if len(first) < min(count, shown) else Verdict.END_PASS

        self.serve(self.groups if count else (), usage_of, note)
        return count, first
