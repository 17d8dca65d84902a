"""Have a real Traefik and a real Prometheus follow a gateway's endpoints, as the manual sets them
up, through a roll-out under load. It needs `traefik` and `prometheus`, and stays on loopback.
"""

import contextlib
import http.client
import json
import re
from pathlib import Path

from tests.support.waiting import wait_until
from tools.bench.sites import scratch_site
from tools.serving import harness
from tools.serving.harness import Load, apply, free_address, get, running

MANUAL = Path(__file__).parents[2] / "docs/discovery.md"
ODD_NAME = 'x`) || PathPrefix(`/{{"é\\'


def from_manual(site, name, replacements):
    """Write out the manual's file of this name."""
    text = re.search(rf"```yaml\n(# {name}\n.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    for old, new in replacements.items():
        text = text.replace(old, new)
    (site.folder / name).write_text(text)


def await_status(address, path, status):
    wait_until(lambda: get(address, path)[0] == status, pause=0.1)


def scraped(prometheus):
    """The service and the address of each target that has answered."""
    status, body = get(prometheus, "/api/v1/targets")
    targets = json.loads(body)["data"]["activeTargets"] if status == 200 else []
    labels = [target["labels"] for target in targets if target["health"] == "up"]
    return {(each["service"], each["instance"]) for each in labels}


def await_scrapes(client, prometheus):
    names = ("chat", "private", ODD_NAME)
    ready = {(name, address) for name in names for address in client.show(name).endpoints}
    assert len(ready) == 4, ready
    wait_until(lambda: scraped(prometheus) == ready, 60, 0.5)


def check_exposure(client, traefik):
    await_status(traefik, "/services/chat/", 200)
    seen = json.loads(get(traefik, "/services/chat/a%20b/c?d=1", "secret")[1])
    assert (seen["path"], seen["token"]) == ("/a%20b/c?d=1", None), seen
    assert get(traefik, f"/services/{client.show(ODD_NAME).id}/")[0] == 200
    assert get(traefik, "/services/Chat.v2/")[0] == 503
    for path in ("/", "/services/chatter/", "/services/hidden/"):
        assert get(traefik, path)[0] == 404, path
    assert get(traefik, f"/services/{client.show('private').id}/")[0] == 404
    # The operator's own router, which asks for a password.
    assert get(traefik, "/services/private/")[0] == 401
    assert get(traefik, "/services/private/", scheme="Basic", key="YW5uOnNlc2FtZQ==")[0] == 200
    print("Traefik routes to public services, and to a private one only by a router of one's own")


def check_streaming(traefik):
    """The second event is an hour away, so this times out if Traefik holds the first one back."""
    with contextlib.closing(http.client.HTTPConnection(traefik, timeout=10)) as connection:
        connection.request("POST", "/services/chat/", json.dumps({"events": 2, "gap": 3600}))
        assert connection.getresponse().readline().startswith(b"data: ")


def check_roll_out(site, traefik, chat):
    with Load(f"http://{traefik}/services/chat/", "", [(5, 0.05)] * 16) as load:
        wait_until(lambda: load.total >= 50)
        old = {
            json.loads(get(each, "/")[1])["pid"] for each in site.client().show("chat").endpoints
        }
        apply(site, "chat", "--wait", version=2, **chat)
        harness.await_exit(site, old)
    assert not load.failures, load.failures[:5]
    assert load.by_version.keys() == {"1", "2"}, load.by_version
    print(f"{load.total:,} streams went through Traefik during a roll-out, and none failed")


def check_withdrawal(site, traefik):
    """The replicas of `chat` go on running, so only the loss of its router can hide them."""
    for name in ("private", ODD_NAME, "Chat.v2"):
        site.client().cancel(name)
    apply(site, "chat", version=2, replicas=2)
    await_status(traefik, "/services/chat/", 404)
    print("Traefik drops the last public service when it becomes private")


def main():
    with scratch_site() as site:
        site.server()
        harness.start_node(site)
        client, (_, gateway) = site.client(), harness.start_gateway(site)
        key, traefik, prometheus = client.create_api_key("edge"), free_address(), free_address()
        chat = {"replicas": 2, "public": True}
        apply(site, "hidden")
        apply(site, "Chat.v2", public=True, replicas=0)
        apply(site, "private", "--wait", callers=["edge"])
        apply(site, ODD_NAME, "--wait", public=True)
        apply(site, "chat", "--wait", **chat)
        for path in ("/discovery/traefik", "/discovery/prometheus"):
            assert [get(gateway, path, each)[0] for each in ("", "wrong", key)] == [401, 401, 200]
            assert b"hidden" not in get(gateway, path, key)[1]

        local = {"127.0.0.1:7180": gateway, "127.0.0.1:8000": traefik, "API_KEY": key, "15s": "1s"}
        for name in ("traefik.yaml", "routers.yaml", "prometheus.yaml"):
            from_manual(site, name, local)
        # The password is "sesame".
        (site.folder / "users").write_text("ann:{SHA}CEo1Ae3vaEXy8eQZjsOiuBz1xrw=\n")
        flags = ["--config.file=prometheus.yaml", f"--web.listen-address={prometheus}"]
        with (
            running(site, traefik, "traefik", "--configFile=traefik.yaml"),
            running(site, prometheus, "prometheus", *flags, "--storage.tsdb.path=series"),
        ):
            check_exposure(client, traefik)
            check_streaming(traefik)
            await_scrapes(client, prometheus)
            check_roll_out(site, traefik, chat)
            await_scrapes(client, prometheus)
            print("Prometheus scraped exactly its key's replicas, before and after")
            check_withdrawal(site, traefik)


if __name__ == "__main__":
    main()
