"""The page's calls to the gRPC services, on a real server with a real agent."""

import base64
import contextlib
import http.client
import json
from urllib.parse import urlsplit

import pytest

from instance_manager import Server
from instance_manager.common.credentials import load_credentials
from instance_manager.common.paths import default_store
from instance_manager.server.auth import authorizer
from instance_manager.server.web.bridge import MAX_BODY_BYTES
from instance_manager.v1.workload_pb2 import Workload
from tests.support.processes import Site, until_exists
from tests.support.waiting import wait_until

SECRET = "not-for-the-page"
READERS = ("admin", "user", "viewer")


@contextlib.contextmanager
def opened(url, token, path, body=None):
    """The reply, before it has been read. Leaving the block hangs up."""
    link = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    with contextlib.closing(link):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        link.request("POST" if path.startswith("rpc/") else "GET", f"/{path}", body, headers)
        with link.getresponse() as reply:
            yield reply


def call(site, token, method, body=None, **request):
    """The status, and the reply or the refusal's sentence."""
    with opened(site.url, token, f"rpc/{method}", body or json.dumps(request)) as reply:
        return reply.status, json.load(reply) if reply.status == 200 else reply.read().decode()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    with (
        contextlib.closing(Site(folder, forks=True)) as site,
        Server(site.data, web="127.0.0.1:0") as server,
    ):
        site.url = server.web_url
        site.agent("a")
        site.files = {role: site.token(f"the-{role}", role) for role in READERS}
        site.tokens = {role: load_credentials(file).token for role, file in site.files.items()}
        site.user = site.client(site.files["user"])
        site.admin = site.client()
        site.job = site.admin.submit(until_exists(folder / "end"), working_dir=str(folder)).id
        yield site


def test_a_caller_is_told_its_name_and_role(fleet):
    for role in READERS:
        with opened(fleet.url, fleet.tokens[role], "whoami") as reply:
            assert json.load(reply) == {"name": f"the-{role}", "role": role}


def test_a_list_is_filtered_by_the_query_and_a_bad_one_is_refused(fleet):
    job = fleet.user.submit(["true"], name="é & more", hold=True).id
    with opened(fleet.url, fleet.tokens["viewer"], "workloads?view=waiting&q=%C3%89+%26") as reply:
        assert [(row["id"], row["cause"]) for row in json.load(reply)["rows"]] == [(job, "held")]
    with opened(fleet.url, fleet.tokens["viewer"], "workloads") as reply:
        assert (reply.status, b"`view` must be" in reply.read()) == (400, True)


def test_only_an_owner_changes_work_or_reads_its_log_and_the_event_names_them(fleet):
    other = load_credentials(fleet.token("other")).token
    job = fleet.user.submit(["true"], hold=True).id
    for method in ("CancelWorkload", "UpdateWorkload", "ReadLog"):
        status, text = call(fleet, other, f"WorkloadService.{method}", workload=job)
        assert (status, "belongs to the-user" in text) == (403, True)

    cancel = "WorkloadService.CancelWorkload"
    status, reply = call(fleet, fleet.tokens["user"], cancel, workload=job, reason="a slip")
    assert (status, reply["state"]) == (200, "CANCELLED")
    latest = fleet.client().events(job)[0]
    assert (latest.actor, latest.reason) == ("the-user", "a slip")


def test_no_argument_of_any_revision_reaches_the_page(fleet):
    file = fleet.folder / "web.yaml"
    for program in ("sh", "/bin/sh"):
        command = [program, "-c", f"sleep 600 # {SECRET}"]
        spec = {"kind": "service", "name": "web", "working_dir": str(fleet.folder)}
        file.write_text(json.dumps(spec | {"command": command}))
        (service,) = fleet.admin.apply(file)
        wait_until(lambda: fleet.admin.show("web").ready_replicas)
    assert str(fleet.admin.show("web")).count(SECRET) > 1
    for method in ("WorkloadService.GetWorkload", "QueueService.Explain"):
        status, reply = call(fleet, fleet.tokens["viewer"], method, workload=service.id)
        assert (status, reply.get("workload", reply)["spec"]["command"]) == (200, ["/bin/sh"])
        assert SECRET not in json.dumps(reply)


@pytest.mark.parametrize(
    ("method", "body", "status", "words"),
    [
        ("WorkloadService.Submit", "{}", 404, "no such call"),
        ("ClusterService.CreateToken", "{}", 404, "no such call"),
        ("QueueService.Explain", '{"dryRun": {}}', 400, "only stored workloads"),
        ("WorkloadService.GetWorkload", '{"workload": "999"}', 404, "no workload '999'"),
        ("WorkloadService.GetWorkload", '{"workload": "\\ud800"}', 400, "in JSON"),
        ("WorkloadService.GetWorkload", '{"worklord": "1"}', 400, "worklord"),
        ("WorkloadService.GetWorkload", "7", 400, "in JSON"),
        ("WorkloadService.GetWorkload", b"\xff", 400, "in JSON"),
        ("WorkloadService.GetWorkload", "[" * 10_000, 400, "in JSON"),
        ("WorkloadService.GetWorkload", " " * (MAX_BODY_BYTES + 1), 413, "size"),
        ("FleetService.DrainNode", '{"node": "a", "deadlineSeconds": "NaN"}', 400, "deadline"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_call_is_refused_with_its_cause(fleet, method, body, status, words):
    found, text = call(fleet, fleet.tokens["admin"], method, body)
    assert (found, words in text) == (status, True), text


def followed(fleet, token):
    body = json.dumps({"workload": fleet.job, "follow": True})
    return opened(fleet.url, token, "rpc/WorkloadService.ReadLog", body)


def test_a_followed_log_ends_when_its_token_is_revoked(fleet):
    with followed(fleet, load_credentials(fleet.token("visitor", "admin")).token) as reply:
        assert base64.b64decode(json.loads(reply.readline())["data"]).strip().isdigit()
        fleet.client().revoke_token("visitor")
        assert "revoked" in json.loads(reply.read().splitlines()[-1])["error"]
    assert fleet.user.show(fleet.job).state == Workload.RUNNING


def test_a_followed_log_counts_as_an_open_call_until_its_caller_hangs_up(fleet, monkeypatch):
    def status():
        return call(fleet, token, "WorkloadService.GetWorkload", workload=fleet.job)[0]

    token = load_credentials(fleet.token("follower", "admin")).token
    monkeypatch.setattr(authorizer, "MAX_OPEN_CALLS", 1)
    with followed(fleet, token):
        assert status() == 429
    wait_until(lambda: status() == 200)


def test_a_standby_makes_no_call(fleet, tmp_path):
    with Server(tmp_path, store=default_store(fleet.data), web="127.0.0.1:0") as standby:
        path, body = "rpc/FleetService.CordonNode", '{"node": "a", "cordoned": true}'
        with opened(standby.web_url, fleet.tokens["admin"], path, body) as reply:
            assert (reply.status, b"standby" in reply.read()) == (503, True)
