"""What gateways report. It stays in memory; only which gateways exist is stored."""

import math
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from instance_manager.common.clock import Clock
from instance_manager.common.errors import Unavailable
from instance_manager.state.snapshot import Snapshot, gateways_of
from instance_manager.state.tables import GATEWAYS
from instance_manager.state.transactions import Transaction
from instance_manager.v1.gateway_service_pb2 import GatewayReport

# After this long, a gateway's counts say nothing of the present load.
STALE_SECONDS: Final = 5.0
# After this long it is taken to be dead. A failover takes less.
DROP_SECONDS: Final = 30.0
MAX_GATEWAYS: Final = 256
_REMEMBERED_REMOVALS: Final = 10_000


class Load(NamedTuple):
    """A service's requests, summed over gateways. Each mean covers a gateway's latest report."""

    in_flight: int = 0
    waiting: int = 0
    mean_in_flight: float = 0.0
    mean_waiting: float = 0.0


@dataclass(eq=False)
class GatewayCall:
    """One call of one gateway, with its latest report. A new call replaces it."""

    id: str
    heard_at: float
    # None until it reports, as for a gateway that only an earlier leader has heard from.
    report: GatewayReport | None = field(default=None, repr=False)


class Gateways:
    """Tells the control loop how busy services are, and when a leaving replica has no requests.

    A gateway counts as live from when it joins until it leaves or is dropped, even while it has no
    call open: it goes on serving from the table that it last knew. Times are readings of the
    monotonic clock. Every method is safe from any thread.
    """

    def __init__(self, clock: Clock, wake: Callable[[], None] = lambda: None) -> None:
        self._clock, self._wake, self._lock = clock, wake, threading.Lock()
        self._live: dict[str, GatewayCall] = {}
        self._swept_at: float | None = None
        # The routing table: the store's version that it reflects, and its attempts by service.
        self._table_at = 0
        self._routed: dict[str, frozenset[str]] = {}
        self._routed_attempts: set[str] = set()
        # The table's version that each attempt left it in, and one that all others had left by.
        self._removed_in: dict[str, int] = {}
        self._others_removed_in = 1
        self._last_removal = 0
        self._last_request: dict[str, float] = {}

    def is_any_live(self) -> bool:
        """Whether any gateway may be sending requests."""
        return bool(self._live) or self._swept_at is None

    def is_reporting(self) -> bool:
        return bool(self._fresh_reports())

    def reporting_count(self) -> int:
        return len(self._fresh_reports())

    def silent_count(self) -> int:
        """How many live gateways may have requests that `load` leaves out."""
        return max(0, len(self._live) - self.reporting_count())

    def load(self, service_id: str) -> Load:
        loads = [r.services[service_id] for r in self._fresh_reports() if service_id in r.services]
        return Load(*(sum(getattr(each, name) for each in loads) for name in Load._fields))

    def last_request_at(self, service_id: str) -> float:
        """When a report last told this leader of any request. It misses none between two looks."""
        return self._last_request.get(service_id, -math.inf)

    def is_drained(self, attempt_id: str, version: int) -> bool:
        """Whether no live gateway has a request on a leaving attempt, or will send it another.

        `version` is that of a workload's record in which the attempt is no longer ready.
        """
        with self._lock:
            if not self._live:
                return self._swept_at is not None
            if self._table_at < version or attempt_id in self._routed_attempts:
                return False
            needed = self._removed_in.get(attempt_id, self._others_removed_in)
            return all(
                report and report.version >= needed and not report.attempts.get(attempt_id)
                for report in (call.report for call in self._live.values())
            )

    def join(self, gateway_id: str) -> GatewayCall:
        """The caller must then store the gateway's record, before it sends any route."""
        with self._lock:
            if gateway_id not in self._live and len(self._live) >= MAX_GATEWAYS:
                raise Unavailable(f"there are {MAX_GATEWAYS} gateways already; stop one")
            self._live[gateway_id] = call = GatewayCall(gateway_id, self._clock.monotonic())
            return call

    def report(self, call: GatewayCall, report: GatewayReport) -> None:
        """Raises Unavailable if the gateway was dropped, or has made a newer call."""
        with self._lock:
            if self._live.get(call.id) is not call:
                raise Unavailable("the gateway was silent for too long; connect again")
            before, call.report, call.heard_at = call.report, report, self._clock.monotonic()
            for key, load in report.services.items():
                if key in self._routed and load.ByteSize():
                    self._last_request[key] = call.heard_at
            if report.leaving:
                del self._live[call.id]
            matters = report.leaving or self._matters(before or GatewayReport(), report)
        if matters:
            self._wake()

    def note_route(self, service_id: str, attempts: Collection[str] | None, version: int) -> None:
        """From this version of the table on, the service has these endpoints, or has no route."""
        with self._lock:
            gone = self._routed.pop(service_id, frozenset()).difference(attempts or ())
            self._routed_attempts -= gone
            if attempts is None:
                self._last_request.pop(service_id, None)
            else:
                self._routed[service_id] = frozenset(attempts)
                self._routed_attempts.update(attempts)
            for attempt_id in gone:
                self._removed_in.pop(attempt_id, None)  # so that the oldest stays first
                self._removed_in[attempt_id] = self._last_removal = version
            while len(self._removed_in) > _REMEMBERED_REMOVALS:
                self._others_removed_in = self._removed_in.pop(next(iter(self._removed_in)))

    def note_table(self, store_version: int) -> None:
        """Every route that the store had at this version has been noted."""
        self._table_at = store_version

    def sweep(self, snapshot: Snapshot) -> list[Transaction]:
        """Drop the silent gateways, and delete the records of those that are gone."""
        stored, now = gateways_of(snapshot), self._clock.monotonic()
        with self._lock:
            if self._swept_at is None:
                self._live = {key: GatewayCall(key, now) for key in stored} | self._live
            # If we were frozen ourselves, their silence shows nothing.
            was_watching = self._swept_at is None or now - self._swept_at < DROP_SECONDS / 2
            self._swept_at = now
            for call in list(self._live.values()):
                if not was_watching:
                    call.heard_at = max(call.heard_at, now - STALE_SECONDS)
                elif now - call.heard_at >= DROP_SECONDS:
                    del self._live[call.id]
            return [
                Transaction((GATEWAYS.delete(key),), (GATEWAYS.at(key, record.version),))
                for key, record in stored.items()
                if key not in self._live
            ]

    def _fresh_reports(self) -> list[GatewayReport]:
        since = self._clock.monotonic() - STALE_SECONDS
        with self._lock:
            return [c.report for c in self._live.values() if c.report and c.heard_at > since]

    def _matters(self, before: GatewayReport, now: GatewayReport) -> bool:
        """Whether a leaving replica may now be stopped, or a service needs its first one."""
        was, waits = before.services, (k for k, load in now.services.items() if load.waiting)
        idle = (key for key in before.attempts if not now.attempts.get(key))
        return (
            (before.version < now.version and before.version < self._last_removal)
            or any(key not in self._routed_attempts for key in idle)
            or any(
                self._routed.get(key) == frozenset() and not (key in was and was[key].waiting)
                for key in waits
            )
        )
