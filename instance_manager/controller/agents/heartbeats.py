"""Which agents are answering. This stays in memory; only changes of a node's state are stored."""

from typing import Final

from instance_manager.state.follower import Follower
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.tables import copy_of
from instance_manager.v1.node_pb2 import Node

_HEARTBEATS_BEFORE_NOT_READY: Final = 4
# Each heartbeat costs about half a millisecond, so a larger fleet sends them less often.
_HEARTBEATS_PER_SECOND: Final = 200
_STRETCH_SECONDS: Final = 5


class HeartbeatMonitor:
    """Decides from agents' heartbeats whether each node is ready, not ready or lost.

    All times are readings of a monotonic clock.
    """

    def __init__(self, now: float, not_ready_after: float, lost_after: float) -> None:
        self._least_timeout = self._not_ready_after = not_ready_after
        self._then_lost_after = lost_after - not_ready_after
        self._began = self._watching_since = self._last_look = now
        self._heard: dict[str, float] = {}
        self._hung_up: set[str] = set()
        self._follower = Follower()
        # The nodes that are not known to be both ready and heard from. Others need no look.
        self._doubtful: set[str] = set()

    def heartbeat_seconds(self, nodes: int) -> float:
        """How often agents should send a heartbeat in a fleet of this size.

        It grows in large steps, because every change has to be sent to every agent.
        """
        steps = (nodes - 1) // (_HEARTBEATS_PER_SECOND * _STRETCH_SECONDS)
        stretched = (steps + 1) * _STRETCH_SECONDS if steps > 0 else 0
        return max(self._least_timeout / _HEARTBEATS_BEFORE_NOT_READY, stretched)

    def heard(self, name: str, now: float) -> None:
        self._heard[name] = now
        self._hung_up.discard(name)

    def hung_up(self, name: str) -> None:
        self._hung_up.add(name)

    def state_changes(self, snapshot: Snapshot, now: float) -> list[Node]:
        """The records of the nodes whose state should change, as they should be."""
        timeout = _HEARTBEATS_BEFORE_NOT_READY * self.heartbeat_seconds(len(snapshot.nodes))
        # If we were frozen ourselves, or had asked for fewer heartbeats, the silence is no fault.
        if now - self._last_look > self._not_ready_after or timeout < self._not_ready_after:
            self._watching_since = now
        self._last_look, self._not_ready_after = now, timeout
        with self._follower.advance(snapshot) as changes:
            return self._compare(snapshot, changes.nodes, now)

    def _compare(self, snapshot: Snapshot, edited: set[str], now: float) -> list[Node]:
        stale = now - self._not_ready_after
        due = self._doubtful.union(edited, self._hung_up.copy())
        due.update(name for name, heard in self._heard.copy().items() if heard <= stale)
        changed, self._doubtful = [], set()
        for name in sorted(due):
            if not (record := snapshot.nodes.get(name)):
                self._heard.pop(name, None)
                self._hung_up.discard(name)
                continue
            state = self.state_of(record.value, now)
            if not state == record.value.state == Node.READY or name not in self._heard:
                self._doubtful.add(name)
            if state != record.value.state:
                changed.append(copy_of(record.value))
                changed[-1].state = state
        return changed

    def note_silence(self, node: Node, epoch_offset: float) -> None:
        """Put in a changed record when its agent was last heard, as far as this leader knows.

        `epoch_offset` turns a monotonic time into seconds since the Unix epoch.
        """
        if node.state == Node.READY:
            node.ClearField("silence")
        elif (heard := self._heard.get(node.name)) is not None:
            node.last_heard_at = heard + epoch_offset
        elif not node.HasField("silence"):
            node.last_heard_before = self._began + epoch_offset

    def state_of(self, node: Node, now: float) -> Node.State.ValueType:
        """The state that the node should have.

        A new leader counts silence only from its own start, and calls no node ready until it has
        heard from it.
        """
        heard = self._heard.get(node.name)
        silence = now - max(self._watching_since, heard or self._watching_since)
        if silence >= self._not_ready_after + self._then_lost_after:
            return Node.LOST
        if silence < self._not_ready_after and node.name not in self._hung_up:
            is_fresh = heard is not None and now - heard < self._not_ready_after
            return Node.READY if is_fresh else node.state
        return Node.LOST if node.state == Node.LOST else Node.NOT_READY
