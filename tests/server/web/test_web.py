"""The web page in headless Chromium, and the metrics, from real servers."""

import asyncio
import contextlib
import gzip
import json
import os
import socket
import ssl
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from instance_manager import Client, Server, open_storage
from instance_manager.common.credentials import load_credentials
from instance_manager.common.errors import GimError
from instance_manager.common.paths import default_store
from instance_manager.controller.commands.auth import Caller
from instance_manager.server.web import site as web_site
from instance_manager.server.web.gpu_map import GpuMap
from instance_manager.server.web.response_cache import Body, ResponseCache
from instance_manager.v1.node_pb2 import GpuFault
from tests.support.agents import HandAgent
from tests.support.browser import request, url_of
from tests.support.processes import Site
from tests.support.waiting import wait_until
from tests.support.world import World

MARKUP = "<script>document.title='taken'</script><img src=x>"
SECRET = "not-for-the-page"


def get(url, token, tls=None, **headers):
    return request(url, headers={"Authorization": f"Bearer {token}", **headers}, tls=tls)


def scrape(url, token):
    """By name and label values."""
    reply = get(f"{url}metrics", token)
    assert reply.status == 200, reply.body
    families = text_string_to_metric_families(reply.body.decode())
    samples = (sample for family in families for sample in family.samples)
    return {(s.name, *(value for _, value in sorted(s.labels.items()))): s.value for s in samples}


def fill(world):
    """A GPU in each state, and a job that no node has room for."""
    world.clock.now = time.time()  # A real server takes over from it.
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
    with contextlib.closing(Site(tmp_path_factory.mktemp("fleet"), forks=True)) as site:
        site.data.mkdir()
        with open_storage(default_store(site.data)) as storage:
            fill(World(storage))
        (config := site.folder / "gim.yaml").write_text("{not_ready_after: 1h, lost_after: 1h}")
        site.daemon = site.server("--web", "127.0.0.1:0", "--config", config)
        site.url, site.viewer = url_of(site.daemon), site.token("wall-screen", "viewer")
        site.secret = load_credentials(site.viewer).token
        yield site


@pytest.fixture
def page(browser, fleet):
    """Signed in. Loading it is most of a test's cost, so it is kept from one to the next."""
    if browser.run("return location.href") != fleet.url or not browser.texts("#fleet"):
        browser.sign_in(fleet.url, fleet.secret)
    browser.wait_for("#map .gpu")
    yield browser
    browser.run("details.close(); filter.value = ''; filter.dispatchEvent(new Event('input'))")
    # A breach of the Content-Security-Policy would be among them.
    assert browser.errors() == []


def test_the_page_shows_gpus_by_owner_and_health_and_the_queue_with_reasons(page, fleet):
    for kind in ("claimed[data-mark=NL]", "shared[data-mark=NL]", "foreign", "quarantined", "fake"):
        assert len(page.texts(f"#map .cordoned .{kind}")) == 1, kind
    assert page.texts("#owners button") == ["nlp1.5"]
    (queued,) = page.texts("#queue tbody tr")
    assert fleet.client().show("3").reason in queued
    page.wait_for("#pools tbody", "default")
    page.wait_for("#instances tbody", "running")
    page.wait_for("#events tbody", "node a: cordoned")

    page.click("#kinds [value='is:shared']")
    assert (len(page.texts("#map .dim")), page.texts("#map .shared.dim")) == (3, [])
    page.type("#filter", " owner:nl")
    assert page.texts("#map .node") == page.texts("#queue tbody tr") == []


def test_a_workload_named_like_markup_is_shown_as_text(page):
    assert "<script>" in page.texts("#queue td")
    page.click("#map .node")
    assert page.texts("#details")[0].count(MARKUP) == 2
    assert page.run("return document.querySelectorAll('body script, [src=x]').length") == 0
    assert page.run("return document.title") == "gim"


def test_a_gpus_details_show_its_exclusive_mode(page):
    page.click("#map .node")
    assert page.texts("#details")[0].count("exclusive-process mode, so no shares") == 1


def test_the_page_follows_changes_and_leaves_the_rest_in_place(page, fleet):
    page.run("window.kept = document.querySelector('#map .node')")
    job = fleet.client().submit(["true"], name="latecomer", hold=True)
    try:
        page.wait_for("#queue tbody", "latecomer")
    finally:
        fleet.client().cancel(job)
    assert page.run("return kept.isConnected")
    wait_until(lambda: b"latecomer" not in get(f"{fleet.url}overview", fleet.secret).body)


def test_a_reserved_gpu_shows_as_reserved_on_the_page_and_in_the_metrics(browser, tmp_path):
    with (
        Server(tmp_path, web="127.0.0.1:0") as server,
        Client(server.admin_credentials) as client,
        HandAgent(server.agent_credentials, "a") as agent,
    ):
        next(agent.replies)
        token = load_credentials(server.admin_credentials).token
        browser.sign_in(server.web_url, token)
        browser.wait_for("#map .gpu.free")

        reservation = client.reserve(1, "1h", user="nlp")
        browser.wait_for("#map .gpu.reserved")
        assert browser.texts("#kinds button") == ["reserved1"]
        assert scrape(server.web_url, token)["gim_gpus", "H100", "default", "reserved"] == 1
        assert client.pressure().unavailable_gpus[0].reason == f"reserved({reservation.id})"

        client.unreserve(reservation.id)
        browser.wait_for("#map .gpu.free")
        assert browser.errors() == []


def test_a_wrong_token_is_refused_and_forgotten(browser, fleet):
    browser.open(fleet.url)
    browser.type("#token", "gim_wrong\n")
    browser.wait_for("#refusal", "does not know this token")
    assert browser.run("return sessionStorage.length") == 0


def test_a_pasted_credentials_file_signs_in_until_its_token_is_revoked(browser, fleet):
    file = fleet.token("visitor", "viewer")
    browser.open(fleet.url)
    paste = """const clipboardData = new DataTransfer();
        clipboardData.setData("text", arguments[0]);
        token.dispatchEvent(new ClipboardEvent("paste", { clipboardData }))"""
    browser.run(paste, f"{file.read_text()}ca: |\n  more\n")
    browser.click("#sign-in button")
    browser.wait_for("#map .gpu")
    assert browser.run("return [location.href, localStorage.length]") == [fleet.url, 0]

    fleet.client().revoke_token("visitor")
    browser.wait_for("#refusal", "revoked")
    assert "nlp" not in browser.run("return document.body.textContent")
    assert load_credentials(file).token not in fleet.daemon.log.read_text()


def test_a_standby_says_so_and_serves_its_own_metrics(browser, fleet, tmp_path):
    with Server(tmp_path, store=default_store(fleet.data), web="127.0.0.1:0") as standby:
        browser.sign_in(standby.web_url, fleet.secret)
        browser.wait_for("#notice", "This server is a standby")
        metrics = scrape(standby.web_url, fleet.secret)
    assert (metrics["gim_leader",], metrics["gim_store_up",]) == (0, 1)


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
def test_data_needs_the_token_of_a_reader(fleet, path):
    agent = load_credentials(fleet.data / "agent.yaml").token
    assert request(fleet.url + path).status == 401
    statuses = [get(fleet.url + path, t).status for t in ("wrong", "\xff", agent, fleet.secret)]
    assert statuses == [401, 401, 403, 200]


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
