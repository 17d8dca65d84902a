import pytest

from instance_manager.common.capabilities import AGENT_CAPABILITIES
from instance_manager.controller.agents.assignments import assignments_for
from instance_manager.controller.agents.outputs_and_warnings import add_output_files
from instance_manager.controller.commands.signals import obstacle
from instance_manager.v1.agent_pb2 import Assignment
from instance_manager.v1.workload_pb2 import Part


def spanning(world, **options):
    for name in "ab":
        world.add_node(name, 1, capabilities=tuple(AGENT_CAPABILITIES))
    return world.get(world.submit(gpus=1, nodes=2, **options))


@pytest.mark.parametrize(
    ("options", "second"),
    [
        ({"error": "%n.err"}, Assignment(error="1.err", truncate=True)),
        ({"error": "all.err"}, Assignment(error="all.err")),
        ({"error": "%n.err", "lead_only": True}, Assignment()),
    ],
)
def test_no_part_empties_its_leads_file(world, options, second):
    job, parts = spanning(world, truncate=True, **options), [Assignment(), Assignment()]
    for rank, assignment in enumerate(parts):
        add_output_files(assignment, job.spec, job, job.replicas[0], rank)
    assert parts[0].truncate and parts[1] == second


def test_the_other_parts_are_given_the_leads_timer(world):
    job = spanning(world, time="1h", warn_signal="USR1@90s")
    lead, other = job.replicas[0].parts
    sets = assignments_for(world.storage, world.snapshot, ["a", "b"])
    timer = sets[other.node].assignments[0].lead_timer
    assert (timer.started_at, timer.time_limit_seconds) == (lead.started_at, 3600)
    assert not sets[lead.node].assignments[0].HasField("lead_timer")


def test_an_old_agent_or_supervisor_is_not_asked_for_a_signal(world):
    world.add_node("old", capabilities=())
    world.add_node("new", capabilities=tuple(AGENT_CAPABILITIES))
    assert "agent is too old" in obstacle(world.snapshot, Part(node="old"))
    assert "supervisor is too old" in obstacle(
        world.snapshot, Part(node="new", supervisor_version=2)
    )
    assert not obstacle(world.snapshot, Part(node="new", supervisor_version=3))
