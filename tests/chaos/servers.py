"""One run of a server: the real Leadership, ControlLoop and Provisioner, without gRPC."""

import contextlib
import functools
from pathlib import Path

from gim_storage import LimitExceeded, StorageError
from instance_manager.common.clock import SteadyClock
from instance_manager.common.credentials import Credentials
from instance_manager.common.errors import GimError
from instance_manager.controller.agent_connections import AgentConnections
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.commands.auth import Caller, caller_of
from instance_manager.controller.commands.feasibility import SubmitFeasibility
from instance_manager.controller.commands.tokens import find_token, instance_token
from instance_manager.controller.election import LeaderElection, NotLeader
from instance_manager.controller.loop import ControlLoop
from instance_manager.controller.provisioner import Provisioner
from instance_manager.server.gateways.table import RoutingTable
from instance_manager.state.tables import copy_of
from tests.chaos.network import LATENCY, End, connect
from tests.chaos.store import PLANTED, Link
from tests.chaos.timeline import MOST_SKEW, Clock, Thread
from tests.support.world import KEY

_NOT_READY_AFTER, _LOST_AFTER = 10, 18
_WHEREABOUTS = Credentials(("server:1",), "")


class Crash(BaseException):
    """Unwinds a call of a server that has been killed."""


class Server:
    def __init__(self, world, name):
        self._world, self._timeline, self.name = world, world.timeline, name
        self.link = Link(world, self)
        self.system_clock = Clock(world.timeline, world.dice.uniform(-MOST_SKEW, MOST_SKEW))
        self.clock = SteadyClock(self.system_clock, self.system_clock.monotonic)
        self.threads = [Thread() for _ in range(6)]
        self.ticks, self.passes, self.calls, self.streams = self.threads[:4]
        self.renewals, self.provider_calls = self.threads[4:]
        self.leader, self.ends = None, []
        self._election = None
        self.soon(self.ticks, self._tick)

    @property
    def is_gone(self):
        return self.ticks.is_gone

    def soon(self, thread, call, *arguments, delay=LATENCY):
        self._timeline.within(*delay, self._run, call, arguments, on=thread)

    def reach(self, point):
        self._world.faults.spring(point, self)
        if self.is_gone:
            raise Crash

    def crash(self):
        for thread in self.threads:
            thread.is_gone = True
        self._step_down()

    def stop(self):
        """As on SIGTERM."""
        if self._election:
            with contextlib.suppress(StorageError):
                self._election.resign()
        self.crash()

    def accept(self, machine, agents_end, hello):
        end = End(self._world, self.streams, lambda message: None)
        connect(end, agents_end)
        self.ends = [*(each for each in self.ends if each.is_open), end]
        self.soon(self.calls, self._greet, machine, end, hello)

    def acting_leader(self):
        leader = self.leader
        return leader if leader and not (leader.term and leader.term.is_over) else None

    def _greet(self, machine, end, hello):
        try:
            if not (leader := self.acting_leader()):
                raise NotLeader
            leader.greet(machine, end, hello)
        except (StorageError, GimError):
            end.hang_up()

    def _run(self, call, arguments):
        try:
            call(*arguments)
        except NotLeader:
            self._timeline.note("old leader refused", self.name)
        except (Crash, StorageError):
            pass  # As in the server, the next tick tries again.

    def _tick(self):
        self.soon(self.ticks, self._tick, delay=(2, 3.5) if self._world.is_calm else (1, 2.5))
        term = None
        if self._world.has_election:
            self._election = self._election or LeaderElection(
                Cluster(self.link, self.clock), self.name
            )
            self._election.tick()
            term = self._election.term
            if self.leader and self.leader.term is not term:
                self._timeline.note("term ended", self.name)
                self._step_down()
        elif self.leader and self.leader.failovers != self._world.store.failovers:
            self._step_down()  # As a term would end, so that agents join again.
        if not self.leader and (term or not self._world.has_election):
            self.leader = Leader(self._world, self, term)
            self._timeline.note("term began" if term else "loop with no election", self.name)
        if self.leader:
            self.leader.wake()

    def _step_down(self):
        self.leader = None
        for end in self.ends:
            end.hang_up()


class Leader:
    """What a server runs during one term. With no term, nothing fences it."""

    def __init__(self, world, server, term):
        self._world, self._server, self.term = world, server, term
        self.failovers, world.autoscaling.term_began_at = world.store.failovers, world.timeline.now
        self.loop = loop = ControlLoop(
            term or server.link,
            clock=server.clock,
            not_ready_after=_NOT_READY_AFTER,
            lost_after=_LOST_AFTER,
        )
        loop.workloads.check_files = lambda specs, caller: None
        loop.gateways._wake, self.routes = self.wake, RoutingTable()
        loop.configure(world.config)
        loop.workloads.feasibility = SubmitFeasibility(loop.cluster, lambda: loop.config)
        spawn = functools.partial(server.soon, server.provider_calls)
        make = functools.partial(world.cloud.provider_for, server)
        loop.provisioner = Provisioner(
            loop.cluster, Path(), lambda: _WHEREABOUTS, self.wake, spawn, make
        )
        self.connections = AgentConnections(loop, loop.cluster.snapshots.get())
        self._is_woken = False

    def wake(self):
        if not self._is_woken:
            self._is_woken = True
            self._server.soon(self._server.passes, self._pass, delay=(0, self._world.pass_delay))

    def hearers(self):
        """Loops with no election all hear every agent and every renewal. Otherwise each would call
        the other's nodes lost, and its leases expired."""
        return [self] if self.term else self._world.leaders()

    def greet(self, machine, end, hello):
        cluster = self.loop.cluster
        snapshot, caller = cluster.snapshots.get(), Caller("agent", is_admin=False)
        if machine.is_launched:
            if not (token := find_token(cluster, snapshot, instance_token(cluster, machine.name))):
                raise GimError("its token is unknown")
            caller = caller_of(token)
        self.connections.check_hello(hello, caller, snapshot)
        self.loop.join(hello.node_name, hello.node_key, hello.inventory)
        connection = self.connections.open(hello, Stream(end))
        end.receive = functools.partial(self._receive, connection)
        self.wake()
        if not end.is_open:
            end.receive(None)

    def _receive(self, connection, message):
        if message is None:
            self.connections.close(connection)
            self.wake()
            return
        if message.HasField("inventory"):
            server = self._server
            server.soon(server.calls, self._join_again, connection, message.inventory, delay=(0, 0))
        for leader in self.hearers():
            # Receiving takes the readings out of a message.
            leader.connections.receive(connection, message if self.term else copy_of(message))
            if message.HasField("report"):
                leader.wake()

    def _join_again(self, connection, inventory):
        try:
            if self.connections.get(connection.node) is connection:
                self.loop.join(connection.node, KEY, inventory)
        except (StorageError, GimError):
            connection.stream.close()

    def _pass(self):
        self._is_woken, timeline = False, self._world.timeline
        if self._server.leader is not self:
            return
        try:
            if self.loop.run_once():
                self.wake()
        except LimitExceeded:
            timeline.fail("one refused record ended a whole pass")
        snapshot, sets = self.connections.next_sets()
        self.connections.send(snapshot, sets)
        self._world.parts.sent(snapshot, self.connections)
        for item, reason in self.loop.set_aside.reasons().items():
            timeline.note("item set aside", *item)
            if PLANTED not in reason:
                timeline.fail(f"{item.kind} {item.name} was {reason}")


class Stream:
    """The server's end of an agent's stream, as AgentConnections uses it."""

    def __init__(self, end):
        self.send_welcome = functools.partial(end.send, in_order=True)
        self._send, self.close = end.send, end.hang_up
        self.version = 0  # of the last set

    def send_assignments(self, assignments):
        self.version = assignments.version
        self._send(assignments)
