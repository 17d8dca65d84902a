"""The routing table that gateways get, kept in step with snapshots."""

from collections.abc import Collection, Mapping
from typing import Final, NamedTuple

from instance_manager.common.nodes import joined
from instance_manager.state.snapshot import Snapshot, changes_between, service_names_of, tokens_of
from instance_manager.state.specs import spec_at
from instance_manager.state.tables import Record
from instance_manager.v1.cluster_pb2 import Token
from instance_manager.v1.gateway_service_pb2 import Caller, Endpoint, Route, RoutesUpdate
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.workload_pb2 import Part, Workload

# Replicas outlive their agent, so they stay in the table while it restarts or finds a new leader.
SILENT_SECONDS: Final = 10.0
_CALLING_ROLES: Final = frozenset({Token.ADMIN, Token.USER, Token.API_KEY})
_REASONS: Final = {
    Workload.IDLE: "it is scaled to zero",
    Workload.QUEUED: "its replicas are waiting to be placed",
}


class Changed(NamedTuple):
    """The keys of the routes and callers that were added, changed or removed."""

    routes: set[str]
    callers: set[str]


class RoutingTable:
    """The routes and callers. It reads only the services whose record or nodes have changed.

    It finds services by their names and never reads a job, so it does not use a `Follower`.
    """

    def __init__(self) -> None:
        self.routes: dict[str, Route] = {}
        self.version = 1
        self._callers: dict[str, Caller] = {}
        self._snapshot: Snapshot | None = None
        self._tokens: Mapping[str, Record[Token]] = {}
        self._services: dict[str, Record[Workload]] = {}
        # By service: the nodes of its ready replicas.
        self._nodes: dict[str, set[str]] = {}
        self._silent_since: dict[str, float] = {}
        self._given_up: set[str] = set()
        # By service: why it has no replica, and the version of the record that this is about.
        self._explained: dict[str, Record[str]] = {}
        self._due: set[str] = set()

    def advance(self, snapshot: Snapshot, now: float) -> Changed:
        """Catch up, and raise the version if anything changed. `now` is monotonic."""
        before, self._snapshot = self._snapshot, snapshot
        due, self._due, names = self._due, set(), service_names_of(snapshot)
        if changes := changes_between(before, snapshot):
            due |= self._services.keys() & changes.workloads
            edited = changes.nodes
        else:
            due |= self._services.keys()
            edited = {*snapshot.nodes, *self._silent_since}
        if not changes or not before or names is not service_names_of(before):
            due |= {name.value for name in names.values()} - self._services.keys()
        if nodes := edited | self._follow_silence(snapshot, edited, now):
            due.update(key for key, used in self._nodes.items() if not used.isdisjoint(nodes))
        routes = {key for key in due if self._refresh(snapshot, key)}
        changed = Changed(routes, self._follow_tokens(tokens_of(snapshot)))
        self.version += any(changed)
        return changed

    def pause(self) -> None:
        """Let go of the snapshot. The next `advance` reads every service again."""
        self._snapshot = None

    def update_for(self, changed: Changed | None) -> RoutesUpdate:
        """What brings a gateway up to date with these keys, or with the whole table."""
        routes, callers = changed or (self.routes.keys(), self._callers.keys())
        return RoutesUpdate(
            version=self.version,
            whole=changed is None,
            routes=[self.routes[key] for key in routes if key in self.routes],
            removed_routes=[key for key in routes if key not in self.routes],
            callers=[self._callers[key] for key in callers if key in self._callers],
            removed_callers=[key for key in callers if key not in self._callers],
        )

    def unexplained(self, again: Collection[str]) -> list[Record[Workload]]:
        """The services that lack a replica for a reason which only the scheduler knows, and that
        have changed since they were explained or are among `again`."""
        return [
            record
            for key, route in self.routes.items()
            if not route.endpoints and (record := self._services[key]).value.spec.replicas
            if key in again or self._explained.get(key, Record("", 0)).version != record.version
        ]

    def explain(self, service_id: str, reason: Record[str]) -> None:
        """It takes effect at the next `advance`."""
        self._explained[service_id] = reason
        self._due.add(service_id)

    def _follow_silence(self, snapshot: Snapshot, edited: set[str], now: float) -> set[str]:
        """Returns the nodes that have just been silent for too long."""
        for name in edited:
            if (record := snapshot.nodes.get(name)) and record.value.state == Node.NOT_READY:
                self._silent_since.setdefault(name, now)
            else:
                self._silent_since.pop(name, None)
        before = self._given_up
        self._given_up = {n for n, at in self._silent_since.items() if now - at >= SILENT_SECONDS}
        return self._given_up - before

    def _follow_tokens(self, tokens: Mapping[str, Record[Token]]) -> set[str]:
        if tokens is self._tokens:
            return set()
        calling = {k: r.value for k, r in tokens.items() if r.value.role in _CALLING_ROLES}
        # A token is never edited, so only its key needs comparing.
        changed = calling.keys() ^ self._callers.keys()
        for key in changed:
            if token := calling.get(key):
                self._callers[key] = Caller(
                    token_hash=key,
                    name=token.name,
                    admin=token.role == Token.ADMIN,
                    of_admin=token.of_admin,
                )
            else:
                del self._callers[key]
        self._tokens = tokens
        return changed

    def _refresh(self, snapshot: Snapshot, key: str) -> bool:
        """Returns whether the route changed."""
        before, record = self.routes.pop(key, None), snapshot.workloads.get(key)
        if record and not (service := record.value).HasField("outcome"):
            self._services[key] = record
            self._nodes[key] = {lead.node for _, lead in _ready_leads(service)}
            route = _route_of(service, self._endpoints(snapshot, service))
            if service.spec.port:
                self.routes[key] = route
            if not route.endpoints:
                reason, version = self._explained.get(key, Record("", 0))
                fallback = _REASONS.get(service.state, "no replica is ready yet")
                route.reason = (version == record.version and reason) or fallback
        else:
            for by_service in (self._services, self._nodes, self._explained):
                by_service.pop(key, None)
        return before != self.routes.get(key)

    def _endpoints(self, snapshot: Snapshot, service: Workload) -> list[Endpoint]:
        answering, silent = list[Endpoint](), list[Endpoint]()
        for attempt_id, lead in _ready_leads(service):
            if (node := snapshot.nodes.get(lead.node)) and node.value.state != Node.LOST:
                address = joined(node.value.inventory.address or lead.node, lead.ports[0])
                listed = silent if lead.node in self._given_up else answering
                listed.append(Endpoint(attempt_id=attempt_id, address=address))
        # A replica that may answer is better than none.
        return answering or silent


def _ready_leads(service: Workload) -> list[tuple[str, Part]]:
    """The id and the lead part of each attempt that can take requests."""
    return [
        (replica.attempt_id, lead)
        for replica in sorted(service.replicas, key=lambda replica: replica.index)
        if replica.ready_at and spec_at(service, replica.revision).port
        for lead in replica.parts[:1]
        if lead.ports
    ]


def _route_of(service: Workload, endpoints: list[Endpoint]) -> Route:
    spec = service.spec
    return Route(
        id=service.id,
        name=spec.name,
        models=spec.serves,
        owner=service.owner,
        owner_is_admin=service.owner_is_admin,
        callers=spec.callers,
        public=spec.public,
        scales_from_zero=spec.HasField("autoscale"),
        stopped=not (spec.replicas or spec.HasField("autoscale")),
        endpoints=endpoints,
        submitted_at=service.submitted_at,
    )
