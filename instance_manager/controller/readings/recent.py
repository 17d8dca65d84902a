"""The readings that agents send with their heartbeats. They stay in the leader's memory."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from instance_manager.common.clock import Clock
from instance_manager.controller.readings.series import Point, Series, point_of, reading_of
from instance_manager.state.follower import Follower
from instance_manager.state.limits.check import within_limits
from instance_manager.state.snapshot import Snapshot, claims_on
from instance_manager.v1.readings_pb2 import AttemptReadings, Reading, UsageSummary

# A reading is current for this long, or for three heartbeats if that is longer.
STALE_SECONDS: Final = 60.0
KEEP_ENDED_SECONDS: Final = 600.0
MAX_ENDED_PARTS: Final = 10_000
MAX_PARTS: Final = 150_000
MAX_POINTS_EACH: Final = 240
# The parts share these equally.
MAX_POINTS: Final = 16 * MAX_PARTS
# An agent may still run attempts that have lost their claims. No honest one lists more.
_UNCLAIMED_ATTEMPTS: Final = 256

_Key = tuple[str, str]  # a node, and an attempt's id


class CurrentUse(NamedTuple):
    """What is known of a part at present."""

    latest: Point
    # For how long all of its GPUs had been idle by then. 0 if any was busy or unknown.
    idle_seconds: float
    # How many readings have shown its GPUs in use since they were last idle for long.
    busy_readings: int


@dataclass(slots=True)
class _Tracked:
    use: CurrentUse
    heard_at: float  # on the monotonic clock
    # The reading's time on the agent's clock, which serves only to tell that it is a new one.
    sampled_at: float = -1
    summary: bytes = b""
    series: Series = field(default_factory=Series)


class RecentReadings:
    """Keeps each running part's readings and its summary so far. Safe from any thread.

    A part is named by its node and its attempt's id. Readings bear the time of their arrival, so an
    agent's clock does not matter. A new leader starts with none.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self._snapshot, self._follower = Snapshot(""), Follower()
        self._by_node: dict[str, dict[str, _Tracked]] = {}
        self._count = 0  # with those that have ended
        # Each with the time at which it is dropped, the soonest first.
        self._ended: OrderedDict[_Key, tuple[float, _Tracked]] = OrderedDict()
        self._long_idle: set[str] = set()
        self.stale_after = STALE_SECONDS
        self._idle_after = 0.0

    def follow(self, snapshot: Snapshot, heartbeat_seconds: float, idle_after: float) -> None:
        """Learn which attempts each node may speak for, and let go of those that have ended."""
        now = self._clock.monotonic()
        self.stale_after, self._idle_after = max(STALE_SECONDS, 3 * heartbeat_seconds), idle_after
        with self._follower.advance(snapshot) as changes, self._lock:
            self._snapshot = snapshot
            for node in changes.claimed & self._by_node.keys():
                parts = self._by_node[node]
                for attempt_id in parts.keys() - {c.attempt_id for c in claims_on(snapshot, node)}:
                    self._ended[node, attempt_id] = now + KEEP_ENDED_SECONDS, parts.pop(attempt_id)
                if not parts:
                    del self._by_node[node]
            while (ended := self._ended) and (
                len(ended) > MAX_ENDED_PARTS or next(iter(ended.values()))[0] <= now
            ):
                ended.popitem(last=False)
                self._count -= 1

    def take(self, node: str, attempts: Sequence[AttemptReadings]) -> None:
        """Take in a heartbeat's readings, but for those of attempts that hold no claim there."""
        at, now = self._clock.time(), self._clock.monotonic()
        with self._lock:
            claimed = {c.attempt_id: c.workload_id for c in claims_on(self._snapshot, node)}
            for said in attempts[: len(claimed) + _UNCLAIMED_ATTEMPTS]:
                workload_id = claimed.pop(said.attempt_id, None)
                if workload_id and (part := self._tracked(node, said.attempt_id, at, now)):
                    self._update(part, within_limits(said), at, now)
                    if 0 < self._idle_after <= part.use.idle_seconds:
                        self._long_idle.add(workload_id)

    def summary_so_far(self, node: str, attempt_id: str) -> UsageSummary | None:
        """The last that its agent sent. It may be old, but it says how much time it covers."""
        part = self._find(node, attempt_id)
        return UsageSummary.FromString(part.summary) if part and part.summary else None

    def current(self, node: str, attempt_id: str) -> CurrentUse | None:
        """None if the part has ended, or has no reading that is recent enough."""
        part = self._by_node.get(node, {}).get(attempt_id)
        is_fresh = part and self._clock.monotonic() - part.heard_at < self.stale_after
        return part.use if part and is_fresh else None

    def history(self, node: str, attempt_id: str) -> list[Reading]:
        """The oldest first. If a running part's last is stale, one with no figures follows it."""
        part = self._find(node, attempt_id)
        points = list(part.series) if part else []
        if points and (node, attempt_id) not in self._ended and not self.current(node, attempt_id):
            points.append(Point(self._clock.time()))
        return list(map(reading_of, points))

    def remembers(self, node: str, attempt_id: str) -> bool:
        return self._find(node, attempt_id) is not None

    def pop_long_idle(self) -> Iterable[str]:
        """The workloads of which some part has been reported idle for long, since the last call."""
        with self._lock:
            found, self._long_idle = self._long_idle, set()
        return found

    def _find(self, node: str, attempt_id: str) -> _Tracked | None:
        with self._lock:
            ended = self._ended.get((node, attempt_id))
            return ended[1] if ended else self._by_node.get(node, {}).get(attempt_id)

    def _tracked(self, node: str, attempt_id: str, at: float, now: float) -> _Tracked | None:
        part = self._by_node.get(node, {}).get(attempt_id)
        if not part and self._count < MAX_PARTS:
            # A claim can come back, as when its damaged record is repaired.
            self._count += not self._ended.pop((node, attempt_id), None)
            part = _Tracked(CurrentUse(Point(at), 0, 0), now)
            self._by_node.setdefault(node, {})[attempt_id] = part
        return part

    def _update(self, part: _Tracked, said: AttemptReadings, at: float, now: float) -> None:
        said.DiscardUnknownFields()  # No limit covers them.
        part.summary = said.summary.SerializeToString() or part.summary
        # An agent whose sampling has hung repeats its last reading, which then goes stale.
        if not said.HasField("latest") or (latest := said.latest).at == part.sampled_at:
            return
        before, idle = part.use, said.gpu_idle_seconds
        at = max(at, before.latest.at)  # The server's clock may be set back.
        most = min(MAX_POINTS_EACH, MAX_POINTS // self._count)
        if now - part.heard_at >= self.stale_after:
            part.series.add(Point((before.latest.at + at) / 2), most)  # so that plots show the gap
        part.series.add(point := point_of(latest, at), most)
        is_busy = not idle and point.gpu_percent > 0
        busy_readings = 0 if 0 < self._idle_after <= idle else before.busy_readings + is_busy
        part.use = CurrentUse(point, idle, busy_readings)
        part.heard_at, part.sampled_at = now, latest.at
