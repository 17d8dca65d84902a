import pytest

from instance_manager.common import pacing
from instance_manager.common.pacing import CpuPacer


class Time:
    def __init__(self):
        self.now = self.cpu = 0.0

    def monotonic(self):
        return self.now

    def thread_time(self):
        return self.cpu


@pytest.fixture
def time(monkeypatch):
    monkeypatch.setattr(pacing, "time", fake := Time())
    return fake


def take_turns(pacer, time, count, cost, blocked=0):
    """The pause before each turn."""
    pauses = []
    for _ in range(count):
        pauses.append(pacer.pause())
        time.now += pauses[-1]
        with pacer.turn():
            time.now += cost + blocked
            time.cpu += cost
    return pauses


@pytest.fixture
def pacer():
    return CpuPacer(share=0.1, burst_seconds=10, longest_interval=30)


def test_a_burst_is_free_and_steady_work_is_kept_to_its_share(pacer, time):
    pauses = take_turns(pacer, time, 100, cost=1)

    assert pauses[:11] == [0] * 11
    assert pauses[-80:] == pytest.approx([9] * 80)


def test_a_quiet_spell_earns_one_burst_however_long_it_is(pacer, time):
    first = take_turns(pacer, time, 30, cost=1)
    time.now += 10**6

    assert take_turns(pacer, time, 30, cost=1) == pytest.approx(first)


def test_long_turns_are_not_slowed_and_leave_no_debt(pacer, time):
    assert take_turns(pacer, time, 50, cost=40) == [0] * 50
    assert max(take_turns(pacer, time, 50, cost=1)) == pytest.approx(9)


def test_time_spent_blocked_counts_as_a_pause(pacer, time):
    assert take_turns(pacer, time, 100, cost=1, blocked=9) == [0] * 100


def test_a_turn_that_fails_is_charged_too(pacer, time):
    with pytest.raises(KeyError), pacer.turn():
        time.cpu += 12
        raise KeyError

    assert (pacer.last_cost, pacer.pause()) == (12, pytest.approx(20))
