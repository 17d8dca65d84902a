"""The routing table: which services there are, and who may call them."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable

from instance_manager.gateway.balancing import Service
from instance_manager.v1.gateway_service_pb2 import (
    Caller,
    GatewayReport,
    Route,
    RoutesUpdate,
    ServiceLoad,
)


def owns(caller: Caller | None, route: Route) -> bool:
    return (
        caller is not None
        and caller.name == route.owner
        and (caller.admin or caller.of_admin or not route.owner_is_admin)
    )


def is_named(caller: Caller | None, route: Route) -> bool:
    """Whether the caller could use the service even if it were not public."""
    return caller is not None and (
        caller.admin or owns(caller, route) or caller.name in route.callers
    )


def may_call(caller: Caller | None, route: Route) -> bool:
    return route.public or is_named(caller, route)


def hash_of(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()


class KnownRoutes:
    """What the leader last said, and the load to report to it."""

    def __init__(self, report_now: Callable[[], None]) -> None:
        self.is_loaded = False
        self.callers: dict[str, Caller] = {}
        self.services: dict[str, Service] = {}
        self.models: dict[str, Service] = {}
        self.has_public_models = False
        self._report_now = report_now
        self._by_name: dict[str, Service] = {}
        # Services that have left the table, until their last request has been reported as ended.
        self._ended: list[Service] = []
        self._reported_at = time.monotonic()

    def apply(self, update: RoutesUpdate) -> None:
        if update.whole:
            self.callers.clear()
        for token_hash in update.removed_callers:
            self.callers.pop(token_hash, None)
        self.callers.update((caller.token_hash, caller) for caller in update.callers)
        gone = set(self.services if update.whole else update.removed_routes)
        for route in update.routes:
            gone.discard(route.id)
            if route.id in self.services:
                self.services[route.id].update(route)
            else:
                self.services[route.id] = Service(route, self._report_now)
        for workload_id in gone & self.services.keys():
            self._ended.append(self.services.pop(workload_id))
            self._ended[-1].end()
        self._index()
        self.is_loaded = True

    def _index(self) -> None:
        services = self.services.values()
        self._by_name = {service.route.name: service for service in services}
        self.models = {model: service for service in services for model in service.route.models}
        self.has_public_models = any(service.route.public for service in self.models.values())

    def named(self, name: str, caller: Caller | None) -> Service | None:
        """The service with this id or name, if the caller may use it."""
        service = self.services.get(name) or self._by_name.get(name)
        return service if service and may_call(caller, service.route) else None

    def serving(self, model: str, caller: Caller | None) -> Service | None:
        service = self.models.get(model)
        return service if service and may_call(caller, service.route) else None

    def take_report(self) -> GatewayReport:
        """The load now, and its mean since the last report."""
        now = time.monotonic()
        seconds, self._reported_at = max(now - self._reported_at, 1e-6), now
        self._ended = [service for service in self._ended if service.leaving]
        loads = {}
        attempts: Counter[str] = Counter()
        for service in (*self._ended, *self.services.values()):
            load = ServiceLoad(
                in_flight=service.in_flight.value,
                waiting=service.waiting.value,
                mean_in_flight=service.in_flight.take_mean(seconds),
                mean_waiting=service.waiting.take_mean(seconds),
            )
            if load.ListFields():
                loads[service.route.id] = load
            for replica in service.replicas + service.leaving:
                attempts[replica.attempt_id] += replica.in_flight
        return GatewayReport(services=loads, attempts=+attempts)
