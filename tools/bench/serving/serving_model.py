"""A model of one service on a fake clock, for comparing rules that set its count of replicas."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# Requests that one replica works on at once, which is Ray Serve's default. The rest wait.
SLOTS = 5

# From the time, the mean load in the last second, the count and the ready replicas: the new count.
Rule = Callable[[float, float, int, int], int]


class Request(NamedTuple):
    at: float
    seconds: float


class Result(NamedTuple):
    gpu_hours: float
    p95_wait: float
    mean_wait: float
    most_replicas: int


@dataclass(eq=False)
class _Replica:
    placed_at: float
    ready_at: float
    in_flight: int = 0
    busy_until: float = 0.0


def replay(requests: Sequence[Request], rule: Rule, start_up: float, first_count: int) -> Result:
    """Serve the requests in order, each on the least loaded replica that has a free slot.

    The first replicas are ready at once. Each replica has one GPU, which counts from its placement
    until it has left and its requests have ended. The rule is asked once a second.
    """
    replicas = [_Replica(0, 0) for _ in range(first_count)]
    coming, queue, waits = deque(requests), deque[Request](), []
    ending: list[tuple[float, int, _Replica]] = []
    now = gpu_seconds = load_seconds = 0.0
    tick, most = 1, first_count
    while coming or queue or ending:
        # Start-ups are whole seconds, so replicas become ready on a tick.
        then = min(tick, coming[0].at if coming else math.inf, ending[0][0] if ending else math.inf)
        load_seconds += (len(queue) + len(ending)) * (then - now)
        now = then
        while coming and coming[0].at <= now:
            queue.append(coming.popleft())
        while ending and ending[0][0] <= now:
            heapq.heappop(ending)[2].in_flight -= 1
        if now == tick:
            count = rule(now, load_seconds, len(replicas), sum(r.ready_at <= now for r in replicas))
            # The newest go first, so those that are still starting go before any that is ready.
            gpu_seconds += sum(max(now, r.busy_until) - r.placed_at for r in replicas[count:])
            del replicas[count:]
            replicas += [_Replica(now, now + start_up) for _ in range(count - len(replicas))]
            tick, load_seconds, most = tick + 1, 0.0, max(most, count)
        while queue and (
            free := [r for r in replicas if r.ready_at <= now and r.in_flight < SLOTS]
        ):
            replica, request = min(free, key=lambda r: r.in_flight), queue.popleft()
            replica.in_flight += 1
            replica.busy_until = max(replica.busy_until, now + request.seconds)
            heapq.heappush(ending, (now + request.seconds, len(waits), replica))
            waits.append(now - request.at)
    gpu_seconds += sum(now - replica.placed_at for replica in replicas)
    p95 = sorted(waits)[math.ceil(0.95 * len(waits)) - 1]
    return Result(gpu_seconds / 3600, p95, sum(waits) / len(waits), most)


class RayServeRule:
    """The default autoscaling policy of Ray Serve 2.61, for a service that never goes to zero.

    It wants the mean load of the last 30 s, divided by the target. The count moves to what it wants
    once that has stayed above the count for 30 s, or below it for 600 s.
    """

    LOOK_BACK, UP_DELAY, DOWN_DELAY = 30, 30, 600

    def __init__(self, least: int, most: int, target: float) -> None:
        self._least, self._most, self._target = least, most, target
        self._loads: deque[float] = deque(maxlen=self.LOOK_BACK)
        self._direction, self._since = 0, 0.0

    def __call__(self, now: float, load: float, count: int, ready: int) -> int:
        self._loads.append(load)
        wanted = math.ceil(sum(self._loads) / len(self._loads) / self._target)
        direction = (wanted > count) - (wanted < count)
        if direction != self._direction:
            self._direction, self._since = direction, now
        if now - self._since < (self.UP_DELAY if direction > 0 else self.DOWN_DELAY):
            return count
        self._direction = 0
        # Ray applies its limits after the delay, so a wish beyond them still resets the timer.
        return min(max(wanted, self._least), self._most)
