"""Containers together with the accounting of GPUs, and with isolation."""

import pytest

from instance_manager.common.units import GIB
from tests.agent.harness import job
from tests.support.cgroups import group_of, needs_cgroups
from tests.support.registry import needs_apptainer, needs_registry

pytestmark = [needs_apptainer, needs_registry, pytest.mark.slow]


def test_a_containers_use_of_a_gpu_counts_against_its_claim(server, start_agent, driver, image):
    start_agent(fake_gpus="", variables=driver.variables, probe_seconds=0.05)
    claim = {"gpus": driver.uuids[:1], "memory": GIB, "stop_over_claim": True}
    server.assign(job("greedy", "sleep 60 & echo $!; wait", **claim, **image))

    driver.set(0, processes={int(server.first_line("greedy")): 2 * GIB})

    assert "used 2 GiB" in server.ended("greedy").exit.reason
    assert not server.inventory.gpus[0].foreign_pids


@needs_cgroups
def test_a_container_runs_in_its_attempts_group_and_leaves_none(server, start_agent, image):
    start_agent(isolate=["gpus"])
    server.assign(job("held", "echo $$; exec sleep 60", gpus=server.uuids[:1], **image))
    group = group_of(int(server.first_line("held")))
    assert group.name == "attempt-held"

    server.assign()

    assert server.ended("held").exit.code == 143
    assert not group.exists()
