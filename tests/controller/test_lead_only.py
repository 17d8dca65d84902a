"""With `lead_only`, the other parts start first, only hold their claims, and end with the lead."""

import pytest

from instance_manager.v1.agent_pb2 import Report
from instance_manager.v1.workload_pb2 import Part, Workload
from tests.support.world import World

LOST_SECONDS = 125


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


def stop_the_other_part_and_lose_that_commit(world, job):
    """Returns the lead's node, whose agent has yet to reach the new leader."""
    lead, other = (part.node for part in world.get(job).replicas[0].parts)
    (status,) = world.attempts[other].values()
    status.state, status.exit.code = Part.ENDED, 143
    world.restart()
    world.silent.add(lead)
    world.advance(5)
    world.silent.clear()
    return lead


@pytest.mark.parametrize(("has_exited", "state"), [(1, Workload.SUCCEEDED), (0, Workload.FAILED)])
def test_a_new_leader_hears_from_the_lead_before_it_blames_another_part(world, has_exited, state):
    lead = stop_the_other_part_and_lose_that_commit(world, job := submit(world))
    assert world.get(job).state == Workload.RUNNING

    if has_exited:
        (status,) = world.attempts[lead].values()
        status.state, status.exit.code, status.exit.unprompted = Part.ENDED, 0, True
    world.advance(1)

    assert world.get(job).state == state


def test_a_report_from_before_the_failover_does_not_end_the_wait_for_the_lead(world):
    job = submit(world)
    before = world.snapshot.version
    lead = stop_the_other_part_and_lose_that_commit(world, job)

    # An agent stops listing an attempt once a set of assignments has left it out.
    world.loop.report(lead, Report(applied_version=before - 1))
    world.loop.run_once()
    (status,) = world.attempts[lead].values()
    status.state, status.exit.code, status.exit.unprompted = Part.ENDED, 0, True
    world.advance(1)

    assert world.get(job).state == Workload.SUCCEEDED


def test_the_wait_for_the_lead_ends_when_its_node_is_lost(world):
    lead = stop_the_other_part_and_lose_that_commit(world, job := submit(world))
    world.silent.add(lead)

    world.advance(2 * LOST_SECONDS)

    assert world.get(job).state == Workload.FAILED


def lose_the_other_node_as_the_lead_exits(world, job, unprompted=True):
    lead, other = (part.node for part in world.get(job).replicas[0].parts)
    world.silent.add(other)
    (status,) = world.attempts[lead].values()
    status.state, status.exit.code, status.exit.unprompted = Part.ENDED, 0, unprompted
    world.advance(LOST_SECONDS)


@pytest.mark.parametrize("retries", [0, 1])
def test_a_lead_that_exits_0_succeeds_though_another_node_is_then_lost(world, retries):
    job = submit(world, retries=retries)
    world.add_node("spare", 1)

    lose_the_other_node_as_the_lead_exits(world, job)

    ended = world.get(job)
    assert (ended.state, ended.exit_code, len(world.starts)) == (Workload.SUCCEEDED, 0, 2)
    assert ended.replicas[0].parts[1].state == Part.RUNNING  # A silent node keeps its claims.

    world.silent.clear()
    world.advance(5)

    ended = world.get(job)
    assert not ended.replicas
    assert [(each.stop_cause, each.exit.code) for each in ended.ended] == [(0, 0)]


def test_a_lead_that_was_told_to_stop_runs_again_after_the_loss(world):
    job = submit(world, retries=1)
    world.add_node("spare", 1)

    lose_the_other_node_as_the_lead_exits(world, job, unprompted=False)

    assert (world.get(job).state, len(world.starts)) == (Workload.RUNNING, 4)


def test_one_replicas_lead_does_not_end_the_job_for_the_others(world):
    for name in "cd":
        world.add_node(name, 1)
    job = submit(world, replicas=2, retries=1)
    world.add_node("spare", 1)

    lose_the_other_node_as_the_lead_exits(world, job)
    assert (world.get(job).state, len(world.starts)) == (Workload.RUNNING, 4)

    world.exit(job, replica=1)
    world.advance(1)
    assert world.get(job).state == Workload.SUCCEEDED
