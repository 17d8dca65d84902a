"""`gim gateway` and `gim up --gateway`, with a real server, replicas and the `openai` client."""

import contextlib
import http.client
import json
import re
import socket
import ssl
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest

from gim_storage import InMemoryStorage
from instance_manager.common.credentials import load_credentials
from instance_manager.controller.cluster import Cluster
from instance_manager.server.auth.tls import identity_from_cluster
from tests.support.processes import Site, assert_one_line_error
from tests.support.waiting import wait_until

REPLICA = [sys.executable, "-S", str(Path(__file__).with_name("model_server.py"))]
CHAT = [{"role": "user", "content": "hi"}]


def url_of(daemon):
    daemon.wait_for("the gateway is at")
    return re.search(r"the gateway is at (\S+)", daemon.log.read_text())[1]


def get(url, token="", context=None):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    try:
        return urllib.request.build_opener(*handlers).open(request, timeout=30)
    except urllib.error.HTTPError as error:
        return error


def is_listening(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(url.rpartition(":")[2]))) == 0


def serve(site, name, **keys):
    file = site.folder / f"{name}.json"
    file.write_text(
        json.dumps({"kind": "service", "name": name, "command": REPLICA, "readiness": "/", **keys})
    )
    site.out("apply", "-f", file)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """`gim up --gateway`, with the admin's service `chat`, which `ann` may call."""
    with contextlib.closing(Site(tmp_path_factory.mktemp("served"), forks=True)) as site:
        site.daemon = site.up("--gateway", "127.0.0.1:0")
        serve(site, "chat", serves=["org/small"], callers=["ann"])
        site.url = url_of(site.daemon)
        site.admin = load_credentials(site.credentials).token
        yield site


def new_token(site, name):
    """Returns once the gateway knows it."""
    token = load_credentials(site.token(name)).token
    wait_until(lambda: get(f"{site.url}/v1/models", token).status == 200)
    return token


def openai_client(site, token):
    import openai

    direct = openai.DefaultHttpxClient(trust_env=False, verify=False)
    return openai.OpenAI(
        base_url=f"{site.url}/v1", api_key=token, max_retries=0, timeout=20, http_client=direct
    )


def test_the_openai_client_works_unchanged(served):
    client = openai_client(served, new_token(served, "ann"))
    assert [model.id for model in client.models.list()] == ["org/small"]
    assert client.models.retrieve("org/small").id == "org/small"
    whole = client.chat.completions.create(model="org/small", messages=CHAT)
    assert whole.choices[0].message.content == "hello"
    stream = client.chat.completions.create(model="org/small", messages=CHAT, stream=True)
    assert [event.choices[0].delta.content for event in stream] == ["a", "b", "c"]
    heard = client.audio.transcriptions.create(model="org/small", file=("a.wav", b"~" * 300_000))
    assert heard.text == "300000 samples"


def test_the_openai_client_gets_errors_of_the_right_classes(served):
    import openai

    stranger = openai_client(served, new_token(served, "bob"))
    assert list(stranger.models.list()) == []
    with pytest.raises(openai.NotFoundError) as hidden:
        stranger.chat.completions.create(model="org/small", messages=CHAT)
    assert hidden.value.code == "model_not_found"
    with pytest.raises(openai.AuthenticationError):
        stranger.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError, match="name a `model`"):
        stranger.chat.completions.create(model="", messages=CHAT)


def test_revoking_a_token_cuts_its_open_stream(served, tmp_path):
    token = new_token(served, "ann")
    reply = get(f"{served.url}/services/chat/until{tmp_path}/never", token)
    assert reply.readline() == b"first\n"
    served.out("token", "revoke", "ann")
    with pytest.raises((ConnectionError, http.client.IncompleteRead)):
        reply.read()
    assert get(f"{served.url}/services/chat/", token).status == 401


def test_sigterm_lets_a_request_over_tls_finish(served, tmp_path):
    cluster = Cluster(InMemoryStorage())

    def write_certificate():
        identity = identity_from_cluster(cluster, ["127.0.0.1"])
        (tmp_path / "tls.pem").write_bytes(identity.certificate + identity.key)
        return identity

    trusting = ssl.create_default_context(cadata=write_certificate().ca.decode())
    gateway = served.start(
        *("gateway", "--listen", "127.0.0.1:0", "--credentials", served.token("edge", "gateway")),
        *("--certificate", tmp_path / "tls.pem", "--key", tmp_path / "tls.pem"),
    )
    url = url_of(gateway)
    reply = get(f"{url}/services/chat/until{tmp_path}/go", served.admin, trusting)
    assert reply.readline() == b"first\n"

    renewed = write_certificate().certificate.decode()
    assert ssl.get_server_certificate(("127.0.0.1", int(url.rpartition(":")[2]))) == renewed

    gateway.terminate()
    wait_until(lambda: not is_listening(url))
    (tmp_path / "go").touch()
    assert reply.read() == b"last\n"
    assert gateway.wait(30) == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["gateway", "--listen", "0.0.0.0:0"], "needs TLS"),
        (["up", "--data-dir", "unused", "--gateway", "0.0.0.0:0"], "--gateway-certificate"),
        (["gateway", "--certificate", "none", "--key", "none"], "PEM"),
        (["gateway", "--trusted-proxy", "edge"], "takes an address"),
    ],
)
def test_bad_flags_get_a_clear_error(served, flags, words):
    assert_one_line_error(served.gim(*flags), words)


def test_a_service_that_was_scaled_to_zero_answers_at_once(served):
    serve(served, "off", replicas=0)
    wait_until(lambda: get(f"{served.url}/services/off/", served.admin).status == 503)
    assert b"scaled to zero" in get(f"{served.url}/services/off/", served.admin).read()


@pytest.mark.slow
def test_a_roll_out_lets_a_slow_stream_finish_and_can_be_rolled_back(served, tmp_path):
    client, url = served.client(), f"{served.url}/services/slow"

    def version():
        return psutil.Process(json.load(get(f"{url}/", served.admin))["pid"]).environ()["VERSION"]

    serve(served, "slow", env={"VERSION": "one"})
    wait_until(lambda: get(f"{url}/", served.admin).status == 200)
    reply = get(f"{url}/until{tmp_path}/go", served.admin)
    assert reply.readline() == b"first\n"

    serve(served, "slow", env={"VERSION": "two"})
    since = wait_until(lambda: client.show("slow").replicas[0].draining_since)
    wait_until(lambda: time.time() > since + 2.5)  # Without a gateway it would be gone by now.
    assert "finishing requests (replaced)" in served.out("show", "slow")
    assert version() == "two"
    (tmp_path / "go").touch()
    assert reply.read() == b"last\n"
    wait_until(lambda: len(client.show("slow").replicas) == 1)

    served.out("rollback", "slow", "--wait")
    assert version() == "one"


def test_a_gateway_outlasts_the_server_but_a_child_does_not_outlast_gim_up(served):
    own = url_of(served.start("gateway", "--listen", "127.0.0.1:0"))
    assert get(f"{own}/services/chat/", served.admin).status == 200
    children = psutil.Process(served.daemon.pid).children()
    [child] = [each for each in children if "gateway" in each.cmdline()]

    served.daemon.crash()
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    assert not is_listening(served.url)
    assert json.load(get(f"{own}/services/chat/a?b", served.admin))["path"] == "/a?b"
    assert get(f"{own}/healthz").status == 200
