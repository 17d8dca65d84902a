"""The metrics on a port of their own, and while a real Redis is dead or frozen."""

import contextlib
import re
import signal
import socket
import ssl

import pytest

from instance_manager import Client, Server
from instance_manager.common.credentials import load_credentials
from instance_manager.common.errors import GimError
from instance_manager.server.web import site as web_site
from tests.support.scrapes import get, scrape
from tests.support.waiting import wait_until

LOCAL = "127.0.0.1:0"


def test_the_metrics_port_serves_nothing_else_and_needs_a_readers_token(site):
    log = site.server("--metrics", LOCAL).log.read_text()
    url = re.search(r"the metrics are at (\S+)metrics", log)[1]
    admin, agent = (load_credentials(site.data / f"{r}.yaml").token for r in ("admin", "agent"))
    assert scrape(url, admin)["gim_workloads", "queued"] == 0
    assert [get(f"{url}metrics", token).status for token in ("", "x", agent)] == [401, 401, 403]
    assert {get(url + path, admin).status for path in ("", "overview", "workloads")} == {404}


def test_off_loopback_the_metrics_have_tls(tmp_path, monkeypatch):
    # So that the test opens no port to the network.
    monkeypatch.setattr(web_site, "is_loopback", lambda host: False)
    with Server(tmp_path, metrics="127.0.0.2:0") as server:
        tls = ssl.create_default_context(cafile=tmp_path / "web-ca.pem")
        assert server.metrics_url.startswith("https://127.0.0.2:")
        token = load_credentials(server.admin_credentials).token
        assert b"gim_leader 1" in get(server.metrics_url, token, tls).body


def test_a_port_in_use_is_refused_by_the_name_of_its_flag(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        server = Server(tmp_path, metrics=f"127.0.0.1:{taken.getsockname()[1]}")
        with pytest.raises(GimError, match=r"in use; choose another address with --metrics"):
            server.__enter__()


def token_of(client, name, role):
    return re.search(r"gim_[\w-]+", client.create_token(name, role=role))[0]


@pytest.mark.parametrize("fault", ["killed", pytest.param("frozen", marks=pytest.mark.slow)])
def test_own_metrics_outlast_the_store_on_every_server_and_port(start_redis, tmp_path, fault):
    def is_down(url):
        metrics = scrape(url, viewer)
        assert ("process_open_fds",) in metrics
        return (metrics["gim_store_up",], metrics["gim_leader",]) == (0, 0)

    def fleet_of(url):
        return scrape(url, viewer).get(("gim_workloads", "queued"))

    redis = start_redis("appendonly yes", "appendfsync always")
    with contextlib.ExitStack() as stack:
        leader, standby = (
            stack.enter_context(Server(tmp_path / name, store=redis.url, web=LOCAL, metrics=LOCAL))
            for name in ("leader", "standby")
        )
        stack.callback(redis.process.send_signal, signal.SIGCONT)
        urls = [
            url
            for server in (leader, standby)
            for url in (server.web_url, server.metrics_url.removesuffix("metrics"))
        ]
        with Client(leader.admin_credentials) as client:
            former, gateway = token_of(client, "former", "viewer"), token_of(client, "g", "gateway")
            client.revoke_token("former")
            viewer = token_of(client, "prometheus", "viewer")
        assert [fleet_of(url) for url in urls] == [0, 0, None, None]

        if fault == "killed":
            redis.kill()
        else:
            redis.process.send_signal(signal.SIGSTOP)
            # A scrape answers before any call to the store has timed out.
            assert scrape(urls[3], viewer)["gim_store_errors_total",] == 0
        for url in urls:
            wait_until(lambda url=url: is_down(url), pause=0.1)
            assert fleet_of(url) is None
            refused = [get(f"{url}metrics", token).status for token in ("", "x", former, gateway)]
            assert refused == [401, 401, 401, 403]
        assert get(f"{leader.web_url}overview", viewer).status == 503

        redis.start() if fault == "killed" else redis.process.send_signal(signal.SIGCONT)
        wait_until(lambda: 0 in map(fleet_of, urls), pause=0.1)
