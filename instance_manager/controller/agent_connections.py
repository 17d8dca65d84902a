"""The agents that are connected. The gRPC server and the simulation both drive this code."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final, Generic, Protocol, TypeVar

from instance_manager.common.capabilities import server_capabilities
from instance_manager.common.errors import GimError, PermissionDenied, WrongState
from instance_manager.controller.agents.delivery import Delivery
from instance_manager.controller.agents.reports import bounded_report
from instance_manager.controller.commands.auth import Caller
from instance_manager.controller.commands.nodes import launched_as
from instance_manager.controller.commands.tokens import digest
from instance_manager.controller.loop import ControlLoop
from instance_manager.state.limits.check import within_limits
from instance_manager.state.snapshot import Snapshot
from instance_manager.v1.agent_pb2 import (
    AgentMessage,
    Assignments,
    Heartbeat,
    Hello,
    Report,
    Welcome,
)
from instance_manager.v1.node_pb2 import GpuUsage

# Only the readings of hundreds of attempts make an honest heartbeat this large.
_HEARTBEAT_BYTES: Final = 32 * 2**10


class DuplicateAgent(GimError):
    """Another run of the same agent is connected. Trying again helps once that one has gone."""


class AgentStream(Protocol):
    """The server's end of one agent's control stream."""

    def send_welcome(self, welcome: Welcome) -> None: ...

    def send_assignments(self, assignments: Assignments) -> None: ...

    def close(self) -> None: ...


S = TypeVar("S", bound=AgentStream)


@dataclass(eq=False)
class AgentConnection(Generic[S]):
    """One connected agent, with the latest that it has said."""

    node: str
    run_id: str
    key_hash: bytes
    stream: S
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    report: Report | None = None
    # The last heartbeat that was read, and the same within its limits.
    _read: tuple[Heartbeat, Heartbeat] | None = None

    @property
    def usage(self) -> Sequence[GpuUsage]:
        """The GPUs' latest readings. Most heartbeats are never read, so one is checked only now."""
        latest, read = self.heartbeat, self._read
        if not read or read[0] is not latest:
            read = self._read = latest, within_limits(latest)
        return read[1].gpus


class AgentConnections(Generic[S]):
    """Tracks which agent speaks for each node, and passes messages between it and the loop.

    For a new stream, call `check_hello`, join the node through the loop, and call `open`. Then
    call `receive` for each message, and `close` at the end. All of that belongs to one thread.
    `next_sets` reads the store and may run in another; hand its result to `send`.
    """

    def __init__(self, loop: ControlLoop, snapshot: Snapshot) -> None:
        self._loop, self._delivery = loop, Delivery(loop.cluster, loop.set_aside)
        self._by_node: dict[str, AgentConnection[S]] = {}
        self.welcome = self._welcome_at(snapshot)
        # No agent can have been given a later set than this, by this server or an earlier one.
        self._newest_version = snapshot.version

    @property
    def has_new_agents(self) -> bool:
        """Whether an agent is waiting for its first set."""
        return self._delivery.has_new_agents

    def get(self, node: str) -> AgentConnection[S] | None:
        return self._by_node.get(node)

    def reports(self) -> dict[str, Report]:
        """Each connected agent's latest report. Safe from any thread."""
        connections = self._by_node.copy().items()
        return {node: within_limits(each.report) for node, each in connections if each.report}

    def needs_fresh_snapshot(self, hello: Hello, caller: Caller, recent: Snapshot) -> bool:
        """Whether `check_hello` could wrongly refuse the agent on a snapshot that trails the
        store. Reading the store for every Hello would be slow when a whole fleet reconnects."""
        return self._seen_version(hello) > recent.version or bool(caller.instance_id)

    def check_hello(self, hello: Hello, caller: Caller, snapshot: Snapshot) -> None:
        """Raises if this agent may not connect. A Hello with no name only tests the connection."""
        within_limits(hello)
        cluster_id, name = self._loop.cluster.id, hello.node_name
        if hello.cluster_id not in ("", cluster_id):
            raise WrongState(
                f"this agent runs work for cluster {hello.cluster_id}, and the server's is "
                f"{cluster_id}; start the server on the right store, or if that is "
                "gone, stop the work: send SIGTERM to each gim-supervisor process"
            )
        if snapshot.version < self._seen_version(hello):
            raise WrongState(
                f"the store is an old copy (version {snapshot.version}; this agent has seen "
                f"{hello.seen_version}); start the server on the current one, or pass this "
                "one through `gim backup` and `gim restore`"
            )
        self._newest_version = max(self._newest_version, snapshot.version)
        if not name:
            return
        if caller.node not in ("", name):
            raise PermissionDenied(f"this token is for the node {caller.node}; give that as --name")
        if caller.instance_id != (name if launched_as(snapshot, name) else ""):
            raise PermissionDenied(
                "a launched machine joins under its instance's id, with the token that it was "
                "launched with; check --name and --credentials"
            )
        self._check_alone(hello)

    def open(self, hello: Hello, stream: S) -> AgentConnection[S]:
        """Takes over from the node's earlier stream, which may have died unnoticed."""
        self._check_alone(hello)  # Another run may have connected while this one was joining.
        name = hello.node_name
        earlier = self.get(name)
        connection = AgentConnection(name, hello.run_id, digest(hello.node_key), stream)
        self._by_node[name] = connection
        if earlier:
            earlier.stream.close()
        stream.send_welcome(self.welcome)
        self._delivery.connect(name)
        return connection

    def receive(self, connection: AgentConnection[S], message: AgentMessage) -> None:
        """Any message counts as a heartbeat. The caller joins the node again for an inventory."""
        self._loop.heard(connection.node)
        match message.WhichOneof("message"):
            case "heartbeat":
                heartbeat = message.heartbeat
                is_huge = heartbeat.ByteSize() > _HEARTBEAT_BYTES
                if heartbeat.attempts:
                    self._loop.readings.take(connection.node, heartbeat.attempts)
                    heartbeat.ClearField("attempts")
                connection.heartbeat = _trimmed(heartbeat) if is_huge else heartbeat
            case "report":
                connection.report = bounded_report(message.report, self._newest_version)
                self._loop.report(connection.node, connection.report)

    def close(self, connection: AgentConnection[S]) -> None:
        connection.stream.close()
        if self.get(node := connection.node) is connection:
            del self._by_node[node]
            self._delivery.disconnect(node)
            self._loop.hung_up(node)

    def next_sets(self) -> tuple[Snapshot, dict[str, Assignments]]:
        return self._delivery.next_sets(self._loop.config)

    def send(self, snapshot: Snapshot, sets: dict[str, Assignments]) -> None:
        """Also tells every agent if the fleet's size has changed the pace of heartbeats."""
        self._newest_version = max(self._newest_version, snapshot.version)
        for node, assignments in sets.items():
            if connection := self.get(node):
                connection.stream.send_assignments(assignments)
        if (welcome := self._welcome_at(snapshot)) != self.welcome:
            self.welcome = welcome
            for connection in self._by_node.values():
                connection.stream.send_welcome(welcome)

    def _seen_version(self, hello: Hello) -> int:
        return hello.seen_version if hello.seen_cluster_id == self._loop.cluster.id else 0

    def _check_alone(self, hello: Hello) -> None:
        """An agent with another key is left for the join to refuse."""
        other = self.get(hello.node_name)
        if other and other.key_hash == digest(hello.node_key) and other.run_id != hello.run_id:
            raise DuplicateAgent(
                f"another agent with this one's key is connected as {hello.node_name}; if its "
                "data folder was copied from there, start it on an empty one with a new --name"
            )

    def _welcome_at(self, snapshot: Snapshot) -> Welcome:
        seconds = self._loop.heartbeat_seconds(snapshot)
        return Welcome(
            cluster_id=self._loop.cluster.id,
            heartbeat_seconds=seconds,
            capabilities=server_capabilities(),
        )


def _trimmed(heartbeat: Heartbeat) -> Heartbeat:
    """A small copy, without the unknown fields that would otherwise reach the nodes' listing."""
    trimmed = within_limits(heartbeat)
    trimmed.DiscardUnknownFields()
    return Heartbeat.FromString(trimmed.SerializeToString())
