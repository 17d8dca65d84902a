"""A node's fault is not charged to the jobs that are sent to it."""

import pytest

from instance_manager import Workload
from tests.agent.small_disk import small_disk
from tests.agent.stand_in import StandIn
from tests.support.waiting import wait_until


def test_no_job_fails_of_a_full_disk_and_the_node_reopens(site):
    site.server()
    client = site.client()
    with small_disk(site.folder / "a" / "agent") as disk:
        site.agent("a", "--probe-every", "0.3s")
        site.agent("b")
        with disk.full():
            jobs = client.submit(["true"], gpus=1, array="1-20", inherit_env=False)
            assert client.wait(jobs, timeout=60).state == Workload.SUCCEEDED
            assert "No space left on device" in site.out("nodes")
        client.cordon("b")
        assert site.out("run", "printenv", "GIM_NODE") == "a\n"


@pytest.mark.slow
def test_no_job_fails_of_broken_cuda_and_the_gpus_reopen(site):
    driver = StandIn(site.folder, cards=2)
    site.env |= driver.variables
    site.server("--name", "a", "--probe-every", "0.2s", command="up")
    client, broken = site.client(), site.folder / "broken"
    broken.touch()
    driver.set_driver(cuda_init="!802")

    jobs = client.submit(["test", "!", "-e", str(broken)], gpus=1, array="1-20", inherit_env=False)

    wait_until(lambda: "Fabric Manager" in site.out("gpus"))
    wait_until(lambda: not any(job.replicas for job in client.queue()))
    broken.unlink()
    driver.set_driver(cuda_init=None)
    assert client.wait(jobs, timeout=30).state == Workload.SUCCEEDED
