import pytest

from instance_manager import InvalidInput
from instance_manager.state import history
from tests.support.world import World, latest_finished


def finished(world, project="", **labels):
    found = latest_finished(world.storage, world.clock.now, "", project, labels)
    return [workload.id for workload in found]


def test_the_history_lists_only_work_that_has_every_label(storage):
    world = World(storage)
    for labels in ({}, {"team": "a"}, {"team": "a", "run": ""}, {"team": "b"}):
        world.cancel(world.queue(labels=labels, project="p"))

    assert finished(world, "p") == ["4", "3", "2", "1"]
    assert finished(world, "p", team="a") == ["3", "2"]
    assert finished(world, team="a", run="") == ["3"]
    assert finished(world, team="") == []


def test_the_history_is_not_fooled_by_labels_with_one_checksum(world, monkeypatch):
    monkeypatch.setattr(history.zlib, "crc32", lambda _: 0)
    for team in "ab":
        world.cancel(world.queue(labels={"team": team}))

    assert finished(world, team="a") == ["1"]


def test_changing_only_its_labels_restarts_no_replica(world):
    world.add_node("a", 2)
    web = world.serve(gpus=1, labels={"stage": "test"})
    attempts = world.attempts_of(web)

    world.serve(gpus=1, labels={"stage": "live"})

    assert dict(world.get(web).spec.labels) == {"stage": "live"}
    assert (world.attempts_of(web), world.get(web).revision) == (attempts, 0)


@pytest.mark.parametrize(
    "labels",
    [
        ["team"],
        {"": "a"},
        {"a=b": "c"},
        {"a b": "c"},
        {"a": "x" * 257},
        {f"k{n}": "" for n in range(65)},
    ],
)
def test_bad_labels_are_refused(world, labels):
    with pytest.raises(InvalidInput, match="label"):
        world.queue(labels=labels)
