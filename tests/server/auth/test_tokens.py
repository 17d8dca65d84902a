import asyncio
import contextlib
import json
import stat
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from instance_manager import InvalidInput, NotFound, PermissionDenied, Unauthenticated, WrongState
from instance_manager.common.channels import call_metadata
from instance_manager.common.credentials import load_credentials
from instance_manager.server.auth.authorizer import MAX_OPEN_CALLS, Authorizer, TooManyCalls
from instance_manager.server.auth.roles import READERS, ROLES
from instance_manager.v1.cluster_pb2 import Token
from instance_manager.v1.fleet_service_pb2 import WatchNodesRequest
from instance_manager.v1.fleet_service_pb2_grpc import FleetServiceStub
from tests.support.agents import HandAgent
from tests.support.processes import assert_one_line_error, processes_in


def refusal_of(call):
    with pytest.raises(grpc.RpcError) as refused:
        call()
    return refused.value.code()


@pytest.mark.parametrize(
    ("role", "advice"), [("user", "Unix account"), ("agent", "`gim agent --name new-agent`")]
)
def test_a_new_token_comes_with_advice_for_its_role(shared_site, tmp_path, role, advice):
    done = shared_site.gim("token", "create", f"new-{role}", "--role", role, "-o", tmp_path / "new")

    assert advice in done.stderr


def test_a_token_is_created_listed_used_and_revoked(shared_site):
    file = shared_site.folder / "cli.yaml"
    shared_site.out("token", "create", "cli", "--role", "viewer", "-o", file)
    client, listing = shared_site.client(file), shared_site.out("token", "list", "--json")
    (token,) = (token for token in json.loads(listing) if token["name"] == "cli")

    assert (token["role"], stat.S_IMODE(file.stat().st_mode)) == ("VIEWER", 0o600)
    assert load_credentials(file).token not in listing
    assert client.nodes()
    assert_one_line_error(shared_site.gim("token", "create", "cli", "-o", file), "exists")

    shared_site.out("token", "revoke", token["id"])
    with pytest.raises(Unauthenticated):
        client.nodes()


def test_revoking_a_name_ends_its_open_streams_and_waits_and_no_others(shared_site):
    admin, file = shared_site.client(), shared_site.token("leaver")
    job = admin.submit(["true"], hold=True)
    with grpc.insecure_channel(shared_site.address) as channel, ThreadPoolExecutor() as threads:
        waiting = threads.submit(shared_site.client(file).wait, job)
        theirs, ours = (
            FleetServiceStub(channel).WatchNodes(
                WatchNodesRequest(), metadata=call_metadata(load_credentials(each)), timeout=60
            )
            for each in (file, shared_site.credentials)
        )
        next(theirs), next(ours)

        admin.revoke_token("leaver")

        assert refusal_of(lambda: list(theirs)) == grpc.StatusCode.UNAUTHENTICATED
        assert isinstance(waiting.exception(30), Unauthenticated)
        admin.cordon("a")
        assert any(event.node.cordoned for reply in ours for event in reply.events)
    admin.uncordon("a")
    admin.cancel(job)


def test_a_viewer_may_call_nothing_that_changes_anything():
    allowed = {name.partition(".")[2] for name, roles in ROLES.items() if Token.VIEWER in roles}

    reads = ("Get", "List", "Watch", "Wait", "Explain", "ServerReflection")
    assert allowed and all(name.startswith(reads) for name in allowed)


def test_no_user_can_change_anothers_work_or_have_its_environment(shared_site):
    ada, bob = (shared_site.client(shared_site.token(name)) for name in ("ada", "bob"))
    secret = {"env": {"KEY": "ada's secret"}}
    job = ada.submit(["true"], hold=True, **secret)
    service = ada.submit(["true"], kind="service", name="adas", replicas=0, **secret)
    (file := shared_site.folder / "adas.yaml").write_text("{kind: service, name: adas, command: x}")

    for change in (
        lambda: bob.release(job),
        lambda: bob.update(job, priority=1),
        lambda: bob.scale(service, 1),
        lambda: bob.apply(file),
        lambda: bob.resubmit(ada.cancel(job)),
        lambda: bob.create_token("bob", role="admin"),
    ):
        with pytest.raises(PermissionDenied):
            change()
    seen = [bob.show(service), bob.why(service), *bob.queue(), *bob.history(), *bob.events()]
    assert not any(b"secret" in message.SerializeToString() for message in seen)
    ada.cancel(service)


def test_an_agents_token_speaks_only_for_its_own_node(site):
    site.server()
    own, shared = site.token("b", "agent"), site.data / "agent.yaml"

    with HandAgent(own, "c") as stranger:
        assert refusal_of(lambda: next(stranger.replies)) == grpc.StatusCode.PERMISSION_DENIED
    with HandAgent(own, "b") as agent:
        assert next(agent.replies).HasField("welcome")
        with HandAgent(shared, "b", key="another key of enough length") as impostor:
            assert refusal_of(lambda: next(impostor.replies)) == grpc.StatusCode.ALREADY_EXISTS
        site.client().revoke_token("b")
        assert refusal_of(lambda: list(agent.replies)) == grpc.StatusCode.UNAUTHENTICATED


def test_bad_names_roles_and_the_last_admins_token_are_refused(shared_site):
    admin = shared_site.client()

    for name, role in (("a/b", "user"), ("a b", "user"), ("", "user"), ("ada", "owner")):
        with pytest.raises(InvalidInput):
            admin.create_token(name, role=role)
    with pytest.raises(WrongState, match="no admin"):
        admin.revoke_token(next(t.id for t in admin.tokens() if t.role == Token.ADMIN))
    with pytest.raises(NotFound) as refused:
        admin.revoke_token(secret := load_credentials(shared_site.credentials).token)
    assert secret not in str(refused.value)


def test_no_secret_is_in_a_log_an_error_or_a_process_list(site, start_redis):
    redis = start_redis(password="redis-secret")
    site.forks = False  # A forked process is listed with the fork server's command line.
    site.env["GIM_STORE"] = redis.url.replace("//", "//:redis-secret@")
    daemon, client = site.up("--log-json"), site.client()
    job = client.submit(["sleep", "60"], env={"KEY": "job-secret"}, inherit_env=False)
    client.wait(job, until="running")
    files = [site.credentials, site.data / "agent.yaml", site.token("ada")]
    secrets = ["redis-secret", "job-secret", *(load_credentials(file).token for file in files)]

    commands = []
    for process in processes_in(site.folder):
        with contextlib.suppress(psutil.Error, OSError):
            commands += process.cmdline()
    redis.kill()
    daemon.wait_for("the store is unavailable")
    shown = "\n".join([*commands, site.gim("submit", "true").stderr, daemon.log.read_text()])

    assert "sleep" in commands
    assert [secret for secret in secrets if secret in shown] == []
    records = [json.loads(line) for line in daemon.log.read_text().split("\n")[:-1]]
    assert {"kind": "workload", "name": job.id, "action": "submitted"}.items() <= next(
        r["event"] for r in records if r.get("event", {}).get("kind") == "workload"
    ).items()


def test_one_name_can_have_only_so_many_calls_open():
    async def lookup(secret):
        return Token(name=secret.lower(), role=Token.ADMIN if secret.isupper() else Token.USER)

    async def fill():
        authorizer = Authorizer(lookup)
        async with contextlib.AsyncExitStack() as calls:
            for _ in range(MAX_OPEN_CALLS):
                await calls.enter_async_context(authorizer.admit("Bearer ada", READERS))
            # An admin of the same name must still be able to revoke the user's token.
            for other in ("bob", "ADA"):
                await calls.enter_async_context(authorizer.admit(f"Bearer {other}", READERS))
            with pytest.raises(TooManyCalls):
                await calls.enter_async_context(authorizer.admit("Bearer ada", READERS))
        async with authorizer.admit("Bearer ada", READERS) as caller:
            return caller.name

    assert asyncio.run(fill()) == "ada"
