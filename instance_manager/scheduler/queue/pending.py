"""The workloads that wait for room, in the order in which they get it."""

import bisect
import enum
import heapq
import operator
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Set
from dataclasses import dataclass, replace
from typing import Final

from instance_manager.scheduler.placement.user_filters import FilterChain
from instance_manager.scheduler.queue.fallback import as_stable
from instance_manager.scheduler.queue.policy import QuotaScope, scopes_of
from instance_manager.scheduler.queue.replicas import ReplicaDiff
from instance_manager.scheduler.queue.shapes import shape_of
from instance_manager.scheduler.resources.request import Request
from instance_manager.v1.workload_pb2 import Workload

# Lower goes first: one that has preempted others, then by priority, then by age.
_Rank = tuple[bool, int, int, int]
# The same with its owner's recent usage before the age.
QueueKey = tuple[bool, int, float, int, int]
UsageOf = Callable[[str], float]


# With slots, as its fields are read far more quickly than a named tuple's. Ordered, as heaps
# hold it after its queue key.
@dataclass(slots=True, order=True)
class PendingWorkload:
    """A workload in the queue, with what a cycle needs to know about it worked out once."""

    rank: _Rank
    id: str
    workload: Workload
    request: Request
    diff: ReplicaDiff
    # Equal for workloads that fit, or fail to fit, in the same fleets.
    fit_key: Hashable
    scopes: tuple[QuotaScope, ...]
    # The longest that it can hold its claims.
    seconds: float
    # Its strategy, if it is a single part whose request alone decides where it goes.
    simple_strategy: str
    # Set if this is for replicas of a service's stable revision, and `workload` is made to match.
    revision: int | None = None
    # What the latest revision then needs. It is tried if those cannot be placed.
    otherwise: "PendingWorkload | None" = None

    def queue_key(self, usage_of: UsageOf) -> QueueKey:
        """Its position in the queue, which moves with its owner's recent usage."""
        not_nominated, urgency, number, member = self.rank
        return not_nominated, urgency, usage_of(self.scopes[0].name), number, member


def pending_of(workload: Workload, diff: ReplicaDiff, filters: FilterChain) -> PendingWorkload:
    if diff.restore:
        return _restoring(workload, diff, filters)
    spec, key = workload.spec, workload.id
    request, layout, seconds, simple_strategy = shape_of(spec, workload.owner_is_admin)
    nominated = bool(workload.promised_nodes)
    if filters.filters:
        request = filters.applied(request, workload)
    # Ids rise with time, so they stand in for age.
    rank = not nominated, -spec.priority, int(workload.array_id or key), workload.array_index
    fit_key: Hashable = key
    strategy = ""
    if not nominated and not workload.replicas:
        fit_key = request, diff.at_least, layout
        if len(diff.missing) == 1 and not workload.failed_nodes:
            strategy = simple_strategy
    scopes = scopes_of(workload)
    return PendingWorkload(rank, key, workload, request, diff, fit_key, scopes, seconds, strategy)


def _restoring(service: Workload, diff: ReplicaDiff, filters: FilterChain) -> PendingWorkload:
    """Neither revision may hold up the other, as either may be the one that no longer fits."""
    old = pending_of(as_stable(service), ReplicaDiff(missing=diff.restore), filters)
    old.fit_key, old.revision = service.id, old.workload.revision
    if (rest := diff._replace(restore=())).needs_room:
        old.otherwise = replace(pending_of(service, rest, filters), fit_key=f"{service.id} latest")
    return old


class Verdict(enum.Enum):
    """What a cycle tells the queue after trying a workload: which others are worth trying."""

    NEXT = enum.auto()
    # Nothing more of this line can start: a quota or a reservation is in the way.
    LINE_BLOCKED = enum.auto()
    # Nothing more with this fit key can start.
    NO_ROOM = enum.auto()
    END_CYCLE = enum.auto()


_Line = list[PendingWorkload]


_rank: Final = operator.attrgetter("rank")


def length_without(line: _Line, is_left_out: Callable[[PendingWorkload], bool]) -> int:
    """Those that are left out must be at the line's end."""
    return bisect.bisect_left(line, True, key=is_left_out) if is_left_out(line[-1]) else len(line)


class _Tier:
    """The workloads of one fit key and priority, by owner and then in lines.

    A line holds those with the same quota scopes and time limit, oldest first. If its head cannot
    start, nobody in it can.
    """

    def __init__(self) -> None:
        self.lines: dict[str, dict[Hashable, _Line]] = {}
        self.oldest: dict[str, _Rank] = {}  # by owner

    def add(self, pending: PendingWorkload) -> None:
        owner, rank = pending.scopes[0].name, pending.rank
        lines = self.lines.setdefault(owner, {})
        bisect.insort(lines.setdefault((pending.scopes, pending.seconds), []), pending, key=_rank)
        self.oldest[owner] = min(self.oldest.get(owner, rank), rank)

    def remove(self, pending: PendingWorkload) -> None:
        owner, key = pending.scopes[0].name, (pending.scopes, pending.seconds)
        lines = self.lines[owner]
        del lines[key][bisect.bisect_left(lines[key], pending.rank, key=_rank)]
        if not lines[key]:
            del lines[key]
        if not lines:
            del self.lines[owner], self.oldest[owner]
        elif self.oldest[owner] == pending.rank:
            self.oldest[owner] = min(line[0].rank for line in lines.values())


class _Group:
    """The workloads that share a fit key."""

    def __init__(self) -> None:
        self.tiers: dict[tuple[bool, int], _Tier] = {}
        self.seconds: dict[float, int] = {}  # how many have each time limit
        # For `Parking`: whether no node could ever hold them, and when that was worked out.
        self.is_parked, self.screened_at = False, -1

    def any_member(self) -> PendingWorkload:
        tiers = self.tiers.values()
        return next(line[0] for one in tiers for own in one.lines.values() for line in own.values())

    def add(self, pending: PendingWorkload) -> None:
        if not (same := self.tiers.get(urgency := pending.rank[:2])):
            same = self.tiers[urgency] = _Tier()
        same.add(pending)
        self.seconds[pending.seconds] = self.seconds.get(pending.seconds, 0) + 1

    def remove(self, pending: PendingWorkload) -> None:
        (same := self.tiers[urgency := pending.rank[:2]]).remove(pending)
        if not same.lines:
            del self.tiers[urgency]
        if left := self.seconds.pop(pending.seconds) - 1:
            self.seconds[pending.seconds] = left

    def walk(
        self, usage_of: UsageOf
    ) -> Generator[tuple[QueueKey, PendingWorkload], bool | None, None]:
        """Yield workloads in queue order. Send True to go on down the line just given, or False to
        skip the rest of it.

        An owner's lines are opened only when the walk reaches that owner, which it seldom does.
        """
        for urgency, same in sorted(self.tiers.items()):
            oldest = same.oldest
            owners = list(zip(map(usage_of, oldest), oldest.values(), oldest, strict=True))
            heapq.heapify(owners)
            heads: list[tuple[float, _Rank, int, _Line]] = []
            while owners or heads:
                if owners and (not heads or owners[0][:2] < heads[0][:2]):
                    usage, _, owner = heapq.heappop(owners)
                    for line in same.lines[owner].values():
                        heapq.heappush(heads, (usage, line[0].rank, 0, line))
                usage, rank, position, line = heapq.heappop(heads)
                goes_on = yield (*urgency, usage, rank[2], rank[3]), line[position]
                if goes_on and (position := position + 1) < len(line):
                    heapq.heappush(heads, (usage, line[position].rank, position, line))


class PendingQueue:
    """The waiting workloads, grouped by fit key.

    One refusal passes over a whole group, so a cycle's cost follows the number of different
    requests and not the length of the queue.
    """

    def __init__(self) -> None:
        self.by_id: dict[str, PendingWorkload] = {}
        self.groups: dict[Hashable, _Group] = {}
        # These are in no group yet. Where there is room, most start before they would need one.
        self._newcomers: dict[str, PendingWorkload] = {}
        # By owner: how many have been added since this was last cleared.
        self.arrivals: Counter[str] = Counter()

    def add(self, pending: PendingWorkload) -> None:
        self.by_id[pending.id] = self._newcomers[pending.id] = pending
        self.arrivals[pending.scopes[0].name] += 1

    def discard(self, workload_ids: Set[str]) -> None:
        for workload_id in self.by_id.keys() & workload_ids:
            pending = self.by_id.pop(workload_id)
            if self._newcomers.pop(workload_id, None):
                continue
            (group := self.groups[pending.fit_key]).remove(pending)
            if not group.tiers:
                del self.groups[pending.fit_key]

    def start_newcomers(self, usage_of: UsageOf, start: Callable[[PendingWorkload], bool]) -> None:
        """Try to start new workloads in order, until one has to wait. The rest join their
        groups."""
        for pending in sorted(self._newcomers.values(), key=lambda one: one.queue_key(usage_of)):
            if self.groups or not start(pending):
                self._group(pending)

    def group_newcomers(self) -> None:
        """Put every new workload in its group. The methods below see only those in groups."""
        for pending in sorted(self._newcomers.values(), key=_rank):
            self._group(pending)

    def _group(self, pending: PendingWorkload) -> None:
        if not (group := self.groups.get(pending.fit_key)):
            group = self.groups[pending.fit_key] = _Group()
        group.add(self._newcomers.pop(pending.id))

    def serve(
        self,
        fit_keys: Iterable[Hashable],
        usage_of: UsageOf,
        offer: Callable[[PendingWorkload], Verdict],
    ) -> None:
        """Offer each workload with one of these fit keys, in order. They all stay in the queue."""
        walks = [self.groups[fit_key].walk(usage_of) for fit_key in fit_keys]
        heads = [(*next(walk), walk) for walk in walks]
        heapq.heapify(heads)
        while heads:
            _, pending, walk = heapq.heappop(heads)
            if (verdict := offer(pending)) is Verdict.END_CYCLE:
                return
            if verdict is not Verdict.NO_ROOM:
                try:
                    heapq.heappush(heads, (*walk.send(verdict is Verdict.NEXT), walk))
                except StopIteration:
                    continue

    def heads_of(
        self, fit_key: Hashable, usage_of: UsageOf
    ) -> Iterator[tuple[QueueKey, PendingWorkload]]:
        return self.groups[fit_key].walk(usage_of)

    def lines(self) -> Iterator[_Line]:
        tiers = (same for group in self.groups.values() for same in group.tiers.values())
        return (line for same in tiers for own in same.lines.values() for line in own.values())

    def ahead_of(
        self,
        queue_key: QueueKey,
        usage_of: UsageOf,
        shown: int,
        is_left_out: Callable[[PendingWorkload], bool],
    ) -> tuple[int, list[PendingWorkload]]:
        """How many workloads come before this position, and the first few of them. Those that
        `is_left_out` do not count, and must be at the ends of their lines."""
        count, rank, first = 0, (*queue_key[:2], *queue_key[3:]), list[PendingWorkload]()
        tiers = (item for group in self.groups.values() for item in group.tiers.items())
        for urgency, same in tiers:
            for owner, lines in same.lines.items():
                if (tier := (*urgency, usage_of(owner))) < queue_key[:3]:
                    count += sum(length_without(one, is_left_out) for one in lines.values())
                elif tier == queue_key[:3]:
                    for one in lines.values():
                        end = length_without(one, is_left_out)
                        count += bisect.bisect_left(one, rank, hi=end, key=_rank)

        def note(pending: PendingWorkload) -> Verdict:
            if is_left_out(pending):
                return Verdict.LINE_BLOCKED
            first.append(pending)
            return Verdict.NEXT if len(first) < min(count, shown) else Verdict.END_CYCLE

        self.serve(self.groups if count else (), usage_of, note)
        return count, first
