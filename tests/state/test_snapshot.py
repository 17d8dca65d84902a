from instance_manager.state.snapshot import SnapshotCache, changes_between, claims_on
from tests.support.slow import slow_on_redis
from tests.support.world import World


def contents(snapshot):
    records = (snapshot.instances, snapshot.nodes, snapshot.workloads)
    return [*map(dict, records), {name: claims_on(snapshot, name) for name in snapshot.nodes}]


def test_a_snapshot_that_followed_the_feed_equals_a_fresh_one(storage):
    world = World(storage)
    world.add_node("a", 4)
    world.add_node("b", 4)
    service, job = world.serve(gpus=0.5, replicas=5), world.submit(gpus=2, nodes=2)
    world.scale(service, 3)
    world.exit(job, part=1)

    fresh = SnapshotCache(world.loop.cluster.id, storage).get()

    assert contents(world.snapshot) == contents(fresh)
    assert sum(len(claims_on(fresh, name)) for name in "ab") == 4


def test_a_snapshot_does_not_change_after_it_is_taken(world):
    world.add_node("a", 1)
    job = world.submit(gpus=1)
    snapshot = world.snapshot
    before = repr(contents(snapshot))

    world.exit(job)

    assert repr(contents(snapshot)) == before


def test_changes_name_only_what_changed(world):
    world.add_node("a", 1)
    world.add_node("b")
    older = world.snapshot

    job = world.submit(gpus=1)

    assert changes_between(older, world.snapshot) == ({job}, set(), set(), {"a"}, set())
    assert changes_between(World().snapshot, world.snapshot) is None


@slow_on_redis
def test_a_cache_that_fell_off_the_feed_loads_afresh(new_storage):
    world = World(new_storage(feed_commits=5))
    cache = SnapshotCache(world.loop.cluster.id, world.storage)
    older = cache.get()

    for _ in range(300):
        world.queue()

    assert len(cache.get().workloads) == 300
    assert changes_between(older, cache.get()) is None


def test_changes_are_the_same_whether_they_are_remembered_or_found_by_comparing(monkeypatch):
    def changes_in_a_new_world():
        world = World()
        for name in "abc":
            world.add_node(name, 1)
        _, cancelled = world.submit(gpus=1), world.submit(gpus=1)
        before = world.snapshot
        world.cancel(cancelled)
        world.submit(after=["1"])
        world.loop.fleet.cordon("c", True)
        return changes_between(before, world.snapshot)

    remembered = changes_in_a_new_world()
    monkeypatch.setattr("instance_manager.state.snapshot._REMEMBERED_REFRESHES", 1)

    assert remembered == changes_in_a_new_world() == ({"2", "3"}, {"c"}, set(), {"b", "c"}, {"3"})
