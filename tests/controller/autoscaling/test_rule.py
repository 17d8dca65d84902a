from instance_manager.controller.autoscaling.rule import History, decide, growth_limit, observe
from instance_manager.v1.workload_pb2 import Autoscale, WorkloadSpec


def counts(loads, count=1, start_up=0, min_replicas=0, **policy):
    """The count after each second's load."""
    policy = Autoscale(**{"max": 100, "target": 2, "idle_after_seconds": 600, **policy})
    history, found = History(known_since=0), [count] * (start_up + 1)
    for now, load in enumerate(loads):
        limit = growth_limit(min(found[-start_up - 1 :]), count)
        history = observe(history, now, load, policy.target, limit)
        spec = WorkloadSpec(replicas=count, min_replicas=min_replicas, autoscale=policy)
        found.append(count := change.replicas if (change := decide(spec, history, now)) else count)
    return found[start_up + 1 :]


def test_a_step_in_load_is_met_within_ten_seconds():
    found = counts([2] * 60 + [8] * 20)
    assert (found[59], found[60], found[69], found[-1]) == (1, 2, 4, 4)


def test_a_load_exactly_on_target_adds_no_replica():
    assert set(counts([0.9] * 70, count=3, target=0.3)) == {3}


def test_the_count_falls_five_minutes_after_the_load():
    found = counts([8] * 320 + [2] * 360, count=4)
    assert (found[320 + 295], found[-1]) == (4, 1)


def test_a_short_burst_keeps_its_replicas_for_a_minute():
    found = counts([2] * 300 + [8] * 10 + [2] * 80)
    assert (found[310 + 55], found[-1]) == (4, 2)


def test_a_backlog_that_builds_during_a_start_up_only_quadruples_the_count():
    # It grows for two minutes, and the new replicas clear it in a few seconds.
    found = counts([*range(10, 1210, 10), 600, 300, *[6] * 60], start_up=120)
    assert max(found[:120]) == 4
    assert max(found) < 8


def test_replicas_that_are_slow_to_start_are_kept_while_the_load_lasts():
    assert growth_limit(ready=0, count=9) == 9


def test_the_last_replica_stops_only_after_the_quiet_time():
    found = counts([0.01] + [0] * 400, idle_after_seconds=400)
    assert (found[399], found[400]) == (1, 0)


def test_a_short_quiet_time_goes_straight_to_the_minimum():
    assert counts([8, 0, 0], count=4, min=2, idle_after_seconds=2) == [4, 4, 2]


def test_the_count_stays_within_the_maximum():
    assert max(counts([1000] * 30, max=6)) == 6


def test_a_service_with_min_replicas_has_that_many_or_none():
    assert counts([0, 1, 0, 0], count=0, min_replicas=3, idle_after_seconds=2) == [0, 3, 3, 0]
