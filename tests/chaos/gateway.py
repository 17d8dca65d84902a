"""Gateways that come and go, with the leader's real table and its real handling of reports."""

import itertools

from instance_manager.common.errors import Unavailable
from instance_manager.state.tables import GATEWAYS
from instance_manager.v1.gateway_service_pb2 import Gateway, GatewayReport, ServiceLoad

AUTOSCALED = "chat"


class FakeGateways:
    """The gateways that are running, and the callers of the autoscaled service."""

    def __init__(self, world):
        self._world, self._timeline = world, world.timeline
        self._names = (f"gateway{n}" for n in itertools.count())
        self.running = []
        self.requests = 0  # that callers keep open at each gateway

    def has_request_on(self, attempt_id):
        return any(gateway.has_request_on(attempt_id) for gateway in self.running)

    def start_one(self):
        # Two loops with no election would each drop the other's gateways.
        if self._world.has_election:
            self.running.append(gateway := FakeGateway(self._world, next(self._names)))
            gateway.tick()

    def keep_one(self):
        if all(gateway.is_leaving for gateway in self.running):
            self.start_one()

    def set_requests(self, count):
        self.requests = count

    def disturb(self):
        """One joins, leaves, dies or is cut off, the last for less than the leader waits for it."""
        dice, now = self._world.dice, self._timeline.now
        gateway = dice.choice(self.running) if self.running else None
        fate = dice.choice(["joined", "left", "died", "cut off"]) if gateway else "joined"
        self._timeline.note(f"gateway {fate}")
        if fate == "joined":
            self.start_one()
        elif fate == "left":
            gateway.is_leaving = True
        elif fate == "died":
            self.running.remove(gateway)
        elif not gateway.cut_off_until:
            gateway.cut_off_until = now + dice.uniform(8, 20)


class FakeGateway:
    """It carries on with the routes that it last knew while no leader answers."""

    def __init__(self, world, name):
        self._world, self._timeline, self._name = world, world.timeline, name
        self.is_leaving, self.cut_off_until = False, 0
        self._leader = self._call = None
        self._routes, self._version = [], 0
        self._busy_until = {}  # by attempt
        self._unreported = {}  # by service: the most requests since the last report

    def has_request_on(self, attempt_id):
        return self._busy_until.get(attempt_id, 0) > self._timeline.now

    def tick(self):
        world = self._world
        if self not in world.gateways.running:
            return
        self._timeline.within(*((2, 3) if world.is_calm else (0.3, 1)), self.tick)
        for route in [] if self.is_leaving else self._routes:
            self._take_requests(route)
        for server in filter(None, world.servers.values()):
            if (leader := server.acting_leader()) and self._timeline.now > self.cut_off_until:
                server.soon(server.calls, self._talk, server, leader)

    def _take_requests(self, route):
        world = self._world
        if route.scales_from_zero:
            if not (requests := world.gateways.requests):
                return
            self._unreported[route.id] = max(requests, self._unreported.get(route.id, 0))
            world.autoscaling.requested(route.id)
        for endpoint in route.endpoints:
            until = self._timeline.now + world.dice.choice([0.1, 2.5, 6])
            self._busy_until[endpoint.attempt_id] = until

    def _talk(self, server, leader):
        gateways, table, running = leader.loop.gateways, leader.routes, self._world.gateways.running
        if self in running and leader is not self._leader:
            call = gateways.join(self._name)
            leader.loop.cluster.storage.commit([GATEWAYS.put(self._name, Gateway(id=self._name))])
            self._leader, self._call, self._version = leader, call, 0
        snapshot = leader.loop.cluster.snapshots.get()
        if leader is not self._leader or self not in running:  # That has changed meanwhile.
            return
        # The counts are taken before the update arrives, so they answer the one before.
        report = self._report()
        for key in sorted(table.advance(snapshot, server.clock.monotonic()).routes):
            route = table.routes.get(key)
            attempts = route and [endpoint.attempt_id for endpoint in route.endpoints]
            gateways.note_route(key, attempts, table.version)
        gateways.note_table(snapshot.version)
        try:
            gateways.report(self._call, report)
        except Unavailable:
            self._leader = None
            return
        self._world.autoscaling.reported(self._name, self._unreported)
        self._routes = [table.routes[key] for key in sorted(table.routes)]
        self._version, self._unreported = table.version, {}
        if report.leaving:
            running.remove(self)

    def _report(self):
        busy = {key: 1 for key in self._busy_until if self.has_request_on(key)}
        served = {route.id for route in self._routes if route.endpoints}
        loads = {
            key: ServiceLoad(in_flight=count, mean_in_flight=count)
            if key in served
            else ServiceLoad(waiting=count, mean_waiting=count)
            for key, count in self._unreported.items()
        }
        is_done = self.is_leaving and not busy
        return GatewayReport(version=self._version, attempts=busy, services=loads, leaving=is_done)
