"""Every kind of caller against every RPC and route.

The tables are written from docs/access.md, and share nothing with the server's own.
"""

import ast
import dataclasses
import http.client
import inspect
import json
import stat
from contextlib import closing
from functools import partial
from string import Template
from urllib.parse import urlsplit

import grpc
import pytest
from google.protobuf import json_format
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from instance_manager import Unavailable
from instance_manager.common.credentials import load_credentials
from instance_manager.gateway import discovery, routing
from instance_manager.server.auth.roles import ROLES
from instance_manager.server.web.bridge import REQUEST_TYPES
from instance_manager.server.web.routes import metrics_application, page_application
from tests.server.auth.callers import fleet_with_callers
from tests.support.protos import services
from tests.support.waiting import wait_until
from tests.support.world import KEY

STRANGERS = {"no token", "unknown", "revoked admin", "ended job"}
ADMINS = {"root"}
USERS = ADMINS | {"ada", "bob", "user named root"}
READERS = USERS | {"viewer", "viewer named ada"}
# The work is on the node `a`. Every agent sends that node's key, so only its token differs.
NODE_A = {"node a", "shared agent"}
AGENTS = NODE_A | {"node b", "launched machine"}
GATEWAYS = {"gateway"}
JOBS = {"job of ada", "job of root"}
KEYS = {f"key of {who}" for who in USERS}
ANYONE = STRANGERS | READERS | AGENTS | GATEWAYS | JOBS | KEYS
# These stand for the callers who are so related to the workload that the request names.
OWNER, OWNERS_KEY, ITS_JOB = {"owner"}, {"owner's key"}, {"its job"}
OWNERS = OWNER | ADMINS

WORKLOAD = {"workload": "$workload"}
NODE = {"node_name": "a", "node_key": KEY}
FILES = {"scope": {"workload_id": "$workload", "attempt_id": "$attempt", **NODE}}
ITS_NODE = {"its node"}
# Who gets past the checks of access, and with what request. Most of the calls then fail for some
# other reason, or change nothing. Some RPCs have two rows.
RPCS = [
    ("AgentService.Connect", NODE_A, {"hello": NODE | {"node_key": f"not {KEY}"}}),
    ("AgentService.SendLog", AGENTS, {}),
    ("AgentService.StoreLogs", NODE_A, NODE),
    ("AgentService.StoreLogs", set(), NODE | {"node_key": f"not {KEY}"}),
    ("AgentService.Stream", AGENTS, {}),
    ("ClusterService.Check", ADMINS, {}),
    ("ClusterService.CreateApiKey", USERS, {}),
    ("ClusterService.CreateApiKey", ADMINS, {"name": "webapp"}),
    ("ClusterService.CreateToken", ADMINS, {}),
    ("ClusterService.GetCapabilities", READERS | AGENTS | GATEWAYS | JOBS, {}),
    ("ClusterService.ListApiKeys", USERS, {}),
    ("ClusterService.ListEvents", READERS, {}),
    ("ClusterService.ListTokens", ADMINS, {}),
    ("ClusterService.RevokeApiKey", USERS, {}),
    ("ClusterService.RevokeToken", ADMINS, {}),
    ("ElectionService.WaitForTakeover", READERS | AGENTS | GATEWAYS | JOBS, {}),
    ("FileService.FindMissingChunks", ITS_NODE, FILES),
    ("FileService.FindMissingChunks", USERS, {}),
    ("FileService.GetChunks", OWNERS | ITS_NODE, FILES),
    ("FileService.GetChunks", USERS, {}),
    ("FileService.GetFileLimits", OWNERS | ITS_NODE, FILES),
    ("FileService.GetFileLimits", USERS, {}),
    ("FileService.GetTree", OWNERS | ITS_NODE, FILES),
    ("FileService.GetTree", USERS, {}),
    ("FileService.PruneFiles", USERS, {}),
    ("FileService.PutChunks", ITS_NODE, FILES),
    ("FileService.PutChunks", USERS, {}),
    ("FileService.PutTree", ITS_NODE, FILES),
    ("FileService.PutTree", USERS, {}),
    ("FleetService.ClearGpu", ADMINS, {}),
    ("FleetService.CordonNode", ADMINS, {}),
    ("FleetService.DrainNode", ADMINS, {}),
    ("FleetService.ListInstances", READERS, {}),
    ("FleetService.ListNodes", READERS, {}),
    ("FleetService.ListPools", READERS, {}),
    ("FleetService.ListReadings", READERS, WORKLOAD),
    ("FleetService.RemoveNode", ADMINS, {}),
    ("FleetService.RequestCapacity", ADMINS, {}),
    ("FleetService.Resume", ADMINS, {}),
    ("FleetService.WatchInstances", READERS, {}),
    ("FleetService.WatchNodes", READERS, {}),
    ("GatewayService.WatchRoutes", ADMINS | GATEWAYS, {}),
    ("Health.Check", ANYONE, {}),
    ("Health.Watch", ANYONE, {}),
    ("InstanceManagerService.DeleteInstances", ADMINS, {}),
    ("InstanceManagerService.GetInstanceManagerState", READERS, {}),
    ("InstanceManagerService.UpdateInstanceManagerState", ADMINS, {}),
    ("QueueService.CancelReservation", ADMINS, {}),
    ("QueueService.CreateReservation", ADMINS, {}),
    ("QueueService.Explain", READERS, WORKLOAD),
    ("QueueService.GetPressure", READERS, {}),
    ("QueueService.GetUsage", READERS, {}),
    ("QueueService.GetUsageReport", READERS, {}),
    ("QueueService.ListHistory", READERS, {}),
    ("QueueService.ListReservations", READERS, {}),
    ("ServerReflection.ServerReflectionInfo", READERS | AGENTS | GATEWAYS, {"list_services": ""}),
    ("StreamService.Open", OWNERS, {"open": WORKLOAD | {"part": 9, "port": {"port": 1}}}),
    (
        "StreamService.Open",
        OWNERS | ITS_JOB,
        {"open": WORKLOAD | {"part": 9, "task": {"task_id": "t", "command": ["true"]}}},
    ),
    (
        "StreamService.SendSignal",
        OWNERS | ITS_JOB,
        WORKLOAD | {"part": 9, "signal": {"name": "HUP"}},
    ),
    ("WorkloadService.CancelWorkloads", USERS, {"name": "absent"}),
    ("WorkloadService.CancelWorkloads", ADMINS | {"ada"}, {"name": "absent", "owner": "ada"}),
    ("WorkloadService.CancelWorkloads", ADMINS, {"name": "absent", "all_owners": True}),
    ("WorkloadService.GetWorkload", READERS | ITS_JOB, WORKLOAD),
    ("WorkloadService.ListWorkloads", READERS, {}),
    ("WorkloadService.ReadLog", OWNERS, WORKLOAD | {"replica": 9}),
    ("WorkloadService.ReleaseLease", OWNERS, WORKLOAD),
    ("WorkloadService.RenewLease", OWNERS, WORKLOAD),
    ("WorkloadService.RequeueWorkload", OWNERS | ITS_JOB, WORKLOAD),
    ("WorkloadService.RestartWorkload", OWNERS, WORKLOAD),
    ("WorkloadService.Resubmit", OWNER, WORKLOAD),
    ("WorkloadService.RollBackWorkload", OWNERS, WORKLOAD),
    ("WorkloadService.ScaleWorkload", OWNERS, WORKLOAD),
    ("WorkloadService.Submit", USERS, {}),
    (
        "WorkloadService.Submit",
        OWNERS,
        {"submissions": [{"spec": {"kind": "SERVICE", "name": "$service", "command": ["work"]}}]}
        | {"update_services": True},
    ),
    ("WorkloadService.UpdateWorkload", OWNERS, WORKLOAD),
    ("WorkloadService.WaitWorkload", READERS, {}),
    ("WorkloadService.WatchWorkloads", READERS, {}),
    # It comes last, as it takes the service away.
    ("WorkloadService.CancelWorkload", OWNERS | ITS_JOB, WORKLOAD),
]
# The page also has its static files, and /rpc, which only readers may use.
PAGES = {
    "/": ANYONE,
    "/metrics": READERS,
    "/overview": READERS,
    "/whoami": READERS,
    "/workloads": READERS,
}
CALLERS = OWNERS | OWNERS_KEY
# Whose reply names the service. A stopped service's refusal does, once the caller is let through.
GATEWAY_PATHS = {
    "/discovery/prometheus": CALLERS,
    "/discovery/traefik": CALLERS,
    "/healthz": set(),
    "/metrics": CALLERS,
    "/services/$id/": CALLERS,
    "/v1/models": CALLERS,
    "/v1/models/$model": CALLERS,
    "/v1/realtime?model=$model": CALLERS,
}
STANDARD = [
    service
    for module in (health_pb2, reflection_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
]
METHODS = {f"{s.name}.{m.name}": m for s in (*services(), *STANDARD) for m in s.methods}
HTTP_STATUSES = {grpc.StatusCode.UNAUTHENTICATED: 401, grpc.StatusCode.PERMISSION_DENIED: 403}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with fleet_with_callers(tmp_path_factory.mktemp("fleet")) as site:
        yield site


def subjects(fleet, request):
    """The ways of naming work: what to put in the request, and what the relations then mean."""
    found = []
    for owner, job in fleet.jobs.items():
        names = {"workload": job.id, "attempt": job.replicas[0].attempt_id}
        related = {"owner": {owner}, "its job": {f"job of {owner}"}, "its node": NODE_A}
        found.append((names | {"service": f"{owner}-spare"}, related))
    if "$workload" in (text := json.dumps(request)):
        for name in (fleet.array, f"{fleet.array}_1", "ada-spare"):
            related = {"owner": {"ada"}, "its job": set(), "its node": set()}
            found.append(({"workload": name, "attempt": ""}, related))
    return found if "$" in text else found[:1]


def callers_in(allowed, related):
    return set().union(*(related.get(who, {who}) for who in allowed))


def assert_admits_only(fleet, allowed_by_way, what):
    """Each way of calling gives 401, 403 or None for a token."""
    expected = {
        (way, who): None if who in allowed else 401 if who in STRANGERS else 403
        for way, allowed in allowed_by_way.items()
        for who in sorted(ANYONE)
    }
    # Those who are let in go last, as they may change what is there.
    calls = sorted(expected, key=lambda call: not expected[call])
    found = ((way, who, way(fleet.tokens[who])) for way, who in calls)
    wrong = [(way.func.__name__, who, got) for way, who, got in found if got != expected[way, who]]
    assert not wrong, what


def grpc_refusal(fleet, method, message, token):
    path = f"/{method.containing_service.full_name}/{method.name}"
    metadata = [("authorization", f"Bearer {token}")] if token else []
    # On the wire, one request may also be a stream of them.
    kind = fleet.channel.unary_stream if method.server_streaming else fleet.channel.unary_unary
    try:
        reply = kind(path)(message.SerializeToString(), metadata=metadata, timeout=60)
        if method.server_streaming:
            next(reply, None)
            reply.cancel()
    except grpc.RpcError as error:
        assert error.code().name not in ("INTERNAL", "UNIMPLEMENTED", "DEADLINE_EXCEEDED"), error
        return HTTP_STATUSES.get(error.code())
    return None


def fetch(url, path, token, body=None):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)) as link:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        link.request("POST" if body else "GET", path, body, headers)
        with link.getresponse() as reply:
            return reply.status, reply.read().decode()


def page_refusal(fleet, path, body, token):
    status, text = fetch(fleet.url, path, token, body)
    assert status < 500, text
    return status if status in HTTP_STATUSES.values() else None


def test_every_rpc_and_route_has_a_row(fleet):
    def paths(app):
        return {resource.canonical for resource in app.router.resources()}

    # The gateway has no table of its paths, so they are found in its source.
    texts = (getattr(node, "value", "") for node in ast.walk(ast.parse(inspect.getsource(routing))))
    starts = {text.lstrip("(").partition("(")[0] for text in texts if isinstance(text, str)}
    gateway = {start for start in starts if start.startswith("/")} | discovery.FORMATS.keys()
    static = (".js", ".css", ".svg")
    pages = {path for path in paths(page_application(None, None)) if not path.endswith(static)}

    assert {name for name, _, _ in RPCS} == ROLES.keys() == METHODS.keys() - {"Health.List"}
    assert pages == {*PAGES, "/rpc/{method}"}
    assert paths(metrics_application(None)) == {"/metrics"}
    assert not {start for start in gateway if not any(p.startswith(start) for p in GATEWAY_PATHS)}
    assert fleet.tokens.keys() == ANYONE


@pytest.mark.parametrize("owner", ["ada", "root"])
def test_a_gateway_shows_a_service_only_to_those_who_may_call_it(fleet, owner):
    related = {"owner": {owner}, "owner's key": {f"key of {owner}"}}
    service = fleet.client().show(f"{owner}-stopped")
    for path, allowed in GATEWAY_PATHS.items():
        asked = Template(path).substitute(id=service.id, model=service.spec.name)
        sign = f"{owner}-ready" if asked == path else service.spec.name
        replies = {who: fetch(fleet.gateway, asked, token) for who, token in fleet.tokens.items()}
        # A 404 quotes what was asked for.
        shown = {who for who, (status, text) in replies.items() if sign in text and status != 404}
        known = {who for who, (status, _) in replies.items() if status != 401}
        assert shown == callers_in(allowed, related), path
        assert known == (ANYONE if path == "/healthz" else USERS | KEYS), path


def test_each_page_admits_only_its_callers(fleet):
    for path, allowed in PAGES.items():
        assert_admits_only(fleet, {partial(page_refusal, fleet, path, None): allowed}, path)


def rpc_cases():
    """Each row with its first subject, which is Ada's job, and as a slow case with the others."""
    for row in RPCS:
        yield pytest.param(*row, slice(1), id=row[0])
        if "$" in json.dumps(row[2]):
            yield pytest.param(*row, slice(1, None), id=f"{row[0]}-others", marks=pytest.mark.slow)


@pytest.mark.parametrize(("name", "allowed", "fields", "which"), list(rpc_cases()))
def test_each_rpc_admits_only_its_callers_by_grpc_and_from_the_page(
    fleet, name, allowed, fields, which
):
    method = METHODS[name]
    for names, related in subjects(fleet, fields)[which]:
        body = Template(json.dumps(fields)).substitute(names)
        message = json_format.Parse(body, GetMessageClass(method.input_type)())
        callers = callers_in(allowed, related)
        ways = {partial(grpc_refusal, fleet, method, message): callers}
        if name in REQUEST_TYPES:
            ways[partial(page_refusal, fleet, f"/rpc/{name}", body)] = callers & READERS
        assert_admits_only(fleet, ways, f"{name} {body}")


def test_tokens_are_in_private_files_and_not_in_the_store(fleet):
    stored = b"".join(file.read_bytes() for file in fleet.data.glob("store.db*"))

    for file in (fleet.data / "admin.yaml", fleet.data / "agent.yaml"):
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        assert load_credentials(file).token.encode() not in stored


def test_a_server_that_is_reached_from_afar_speaks_only_tls(site):
    (site.folder / "gim.yaml").write_text("advertise: [gpus.invalid:7171]\n")
    log = site.server("--config", "gim.yaml").log
    address = wait_until(lambda: log.read_text().partition("listening on ")[2].split())[0]
    written = dataclasses.replace(load_credentials(site.credentials), addresses=(address,))

    site.credentials.write_text(written.to_yaml())
    assert site.client().nodes() == []
    site.credentials.write_text(dataclasses.replace(written, ca="").to_yaml())
    with pytest.raises(Unavailable):
        site.client().nodes()
