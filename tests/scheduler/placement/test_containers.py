import pytest

from instance_manager.client.request import submission_of
from instance_manager.common.capabilities import CONTAINERS
from instance_manager.common.errors import InvalidInput
from instance_manager.state.specs import checked_spec, needs_restart
from instance_manager.v1.workload_pb2 import Mount, WorkloadSpec
from tests.support.cloud import CloudWorld, pool


def test_an_image_goes_only_to_a_node_with_a_runtime_that_allows_its_mounts(world):
    world.add_node("a", 2)
    job = world.submit(gpus=1, image="busybox", mount=["/data/sets:/in:ro"])
    assert "install Apptainer" in world.reason(job)

    world.add_node("a", 2, capabilities=[CONTAINERS], allowed_mounts=["/data/set"])
    assert "does not allow mounting /data/sets (see --allow-mount)" in world.reason(job)

    world.add_node("a", 2, capabilities=[CONTAINERS], allowed_mounts=["/data"])
    assert world.nodes_of(job) == ["a"]


def test_a_pool_whose_machines_have_no_runtime_launches_only_one_for_an_image():
    world = CloudWorld(pool(idle_timeout="1s"))
    job = world.submit(gpus=1, image="busybox", mount="/data")
    world.advance(120)
    assert (world.nodes_of(job), world.cloud.machines, world.cloud.calls["launch"]) == ([], {}, 1)


def spec_with(**options):
    return checked_spec(submission_of({"image": "busybox", **options}).spec)


def test_a_changed_image_or_mount_replaces_a_services_replicas():
    assert needs_restart(spec_with(), spec_with(image="busybox:2"))
    assert needs_restart(spec_with(mount="/data"), spec_with(mount="/data:ro"))


def test_a_mount_starts_from_the_current_folder_and_keeps_its_path(monkeypatch):
    monkeypatch.chdir("/usr/bin")
    assert list(spec_with(mount=["../lib/", "/data:/in:ro"]).mounts) == [
        Mount(source="/usr/lib", target="/usr/lib"),
        Mount(source="/data", target="/in", read_only=True),
    ]


@pytest.mark.parametrize("mount", ["", "/", "/a:b", "/a:/", "/a:/b:rx", ["/a:/c", "/b:/c"]])
def test_a_malformed_mount_is_refused(mount):
    with pytest.raises(InvalidInput, match="mount"):
        spec_with(mount=mount)


@pytest.mark.parametrize("source", ["/data/../etc", "/data/..", "data", "/a\nb"])
def test_the_server_refuses_a_source_that_is_not_a_plain_path(source):
    with pytest.raises(InvalidInput, match="must be absolute"):
        checked_spec(WorkloadSpec(image="busybox", mounts=[Mount(source=source)]))
