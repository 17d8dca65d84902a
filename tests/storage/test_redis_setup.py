"""Redis as people run it: logins, TLS, sharing, memory limits and persistence."""

import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote

import pytest

from gim_storage import (
    EntryAt,
    InMemoryStorage,
    StoreFull,
    StoreUnavailable,
    TooFarBehind,
    UnusableStore,
    Write,
    open_storage,
)
from gim_storage.backup import restore_backup, write_backup
from tests.storage.proxy import Proxy
from tests.support.redis import DURABLE, free_port
from tests.support.waiting import wait_until

PASSWORD = "p@ss/w:rd#?%41"


def documented_acl():
    manual = (Path(__file__).parents[2] / "docs" / "store.md").read_text()
    return re.search(r"^user gim on >PASSWORD (.*)$", manual, re.MULTILINE)[1]


def dump(server):
    return {key: server.client.dump(key) for key in server.client.scan_iter()}


def test_a_password_works_in_the_url_or_from_a_file(start_redis, tmp_path):
    server = start_redis(password=PASSWORD)
    (tmp_path / "password").write_text(f"{PASSWORD}\r\n")
    with open_storage(f"redis://:{quote(PASSWORD, safe='')}@127.0.0.1:{server.port}") as store:
        store.update("t", "k", b"")
    with open_storage(f"{server.url}?password_file={tmp_path}/password") as store:
        assert store.get_version() == 1


def test_valkey_and_socket_urls_reach_the_same_store(start_redis):
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        server = start_redis(f'unixsocket "{folder}/a b"', password="secret")
        with open_storage(f"valkey://:secret@127.0.0.1:{server.port}/2") as store:
            store.update("t", "k", b"v")
        with open_storage(f"unix://:secret@{folder}/a%20b?db=2") as store:
            assert store.get_all("t") == ({"k": (b"v", 1)}, 1)
            assert store.update("t", "k", b"w").success
        with pytest.raises(StoreUnavailable, match=f"Redis at {folder}/gone is not available"):
            open_storage(f"unix://{folder}/gone")


def test_every_node_of_a_redis_cluster_is_refused_by_name(start_redis):
    bus = free_port()
    owner, other = (
        start_redis("cluster-enabled yes", f"cluster-port {port}") for port in (bus, free_port())
    )

    def assert_refused(url):
        with pytest.raises(UnusableStore, match="Redis Cluster"):
            open_storage(url)

    assert_refused(owner.url)  # The cluster is not formed yet.
    owner.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    other.client.execute_command("CLUSTER", "MEET", "127.0.0.1", owner.port, bus)
    for node in (owner, other):
        info = functools.partial(node.client.execute_command, "CLUSTER INFO")
        wait_until(lambda info=info: info()["cluster_state"] == "ok", pause=0.05)
        assert_refused(node.url)
        assert node.client.dbsize() == 0
    # Redis names the cluster as the reason, and Valkey 9 the database.
    with pytest.raises(UnusableStore, match=r"Redis Cluster|no database"):
        open_storage(f"{owner.url}/1")


@pytest.mark.parametrize("login", ["", ":hunter2@", "nobody:hunter2@"])
def test_a_wrong_login_is_refused_without_showing_the_password(start_redis, login):
    server = start_redis(password=PASSWORD)
    with pytest.raises(UnusableStore, match="refused the login") as refusal:
        open_storage(f"redis://{login}127.0.0.1:{server.port}")
    assert "hunter2" not in str(refusal.value)


def test_the_documented_acl_is_enough_for_everything(start_redis, tmp_path):
    server = start_redis(f"user gim on >secret {documented_acl()}", *DURABLE)
    source = InMemoryStorage()
    source.batch_update("t", {str(number): b"" for number in range(600)})
    write_backup(source, tmp_path / "in")
    with Proxy(server.port) as proxy:
        url = f"redis://gim:secret@127.0.0.1:{proxy.port}/3?feed_commits=1"
        with open_storage(url) as store:
            version = restore_backup(tmp_path / "in", store).version
            proxy.on_next_script = "lose the reply"
            assert store.commit([Write("u", "k", b"")], [EntryAt("t", "0", 1)]).success
            assert len(store.get_all("u")[0]) == len(store.get("u", ["k"])[0]) == 1
            assert store.batch_update("u", deletion=["k"]).success
            assert store.changes(version + 1)[1] == store.changes(version + 2, timeout=0.01)[1]
            assert write_backup(store, tmp_path / "out").entries == 600
    denied = {entry["object"] for entry in server.client.acl_log()}
    assert denied <= {"config|get", "client|setinfo"}  # Both are optional.


@pytest.mark.parametrize("command", ["hdel", "info", "evalsha"])
def test_a_user_who_lacks_a_command_is_refused_before_any_write(start_redis, command):
    server = start_redis(f"user gim on >secret {documented_acl()} -{command}")
    with pytest.raises(UnusableStore, match="grant the ACL"):
        open_storage(f"redis://gim:secret@127.0.0.1:{server.port}")
    assert dump(server) == {}


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls_checks_the_server_and_shows_a_client_certificate(start_redis, tmp_path):
    cert, key, port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port()
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", *request.split(), *names, "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    start_redis(
        f"tls-port {port}",
        f"tls-cert-file {cert}",
        f"tls-key-file {key}",
        f"tls-ca-cert-file {cert}",
    )
    identity = f"ssl_certfile={cert}&ssl_keyfile={key}"
    with open_storage(f"rediss://127.0.0.1:{port}?{identity}&ssl_ca_certs={cert}") as store:
        assert store.update("t", "k", b"").success
        assert store.changes(1, timeout=0.01) == ([], 1)
    for url in (f"127.0.0.1:{port}?{identity}", f"localhost:{port}?{identity}&ssl_ca_certs={cert}"):
        with pytest.raises(UnusableStore, match="not trusted"):
            open_storage(f"rediss://{url}")


def test_stores_share_a_server_each_under_one_hash_tag(start_redis):
    server = start_redis()
    with open_storage(server.url) as first, open_storage(f"{server.url}?prefix=b") as second:
        first.update("t", "k", b"")
        assert second.get_all("t") == ({}, 0)
    assert {key.partition(b":")[0] for key in dump(server)} == {b"{gim}", b"{b}"}


def test_a_commit_is_one_script_call_and_a_large_read_is_paged(start_redis):
    server = start_redis()
    with open_storage(server.url) as store:
        store.commit([])
        server.client.config_resetstat()
        store.batch_update("t", {str(number): b"" for number in range(5000)}, expected_version=1)
        assert server.client.info("stats")["total_writes_processed"] == 2  # One is the reset's.
        assert len(store.get_all("t")[0]) == 5000
    calls = server.client.info("commandstats")
    assert calls["cmdstat_hscan"]["calls"] >= 9
    assert "cmdstat_hgetall" not in calls


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-ttl"])
def test_a_server_that_may_evict_is_refused(start_redis, policy):
    server = start_redis(f"maxmemory-policy {policy}")
    with pytest.raises(UnusableStore, match="noeviction"):
        open_storage(server.url)
    assert dump(server) == {}


def test_a_replica_is_refused(start_redis):
    replica = start_redis(f"replicaof 127.0.0.1 {start_redis().port}")
    with pytest.raises(StoreUnavailable, match="is a replica"):
        open_storage(replica.url)


@pytest.mark.parametrize(
    ("config", "warning"),
    [((), "a restart loses"), (("appendonly yes",), "a power cut loses"), (DURABLE, None)],
)
def test_a_server_that_can_lose_commits_draws_a_warning(start_redis, caplog, config, warning):
    open_storage(start_redis(*config).url).close()
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])


def test_at_maxmemory_puts_are_refused_whole_while_reads_and_deletions_go_on(start_redis):
    server = start_redis()
    with open_storage(server.url) as store:
        store.update("a", "old", b"")
        server.client.config_set("maxmemory", 1)
        with pytest.raises(StoreFull, match="maxmemory"):
            store.commit([Write("a", "old", None), Write("b", "new", b"")])
        assert store.read({"a": None, "b": None}) == ({"a": {"old": (b"", 1)}, "b": {}}, 1)
        assert store.batch_update("a", deletion=["old"]) == (True, 2)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("HSET {gim}:head format 99", "has format 99"),
        ("SET {gim}:head other", "another program's data"),
        ("HDEL {gim}:head version", "damaged"),
        ("DEL {gim}:head", "damaged"),
        ("SET {gim}:table:b other", "another program's data"),
        ("XADD {gim}:feed 99-0 a b", "damaged"),
    ],
)
def test_wrong_data_under_the_prefix_is_refused_and_left_untouched(start_redis, command, message):
    server = start_redis()
    with open_storage(server.url) as store:
        store.update("a", "k", b"1")
    server.client.execute_command(*command.split())
    before = dump(server)
    with pytest.raises(UnusableStore, match=message), open_storage(server.url) as store:
        store.commit([Write("a", "k", b"2"), Write("b", "k", b"2")])
    assert dump(server) == before


def test_a_hole_in_the_feed_is_not_skipped(start_redis):
    server = start_redis()
    with open_storage(server.url) as store:
        for _ in range(3):
            store.update("t", "k", b"")
        server.client.xdel("{gim}:feed", "2-0")
        with pytest.raises(TooFarBehind):
            store.changes(0)
