"""The page's map, signing in, and what it says of the server, in headless Chromium."""

import asyncio
import threading

import pytest

from instance_manager import Client, Server
from instance_manager.common.credentials import load_credentials
from instance_manager.common.paths import default_store
from instance_manager.server.web import site as web_site
from instance_manager.server.web.overview import Overview
from tests.server.web.test_web import MARKUP, fill, scrape
from tests.support.agents import HandAgent
from tests.support.browser import url_of
from tests.support.waiting import wait_until
from tests.support.web_fleet import stored_fleet


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with stored_fleet(tmp_path_factory.mktemp("fleet"), fill) as site:
        yield site


@pytest.fixture
def page(browser, fleet):
    """Signed in. Loading it is most of a test's cost, so it is kept from one to the next."""
    browser.stay_signed_in(fleet.url, fleet.secret)
    browser.go("#/?view=waiting")
    browser.wait_for("#map .gpu")
    browser.wait_for("#lists", "<script>")
    yield browser
    # A breach of the Content-Security-Policy would be among them.
    assert browser.errors() == []


def test_the_page_shows_gpus_by_owner_and_health_and_the_queue_with_reasons(page, fleet):
    for kind in ("claimed[data-mark=NL]", "shared[data-mark=NL]", "foreign", "quarantined", "fake"):
        assert len(page.texts(f"#map .cordoned .{kind}")) == 1, kind
    assert page.texts("#owners button") == ["nlp1.5"]
    (queued,) = page.texts("#lists tbody tr")
    assert fleet.client().show("3").reason in queued
    page.wait_for("#pools tbody", "default")
    page.wait_for("#instances tbody", "running")
    page.wait_for("#events tbody", "node a: cordoned")

    page.click("#kinds [value='is:shared']")
    assert (len(page.texts("#map .dim")), page.texts("#map .shared.dim")) == (3, [])
    page.type("#filter", " owner:nl")
    wait_until(lambda: page.texts("#map .node") == page.texts("#lists tbody tr") == [])


def test_a_workload_named_like_markup_is_shown_as_text(page):
    assert "<script>" in page.texts("#lists td")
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
        page.wait_for("#lists tbody", "latecomer")
    finally:
        fleet.client().cancel(job)
    assert page.run("return kept.isConnected")
    wait_until(lambda: "latecomer" not in page.texts("#lists td"))


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_wrong_token_is_refused_and_forgotten(browser, fleet):
    browser.open(fleet.url)
    browser.type("#token", "gim_wrong\n")
    browser.wait_for("#refusal", "does not know this token")
    assert browser.run("return sessionStorage.length") == 0


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_standby_says_so_and_serves_its_own_metrics(browser, fleet, tmp_path):
    with Server(tmp_path, store=default_store(fleet.data), web="127.0.0.1:0") as standby:
        browser.sign_in(standby.web_url, fleet.secret)
        browser.wait_for("#notice", "This server is a standby")
        metrics = scrape(standby.web_url, fleet.secret)
    assert (metrics["gim_leader",], metrics["gim_store_up",]) == (0, 1)


@pytest.mark.slow
def test_the_page_works_over_tls(browser, tmp_path, monkeypatch):
    # So that the test opens no port to the network.
    monkeypatch.setattr(web_site, "is_loopback", lambda host: False)
    with Server(tmp_path, web="127.0.0.2:0") as server:
        browser.sign_in(server.web_url, load_credentials(server.admin_credentials).token)
        browser.wait_for("#work-note", "Nothing is running.")
        assert browser.run("return location.protocol") == "https:"
        assert (browser.texts("#pulse"), browser.errors()) == (["Live"], [])


@pytest.mark.slow
def test_a_frozen_server_is_not_shown_as_live(page, fleet):
    # No call ever fails, so only the silence can have told.
    page.run("AbortSignal.timeout = () => new AbortController().signal")
    fleet.daemon.freeze()
    try:
        page.wait_for("#pulse", "Not live")
        assert "does not answer. What is shown is from" in page.texts("#notice")[0]
    finally:
        fleet.daemon.thaw()
    wait_until(lambda: (page.texts("#pulse"), page.texts("#notice")) == (["Live"], []))
    page.reload()


@pytest.mark.slow
def test_a_slow_overview_raises_no_alarm(browser, tmp_path, monkeypatch):
    answering, compute = threading.Event(), Overview.compute

    async def held_back(self):
        await asyncio.to_thread(answering.wait)
        return await compute(self)

    monkeypatch.setattr(Overview, "compute", held_back)
    answering.set()
    with Server(tmp_path, web="127.0.0.1:0") as server:
        browser.sign_in(server.web_url, load_credentials(server.admin_credentials).token)
        browser.wait_for("#pulse", "Live")
        # Away from the lists, nothing but the overview is asked for.
        browser.go("#/usage")
        answering.clear()
        watch = """const [done] = arguments, seen = new Set([pulse.textContent]);
            const observer = new MutationObserver(() => seen.add(pulse.textContent));
            observer.observe(pulse, { childList: true });
            setTimeout(() => done([...seen]), 7000)"""
        try:
            assert browser.call("/execute/async", script=watch, args=[]) == ["Live"]
        finally:
            answering.set()


@pytest.mark.slow
def test_an_admin_clears_a_gpu_in_the_nodes_dialog_and_a_viewer_cannot(browser, tmp_path):
    with stored_fleet(tmp_path, fill) as site:
        browser.sign_in(f"{site.url}#/?node=a", site.secret)
        browser.wait_for("#details", "processes that gim did not start: 1")
        assert browser.texts("#details .actions button") == []

        browser.sign_in(f"{site.url}#/", site.admin_secret)
        browser.go("#/?node=a")
        browser.wait_for("#details", "Clear quarantine")
        assert browser.texts("#details-actions button") == ["Uncordon", "Drain…"]
        browser.click(".entry .actions button")
        wait_until(lambda: not browser.texts("#details .quarantined"))
        browser.click("#details-actions button")
        browser.wait_for("#details-facts", "Stateready")
        assert browser.focused() == "Cordon…"
        browser.click("#details-close")


@pytest.fixture
def live(browser, site):
    """A real agent on the node `a`, and the page as an admin sees it."""
    (config := site.folder / "gim.yaml").write_text("{not_ready_after: 5s}")
    url = url_of(site.server("--web", "127.0.0.1:0", "--config", config))
    site.node = site.agent("a")
    browser.sign_in(url, load_credentials(site.credentials).token)
    browser.wait_for("#map .gpu.free")
    return site


@pytest.mark.slow
def test_waiting_work_is_counted_by_its_true_cause(browser, live):
    client = live.client()
    client.submit(["sleep", "600"], array="0-3%1")
    client.submit(["true"], start="+2h")
    client.submit(["true"], hold=True)
    client.submit(["false"], kind="service", name="crashing")
    browser.click("#tabs [value=waiting]")
    expected = {
        "3 for their array's limit",
        "1 for a start time",
        "1 held",
        "1 to restart after a failure",
    }
    wait_until(lambda: set(browser.texts("#causes")[0].split(" · ")) == expected, timeout=60)


@pytest.mark.slow
def test_a_node_keeps_the_focus_and_tells_why_it_is_closed_and_when_it_was_heard(browser, live):
    browser.run("document.querySelector('#map .node').focus()")
    live.client().submit(["sleep", "600"], gpus=1)
    browser.wait_for("#map .gpu.claimed")
    live.client().cordon("a", reason="new fans")
    live.node.crash()
    browser.wait_for("#map .node.not-ready")
    browser.press("Enter")
    browser.wait_for("#details-facts", "Reasonnew fans")
    assert "Last heard<1m ago, at 2" in browser.texts("#details-facts")[0]
