"""The image step against a real registry. Apptainer takes a third of a second to unpack even a tiny
image, so only the tests of unpacking run it here."""

import asyncio
import base64
import contextlib
import datetime
import errno
import functools
import ipaddress
import json
import os
import pwd
import shutil
import threading
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from instance_manager.agent.images import logins, pull, step, unpack
from instance_manager.agent.images import registry as client
from instance_manager.agent.images.cache import ImageCache
from instance_manager.agent.images.errors import Unreachable, UnusableHere
from instance_manager.agent.settings import AgentSettings
from instance_manager.common.errors import PermanentFailure
from instance_manager.common.images.reference import parse_image
from instance_manager.v1.agent_pb2 import Assignment
from instance_manager.v1.workload_pb2 import Environment
from tests.support.processes import processes_in
from tests.support.registry import (
    ARCHITECTURE,
    PASSWORD,
    USER,
    Registry,
    needs_apptainer,
    needs_registry,
)
from tests.support.registry_front import Front

pytestmark = needs_registry
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
LOGIN = {"APPTAINER_DOCKER_USERNAME": USER, "APPTAINER_DOCKER_PASSWORD": PASSWORD}


def in_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 60))

    return run


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry")) as registry:
        registry.public, registry.private = registry.push("public"), registry.push("private/app")
        yield registry


@pytest.fixture
def front(registry):
    with contextlib.closing(Front(registry)) as front:
        front.public, front.private = map(front.name_of, (registry.public, registry.private))
        yield front


@pytest.fixture
def node(tmp_path, monkeypatch):
    async def keep_manifest(apptainer, folder, target):
        entry = json.loads((folder / unpack.LAYOUT / "index.json").read_text())["manifests"][0]
        target.write_text(entry["digest"].ljust(2 * 2**20))

    monkeypatch.setattr(pull, "unpack", keep_manifest)
    monkeypatch.setattr(step, "_FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setenv("HOME", str(tmp_path))
    return Node(tmp_path)


class Node:
    def __init__(self, folder):
        self.folder, self.details, self.keys, self.count = folder, [], [], 0
        self.program = shutil.which("apptainer")
        self._build(2**30)

    def _build(self, limit):
        self.cache = ImageCache(self.folder / "images", limit, lambda k: setattr(self, "keys", k))
        settings = AgentSettings(self.folder, self.folder, allow_users=True)
        self.step = step.ImageStep(settings, lambda: self.program or "", self.cache)

    def restart(self, limit=2**30, running=()):
        self._build(limit)
        self.cache.load(running)

    async def get(self, image, owner="ann", variables=(), digest="", attempt_id=""):
        """Play the server too: take the digest that the step reports, and run it again."""
        self.count += 1
        assignment = Assignment(
            attempt_id=attempt_id or f"attempt-{self.count}",
            workload_id=str(self.count),
            owner=owner,
            owner_is_admin=True,
            image=image,
            image_digest=digest,
            environment=Environment(
                variables={"DOCKER_CONFIG": str(self.folder), **dict(variables)}
            ),
        )

        def tell(status):
            self.details.append(status.detail)
            if status.image_digest:
                assignment.image_digest = status.image_digest
                raise _Resolved

        with contextlib.suppress(_Resolved):
            return Path((await self.step.run(assignment, tell))["image_file"])
        return Path((await self.step.run(assignment, tell))["image_file"])

    async def leftovers(self):
        await self.cache.until_deleted()
        return list(self.folder.glob("images/work/*"))


class _Resolved(Exception):
    pass


def downloads(front):
    return [path for origin, path, _ in front.requests if origin == "storage"]


def hold_downloads(front):
    """Layers wait until the event that this returns is set."""
    going = threading.Event()
    front.intercept = lambda origin, _: origin == "storage" and not going.wait(30)
    return going


@in_a_loop
async def test_ten_attempts_pull_an_image_once(node, front):
    files = await asyncio.gather(*(node.get(front.public, f"user{n}") for n in range(10)))
    assert len(set(files)) == 1
    assert len(downloads(front)) == 2  # The config and one layer.
    assert parse_image(front.public).key in node.keys
    assert not await node.leftovers()


@in_a_loop
async def test_an_index_gives_the_image_for_this_architecture(node, registry):
    both = registry.push_index("both", {"s390x": {}, ARCHITECTURE: {}})
    assert (await node.get(both)).read_text().strip() == registry.digest(registry.public)
    for other in (registry.push_index("one", {"s390x": {}}), registry.push("x", (), "s390x")):
        with pytest.raises(UnusableHere, match=f"for linux/s390x.* is linux/{ARCHITECTURE}"):
            await node.get(other)


@in_a_loop
async def test_a_missing_image_fails_with_the_registrys_reason(node, registry):
    with pytest.raises(PermanentFailure, match=r"cannot pull .*:nope: .* 404: manifest unknown"):
        await node.get(f"{registry.public}:nope")


@in_a_loop
async def test_what_a_user_chooses_is_never_the_nodes_fault(node, front, monkeypatch):
    with pytest.raises(PermanentFailure, match="address is malformed"):
        await node.get(f"{'a' * 70}.localhost/app")
    account = pwd.struct_passwd(("", "", os.geteuid(), 0, "", str(node.folder), ""))
    assert await logins.find_login("r", {"DOCKER_CONFIG": "/" * 2**17}, account) == b""
    monkeypatch.setattr(pull, "find_manifest", lambda *_: {}["unforeseen"])
    with pytest.raises(UnusableHere, match="unexpected KeyError"):
        await node.get(front.public)


@in_a_loop
async def test_a_registrys_reason_is_short_plain_text(node, front):
    said = {"errors": [{"message": "\x1b[2Jno\nway" + "!" * 100_000}]}
    front.intercept = lambda _, handler: handler.answer(403, {}, said)
    with pytest.raises(PermanentFailure, match=r"403: \[2Jno way!") as failure:
        await node.get(front.public)
    assert str(failure.value).isprintable()
    assert len(str(failure.value)) < 500


@in_a_loop
async def test_a_login_goes_only_to_the_token_service(node, front):
    await node.get(front.private, variables=LOGIN)
    kinds = {(origin, header.partition(" ")[0]) for origin, _, header in front.requests}
    assert kinds == {("api", ""), ("api", "Bearer"), ("tokens", "Basic"), ("storage", "")}


@in_a_loop
async def test_a_realm_may_have_its_own_scope_and_no_service(node, front):
    front.challenge = f'Bearer realm="http://{front.tokens}/auth?scope=repository:a:pull,push"'
    assert (await node.get(front.private, variables=LOGIN)).exists()


@in_a_loop
async def test_a_wrong_password_is_not_repeated_in_the_error(node, front):
    with pytest.raises(PermanentFailure, match=rf"401: wrong login {USER}:\*\*\*; check"):
        await node.get(front.private, variables=LOGIN | {"APPTAINER_DOCKER_PASSWORD": "hunter2"})


@in_a_loop
async def test_a_registry_with_basic_authentication_takes_dockers_config(node, tmp_path):
    with Registry(tmp_path / "registry", private=True) as registry:
        image, auth = registry.push(), base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        (tmp_path / ".netrc").write_text(f"default login {USER} password {PASSWORD}")
        (config := tmp_path / "config.json").write_text(
            json.dumps({"auths": {"x": {"auth": auth}}})
        )
        with pytest.raises(PermanentFailure, match="401: authentication required"):
            await node.get(image)
        config.write_text(json.dumps({"auths": {f"https://{registry.host}/v1/": {"auth": auth}}}))
        assert (await node.get(image)).exists()


@pytest.mark.parametrize("entry", [{"auth": "YTpi"}, {"username": "a", "password": "b"}])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_dockers_config_may_hold_a_login_in_either_form(entry, encoding):
    config = {"auths": {"docker.io": {}, "https://index.docker.io/v1/": entry}}
    assert logins._login_in(json.dumps(config).encode(encoding), "docker.io") == b"a:b"


@needs_root
@in_a_loop
async def test_dockers_config_is_read_as_the_account(tmp_path):
    (config := tmp_path / "config.json").write_text('{"auths": {"r": {"auth": "YTpi"}}}')
    config.chmod(0o600)
    find = functools.partial(logins.find_login, "r", {"DOCKER_CONFIG": str(tmp_path)})
    assert await find(pwd.getpwuid(0)) == b"a:b"
    assert await find(pwd.getpwnam("nobody")) == b""


@in_a_loop
async def test_an_agent_that_runs_others_work_as_itself_lends_no_login(node, front, monkeypatch):
    auth = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
    (node.folder / "config.json").write_text(json.dumps({"auths": {front.host: {"auth": auth}}}))
    monkeypatch.setattr(step.exec_spec, "account_of", lambda _: pwd.getpwuid(os.geteuid()))
    environment = Environment(variables={"DOCKER_CONFIG": str(node.folder)})
    users = Assignment(owner="not-the-agent", image=front.private, environment=environment)
    with pytest.raises(PermanentFailure, match="401"):
        await node.step.run(users, lambda _: None)


@in_a_loop
async def test_one_users_pull_opens_the_image_to_nobody_else(node, front, registry):
    digest = registry.digest(registry.private)
    file = await node.get(front.private, "ann", LOGIN)
    for image in (front.private, f"{front.private}@{digest}"):
        with pytest.raises(PermanentFailure, match="access is denied"):
            await node.get(image, "bob", digest=digest)
    # The public repository has the same digest, and proves nothing about the private one.
    assert await node.get(f"{front.public}@{digest}", "bob") != file
    assert len(downloads(front)) == 4


@in_a_loop
async def test_a_remembered_proof_serves_only_its_owner_until_it_is_refused(
    node, front, registry, monkeypatch
):
    monkeypatch.setattr(step, "_RETRY_SECONDS", 0.03)
    get = functools.partial(node.get, front.private, digest=registry.digest(registry.private))
    file = await get("ann", LOGIN)
    node.restart()
    front.intercept = down = lambda _, handler: handler.answer(503)
    assert await get("ann") == file
    with pytest.raises(Unreachable, match=r"503.*gave up after"):
        await get("bob", LOGIN)
    front.intercept = lambda *_: False
    with pytest.raises(PermanentFailure):
        await get("ann")
    front.intercept = down
    with pytest.raises(Unreachable):
        await get("ann")


@in_a_loop
async def test_a_rate_limit_is_told_and_waited_out(node, front):
    front.intercept = lambda _, h: h.answer(429, {}, {"errors": [{"message": "slow down"}]})
    getting = asyncio.create_task(node.get(front.public))
    await until(lambda: any("429: slow down; trying again" in each for each in node.details))
    front.intercept = lambda *_: False
    assert (await getting).exists()


@in_a_loop
async def test_a_broken_download_goes_on_where_it_broke(node, front):
    ranges = []

    def break_off(origin, handler):
        if origin == "storage" and len((stored := front.stored(handler))[2]) > 600_000:
            ranges.append(handler.headers["Range"])
            return handler.answer(*stored[:2], stored[2][:300_000], length=len(stored[2]))
        return False

    front.intercept = break_off
    assert (await node.get(front.public)).exists()
    assert any(ranges)


@in_a_loop
async def test_a_layer_that_does_not_match_its_digest_is_refused(node, front):
    front.intercept = lambda o, h: o == "storage" and h.answer(200, {}, front.stored(h)[2][::-1])
    with pytest.raises(PermanentFailure, match="does not match its digest"):
        await node.get(front.public)
    assert not node.keys
    assert not await node.leftovers()


@in_a_loop
async def test_a_pull_goes_on_until_the_last_attempt_stops_wanting_it(node, front):
    going = hold_downloads(front)
    alone = asyncio.create_task(node.get(front.public))
    await until(lambda: downloads(front))
    alone.cancel()
    await until(lambda: not list(node.folder.glob("images/work/*")))
    first = asyncio.create_task(node.get(front.public))
    await until(lambda: len(downloads(front)) == 2)
    node.details.clear()
    second = asyncio.create_task(node.get(front.public, "bob"))
    await until(lambda: any("0% of" in each for each in node.details))
    first.cancel()
    going.set()
    assert (await second).exists()
    assert len(downloads(front)) == 3


@in_a_loop
async def test_a_pull_that_fails_with_one_login_is_tried_with_the_next(node, front):
    refusing = threading.Event()

    def refuse_the_first(origin, handler):
        if "/blobs/" in handler.path and handler.authorization.startswith(f"Bearer {USER}"):
            return refusing.wait(30) and handler.answer(403)
        return False

    front.intercept = refuse_the_first
    first = asyncio.create_task(node.get(front.private, "ann", LOGIN))
    await until(lambda: any("/blobs/" in path for _, path, _ in front.requests))
    node.details.clear()
    login = LOGIN | {"APPTAINER_DOCKER_USERNAME": "second"}
    second = asyncio.create_task(node.get(front.private, "bob", login))
    await until(lambda: any("0% of" in each for each in node.details))
    refusing.set()
    assert (await second).exists()
    with pytest.raises(PermanentFailure, match="403"):
        await first


@in_a_loop
async def test_the_cache_evicts_the_least_recently_used_of_what_is_idle(node, registry):
    a, b, c = registry.public, registry.private, registry.push("third")
    node.restart(limit=5 * 2**20)
    files = {image: await node.get(image, attempt_id=image) for image in (a, b, c)}
    assert all(file.exists() for file in files.values())
    node.restart(limit=5 * 2**20, running=[(i, str(files[i])) for i in (a, c)])
    assert [file.exists() for file in files.values()] == [True, False, True]
    node.step.release(c)
    node.step.release(a)
    await node.get(b)
    assert [file.exists() for file in files.values()] == [True, True, False]
    assert parse_image(c).key not in node.keys
    assert not await node.leftovers()


@pytest.mark.parametrize("limit", [2**10, 2 * 2**20 - 1])
@in_a_loop
async def test_an_image_over_the_whole_limit_says_so(node, registry, limit):
    node.restart(limit)
    with pytest.raises(UnusableHere, match="raise --image-cache"):
        await node.get(registry.public)
    assert not await node.leftovers()


@in_a_loop
async def test_a_disk_that_fills_stops_the_pull_as_the_nodes_fault(node, front, monkeypatch):
    monkeypatch.setattr(pull, "_DISK_CHECK_SECONDS", 0.01)
    going = hold_downloads(front)
    node.cache.spare_bytes = lambda: 0 if downloads(front) else 2**40
    with pytest.raises(OSError, match="is full") as failure:
        await node.get(front.public)
    going.set()
    assert failure.value.errno == errno.ENOSPC
    assert not await node.leftovers()
    with pytest.raises(OSError, match="is full"):
        node.cache.check_room()
    node.cache.spare_bytes = lambda: 1
    node.cache.check_room()


@pytest.mark.parametrize("spare", [2**10, 2**25])
@in_a_loop
async def test_an_image_that_takes_all_the_room_is_itself_at_fault(
    node, registry, monkeypatch, spare
):
    async def run_out(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pull, "unpack", run_out)
    node.cache.spare_bytes = lambda: spare
    with pytest.raises(UnusableHere, match="does not fit in the"):
        await node.get(registry.public)
    node.cache.spare_bytes = lambda: 0
    node.cache.check_room()


@in_a_loop
async def test_tls_needs_a_trusted_certificate_and_is_never_left(
    node, registry, tmp_path, monkeypatch, request
):
    monkeypatch.setattr(step, "_RETRY_SECONDS", 0)
    request.addfinalizer(client._tls_context.cache_clear)
    with contextlib.closing(Front(registry, _certificate(tmp_path / "tls.pem"))) as front:
        with pytest.raises(Unreachable, match="certificate is not trusted"):
            await node.get(front.name_of(registry.public))
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "tls.pem"))
        client._tls_context.cache_clear()
        monkeypatch.setattr(client, "is_loopback", lambda _: False)
        monkeypatch.setenv("no_proxy", "*")
        assert (await node.get(front.name_of(registry.public))).exists()
        front.challenge = f'Bearer realm="http://{registry.host}/token"'
        with pytest.raises(PermanentFailure, match="without HTTPS"):
            await node.get(front.name_of(registry.private), variables=LOGIN)


@in_a_loop
async def test_a_remote_registry_gets_plain_http_only_if_named_and_uses_the_proxy(
    registry, front, monkeypatch
):
    monkeypatch.setattr(client, "is_loopback", lambda _: False)
    for name in ("http_proxy", "https_proxy", "no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "")

    async def resolve(*insecure):
        async with client.Repository(parse_image(registry.public), None, insecure) as repository:
            return await repository.resolve("latest")

    with pytest.raises(Unreachable, match="--insecure-registry"):
        await resolve(front.host)
    assert await resolve(registry.host) == registry.digest(registry.public)
    monkeypatch.setenv("http_proxy", f"http://{front.host}")
    front.intercept = lambda _, handler: handler.answer(502)
    with pytest.raises(Unreachable, match="502"):
        await resolve(registry.host)
    assert front.requests[0][1].startswith(f"http://{registry.host}/v2/")


@needs_apptainer
@in_a_loop
async def test_apptainer_unpacks_an_image_in_dockers_own_format(node, registry, monkeypatch):
    monkeypatch.setattr(pull, "unpack", unpack.unpack)
    file = await node.get(registry.push("older", docker_format=True))
    assert b"SIF_MAGIC" in file.read_bytes()[:64]
    assert file.stat().st_uid == os.geteuid()
    assert not await node.leftovers()


@in_a_loop
async def test_unpacking_has_no_privilege_or_login_and_ends_with_the_pull(node, front, monkeypatch):
    monkeypatch.setattr(pull, "unpack", unpack.unpack)
    node.program = "/bin/sh"
    script = "(id -u; env; cat /proc/net/dev) >seen.new; sleep 600 & mv seen.new seen; wait"
    tethered = unpack.subprocesses.tethered
    monkeypatch.setattr(
        unpack.subprocesses,
        "tethered",
        lambda words, **more: tethered([*words[: words.index("--silent")], "-c", script], **more),
    )
    getting = asyncio.create_task(node.get(front.private, variables=LOGIN))
    await until(lambda: list(node.folder.glob("images/work/*/seen")))
    seen = next(node.folder.glob("images/work/*/seen"))
    text, inode = seen.read_text(), seen.parent.stat().st_ino
    assert int(text.split()[0]) == (os.geteuid() or pwd.getpwnam("nobody").pw_uid)
    assert PASSWORD not in text
    if os.geteuid() == 0:
        assert "eth0" not in text
    inside = [p for p in processes_in("/var/tmp") + processes_in(node.folder) if _cwd(p) == inode]
    assert inside
    getting.cancel()
    await until(lambda: not any(_cwd(process) for process in inside))
    await until(lambda: not list(node.folder.glob("images/work/*")))


def _cwd(process):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process.pid}/cwd").stat().st_ino


def _certificate(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    day, address = datetime.timedelta(1), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([address]), critical=False)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + private)
    return path
