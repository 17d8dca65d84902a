"""The gateway's limits, and the count of each caller's share of them."""

from dataclasses import dataclass
from typing import Final

from instance_manager.gateway.refusals import Refusal

MAX_LINE_BYTES: Final = 16 * 1024
MAX_HEAD_BYTES: Final = 64 * 1024
# Longer than the 60 s for which load balancers often keep a connection, so that they close first.
IDLE_SECONDS: Final = 75.0
# Each of these bytes of a body earns its sender one more second.
MIN_BYTES_PER_SECOND: Final = 1024


@dataclass(frozen=True)
class Limits:
    """The limits that an operator may set."""

    body_bytes: int
    # For all the request bodies that are in memory at once.
    buffer_bytes: int
    connections: int
    waiting: int
    wait_seconds: float
    # How long a caller may keep the gateway waiting, as it sends or reads.
    caller_seconds: float
    shutdown_seconds: float


class Shares:
    """Counts something scarce, of which one caller may hold at most half."""

    def __init__(self, what: str, total: int) -> None:
        self._what = what
        self._free = total
        self._each = (total + 1) // 2
        self._held: dict[str, int] = {}

    def take(self, caller: str, amount: int = 1, even_if_full: bool = False) -> None:
        held = self._held.get(caller, 0) + amount
        if held > self._each:
            raise Refusal("caller_limit", f"you have too many {self._what}; try again later")
        if amount > self._free and not even_if_full:
            raise Refusal("overloaded", f"the gateway has too many {self._what}; try again later")
        self._held[caller] = held
        self._free -= amount

    def give_back(self, caller: str, amount: int = 1) -> None:
        self._free += amount
        if left := self._held.pop(caller) - amount:
            self._held[caller] = left
