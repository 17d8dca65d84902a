"""A service's replicas, the requests on them and waiting for them, and the choice among them."""

import asyncio
import itertools
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Final

from instance_manager.gateway.metrics import Counts
from instance_manager.gateway.upstream import Upstream
from instance_manager.v1.gateway_service_pb2 import Route

# Common servers close an idle connection after 2 s or more. A request that crosses with the close
# can end in a reset, which does not say whether it was read, so reuse stops well before that.
_REUSE_SECONDS: Final = 1.0
_AVOID_SECONDS: Final = 5.0
# While every replica refuses connections, each is tried this often.
_RETRY_SECONDS: Final = 0.1

_turns: Final = itertools.count(1)


class Level:
    """A count that also knows its mean over time."""

    def __init__(self) -> None:
        self.value = 0
        self._area = 0.0
        self._changed_at = time.monotonic()

    def add(self, amount: int) -> None:
        now = time.monotonic()
        self._area += self.value * (now - self._changed_at)
        self._changed_at = now
        self.value += amount

    def take_mean(self, seconds: float) -> float:
        """The mean since the last call, which was this many seconds ago."""
        self.add(0)
        area, self._area = self._area, 0.0
        return area / seconds


class Replica:
    """One endpoint, with its requests in flight and its idle connections."""

    def __init__(self, attempt_id: str, address: str) -> None:
        self.attempt_id = attempt_id
        self.address = address
        self.in_flight = 0
        self.turn = 0
        self.refused_at = -math.inf
        self.is_leaving = False
        self._idle: deque[Upstream] = deque()
        # None is reused until the replica has left one open for the whole time of reuse.
        self._keeps_connections = False

    def idle_connection(self) -> Upstream | None:
        self.close_idle(time.monotonic())
        if self._keeps_connections and self._idle:
            upstream = self._idle.pop()
            if upstream.is_reusable:
                return upstream
            upstream.drop()
            self._keeps_connections = False
        return None

    def keep(self, upstream: Upstream) -> None:
        is_wanted = self._keeps_connections or not self._idle
        if is_wanted and upstream.is_reusable and not self.is_leaving:
            upstream.idle_since = time.monotonic()
            self._idle.append(upstream)
        else:
            upstream.drop()

    def close_idle(self, now: float) -> None:
        """Close the connections that are too old to use at this time."""
        while self._idle and now - self._idle[0].idle_since >= _REUSE_SECONDS:
            upstream = self._idle.popleft()
            self._keeps_connections = upstream.is_reusable
            upstream.drop()


class Service:
    """What the gateway knows of one service. It outlives its route while requests are open."""

    def __init__(self, route: Route, report_now: Callable[[], None]) -> None:
        self.route = route
        self.has_ended = False
        self.replicas: list[Replica] = []
        # Those that have left the table and still have requests.
        self.leaving: list[Replica] = []
        self.in_flight = Level()
        self.waiting = Level()
        self.counts = Counts()
        self._report_now = report_now
        self._changed = asyncio.Event()
        self.update(route)

    def update(self, route: Route) -> None:
        known = {(each.attempt_id, each.address): each for each in self.replicas + self.leaving}
        listed = [(endpoint.attempt_id, endpoint.address) for endpoint in route.endpoints]
        self.route = route
        self.replicas = [known.pop(key) if key in known else Replica(*key) for key in listed]
        self.leaving = [replica for replica in known.values() if replica.in_flight]
        for replica in self.replicas:
            replica.is_leaving = False
        for replica in known.values():
            replica.is_leaving = True
            replica.close_idle(math.inf)
        self._changed.set()
        self._changed.clear()

    def end(self) -> None:
        self.has_ended = True
        del self.route.endpoints[:]
        self.update(self.route)

    def acquire(self) -> Replica | None:
        """Count a request on the replica that has the fewest. Equals take turns."""
        now = time.monotonic()
        usable = [each for each in self.replicas if now - each.refused_at >= _AVOID_SECONDS] or [
            each for each in self.replicas if now - each.refused_at >= _RETRY_SECONDS
        ]
        if not usable:
            return None
        replica = min(usable, key=lambda each: (each.in_flight, each.turn))
        replica.in_flight += 1
        replica.turn = next(_turns)
        self.in_flight.add(1)
        return replica

    def release(self, replica: Replica) -> None:
        replica.in_flight -= 1
        self.in_flight.add(-1)
        if replica.is_leaving and not replica.in_flight:
            self.leaving.remove(replica)
            self._report_now()

    async def wait(self, seconds: float) -> None:
        """Wait until `acquire` is worth another try, or for at most this long."""
        self.waiting.add(1)
        if self.waiting.value == 1 and not self.replicas:
            self._report_now()
        if self.replicas:
            # They all refuse connections. The more requests wait, the less often each one looks.
            seconds = min(seconds, _RETRY_SECONDS * (1 + self.waiting.value / 100))
        try:
            async with asyncio.timeout(seconds):
                await self._changed.wait()
        except TimeoutError:
            pass
        finally:
            self.waiting.add(-1)
