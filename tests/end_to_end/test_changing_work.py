"""Changing work that runs: its time limit, a restart, and cancelling by name."""

import contextlib
import json

import pytest

from instance_manager import Workload, WrongState
from tests.support.processes import Site, assert_one_line_error
from tests.support.waiting import wait_until

SLEEP = ["sleep", "600"]


@pytest.fixture(scope="module")
def own_site(tmp_path_factory):
    with contextlib.closing(Site(tmp_path_factory.mktemp("changing"), forks=True)) as site:
        site.up()
        yield site


@pytest.fixture
def site(own_site):
    yield own_site
    client = own_site.client()
    for workload in client.cancel_all(force=True):
        client.wait(workload, timeout=30)


def running(site, command=SLEEP, **options):
    client = site.client()
    job = client.submit(command, working_dir=site.folder, **options)
    return client.wait(job, until="running", timeout=30)


def test_a_shortened_time_limit_ends_a_running_job(site):
    job = running(site)
    site.out("update", job.id, "--time", "1s")
    assert site.client().wait(job, timeout=30).reason == "it reached its time limit of 1s"


def test_an_extended_job_outlives_its_first_limit(site):
    client, job = site.client(), running(site, time="3s")
    client.update(job, time="1h")

    witness = client.wait(running(site, time="3s"), timeout=30)
    assert witness.ended[0].exit.timed_out
    assert client.show(job).state == Workload.RUNNING


def test_cancelling_by_a_shared_name_names_the_others(site):
    older, newer = (running(site, name="train", gpus=1) for _ in range(2))

    first, second = site.gim("cancel", "train"), site.gim("cancel", "train")
    assert (first.returncode, second.returncode) == (0, 1)
    for done in (first, second):
        assert (
            f"means workload {newer.id}; unfinished work with the same name: {older.id}"
            in done.stderr
        )
    site.client().wait(newer, timeout=30)
    assert site.gim("cancel", "--force", "train").returncode == 1
    assert (
        site.gim("cancel", "--name", "train").stderr == f"gim: cancelled 1 workload: {older.id}\n"
    )


@pytest.mark.parametrize(
    "flags", [["--name", ""], ["--state", ""], [], ["--all-users"], ["1", "--name", "x"]]
)
def test_a_cancel_with_no_clear_subject_cancels_nothing(site, flags):
    job = site.client().submit(SLEEP, hold=True)
    assert_one_line_error(site.gim("cancel", *flags))
    assert site.client().show(job).state == Workload.HELD


def test_the_queue_says_that_a_job_was_preempted(site):
    victim = running(site, gpus=4, preemptible=True)
    running(site, gpus=4, priority=1)

    line = next(line for line in site.out("queue").splitlines() if line.startswith(victim.id))
    assert "preempted; " in line


def test_a_restart_replaces_every_replica_and_can_be_waited_for(site):
    client = site.client()
    options = {"kind": "service", "name": "web", "gpus": 2, "replicas": 2, "env": {"SECRET": "x"}}
    running(site, ["sh", "-c", "echo $SECRET; exec sleep 600"], **options)
    before = {replica.attempt_id for replica in client.show("web").replicas}

    site.out("restart", "web", "--wait")

    after = client.show("web")
    assert after.ready_replicas == 2 and before.isdisjoint(r.attempt_id for r in after.replicas)
    assert wait_until(lambda: b"".join(client.logs("web"))) == b"x\n"


def test_waiting_for_a_rollout_fails_when_the_new_version_does(site):
    def apply(command):
        (site.folder / "api.yaml").write_text(
            json.dumps({"kind": "service", "name": "api", "command": command})
        )
        return site.gim("apply", "-f", "api.yaml", "--wait")

    assert apply(SLEEP).returncode == 0
    assert_one_line_error(apply(["false"]), "is applied", "has stalled", "exited with code 1")
    assert site.client().show("api").ready_replicas


def test_a_new_service_that_crashes_just_after_its_start_has_not_rolled_out(site):
    command = ["sh", "-c", "sleep 0.5; exit 3"]
    service = site.client().submit(command, kind="service", name="flaky", working_dir=site.folder)

    with pytest.raises(WrongState, match="exited with code 3"):
        site.client().wait(service, until="rolled out", timeout=30)


def test_waiting_for_a_rollout_says_what_it_lacks(site):
    running(site, gpus=4)
    site.client().submit(SLEEP, kind="service", name="crowded", gpus=1)

    done = site.gim("wait", "--rolled-out", "crowded", "--timeout", "2s")
    assert done.returncode == 124 and "is waiting: 1 node: 0 GPUs free" in done.stderr


def test_waiting_for_a_rollout_with_no_replicas_warns_that_nothing_was_checked(site):
    site.client().submit(["false"], kind="service", name="asleep", replicas=0)

    done = site.gim("wait", "--rolled-out", "asleep")
    assert done.returncode == 0 and "this version is unchecked" in done.stderr


def test_a_job_has_no_rollout_and_a_wait_can_time_out(site):
    job = running(site)
    assert_one_line_error(site.gim("restart", job.id), "not a live service")
    assert_one_line_error(site.gim("wait", "--rolled-out", job.id), "not a service")
    assert site.gim("wait", "--timeout", "0.1s", job.id).returncode == 124


def test_a_job_too_long_for_the_pool_of_whole_cards_is_told_that_it_gets_a_slice(tmp_path):
    pool = {
        "name": "debug",
        "provider": "local",
        "gpus": "A100:1",
        "max_machines": 1,
        "max_time": "2h",
    }
    (config := tmp_path / "gim.json").write_text(json.dumps({"pools": [pool]}))
    with contextlib.closing(Site(tmp_path, forks=True)) as site:
        site.up("--config", config, "--fake-gpus", "A100 MIG 1g.5gb:1:5G")
        submit = ["submit", "--hold", "--gpus", "A100:1"]

        assert "gets a MIG slice" in site.gim(*submit, "true").stderr
        assert site.gim(*submit, "--time", "1h", "true").stderr == ""
