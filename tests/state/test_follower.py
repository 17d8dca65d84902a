import pytest

from instance_manager.state.follower import Follower
from instance_manager.state.snapshot import SnapshotCache


def advanced(follower, snapshot):
    with follower.advance(snapshot) as changes:
        return changes


def test_it_lists_every_record_at_first_and_then_only_what_changed(world):
    world.add_node("a", 1)
    world.add_node("b")
    waiting, follower = world.submit(gpus=2), Follower()
    first = advanced(follower, world.snapshot)
    job = world.submit(gpus=1)
    second = advanced(follower, world.snapshot)

    assert (first.is_reset, first.workloads, first.nodes) == (True, {waiting}, {"a", "b"})
    assert second == ({job}, set(), set(), {"a"}, set(), False)


def test_a_job_is_special_until_the_change_that_makes_it_plain(world):
    world.add_node("a")
    first, follower = world.submit(), Follower()
    advanced(follower, world.snapshot)
    second = world.submit(after=[first])
    assert advanced(follower, world.snapshot).special == {second}
    world.exit(first)
    assert advanced(follower, world.snapshot).special == {second}
    world.exit(second)
    assert advanced(follower, world.snapshot).special == set()


def test_after_a_fresh_load_it_also_lists_the_records_that_have_gone(world):
    gone, kept, follower = world.submit(), world.submit(), Follower()
    advanced(follower, world.snapshot)
    world.cancel(gone)
    changes = advanced(follower, SnapshotCache(world.loop.cluster.id, world.storage).get())

    assert (changes.is_reset, changes.workloads) == (True, {gone, kept})


def test_after_the_cache_raises_it_lists_all_that_the_cache_may_hold(world):
    old, untouched, follower = world.submit(), world.submit(), Follower()
    advanced(follower, world.snapshot)
    world.cancel(old)
    passing = world.submit()
    with pytest.raises(ZeroDivisionError), follower.advance(world.snapshot):
        raise ZeroDivisionError
    world.cancel(passing)

    assert advanced(follower, world.snapshot).workloads == {old, untouched, passing}
    follower.reset()
    assert advanced(follower, world.snapshot).workloads == {untouched}
