import pytest

from gim_storage import InMemoryStorage, StoreFull, StoreUnavailable, Write, open_storage
from gim_storage.wrapped import WrappedStorage
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.election import DEFAULT_TIMERS, LeaderElection, NotLeader
from tests.support.redis import DURABLE
from tests.support.world import FakeClock

WRITE = [Write("things", "key", b"")]


class Line(WrappedStorage):
    """One server's way to the store. The operations in `failing` raise its errors."""

    def __init__(self, inner):
        super().__init__(inner)
        self.failing = {}

    def cut(self):
        self.failing = dict.fromkeys(("read", "commit"), StoreUnavailable("the line is cut"))

    def around_call(self, operation, method, *arguments):
        if operation in self.failing:
            raise self.failing[operation]
        return method(*arguments)


class Server(LeaderElection):
    """Each has a clock of its own, which stands still unless the server runs."""

    def __init__(self, store, name):
        self.line, self.clock = Line(store), FakeClock()
        super().__init__(Cluster(self.line, self.clock), name)
        self.tick()


def run(seconds, *servers):
    for _ in range(int(seconds * 2)):
        for server in servers:
            server.clock.now += 0.5
            server.tick()


@pytest.fixture
def store():
    return InMemoryStorage()


@pytest.fixture
def pair(store):
    return Server(store, "first"), Server(store, "second")


def test_a_leader_that_beats_is_never_replaced(pair):
    leader, standby = pair
    term = leader.term

    run(60, leader, standby)

    assert term.commit(WRITE).success
    assert not standby.term


def test_a_standby_takes_over_after_the_silence_and_no_sooner(pair):
    _, standby = pair

    run(DEFAULT_TIMERS.timeout - 0.5, standby)
    assert not standby.term
    run(0.5, standby)
    assert standby.term


def test_only_one_of_two_standbys_takes_over(store, pair):
    standbys = pair[1], Server(store, "third")

    run(3 * DEFAULT_TIMERS.timeout, *standbys)

    assert [bool(server.term) for server in standbys] == [True, False]


def test_a_standby_takes_over_at_once_from_a_leader_that_resigns(pair):
    leader, standby = pair

    leader.resign()
    standby.tick()

    assert standby.term
    assert not leader.term


def test_a_restarted_leader_does_not_wait_for_itself(store, pair):
    assert Server(store, "first").term


def test_a_frozen_leader_commits_nothing_though_its_clock_stood_still(store, pair):
    leader, standby = pair
    term = leader.term
    run(DEFAULT_TIMERS.timeout, standby)
    version = store.get_version()

    with pytest.raises(NotLeader):
        term.commit(WRITE)
    leader.resign()

    assert store.get_version() == version
    assert standby.term.commit(WRITE).success


def test_a_frozen_leader_reads_nothing_to_act_on_once_replaced(pair):
    leader, standby = pair
    run(DEFAULT_TIMERS.timeout, standby)
    leader.clock.now += DEFAULT_TIMERS.timeout + 1

    with pytest.raises(NotLeader):
        leader.term.get_all("things")


def test_a_frozen_leader_that_nobody_replaced_carries_on(pair):
    leader, _ = pair
    leader.clock.now += 60

    assert leader.term.commit(WRITE).success


def test_a_leader_without_the_store_refuses_calls_and_then_steps_down(pair):
    leader, _ = pair
    leader.line.cut()

    run(1, leader)
    with pytest.raises(StoreUnavailable, match="the store is unavailable: the line is cut"):
        leader.term.commit(WRITE)
    run(DEFAULT_TIMERS.timeout, leader)
    assert (leader.term, leader.store_error) == (None, "the line is cut")


def test_an_outage_of_the_store_is_not_held_against_the_leader(pair):
    leader, standby = pair
    for server in pair:
        server.line.cut()
    run(60, leader, standby)

    for server in pair:
        server.line.failing.clear()
    run(0.5, standby, leader)

    assert (bool(leader.term), bool(standby.term), leader.store_error) == (True, False, "")


def test_a_leader_keeps_a_full_store_readable(pair):
    leader, _ = pair
    leader.line.failing["commit"] = StoreFull("no room")

    run(60, leader)

    assert leader.term.get_all("things")[0] == {}


def test_a_term_ends_when_redis_may_have_lost_commits(start_redis):
    redis = start_redis(*DURABLE)
    with open_storage(redis.url) as store:
        leader = Server(store, "first")
        term = leader.term

        redis.kill()
        redis.start()
        run(2, leader)

        assert term.is_over
        assert leader.term.commit(WRITE).success


def test_a_takeover_leaves_a_gap_in_the_ledger_only_after_an_earlier_release(store, pair):
    first, second = pair
    run(3, first, second)
    run(10, second)
    assert second.term and not store.get_all("ledger_gaps")[0]

    second.resign()
    store.update("leader", "beat", "")
    third = Server(store, "third")

    assert [float(gap.value) for gap in store.get_all("ledger_gaps")[0].values()] == [
        third.clock.now
    ]
