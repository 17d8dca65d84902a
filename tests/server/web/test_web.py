"""The web page's data and the metrics, from real servers."""

import asyncio
import gzip
import json
import os
import socket
import ssl

import pytest

from instance_manager import Client, Server
from instance_manager.common.credentials import load_credentials
from instance_manager.common.errors import GimError
from instance_manager.controller.commands.auth import Caller
from instance_manager.server.web import site as web_site
from instance_manager.server.web.gpu_map import GpuMap
from instance_manager.server.web.response_cache import Body, ResponseCache
from instance_manager.v1.node_pb2 import GpuFault
from tests.support.browser import request
from tests.support.scrapes import get, scrape
from tests.support.waiting import wait_until
from tests.support.web_fleet import stored_fleet

MARKUP = "<script>document.title='taken'</script><img src=x>"
SECRET = "not-for-the-page"


def fill(world):
    """A GPU in each state, and a job that no node has room for."""
    nlp, fault = Caller("nlp", is_admin=False), GpuFault(id="1", reason=MARKUP)
    world.add_node(
        "a", [{"fake": True}, {}, {"foreign_pids": [7], "exclusive": True}, {"fault": fault}]
    )
    for name, gpus in ((MARKUP, 1), ("half", 0.5), ("<script>", 4)):
        world.submit(caller=nlp, name=name, gpus=gpus, command=["x", SECRET], env={"KEY": SECRET})
    world.loop.fleet.cordon("a", True)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A server whose node `a` is only in the store. Tests leave the two as they find them."""
    with stored_fleet(tmp_path_factory.mktemp("fleet"), fill) as site:
        yield site


def test_an_outage_of_the_store_is_told_without_its_details(start_redis, tmp_path):
    redis = start_redis()
    with Server(tmp_path / "data", store=redis.url, web="127.0.0.1:0") as server:
        url, token = f"{server.web_url}overview", load_credentials(server.admin_credentials).token
        assert get(url, token).status == 200
        redis.kill()
        wait_until(lambda: get(url, token).body.startswith(b"the store is unavailable; running"))
        assert get(url, token).status == 503


def test_metrics_cover_the_queue_gpus_instances_conflicts_and_latency(fleet):
    wait_until(lambda: scrape(fleet.url, fleet.secret)["gim_loop_seconds_count",])
    metrics = scrape(fleet.url, fleet.secret)
    expected = {
        ("gim_leader",): 1,
        ("gim_workloads", "queued"): 1,
        ("gim_queue_requested_gpus",): 4,
        ("gim_queue_blocked", "Resources"): 1,
        ("gim_gpus", "H100", "default", "claimed"): 1,
        ("gim_gpus", "H100", "default", "shared"): 1,
        ("gim_gpus", "H100", "default", "unavailable"): 2,
        ("gim_instances", "default", "running"): 1,
    }
    assert {key: metrics.get(key) for key in expected} == expected
    assert metrics["gim_store_seconds_count", "commit"] > 0
    assert ("gim_conflicts_total",) in metrics


@pytest.mark.parametrize("path", ["overview", "metrics"])
def test_a_token_that_is_not_text_is_unknown(fleet, path):
    assert get(fleet.url + path, "\xff").status == 401


def test_no_environment_argument_or_token_event_reaches_the_page(fleet):
    reply = get(f"{fleet.url}overview", fleet.secret, **{"Accept-Encoding": "gzip"})
    text = gzip.decompress(reply.body).decode()
    assert "half" in text
    assert not any(word in text for word in (SECRET, "wall-screen", "key_hash"))
    assert "default-src 'none'" in request(fleet.url).headers["Content-Security-Policy"]


def test_an_unchanged_overview_is_not_sent_again(fleet):
    def is_spared():
        tag = get(f"{fleet.url}overview", fleet.secret).headers["ETag"]
        return get(f"{fleet.url}overview", fleet.secret, **{"If-None-Match": tag}).status == 304

    wait_until(is_spared)


def test_a_malformed_request_puts_no_token_in_the_log(fleet):
    assert get(f"{fleet.url}overview", f"{fleet.secret}{'x' * 10_000}").status == 400
    assert fleet.secret[:20] not in fleet.daemon.log.read_text()


def test_off_loopback_the_page_has_tls_while_clients_on_loopback_need_none(tmp_path, monkeypatch):
    # So that the test opens no port to the network.
    monkeypatch.setattr(web_site, "is_loopback", lambda host: False)
    with Server(tmp_path, web="127.0.0.2:0") as server, Client(server.admin_credentials) as client:
        credentials = load_credentials(server.admin_credentials)
        assert (credentials.ca, client.nodes()) == ("", [])
        tls = ssl.create_default_context(cafile=tmp_path / "web-ca.pem")
        assert server.web_url.startswith("https://127.0.0.2:")
        assert get(f"{server.web_url}overview", credentials.token, tls).status == 200
        with pytest.raises(OSError):
            request(server.web_url.replace("https", "http"))


def test_a_port_in_use_is_refused_by_the_name_of_its_flag(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        server = Server(tmp_path, web=f"127.0.0.1:{taken.getsockname()[1]}")
        with pytest.raises(GimError, match=r"in use; choose another address with --web"):
            server.__enter__()


def test_pollers_share_one_computation():
    async def compute():
        return Body.of(os.urandom(8))

    async def poll_together():
        shared = ResponseCache(compute)
        return await asyncio.gather(*(shared.get() for _ in range(50)))

    assert len(set(asyncio.run(poll_together()))) == 1


def test_a_map_that_follows_changes_agrees_with_a_fresh_one(world):
    def drawn(gpu_map):
        return json.loads(gpu_map.json(world.snapshot, world.clock.now))

    follower = GpuMap()
    for change in (
        lambda: world.add_node("a", 2),
        lambda: world.add_node("b", 2),
        lambda: world.submit(gpus=1),
        lambda: world.loop.fleet.cordon("a", True),
        lambda: world.exit("1"),
        lambda: world.loop.fleet.remove("a"),
    ):
        before = drawn(follower)
        change()
        assert before != drawn(follower) == drawn(GpuMap())
