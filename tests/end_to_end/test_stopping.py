"""Work that ignores SIGTERM can be ended, and work that has finished is not run again."""

import contextlib

import pytest

from instance_manager import Workload
from instance_manager.common import procfs
from tests.support.processes import Site
from tests.support.slow import slow
from tests.support.waiting import wait_until

DEAF = ["sh", "-c", "trap '' TERM; echo $$; sleep 60"]


@pytest.fixture(scope="module")
def capped_site(tmp_path_factory):
    with contextlib.closing(Site(tmp_path_factory.mktemp("capped"), forks=True)) as site:
        (site.folder / "gim.yaml").write_text("queue: {max_grace: 0.2s}\n")
        site.up("--config", site.folder / "gim.yaml")
        yield site


def start_deaf(site, **options):
    """The job, and the PID of its command."""
    client = site.client()
    job = client.submit(DEAF, gpus=4, grace="36500d", working_dir=site.folder, **options)
    return job, int(next(client.logs(job, follow=True)))


def test_a_forced_cancel_ends_what_a_plain_one_cannot(capped_site):
    job, pid = start_deaf(capped_site)
    capped_site.out("cancel", job.id)
    assert procfs.find(pid)

    capped_site.out("cancel", "--force", job.id)

    assert capped_site.client().wait(job, timeout=30).state == Workload.CANCELLED
    assert not procfs.find(pid)


def test_max_grace_lets_a_preemptor_in(capped_site):
    client = capped_site.client()
    job, pid = start_deaf(capped_site, preemptible=True)

    urgent = client.submit(["true"], gpus=4, priority=1)

    assert client.wait(urgent, timeout=30).state == Workload.SUCCEEDED
    assert not procfs.find(pid)
    client.cancel(job, force=True)


def test_max_grace_holds_a_job_to_its_time_limit(capped_site):
    job, _ = start_deaf(capped_site, time="0.3s")

    (attempt,) = capped_site.client().wait(job, timeout=30).ended

    assert (attempt.exit.timed_out, attempt.exit.code) == (True, 137)


def test_max_grace_lets_a_drain_finish(capped_site):
    job, pid = start_deaf(capped_site)

    capped_site.out("drain", "a", "--deadline", "0s", "--wait")

    assert not procfs.find(pid)
    capped_site.client().cancel(job)
    capped_site.client().uncordon("a")


@pytest.mark.parametrize("absence", ["frozen", slow("down")])
def test_a_job_that_finished_unseen_does_not_run_again_after_a_drain(site, absence):
    site.server()
    agent, client = site.agent("a"), site.client()
    script = "echo $PPID | tee -a runs; until [ -e go ]; do sleep 0.01; done"
    job = client.submit(["sh", "-c", script], gpus=1, working_dir=site.folder)
    supervisor = int(next(client.logs(job, follow=True)))
    agent.freeze() if absence == "frozen" else agent.crash()
    (site.folder / "go").touch()
    wait_until(lambda: not procfs.find(supervisor))

    client.drain("a", deadline=0)
    wait_until(lambda: client.show(job).replicas[0].stop_cause)
    agent.thaw() if absence == "frozen" else site.agent("a")

    assert client.wait(job, timeout=30).state == Workload.SUCCEEDED
    assert (site.folder / "runs").read_text() == f"{supervisor}\n"
