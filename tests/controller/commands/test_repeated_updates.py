"""A submit that only updates services is carried out once, like one that makes workloads."""

import pytest

from instance_manager import AlreadyExists
from instance_manager.controller.commands.auth import Caller
from instance_manager.controller.commands.rollback import roll_back
from instance_manager.controller.commands.submit import UPDATE_KEYS_KEPT
from instance_manager.state.tables import SUBMIT_KEYS
from tests.support.world import ADMIN, submission

ANN = Caller("ann", is_admin=False)


def version(command, name="web", **options):
    return submission(kind="service", name=name, command=[command], **options)


def apply(world, key, *submissions, caller=ADMIN):
    made = world.loop.workloads.submit(submissions, caller, True, key)
    world.advance(10)
    return [workload.id for workload in made]


def stored_keys(world):
    return set(world.storage.get_all(SUBMIT_KEYS.name)[0])


@pytest.fixture
def service(world):
    world.add_node("a", 4)
    return apply(world, "", version("one"), caller=ANN)[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda world, service: roll_back(world.loop.cluster, service, ANN),
        lambda world, service: apply(world, "other", version("three")),
        lambda world, service: world.scale(service, 3),
        lambda world, service: world.cancel(service),
    ],
    ids=["roll-back", "apply", "scale", "cancel"],
)
def test_a_repeat_does_not_undo_a_later_change(world, service, change):
    apply(world, "k", version("two"))
    change(world, service)
    world.advance(10)
    before, live = world.get(service), set(world.snapshot.workloads)

    assert apply(world, "k", version("two")) == [service]
    assert (world.get(service), set(world.snapshot.workloads)) == (before, live)


def test_the_key_covers_every_service_of_the_file_and_no_other_work(world, service):
    apply(world, "", version("one", "api"))
    ids = apply(world, "k", version("one"), version("two", "api"))
    apply(world, "", version("three"), version("three", "api"))

    assert apply(world, "k", version("one"), version("two", "api")) == ids
    assert [world.get(key).spec.command for key in ids] == [["three"], ["three"]]
    with pytest.raises(AlreadyExists):
        apply(world, "k", version("four"))


def test_only_the_latest_keys_are_kept_but_one_that_made_a_job_lasts_with_it(world, service):
    ids = apply(world, "mixed", version("two"), submission())
    for number in range(UPDATE_KEYS_KEPT + 3):
        apply(world, f"k{number}", version("two", priority=number + 1))

    assert len(stored_keys(world)) == UPDATE_KEYS_KEPT + 1
    assert apply(world, "mixed", version("two"), submission()) == ids


def test_keys_are_purged_with_the_service_whoever_used_them(world, service):
    world.configure(keep_finished="1h")
    apply(world, "k", version("two"), caller=ANN)
    apply(world, "k", version("three"))
    assert len(stored_keys(world)) == 2

    world.cancel(service)
    world.advance(10)
    world.clock.now += 3 * 3600
    world.settle()

    assert stored_keys(world) == set()
