"""Leader election among the servers that share a store.

A server wins by writing the `term` entry, once. Each of its commits then requires that entry's
version, so a leader that has been replaced can commit nothing, whatever its clock says. The leader
shows that it is alive by rewriting the `beat` entry, and a standby takes over once that entry has
not changed for a while. Each server measures this on its own clock, so clocks need not agree.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple, TypeVar

from gim_storage import (
    ABSENT,
    CommitResult,
    Condition,
    NoResetSince,
    Storage,
    StorageError,
    StoreFull,
    StoreUnavailable,
)
from gim_storage.wrapped import WrappedStorage, Writes
from instance_manager.common.clock import Clock
from instance_manager.controller.cluster import Cluster, random_id
from instance_manager.state.events import SYSTEM, event
from instance_manager.state.ledger.pages import EARLIER_RELEASE, note_gap
from instance_manager.state.tables import BEAT, BEAT_KEY, LEADER, TERM_KEY

T = TypeVar("T")


class ElectionTimers(NamedTuple):
    """The election's intervals in seconds. All of a store's servers must use the same ones."""

    # How often the leader writes its heartbeat.
    heartbeat: float
    # A standby takes over after this long with no heartbeat. A leader that cannot reach the store
    # for as long steps down, so that its agents look for a server that can.
    timeout: float
    # A leader gives up its term once its control loop has made no progress for this long.
    stall: float = 30.0


DEFAULT_TIMERS: Final = ElectionTimers(heartbeat=1.0, timeout=5.0)


class NotLeader(StoreUnavailable):
    """Raised when a standby, or a leader whose term is over, is asked to act as the leader."""

    def __init__(self) -> None:
        super().__init__("this server is a standby; try the leader, or wait for one to take over")


class FencedStorage(WrappedStorage):
    """The store as a leader uses it for one term.

    Every commit is made conditional on the `term` entry, which is the fence. Once the term is
    over, every call raises NotLeader.
    """

    def __init__(
        self, storage: Storage, version: int, clock: Clock, won_at: float, timeout: float
    ) -> None:
        super().__init__(storage)
        self._timeout = timeout
        self.fence, self._clock = LEADER.at(TERM_KEY, version), clock
        self.is_over = False
        self.renewed_at = won_at
        # Why the last heartbeat failed. While this is set, calls fail at once and do not time out.
        self.outage = ""

    def renew(self) -> None:
        """Write a heartbeat. Raises NotLeader if the term is over."""
        began = self._clock.monotonic()
        # Read first, because on a frozen store a read times out in half the time of a commit.
        self.inner.get_version()
        # A reset of the store also ends the term. That makes the agents join again, which restores
        # any node or GPU fault that the store has lost.
        conditions = self.fence, NoResetSince(self.fence.version)
        if not self.inner.commit([BEAT], conditions).success:
            self.is_over = True
            raise NotLeader
        self.renewed_at, self.outage = began, ""

    def around_call(self, operation: str, method: Callable[..., T], *arguments: Any) -> T:
        if self.outage:
            raise StoreUnavailable(self.outage)
        if self.is_over:
            raise NotLeader
        # This process may have been frozen and replaced. It must not read, and so act on what it
        # reads, until it has checked that it still leads.
        if self._clock.monotonic() - self.renewed_at > self._timeout:
            self.is_over = not self._is_current_term()
            if self.is_over:
                raise NotLeader
        return method(*arguments)

    def _is_current_term(self) -> bool:
        record = LEADER.get(self.inner, TERM_KEY)
        return record is not None and record.version == self.fence.version

    def extra_conditions(self) -> Sequence[Condition]:
        return (self.fence,)

    def after_commit(self, writes: Writes, result: CommitResult) -> None:
        if self.fence in result.failed:
            self.is_over = True
            raise NotLeader


class LeaderElection:
    """One server's part in the election: it takes over as a standby, and heartbeats as the leader.

    Call `tick` several times a second, always from the same thread.
    """

    def __init__(
        self, cluster: Cluster, name: str, timers: ElectionTimers = DEFAULT_TIMERS
    ) -> None:
        """`name` must be one that no other live server can have."""
        self._timers = timers
        self._cluster, self._storage, self._clock = cluster, cluster.storage, cluster.clock
        self._name, self._holder = name, f"{random_id()} {name}"
        self._has_led = False
        self._abstains_until = -math.inf
        self._term: FencedStorage | None = None
        # The versions of the `term` and `beat` entries, and when this server first saw them.
        self._watched: tuple[tuple[int, ...], float] = ((), 0)
        # The error from the latest attempt to use the store, or empty if that worked.
        self.store_error = ""

    @property
    def term(self) -> FencedStorage | None:
        """The store to use while this server leads, or None while it stands by."""
        term = self._term
        return term if term and not term.is_over else None

    def tick(self) -> None:
        term = self.term
        try:
            if not term:
                self._stand_by()
            elif self._clock.monotonic() - term.renewed_at >= self._timers.heartbeat:
                term.renew()
            self.store_error = ""
        except NotLeader:
            self.store_error = ""
        except StorageError as error:
            # The leader's silence is timed afresh, since we may have missed its heartbeats.
            self.store_error, self._watched = str(error), ((), 0)
            # The leader keeps its term on a full store. It can still read and delete, and a
            # standby could do no better.
            if term and not isinstance(error, StoreFull):
                term.outage = f"the store is unavailable: {error}"
                term.is_over = self._clock.monotonic() - term.renewed_at > self._timers.timeout

    def resign(self) -> None:
        """End the term and delete its entry, so that a standby can take over at once."""
        if term := self.term:
            term.is_over = True
            if not term.outage:
                self._storage.commit([LEADER.delete(TERM_KEY)], [term.fence])

    def step_aside(self) -> None:
        """Resign, and stay out of the election for long enough that any standby wins it."""
        self._abstains_until = self._clock.monotonic() + 2 * self._timers.timeout
        self.resign()

    def _stand_by(self) -> None:
        entries, version = self._storage.get(LEADER.name, [TERM_KEY, BEAT_KEY])
        seen = tuple(entries[k].version if k in entries else ABSENT for k in (TERM_KEY, BEAT_KEY))
        now = self._clock.monotonic()
        if seen != self._watched[0]:
            self._watched = seen, now
        holder = str(entries[TERM_KEY].value) if TERM_KEY in entries else ""
        why = self._reason_to_lead(holder, now - self._watched[1])
        if not why or now < self._abstains_until:
            return
        self._cluster.check_identity()
        took_over = event(self._clock.time(), SYSTEM, "server", self._name, "took the lead", why)
        writes = [LEADER.put(TERM_KEY, self._holder), *took_over.writes]
        if BEAT_KEY in entries and entries[BEAT_KEY].value != BEAT.value:
            # The last leader may have deleted machines' records without adding them to the ledger.
            writes += BEAT, note_gap(EARLIER_RELEASE, self._clock.time())
        result = self._storage.commit(
            writes,
            [LEADER.at(TERM_KEY, seen[0]), LEADER.at(BEAT_KEY, seen[1]), NoResetSince(version)],
        )
        if result.success:
            self._has_led = True
            self._term = FencedStorage(
                self._storage, result.version, self._clock, now, self._timers.timeout
            )

    def _reason_to_lead(self, holder: str, silence: float) -> str:
        """Why this server should take over now, or an empty string if it should not."""
        name = holder.partition(" ")[2]
        reasons = (
            (not holder, "no server led"),
            (holder == self._holder, "the store is back"),
            (name == self._name and not self._has_led, "it was restarted"),
            (silence >= self._timers.timeout, f"{name} fell silent"),
        )
        return next((reason for holds, reason in reasons if holds), "")
