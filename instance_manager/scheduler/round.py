"""One pass down the queue."""

import contextlib
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from instance_manager.scheduler.filters import Fit
from instance_manager.scheduler.future import Future, Kept, capped, rooms_after, with_rooms
from instance_manager.scheduler.keeping import Keeper
from instance_manager.scheduler.ledger import Ledger
from instance_manager.scheduler.offload import least_shape
from instance_manager.scheduler.placing import Placer, book_again
from instance_manager.scheduler.plan import Decision, Placement
from instance_manager.scheduler.policy import Account, QueuePolicy, accounts_of
from instance_manager.scheduler.preemption import Victim, fewest_victims, is_leaving, victims_in
from instance_manager.scheduler.queue import Queue, Turn, Verdict, Waiting
from instance_manager.scheduler.room import room_left
from instance_manager.scheduler.scoring import Scoring
from instance_manager.scheduler.tally import Books, Tally
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.specs import gpu_milli_of, minimum_replicas
from instance_manager.v1.workload_pb2 import Replica, Workload


class Caches(NamedTuple):
    """What a scheduler keeps between passes."""

    ledger: Ledger
    scoring: Scoring
    future: Future
    queue: Queue
    tally: Tally
    # The workloads that have replicas which may be preempted.
    yielding: dict[str, Workload]
    # The workloads that have replicas which are being stopped.
    leaving: dict[str, Workload]
    # By request: the ledger's count of gains when it last found no room.
    refused_at: dict[Hashable, int]
    # By request: the priority, and the snapshot's version, at which preempting was of no use.
    futile_at: dict[Hashable, tuple[int, int]]


class Fitted(NamedTuple):
    placed: tuple[Placement, ...] = ()
    # With nothing placed: whether it is sure that the fleet has no room, whoever it is kept for.
    no_room: bool = False
    kept: Sequence[Kept] = ()


class Round:
    def __init__(self, caches: Caches, snapshot: Snapshot, policy: QueuePolicy, now: float) -> None:
        self.caches, self.snapshot, self._ledger = caches, snapshot, caches.ledger
        self.books = Books(caches.tally, snapshot, policy, now)
        self.keeper = Keeper(snapshot, caches.ledger, caches.future, now)
        self.usage_of = functools.cache(self.books.usage)
        self.decisions: list[Decision] = []
        self._skipped: list[Hashable] = []
        self._kept_out: set[Hashable] = set()
        self._policy = policy
        # By account: the first workload that needs more of its quota than is left, and its turn.
        # What is left is saved up for it, or smaller work of the account would starve it.
        self.saved_for: dict[Account, tuple[Turn, str]] = {}

    def run(self) -> None:
        """A request that found no room is not tried again until room has appeared."""
        queue, refused_at, gains = self.caches.queue, self.caches.refused_at, self._ledger.gains
        for known in (refused_at, self.caches.futile_at):
            for request in known.keys() - queue.groups.keys():
                del known[request]
        if refused_at and not self.caches.yielding and not self._policy.quotas:
            self._skipped = [request for request, at in refused_at.items() if at == gains]
        queue.serve(queue.groups.keys() - self._skipped, self.usage_of, self._offer)

    def _offer(self, waiting: Waiting) -> Verdict:
        try:
            return self._serve(waiting)
        except Exception as error:
            self.caches.scoring.problems.add(problem(waiting.workload.id, error))
            return Verdict.NEXT

    def _serve(self, waiting: Waiting) -> Verdict:
        workload, needs = waiting.workload, waiting.needs
        limited = self.books.limited(waiting.accounts)
        allowed = self.allowance(waiting) if limited else math.inf
        missing = needs.missing if allowed >= len(needs.missing) else needs.missing[: int(allowed)]
        fitted = self.fit(waiting, missing, needs.at_least)
        replicas = workload.replicas if needs.replace else ()
        old = next((r for r in replicas if r.attempt_id == needs.replace), None)
        if old and not fitted.placed and allowed:
            fitted = self.fit(waiting, [old.index], 1)
        if fitted.placed:
            self._accept(waiting, fitted, limited)
            return Verdict.NEXT
        if old and self._may_stop_first(waiting, old):
            self.decisions.append(Decision(workload.id, stop=((old.attempt_id, Replica.REPLACED),)))
            return Verdict.NEXT
        if self.caches.yielding and needs.missing and self._preempt(waiting):
            return Verdict.END_PASS
        if workload.promised_nodes:
            self.charge(waiting, needs.at_least)
        elif allowed < needs.at_least:
            self._save_quota(waiting)
            return Verdict.LINE_BLOCKED
        self.keeper.did_not_fit(waiting.turn(self.usage_of), waiting)
        if fitted.kept:
            return Verdict.NO_ROOM if self._bars_all(waiting, fitted.kept) else Verdict.LINE_BLOCKED
        if not fitted.no_room:
            return Verdict.NEXT
        # What depends on more than the room that there is must be looked at in every pass.
        if not isinstance(waiting.request, str):
            self.caches.refused_at[waiting.request] = self._ledger.gains
        # A reservation may let another owner preempt where this one cannot.
        may_differ = self.caches.yielding and self.keeper.has_reservations
        return Verdict.LINE_BLOCKED if may_differ else Verdict.NO_ROOM

    def _save_quota(self, waiting: Waiting) -> None:
        workload, needed = (
            waiting.workload,
            waiting.needs.at_least * _replica_milli(waiting.workload),
        )
        for account in () if workload.replicas else self.over_quota(waiting):
            quota = self._policy.quota_of(account)
            if quota and 0 < needed <= quota.gpu_milli < math.inf:
                self.saved_for.setdefault(account, (waiting.turn(self.usage_of), workload.id))

    def saved_from(self, waiting: Waiting, account: Account) -> str:
        """The workload ahead of it for which the account's GPUs are being saved, if any."""
        saved = self.saved_for.get(account) if waiting.shape.gpus else None
        return saved[1] if saved and saved[0] < waiting.turn(self.usage_of) else ""

    def _bars_all(self, waiting: Waiting, kept: Sequence[Kept]) -> bool:
        """Whether the same is kept from everyone behind it with its request, even the briefest."""
        briefest = min(self.caches.queue.groups[waiting.request].seconds)
        return self.keeper.holds_against(waiting.turn(self.usage_of), briefest) == kept

    def allowance(self, waiting: Waiting) -> float:
        """How many more of its replicas its quotas allow."""
        return min(self._allowance(waiting, account) for account in waiting.accounts)

    def charge(self, waiting: Waiting, replicas: int) -> None:
        is_new = waiting.workload.id not in self.caches.tally.shares
        self.books.add(waiting.accounts, is_new, replicas * _replica_milli(waiting.workload))

    def over_quota(self, waiting: Waiting) -> list[Account]:
        at_least = waiting.needs.at_least
        return [a for a in waiting.accounts if self._allowance(waiting, a) < at_least]

    def _allowance(self, waiting: Waiting, account: Account) -> float:
        if self.saved_for and self.saved_from(waiting, account):
            return 0
        is_running = waiting.workload.id in self.caches.tally.shares
        return self.books.allowance(account, _replica_milli(waiting.workload), is_running)

    def fit(self, waiting: Waiting, indexes: Sequence[int], at_least: int) -> Fitted:
        """Book as many replicas as fit in room that is not kept from the workload."""
        if len(indexes) < at_least:
            return Fitted()
        if self.caches.refused_at.get(waiting.request) == self._ledger.gains:
            return Fitted(no_room=True)
        if (
            self._kept_out
            and (waiting.request, *(kept := self.kept_from(waiting))) in self._kept_out
        ):
            return Fitted(kept=kept)
        placer = self._placer(waiting)
        if not (placed := placer.place(indexes, at_least)):
            return Fitted(no_room=not placer.gave_up)
        if not self._skipped and self.keeper.keeps_nothing:
            return Fitted(placed)
        placer.undo()
        kept = self.kept_from(waiting)
        used = {self._ledger.columns[part.node] for one in placed for part in one.parts}
        if any(used & one.caps.keys() for one in kept):
            with self.without(kept):
                placed = self.trial(waiting, indexes, at_least)
        if not placed:
            self._kept_out.add((waiting.request, *kept))
        book_again(self._ledger, placed)
        return Fitted(placed, kept=kept)

    def kept_from(self, waiting: Waiting) -> list[Kept]:
        turn = waiting.turn(self.usage_of)
        while self._skipped:
            heads = self.caches.queue.heads_of(self._skipped.pop(), self.usage_of)
            if first := next((head for head in heads if self._deserves_room(head[1])), None):
                self.keeper.did_not_fit(*first)
        self.keeper.make_holds(turn, self._deserves_room)
        return self.keeper.kept_from(turn, waiting)

    def without(self, kept: Sequence[Kept]) -> contextlib.AbstractContextManager[None]:
        rooms = {column: self._ledger.rooms[column] for one in kept for column in one.caps}
        return with_rooms(self._ledger, capped(rooms, kept))

    def trial(
        self, waiting: Waiting, indexes: Sequence[int], at_least: int
    ) -> tuple[Placement, ...]:
        placer = self._placer(waiting)
        placed = placer.place(indexes, at_least)
        placer.undo()
        return placed

    def _placer(self, waiting: Waiting) -> Placer:
        return Placer(self._ledger, waiting.workload, waiting.shape, self.caches.scoring)

    def _deserves_room(self, waiting: Waiting) -> bool:
        """Nothing is held for a service that is up already, or for work that may not start."""
        workload = waiting.workload
        if workload.promised_nodes:
            return True
        return not (workload.replicas or self.over_quota(waiting))

    def _accept(self, waiting: Waiting, fitted: Fitted, limited: list[Account]) -> None:
        workload = waiting.workload
        if limited:
            self.charge(waiting, len(fitted.placed))
        self.keeper.note(waiting, fitted.placed, fitted.kept)
        self.decisions.append(Decision(workload.id, fitted.placed, quotas=tuple(map(str, limited))))

    @contextlib.contextmanager
    def _as_if_gone(self, victims: Sequence[Victim], kept: Sequence[Kept]) -> Iterator[None]:
        """The room that there will be once these attempts have gone, and all that are stopping."""
        gone = [*victims, *victims_in(self.caches.leaving.values(), is_leaving)]
        attempts = {victim.replica.attempt_id for victim in gone}
        names = {part.node for victim in gone for part in victim.replica.parts}
        rooms = {
            column: room_left(
                self._ledger.machines[column],
                (c for c in self.keeper.claims_on(column) if c.attempt_id not in attempts),
            )
            for name in names
            if (column := self._ledger.columns.get(name)) is not None
        }
        shares = [
            (accounts_of(v.workload), len(v.workload.replicas) == 1, v.gpu_milli) for v in gone
        ]
        for accounts, is_last, gpu_milli in shares:
            self.books.add(accounts, -is_last, -gpu_milli)
        try:
            with with_rooms(self._ledger, rooms):
                # A promise takes its own parts and no more, so others can preempt beside it.
                promised = [placement for one in kept if one.is_promise for placement in one.placed]
                with (
                    with_rooms(
                        self._ledger, rooms_after(self._ledger, self._ledger.rooms, promised)
                    ),
                    self.without([one for one in kept if not one.is_promise]),
                ):
                    yield
        finally:
            for share in shares:
                self.books.add(*share)

    def _would_start(
        self, waiting: Waiting, gone: Sequence[Victim], kept: Sequence[Kept], count: int
    ) -> tuple[Placement, ...]:
        with self._as_if_gone(gone, kept):
            return (
                self.trial(waiting, range(count), count) if self.allowance(waiting) >= count else ()
            )

    def _may_stop_first(self, waiting: Waiting, old: Replica) -> bool:
        """With no room for both, the old replica goes first: if that makes room, and the service
        has not already fallen below its minimum."""
        workload = waiting.workload
        if workload.ready_replicas < minimum_replicas(workload.spec):
            return False
        (leaving,) = (victim for victim in victims_in([workload]) if victim.replica == old)
        others = Workload(id=workload.id, spec=workload.spec)
        others.replicas.extend(replica for replica in workload.replicas if replica != old)
        rest = waiting._replace(workload=others)
        return bool(self._would_start(rest, [leaving], self.kept_from(waiting), 1))

    def _preempt(self, waiting: Waiting) -> bool:
        """Returns whether the pass must end. A preemption is decided alone, on settled facts."""
        if (chosen := self.victims_for(waiting)) and not self.decisions:
            count = waiting.needs.at_least
            placed = self._would_start(waiting, chosen, self.kept_from(waiting), count)
            nodes = tuple(sorted({part.node for one in placed for part in one.parts}))
            stopped = tuple(sorted((v.workload.id, v.replica.attempt_id) for v in chosen))
            decision = Decision(waiting.workload.id, preempt=stopped, promised_nodes=nodes)
            self.decisions.append(decision)
        return bool(chosen)

    def victims_for(self, waiting: Waiting) -> list[Victim]:
        workload, count = waiting.workload, waiting.needs.at_least
        occasion = workload.spec.priority, self.snapshot.version
        if self.caches.futile_at.get(waiting.request) == occasion or self.victims_remain(workload):
            return []
        lower = (w for w in self.caches.yielding.values() if w.spec.priority < occasion[0])
        if not (victims := victims_in(lower)):
            return []
        shape, kept = least_shape(waiting.shape, workload.spec), self.kept_from(waiting)
        if self.caches.leaving and self._would_start(waiting, [], kept, count):
            return []  # Its room is on its way already.
        free = Fit(self._ledger, shape).free_gpus.sum(axis=0)
        with self._as_if_gone(victims, kept):
            columns = np.flatnonzero(Fit(self._ledger, shape).nodes).tolist()
        if not columns:
            if not kept and not self.decisions and workload.id in self.snapshot.workloads:
                self.caches.futile_at[waiting.request] = occasion
            return []
        return fewest_victims(
            victims,
            {self._ledger.names[c]: 1000 * (shape.gpus - int(free[c])) for c in columns},
            self.over_quota(waiting),
            count * workload.spec.nodes == 1,
            lambda some: bool(self._would_start(waiting, some, kept, count)),
        )

    def victims_remain(self, workload: Workload) -> bool:
        return any(
            replica.attempt_id in workload.victims
            for victim_id in set(workload.victims.values())
            if (record := self.snapshot.workloads.get(victim_id))
            for replica in record.value.replicas
            if replica.stop_cause != Replica.NODE_LOST
        )


def _replica_milli(workload: Workload) -> int:
    return gpu_milli_of(workload.spec) * workload.spec.nodes


def problem(workload_id: str, error: Exception) -> str:
    return f"workload {workload_id} was passed over: {error!r}"
