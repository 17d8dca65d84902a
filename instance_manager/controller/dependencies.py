"""Letting work start, or cancelling it, as what it depends on finishes."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Final

from google.protobuf.message import DecodeError

from gim_storage import Storage
from instance_manager.common.isolate import WORKLOAD, Isolate
from instance_manager.controller.singletons import Singletons
from instance_manager.scheduler.queue.turns import by_turns
from instance_manager.state.follower import Follower
from instance_manager.state.snapshot import Snapshot, is_unreadable
from instance_manager.state.tables import ARRAYS, FINISHED, WORKLOADS, Record, copy_of
from instance_manager.state.transactions import Transaction
from instance_manager.state.workload_lifecycle import FINAL_STATES, conclude, save_with_event
from instance_manager.v1.workload_pb2 import Workload

# One submit may hold millions of dependencies. A pass reads about this many of them and of their
# records, counts this many as met, and ends this many waits. The rest is left for later passes, so
# others are still served.
READS_PER_PASS: Final = 10_000
COUNTS_PER_PASS: Final = 50_000
WRITES_PER_PASS: Final = 500
_MOST_SEARCHED: Final = 10_000

# The id of a workload or an array, and whether any end will do, and whether it must not succeed.
_Condition = tuple[str, bool, bool]


@dataclass(eq=False)
class _Wait:
    """The wait of one workload, or of all the members of one array."""

    total: int  # how many dependencies there are; a singleton's turn counts as one
    read: int = 0
    met: int = 0
    broken: str = ""  # why it can never be met
    dependants: set[str] = field(default_factory=set)

    @property
    def is_over(self) -> bool:
        return bool(self.broken) or self.met == self.total


@dataclass(eq=False)
class _Watch:
    """How far one condition has been met, and the waits that it holds up."""

    any_end: bool
    unfinished: int
    # The id of the workload or array, while it has yet to show the failure that is waited for.
    must_fail: str = ""
    broken: str = ""
    waits: list[_Wait] = field(default_factory=list)

    @property
    def is_settled(self) -> bool:
        return bool(self.broken) or not self.unfinished


class Dependencies:
    """Releases or cancels waiting workloads as the workloads that they depend on finish.

    A dependant's record is written only once, when its wait is over. Dependants that wait for the
    same workload or array share the work of watching it.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._follower = Follower()
        # Whether the latest call left some work for the next.
        self.is_behind = False
        self._forget()

    def _forget(self) -> None:
        # These two are by the id of the workload, or of its array.
        self._waits: dict[str, _Wait] = {}
        self._unread: dict[str, _Wait] = {}
        self._watches: dict[_Condition, _Watch] = {}
        self._watches_of: defaultdict[str, list[_Watch]] = defaultdict(list)  # by unfinished id
        self._settled: list[_Watch] = []  # those that still hold up waits
        self._due: set[str] = set()
        self._singletons = Singletons()
        self._reads_left = self._reads_until_pruning = 0

    def transactions(self, snapshot: Snapshot, now: float, isolate: Isolate) -> list[Transaction]:
        self.is_behind = False
        with self._following(snapshot):
            if self._unread:
                self._read_some(snapshot, isolate)
            if self._settled:
                self._count_some()
            return self._end_some(snapshot, now, isolate) if self._due else []

    def needs_failures(self, snapshot: Snapshot) -> bool:
        """Whether a wait that some failure breaks may still be stored as a wait.

        Failed work must not be purged meanwhile, or that wait would count as met.
        """
        with self._following(snapshot):
            return bool(self._unread or self._settled or self._due)

    def needs_successes(self, snapshot: Snapshot) -> bool:
        """Like `needs_failures`, for the waits that a success breaks."""
        with self._following(snapshot):
            if sum(wait.total for wait in self._unread.values()) > _MOST_SEARCHED:
                return True
            unread = (snapshot.workloads[min(w.dependants)].value for w in self._unread.values())
            return (
                any(needed.failure for each in unread for needed in each.spec.dependencies)
                or any(watch.must_fail for watch in self._settled)
                or any(self._waits[_group_of(key)].broken for key in self._due)
            )

    @contextlib.contextmanager
    def _following(self, snapshot: Snapshot) -> Iterator[None]:
        with self._follower.advance(snapshot) as changes:
            if changes.is_reset:
                self._forget()
            for key in changes.special:
                self._follow(key, snapshot.workloads.get(key))
            watched = list(self._watches_of.keys() & changes.workloads)
            for key, state in self._states(snapshot, watched).items():
                for watch in self._watches_of.pop(key) if state in FINAL_STATES else ():
                    self._note_end(watch, key, state)
            for group in self._singletons.take_turns(snapshot, changes.workloads):
                if wait := self._waits.get(group):
                    self._count(_Watch(any_end=True, unfinished=0), wait)
            yield

    def _follow(self, key: str, record: Record[Workload] | None) -> None:
        if record and record.value.awaits_dependencies:
            if not (wait := self._waits.get(group := _group_of(key))):
                spec = record.value.spec
                wait = _Wait(len(spec.dependencies) + spec.singleton)
                self._waits[group] = self._unread[group] = wait
                if spec.singleton:
                    self._singletons.add(group, record.value)
            wait.dependants.add(key)
            if wait.is_over:
                self._due.add(key)
        elif self._waits and (wait := self._waits.get(group := _group_of(key))):
            wait.dependants.discard(key)
            self._due.discard(key)
            if not wait.dependants:
                del self._waits[group]
                self._unread.pop(group, None)

    def _read_some(self, snapshot: Snapshot, isolate: Isolate) -> None:
        """The shortest lists go first, so that a small job does not wait behind a huge submit."""
        if self._reads_until_pruning <= 0:
            self._prune()
        self._reads_left = READS_PER_PASS
        for group, wait in sorted(self._unread.items(), key=lambda item: item[1].total):
            workload = snapshot.workloads[min(wait.dependants)].value
            if isolate(WORKLOAD, workload.id, partial(self._read, snapshot, workload, wait)):
                del self._unread[group]
            if self._reads_left <= 0:
                self.is_behind = True
                return

    def _prune(self) -> None:
        """Drop what nobody needs. It is done seldom enough to cost less than the reading did."""
        self._watches = {c: watch for c, watch in self._watches.items() if not watch.is_settled}
        self._reads_until_pruning = READS_PER_PASS
        for watch in self._watches.values():
            watch.waits = [wait for wait in watch.waits if wait.dependants]
            self._reads_until_pruning += 1 + len(watch.waits)

    def _read(self, snapshot: Snapshot, workload: Workload, wait: _Wait) -> bool:
        """Go on through the workload's dependencies. Returns whether that is done."""
        for needed in workload.spec.dependencies[wait.read :]:
            if self._reads_left <= 0:
                return False
            watch = self._watch(snapshot, (needed.workload, needed.any_end, needed.failure))
            wait.read += 1
            self._reads_left -= 1
            self._reads_until_pruning -= 1
            if watch.is_settled:
                self._count(watch, wait)
            else:
                watch.waits.append(wait)
        return True

    def _watch(self, snapshot: Snapshot, condition: _Condition) -> _Watch:
        if not (watch := self._watches.get(condition)):
            needed, any_end, failure = condition
            array = ARRAYS.get(self._storage, needed)
            ids = array.value.ids[:] if array else [needed]
            # Here it is a success that would have ended the wait before the purge.
            purged = Workload.FAILED if failure and not array else Workload.SUCCEEDED
            states = self._states(snapshot, ids, purged)
            watch = self._watches[condition] = _Watch(
                any_end or failure, len(ids), needed * failure
            )
            self._reads_left -= len(ids)
            for key in ids:
                if (state := states.get(key)) in FINAL_STATES:
                    self._note_end(watch, key, state)
                else:
                    self._watches_of[key].append(watch)
        return watch

    def _states(
        self, snapshot: Snapshot, ids: Collection[str], purged: int = Workload.SUCCEEDED
    ) -> dict[str, int]:
        states: dict[str, int] = {k: r.value.state for k in ids if (r := snapshot.workloads.get(k))}
        gone = [k for k in ids if k not in states and not is_unreadable(snapshot, WORKLOADS, k)]
        finished = self._storage.read({FINISHED.name: gone})[0][FINISHED.name] if gone else {}
        for key in gone:
            # One that has been purged did not fail. Its failure would have ended the wait at once,
            # and an array keeps its failed members. How a damaged one ended is not known.
            entry = finished.get(key)
            with contextlib.suppress(DecodeError, TypeError):
                states[key] = FINISHED.decode(*entry).value.state if entry else purged
        return states

    def _note_end(self, watch: _Watch, key: str, state: int | None) -> None:
        if watch.is_settled:
            return
        watch.unfinished -= 1
        if state != Workload.SUCCEEDED and not watch.any_end:
            word = "failed" if state == Workload.FAILED else "was cancelled"
            watch.broken = f"its dependency {key} {word}"
        elif state != Workload.SUCCEEDED:
            watch.must_fail = ""
        elif watch.must_fail and not watch.unfinished:
            watch.broken = (
                f"its dependency {watch.must_fail} succeeded, and it was to run after a failure"
            )
        if watch.is_settled and watch.waits:
            self._settled.append(watch)

    def _count_some(self) -> None:
        """Those that hold up the fewest go first."""
        self._settled.sort(key=lambda watch: -len(watch.waits))
        left = COUNTS_PER_PASS
        while self._settled and left > 0:
            watch = self._settled.pop()
            left -= len(watch.waits)
            while watch.waits:
                self._count(watch, watch.waits.pop())
        self.is_behind |= bool(self._settled)

    def _count(self, settled: _Watch, wait: _Wait) -> None:
        if not wait.is_over:
            wait.met += 1
            wait.broken = settled.broken
            if wait.is_over:
                self._due |= wait.dependants

    def _end_some(self, snapshot: Snapshot, now: float, isolate: Isolate) -> list[Transaction]:
        """A workload stays due until its record has changed, so a conflict loses nothing."""
        transactions: list[Transaction] = []
        due = sorted(map(snapshot.workloads.__getitem__, self._due), key=_age)
        # Higher priorities go first, as in the queue, and within each the owners take turns.
        due = by_turns(due, lambda record: (record.value.owner, record.value.spec.priority))
        for record in sorted(due, key=lambda record: -record.value.spec.priority):
            broken = self._waits[_group_of(key := record.value.id)].broken
            if transaction := isolate(WORKLOAD, key, partial(_end_wait, record, broken, now)):
                transactions.append(transaction)
            if len(transactions) == WRITES_PER_PASS:
                self.is_behind = True
                break
        return transactions


def _group_of(workload_id: str) -> str:
    return workload_id.partition("_")[0]


def _age(record: Record[Workload]) -> tuple[int, int]:
    workload = record.value
    return int(workload.array_id or workload.id), workload.array_index


def _end_wait(record: Record[Workload], broken: str, now: float) -> Transaction:
    draft = copy_of(record.value)
    if broken:
        conclude(draft, Workload.CANCELLED, broken)
    draft.awaits_dependencies = False
    return save_with_event(record, draft, now)
