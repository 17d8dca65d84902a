import pytest

from instance_manager import PermissionDenied, WrongState
from instance_manager.controller.commands.auth import Caller
from instance_manager.controller.commands.rollback import roll_back
from instance_manager.server.files.access import trees_of
from instance_manager.state.tables import ENVIRONMENTS, IMAGE_PINS
from instance_manager.v1.workload_pb2 import WorkloadSpec
from tests.support.world import ADMIN, submission


def version(world, name, **options):
    service = world.serve(command=[name], env={"VERSION": name}, **options)
    world.advance(10)
    return service


def go_back(world, key=""):
    roll_back(world.loop.cluster, "web", ADMIN, key)
    world.advance(10)


def stored(world, table):
    return {key: entry.value for key, entry in world.storage.get_all(table.name)[0].items()}


def test_after_a_finished_roll_out_the_version_goes_back_and_the_services_settings_stay(world):
    world.add_node("a", 4)
    version(world, "one", gpus=1, port=True, public=True)
    service = version(world, "two", port=True, replicas=2, callers=["ann"], labels={"a": "b"})

    go_back(world)

    spec, start = world.get(service).spec, world.starts[-1]
    assert (spec.replicas, spec.public, spec.callers, spec.labels) == (
        2,
        False,
        ["ann"],
        {"a": "b"},
    )
    assert (start.command, start.environment.variables["VERSION"]) == (["one"], "one")
    assert len(world.gpus_of(service)) == 2


def test_in_a_stall_old_replicas_are_left_alone_and_the_next_roll_back_goes_further(world):
    world.add_node("a")
    version(world, "one")
    healthy = world.attempts_of(service := version(world, "two"))
    version(world, "never-ready")

    go_back(world)
    assert (world.attempts_of(service), world.get(service).spec.command) == (healthy, ["two"])
    go_back(world)
    assert world.starts[-1].command == ["one"]


def test_a_repeated_call_does_not_flip_twice_and_a_new_one_does(world):
    world.add_node("a")
    version(world, "one")
    service = version(world, "two")

    go_back(world, "key")
    world.restart()
    go_back(world, "key")
    assert world.get(service).spec.command == ["one"]
    go_back(world, "another")
    assert world.get(service).spec.command == ["two"]


def test_the_kept_version_has_its_upload_and_digest_until_the_service_ends(world):
    world.add_node("a", capabilities=["containers", "upload"])
    spec, environment = submission(kind="service", name="web", image="app:1", env={"A": "b"})
    spec.upload = "a" * 64
    service = world.loop.workloads.submit([(spec, environment)], ADMIN)[0].id
    world.storage.update(IMAGE_PINS.name, f"{service}/0", digest := "sha256:" + "0" * 64)
    world.advance(5)
    version(world, "two")
    assert trees_of(world.get(service)) == {spec.upload}

    go_back(world)
    assert (world.starts[-1].image_digest, world.starts[-1].upload) == (digest, spec.upload)
    assert stored(world, ENVIRONMENTS).keys() == {f"{service}/1", f"{service}/2"}

    world.cancel(service)
    assert (
        stored(world, ENVIRONMENTS).keys() == stored(world, IMAGE_PINS).keys() == {f"{service}/2"}
    )
    assert world.get(service).revisions.previous_spec == WorkloadSpec()


def test_what_cannot_be_rolled_back_is_refused_and_left_as_it_was(world):
    world.add_node("a")
    world.add_node("b")
    job, service = world.submit(), version(world, "one", nodes=2)
    with pytest.raises(WrongState, match="no earlier version"):
        go_back(world)
    version(world, "two", gpus=1, replicas=1500)

    with pytest.raises(WrongState, match="does not suit the service's present settings"):
        go_back(world)
    with pytest.raises(WrongState, match="not a live service"):
        roll_back(world.loop.cluster, job, ADMIN)
    with pytest.raises(PermissionDenied):
        roll_back(world.loop.cluster, service, Caller("ann", False))
    assert world.get(service).revision == 1


def test_an_empty_environment_goes_back_and_one_that_an_earlier_server_deleted_does_not(world):
    world.add_node("a")
    spec, environment = submission(kind="service", name="web", command=["one"])
    environment.Clear()
    service = world.loop.workloads.submit([(spec, environment)], ADMIN)[0].id
    world.advance(5)
    version(world, "two")

    go_back(world)
    assert "VERSION" not in world.starts[-1].environment.variables
    world.storage.commit([ENVIRONMENTS.delete(f"{service}/1")])
    with pytest.raises(WrongState, match="no earlier version"):
        go_back(world)
