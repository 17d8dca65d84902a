"""How many replicas a service should have, given its recent load. Everything here is pure."""

import math
from collections.abc import Iterable
from statistics import fmean
from typing import Final, NamedTuple

from instance_manager.common.units import format_duration
from instance_manager.state.specs import bounded_replicas
from instance_manager.v1.workload_pb2 import WorkloadSpec

# The count covers every burst of the last minute, and every minute of the last five.
_BURST_SECONDS: Final = 10.0
_MINUTE: Final = 60.0
MEMORY_SECONDS: Final = 300.0
# Load asks for at most this many replicas for each one that is ready. A backlog grows for as long
# as replicas take to start, so its size says little about how many are needed.
_GROWTH: Final = 4


class Sample(NamedTuple):
    """The load at one time, and the replicas that were needed then."""

    at: float
    # Requests that were in flight or waiting.
    load: float
    # The replicas that this load asks for, and the means of that over a burst and over a minute.
    asked: float
    for_burst: float
    for_minute: float


class History(NamedTuple):
    """What is remembered of one service's load. Times are on a monotonic clock."""

    # Nothing is known of the load before this, or only part of it.
    known_since: float
    last_request_at: float = -math.inf
    samples: tuple[Sample, ...] = ()


class NewCount(NamedTuple):
    """A new count of replicas, and the reason to show for it."""

    replicas: int
    reason: str


def growth_limit(ready: int, count: int) -> int:
    """It stops a rise, but takes away no replica that is slow to start."""
    return max(_GROWTH * max(1, ready), count)


def observe(history: History, now: float, load: float, target: float, limit: int) -> History:
    """The history with one more sample, in which the load asks for at most `limit` replicas."""
    asked, kept = min(load / target, limit), _within(history.samples, now, MEMORY_SECONDS)
    for_burst, for_minute = (
        fmean([asked, *(sample.asked for sample in _within(kept, now, seconds))])
        for seconds in (_BURST_SECONDS, _MINUTE)
    )
    samples = (*kept, Sample(now, load, asked, for_burst, for_minute))
    return History(history.known_since, now if load else history.last_request_at, samples)


def decide(spec: WorkloadSpec, history: History, now: float) -> NewCount | None:
    """The change to make to `spec.replicas`, if any. The history ends with a sample at `now`."""
    count, policy, samples = spec.replicas, spec.autoscale, history.samples
    latest = samples[-1]
    if not count:
        return NewCount(bounded_replicas(spec, 1), "a request is waiting") if latest.load else None
    quiet = now - max(history.last_request_at, history.known_since)
    if not latest.load and quiet >= policy.idle_after_seconds:
        idle = bounded_replicas(spec, 0)
        reason = f"no request for {format_duration(policy.idle_after_seconds)}"
        return NewCount(idle, reason) if idle < count else None
    if (needed := _count_for(spec, latest.for_burst)) > count:
        load = fmean(sample.load for sample in _within(samples, now, _BURST_SECONDS))
        return NewCount(needed, f"the load rose to {load:.1f}, with a target of {policy.target:g}")
    if needed == count or now - history.known_since < MEMORY_SECONDS:
        return None
    bursts = (sample.for_burst for sample in _within(samples, now, _MINUTE))
    if (needed := _count_for(spec, max(*bursts, *(s.for_minute for s in samples)))) < count:
        load = fmean(sample.load for sample in _within(samples, now, _MINUTE))
        return NewCount(needed, f"the load fell to {load:.1f}, with a target of {policy.target:g}")
    return None


def _within(samples: Iterable[Sample], now: float, seconds: float) -> list[Sample]:
    return [sample for sample in samples if now - sample.at < seconds]


def _count_for(spec: WorkloadSpec, asked: float) -> int:
    """Only a quiet time takes the last replica away, and rounding error adds none."""
    return bounded_replicas(spec, max(1, math.ceil(round(asked, 6))))
