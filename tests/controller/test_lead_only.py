"""With `lead_only`, the other parts start first, only hold their claims, and end with the lead."""

import pytest

from instance_manager.v1.workload_pb2 import Workload
from tests.support.world import World


@pytest.fixture
def world():
    world = World()
    world.add_node("a", 1, capabilities=["output-file", "signals"])
    world.add_node("b", 1, capabilities=["output-file", "signals"])
    return world


def submit(world, **options):
    return world.submit(nodes=2, gpus=1, lead_only=True, **options)


def test_the_command_starts_on_the_lead_once_the_others_run(world):
    world.silent.add("b")
    job = submit(world, time="1h", output="out", warn_signal="all:TERM@60s")
    assert (world.nodes_of(job), world.starts) == (["a", "b"], [])

    world.silent.clear()
    world.settle()

    other, lead = world.starts
    assert (lead.command, lead.time_limit_seconds, lead.output) == (["work"], 3600, "out")
    assert "work" not in other.command
    assert (other.output, len(other.claim.gpus)) == ("", 1)
    # The other part outlasts the lead, and its tasks get the warning.
    assert (other.time_limit_seconds, other.holds_only, lead.holds_only) == (0, True, False)
    assert other.warn_signal == lead.warn_signal


@pytest.mark.parametrize(("code", "state"), [(0, Workload.SUCCEEDED), (3, Workload.FAILED)])
def test_the_leads_exit_ends_the_job_once_the_others_have_stopped(world, code, state):
    job, world.obeys_stop = submit(world), False
    world.exit(job, code)
    assert not world.get(job).finished_at

    world.obeys_stop = True
    world.advance(1)

    ended = world.get(job)
    assert (ended.state, ended.exit_code, ended.ended[0].exit.code) == (state, code, code)


def test_the_loss_of_another_part_fails_it(world):
    world.exit(job := submit(world), 137, part=1)

    assert (world.get(job).state, world.get(job).ended[0].failed_part) == (Workload.FAILED, 1)
