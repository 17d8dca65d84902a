"""Which agents are answering. This stays in memory; only changes of a node's state are stored."""

from instance_manager.v1.node_pb2 import Node


class Liveness:
    """Times are readings of a monotonic clock."""

    def __init__(self, now: float, not_ready_after: float, lost_after: float) -> None:
        self._not_ready_after, self._lost_after = not_ready_after, lost_after
        self._watching_since = self._last_look = now
        self._heard: dict[str, float] = {}
        self._hung_up: set[str] = set()

    def heard(self, name: str, now: float) -> None:
        self._heard[name] = now
        self._hung_up.discard(name)

    def hung_up(self, name: str) -> None:
        self._hung_up.add(name)

    def look(self, now: float) -> None:
        """Call before judging. If we were frozen ourselves, the silence was not the agents'."""
        if now - self._last_look > self._not_ready_after:
            self._watching_since = now
        self._last_look = now

    def state_of(self, node: Node, now: float) -> Node.State.ValueType:
        """A new server gives every node its full time, and promotes none that it has not heard."""
        heard = self._heard.get(node.name)
        silence = now - max(self._watching_since, heard or self._watching_since)
        if silence >= self._lost_after:
            return Node.LOST
        if silence < self._not_ready_after and node.name not in self._hung_up:
            is_fresh = heard is not None and now - heard < self._not_ready_after
            return Node.READY if is_fresh else node.state
        return Node.LOST if node.state == Node.LOST else Node.NOT_READY
