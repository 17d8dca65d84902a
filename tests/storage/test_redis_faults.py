"""Lost replies, restarts and failovers, on real servers."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import redis

from gim_storage import (
    ABSENT,
    EntryAt,
    NoResetSince,
    OutcomeUnknown,
    StoreAt,
    StoreUnavailable,
    TableUnchanged,
    TooFarBehind,
    Write,
    open_storage,
)
from tests.storage.proxy import Proxy
from tests.support.redis import DURABLE
from tests.support.waiting import wait_until


@pytest.fixture
def proxy(shared_redis):
    with Proxy(shared_redis.port) as proxy:
        yield proxy


@pytest.fixture
def store(proxy, shared_redis, redis_url):
    """A store at version 1, reached through the proxy."""
    url = redis_url.replace(shared_redis.url, f"redis://127.0.0.1:{proxy.port}")
    with open_storage(f"{url}&timeout=1") as store:
        store.commit([])
        yield store


@pytest.mark.parametrize("fault", ["lose the reply", "hold the request"])
@pytest.mark.parametrize("conditions", [[], [StoreAt(1)]], ids=["blind", "conditional"])
def test_a_commit_cut_off_on_the_way_applies_once(store, proxy, fault, conditions):
    proxy.on_next_script = fault
    assert store.commit([Write("t", "k", b"")], conditions) == (True, 2, ())
    assert proxy.on_next_script is None
    assert store.changes(1) == ([(2, "t", "k", b"")], 2)


def test_a_refusal_whose_reply_was_lost_is_still_a_refusal(store, proxy):
    proxy.on_next_script = "lose the reply"
    assert store.commit([Write("t", "k", b"")], [StoreAt(0)]) == (False, 1, (StoreAt(0),))


def test_a_request_that_arrives_after_it_was_given_up_does_nothing(store, proxy, redis_url):
    store.update("t", "k", b"first")
    proxy.on_next_script = "hold the request"
    assert not store.update("t", "k", b"late", insert_only=True).success
    with open_storage(redis_url) as other:
        other.batch_update("t", deletion=["k"])
    assert b"LATE" in proxy.deliver_held_request()
    assert store.get_all("t") == ({}, 3)


def test_a_commit_that_cannot_be_settled_has_an_unknown_outcome(store, proxy):
    proxy.on_next_script, proxy.then_refuse = "lose the reply", True
    with pytest.raises(OutcomeUnknown):
        store.update("t", "k", b"")
    proxy.then_refuse = False
    assert store.get_all("t") == ({"k": (b"", 2)}, 2)


def test_a_frozen_redis_leaves_the_outcome_unknown_and_applies_the_commit_once(start_redis):
    server = start_redis()
    with open_storage(f"{server.url}?timeout=0.5") as store:
        store.commit([])
        server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(OutcomeUnknown):
            store.update("t", "k", b"")
        server.process.send_signal(signal.SIGCONT)
        assert store.changes(1, timeout=30) == ([(2, "t", "k", b"")], 2)


def test_commits_fail_plainly_while_redis_is_down_and_work_once_it_is_back(start_redis):
    server = start_redis(*DURABLE)
    with open_storage(server.url) as store:
        store.update("t", "k", b"1")
        server.kill()
        with pytest.raises(StoreUnavailable):
            store.update("t", "k", b"2")
        server.start()
        assert store.update("t", "k", b"3", expected_entry_version=1).success


def assert_history_was_reset(store, lost):
    """`lost` is a version that was acknowledged, writing t/k, and then lost."""
    assert store.get_version() > lost
    with pytest.raises(TooFarBehind):
        store.changes(lost)
    stale = (NoResetSince(lost), TableUnchanged("t", lost), StoreAt(lost), EntryAt("t", "k", lost))
    assert store.commit([], stale).failed == stale
    _, version = store.get_all("t")
    assert store.commit([Write("t", "k", b"new")], [NoResetSince(version)]).success
    assert store.changes(version) == ([(version + 1, "t", "k", b"new")], version + 1)


@pytest.mark.parametrize("maxmemory", [0, 1], ids=["with room", "at maxmemory"])
def test_a_new_client_reuses_no_version_after_a_start_from_an_old_rdb(start_redis, maxmemory):
    server = start_redis()
    with open_storage(server.url) as store:
        store.update("t", "k", b"saved")
        server.client.save()
        lost = store.update("t", "k", b"lost").version
    server.kill()
    server.start()
    server.client.config_set("maxmemory", maxmemory)
    with open_storage(server.url) as store:
        assert store.get_all("t")[0] == {"k": (b"saved", 1)}
        server.client.config_set("maxmemory", 0)
        assert_history_was_reset(store, lost)


def test_a_client_notices_an_old_rdb_loaded_without_a_restart(start_redis):
    server = start_redis("enable-debug-command yes")
    with open_storage(server.url) as store:
        server.client.save()
        lost = store.update("t", "k", b"lost").version
        server.client.execute_command("DEBUG", "RELOAD", "NOSAVE")
        assert_history_was_reset(store, lost)


def test_a_client_notices_a_store_that_was_wiped_and_begun_again(start_redis):
    server = start_redis()
    with open_storage(server.url) as store:
        lost = store.update("t", "k", b"lost").version
        server.client.flushall()
        with open_storage(server.url) as newcomer:
            newcomer.update("t", "other", b"")
        assert_history_was_reset(store, lost)


def start_replica(start_redis, primary, *config, **options):
    replica = start_redis(f"replicaof 127.0.0.1 {primary.port}", *config, **options)
    wait_until(lambda: replica.client.info("replication")["master_link_status"] == "up")
    return replica


def test_a_commit_is_acknowledged_only_once_the_replicas_have_it(start_redis):
    primary = start_redis()
    replica = start_replica(start_redis, primary)
    with open_storage(f"{primary.url}?wait_replicas=1&wait_timeout=30") as store:
        store.update("t", "k", b"")
        assert replica.client.hexists("{gim}:table:t", "k")
    replica.process.send_signal(signal.SIGSTOP)
    with open_storage(f"{primary.url}?wait_replicas=1&wait_timeout=0.2") as store:
        with pytest.raises(OutcomeUnknown, match="only 0 of 1 replicas"):
            store.update("t", "k", b"")
        assert not store.update("t", "k", b"", ABSENT).success


def test_a_primary_short_of_replicas_refuses_commits_but_can_be_read(start_redis):
    server = start_redis()
    with open_storage(server.url) as store:
        server.client.config_set("min-replicas-to-write", 1)
        with pytest.raises(StoreUnavailable, match="min-replicas-to-write"):
            store.update("t", "k", b"")
        assert store.get_all("t") == ({}, 0)


def test_a_sentinel_failover_that_loses_commits_reuses_no_version(start_redis, tmp_path):
    primary = start_redis(password="data")
    replica = start_replica(start_redis, primary, "masterauth data", password="data")
    sentinel = start_redis(
        f"sentinel monitor main 127.0.0.1 {primary.port} 1",
        "sentinel auth-pass main data",
        "sentinel down-after-milliseconds main 1000",
        "sentinel failover-timeout main 2000",
        password="watch",
        sentinel=True,
    )
    (tmp_path / "password").write_text("watch")
    url = f"redis+sentinel://:data@127.0.0.1:{sentinel.port}/main"
    url += f"?sentinel_password_file={tmp_path}/password"

    def watch(since):
        with suppress(StoreUnavailable):
            watcher.changes(since, timeout=60)

    with open_storage(url) as store, open_storage(url) as watcher, ThreadPoolExecutor(1) as pool:
        kept = store.update("t", "k", b"kept").version
        wait_until(lambda: replica.client.hexists("{gim}:table:t", "k"))
        wait_until(lambda: sentinel.client.sentinel_slaves("main"))
        replica.client.config_set("masterauth", "wrong")  # Keeps it from catching up.
        primary.client.client_kill_filter(_type="slave")
        lost = store.update("t", "k", b"lost").version
        watching = pool.submit(wait_until, lambda: watch(lost))

        primary.kill()
        with pytest.raises(TooFarBehind):
            watching.result()
        assert store.get_all("t")[0] == {"k": (b"kept", kept)}
        assert_history_was_reset(store, lost)


@pytest.fixture
def watched_pair(start_redis):
    """A store on a primary, its replica, and a function that promotes that. The old primary stays
    up, and accepts commits until Sentinel demotes it."""
    replica = start_replica(start_redis, primary := start_redis())
    sentinel = start_redis(f"sentinel monitor main 127.0.0.1 {primary.port} 1", sentinel=True)

    def has_begun():
        with suppress(redis.ResponseError):  # It has yet to hear enough of the replica.
            return sentinel.client.sentinel_failover("main")

    def fail_over():
        wait_until(has_begun)
        wait_until(lambda: sentinel.client.sentinel_master("main")["port"] == replica.port)

    with open_storage(f"redis+sentinel://127.0.0.1:{sentinel.port}/main") as store:
        yield store, primary, replica, fail_over


def test_a_store_that_knows_of_the_new_primary_never_goes_back_to_the_old(watched_pair):
    store, _, replica, fail_over = watched_pair
    with store._link.connection() as slow, store._link.connection():
        fail_over()
        first = store.update("t", "k", b"first").version
        with pytest.raises(StoreUnavailable, match="replaced"):
            slow.call("PING")

    assert store.update("t", "k", b"second").version == first + 1
    assert replica.client.hget("{gim}:table:t", "k").endswith(b"second")


def test_a_store_leaves_a_replaced_primary_that_still_answers(watched_pair):
    store, primary, replica, fail_over = watched_pair
    primary.client.execute_command("ACL SETUSER default -slaveof -replicaof")
    fail_over()

    def commit_reaches_the_new_primary():
        store.update("t", "k", b"v")
        return replica.client.hexists("{gim}:table:t", "k")

    wait_until(commit_reaches_the_new_primary)
    assert primary.client.role()[0] == b"master"
