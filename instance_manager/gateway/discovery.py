"""Ready endpoints, in the formats that Traefik and Prometheus poll for."""

import re
from collections.abc import Callable, Mapping
from typing import Final

from instance_manager.gateway.table import may_call
from instance_manager.v1.gateway_service_pb2 import Caller, Route

# These mean nothing special in a path, in Traefik's rules or in its references.
_PLAIN_NAME: Final = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
# They are sent even with no service. Traefik ignores an empty configuration, and would go on
# routing to the last service that was public.
_MIDDLEWARES: Final = {
    "gim-strip-prefix": {"stripPrefixRegex": {"regex": ["^/services/[^/]+"]}},
    "gim-drop-tokens": {
        "headers": {"customRequestHeaders": {"Authorization": "", "X-Api-Key": ""}}
    },
}


def for_traefik(routes: Mapping[str, Route], caller: Caller) -> object:
    """Traefik checks no token, so only a public service gets a router.

    An autoscaled service is left out, since it would shrink under load that no gateway sees.
    """
    routers, services = {}, {}
    for route in routes.values():
        if route.scales_from_zero or not may_call(caller, route):
            continue
        # As at the gateway, a name cannot stand in for another service's id.
        is_usable = _PLAIN_NAME.fullmatch(route.name) and route.name not in routes
        name = route.name if is_usable else route.id
        servers = [{"url": f"http://{endpoint.address}"} for endpoint in route.endpoints]
        services[name] = {"loadBalancer": {"servers": servers, "passHostHeader": False}}
        if route.public:
            routers[name] = {
                "rule": f"PathPrefix(`/services/{name}/`)",
                "middlewares": list(_MIDDLEWARES),
                "service": name,
            }
    sections = {"routers": routers, "services": services, "middlewares": _MIDDLEWARES}
    # Traefik refuses a section that has no entry.
    return {"http": {key: section for key, section in sections.items() if section}}


def for_prometheus(routes: Mapping[str, Route], caller: Caller) -> object:
    """Each replica is a group of its own, so that it can have its own labels."""
    return [
        {
            "targets": [endpoint.address],
            "labels": {
                "service": route.name,
                "id": route.id,
                "__meta_gim_owner": route.owner,
                "__meta_gim_attempt": endpoint.attempt_id,
            },
        }
        for route in routes.values()
        if may_call(caller, route)
        for endpoint in route.endpoints
    ]


FORMATS: Final[Mapping[str, Callable[[Mapping[str, Route], Caller], object]]] = {
    "/discovery/traefik": for_traefik,
    "/discovery/prometheus": for_prometheus,
}
