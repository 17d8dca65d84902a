"""What is published to whom. tools/serving/check_discovery.py has the real programs read it."""

import pytest

from instance_manager.gateway.discovery import for_prometheus, for_traefik
from instance_manager.v1.gateway_service_pb2 import Caller, Endpoint, Route

ADMIN, BOB = Caller(name="root", admin=True), Caller(name="bob")


def table(**services):
    ready = [Endpoint(attempt_id="a1", address="[::1]:9")]
    usual = {"owner": "ann", "endpoints": ready}
    return {
        key: Route(id=key, **{"name": f"{key}-name", **usual, **fields})
        for key, fields in services.items()
    }


MIXED = table(open={"public": True}, shared={"callers": ["bob"]}, closed={})


@pytest.mark.parametrize(
    ("caller", "listed"),
    [(ADMIN, {"open-name", "shared-name", "closed-name"}), (BOB, {"open-name", "shared-name"})],
)
def test_traefik_gets_a_router_only_for_a_public_service(caller, listed):
    config = for_traefik(MIXED, caller)["http"]
    assert config["routers"].keys() == {"open-name"}
    assert config["services"].keys() == listed
    assert config["services"]["open-name"]["loadBalancer"]["servers"] == [{"url": "http://[::1]:9"}]


@pytest.mark.parametrize("name", ["x`) || PathPrefix(`/", "a/b", "..", "api@internal", "a\n", "w2"])
def test_a_name_that_is_not_plain_gives_way_to_the_id(name):
    config = for_traefik(table(w1={"name": name, "public": True}, w2={}), BOB)["http"]
    assert config["services"].keys() == config["routers"].keys() == {"w1"}
    assert config["routers"]["w1"]["rule"] == "PathPrefix(`/services/w1/`)"


def test_traefik_gets_no_autoscaled_service_and_no_empty_section():
    config = for_traefik(table(w1={"public": True, "scales_from_zero": True}), ADMIN)
    assert config["http"].keys() == {"middlewares"}


def test_prometheus_gets_only_the_services_that_its_caller_may_use():
    groups = for_prometheus(MIXED, BOB)
    assert [(g["labels"]["service"], g["labels"]["id"], g["targets"]) for g in groups] == [
        ("open-name", "open", ["[::1]:9"]),
        ("shared-name", "shared", ["[::1]:9"]),
    ]
