"""A gateway that keeps requests on replicas, with the leader's real table and its real reports."""

from instance_manager.common.errors import Unavailable
from instance_manager.server.gateways.table import RoutingTable
from instance_manager.state.tables import GATEWAYS
from instance_manager.v1.gateway_service_pb2 import Gateway, GatewayReport

NAME = "gateway"


class FakeGateway:
    """It carries on with the endpoints that it last knew while no leader answers."""

    def __init__(self, world):
        self._world, self._timeline = world, world.timeline
        self._leader = self._call = self._table = None
        self._endpoints, self._version = [], 0
        self._busy_until = {}  # by attempt

    def has_request_on(self, attempt_id):
        return self._busy_until.get(attempt_id, 0) > self._timeline.now

    def tick(self):
        world, now = self._world, self._timeline.now
        self._timeline.within(*((2, 3) if world.is_calm else (0.3, 1)), self.tick)
        for attempt_id in self._endpoints:
            self._busy_until[attempt_id] = now + world.dice.choice([0.1, 2.5, 6])
        for server in filter(None, world.servers.values()):
            if leader := server.acting_leader():
                server.soon(server.calls, self._talk, server, leader)

    def _talk(self, server, leader):
        gateways = leader.loop.gateways
        if leader is not self._leader:
            call = gateways.join(NAME)
            leader.loop.cluster.storage.commit([GATEWAYS.put(NAME, Gateway(id=NAME))])
            self._leader, self._call, self._table, self._version = leader, call, RoutingTable(), 0
        call, table, snapshot = self._call, self._table, leader.loop.cluster.snapshots.get()
        if table is not self._table:  # It has called another leader meanwhile.
            return
        # The counts are taken before the update arrives, so they answer the one before.
        busy = {key: 1 for key in self._busy_until if self.has_request_on(key)}
        report = GatewayReport(version=self._version, attempts=busy)
        for key in sorted(table.advance(snapshot, server.clock.monotonic()).routes):
            route = table.routes.get(key)
            gateways.note_route(key, route and _attempts([route]), table.version)
        gateways.note_table(snapshot.version)
        try:
            gateways.report(call, report)
        except Unavailable:
            self._leader = None
            return
        self._endpoints, self._version = _attempts(table.routes.values()), table.version
        if table.routes or busy:
            leader.wake()


def _attempts(routes):
    return sorted(endpoint.attempt_id for route in routes for endpoint in route.endpoints)
