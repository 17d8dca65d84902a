"""Images from a registry to a process, through `gim` and a real Apptainer."""

import base64
import contextlib
import threading

import pytest

from instance_manager.v1.workload_pb2 import Part
from tests.support.processes import Site
from tests.support.registry import PASSWORD, USER, Registry, needs_apptainer, needs_registry
from tests.support.registry_front import Front
from tests.support.waiting import wait_until

pytestmark = [needs_apptainer, needs_registry, pytest.mark.slow]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    with (
        Registry(folder / "registry") as registry,
        contextlib.closing(Front(registry)) as front,
        contextlib.closing(Site(folder, forks=True)) as site,
    ):
        site.registry, site.front = registry, front
        site.server()
        site.node = site.agent("a")
        if not site.client().nodes()[0].node.inventory.container_runtime:
            pytest.skip("Apptainer does not work here")
        yield site


def test_an_array_keeps_its_image_when_the_tag_moves_during_a_pull_and_a_restart(site):
    registry, front, client, going = site.registry, site.front, site.client(), threading.Event()
    image = registry.push("private/app:1", {"version": "old"})
    digest, work = registry.digest(image), site.folder / "a/agent/images/work"
    front.intercept = lambda origin, _: origin == "storage" and not going.wait(60)
    login = {"APPTAINER_DOCKER_USERNAME": USER, "APPTAINER_DOCKER_PASSWORD": PASSWORD}
    options = {"image": front.name_of(image), "env": login, "gpus": 2}
    array = client.submit(["cat", "/version"], array="0-1", **options)
    wait_until(lambda: "0% of" in client.show(array.members[0]).reason)
    shown = site.out("show", array.members[0])
    assert f"pulling {options['image']}: 0% of" in shown
    assert digest in shown

    registry.push("private/app:1", {"version": "new"})
    site.node.crash()
    assert list(work.iterdir())
    site.node = site.agent("a")
    going.set()
    client.wait(array, timeout=120)
    assert [site.out("logs", member) for member in array.members] == ["old", "old"]
    wait_until(lambda: not list(work.iterdir()))
    secrets = PASSWORD.encode(), base64.b64encode(f"{USER}:{PASSWORD}".encode())
    for file in filter(
        lambda f: f.is_file(), (*site.folder.glob("*.log"), *work.parents[1].rglob("*"))
    ):
        assert not any(secret in file.read_bytes() for secret in secrets), file


def test_a_missing_image_fails_the_job_at_once_despite_its_retries(site):
    image = f"{site.registry.host}/absent"
    done = site.gim("run", "--image", image, "--retries", "5", "--name", "absent", "--", "true")
    assert done.returncode == 126
    assert f"cannot pull {image}: the registry answered 404: manifest unknown" in done.stderr
    assert site.client().show("absent").ended[0].failures == 1


def test_a_cancel_ends_the_wait_for_a_registry_that_is_down(site):
    site.front.intercept = lambda _, handler: handler.answer(503)
    client = site.client()
    job = client.submit(["true"], image=f"{site.front.host}/app", gpus=1)
    wait_until(lambda: "503: Service Unavailable; trying again" in client.show(job).reason)
    assert client.show(job).replicas[0].parts[0].state == Part.ASSIGNED
    client.cancel(job)
    assert client.wait(job, timeout=30).state == job.CANCELLED


def test_a_container_goes_on_from_its_kept_files(site, tmp_path):
    image, client = site.registry.push("kept:1", {"version": "1"}), site.client()
    script = "mkdir -p out; echo ran >> out/runs; [ $(wc -l < out/runs) = 2 ]"
    (code := tmp_path / "code").mkdir()
    (mounted := tmp_path / "mounted").mkdir()
    places = {"upload": {"upload": code}, "own": {"working_dir": mounted}, "scratch": {}}
    with contextlib.chdir("/usr"):  # It would hide the image's own, so it is never mounted.
        jobs = {
            name: client.submit(["sh", "-c", script], image=image, keep="out", retries=1, **place)
            for name, place in places.items()
        }

    for name, job in jobs.items():
        assert client.wait(job, timeout=120).exit_code == 0, name
        client.download(job, tmp_path / name)
        assert (tmp_path / name / "out/runs").read_text() == "ran\nran\n"
