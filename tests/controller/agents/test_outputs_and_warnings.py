import pytest

from instance_manager.common.capabilities import AGENT_CAPABILITIES
from instance_manager.controller.agents.delivery import Delivery
from instance_manager.controller.agents.outputs_and_warnings import add_output_files
from instance_manager.controller.commands.signals import obstacle
from instance_manager.v1.agent_pb2 import Assignment, LeadTimer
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


@pytest.mark.parametrize("lead_only", [False, True])
def test_the_other_part_is_sent_the_leads_timer_whichever_starts_first(world, lead_only):
    delivery, sent = Delivery(world.loop.cluster, world.loop.set_aside), {}
    for name in "ab":
        world.add_node(name, 1, capabilities=tuple(AGENT_CAPABILITIES))
        delivery.connect(name)
    world.silent |= {"a", "b"}
    job = world.submit(gpus=1, nodes=2, time="1h", warn_signal="USR1@90s", lead_only=lead_only)
    for name in "ba" if lead_only else "ab":
        sent |= delivery.next_sets(world.loop.config)[1]
        world.silent.remove(name)
        world.settle()
    sent |= delivery.next_sets(world.loop.config)[1]

    (lead,), (other,) = sent["a"].assignments, sent["b"].assignments
    started_at = world.get(job).replicas[0].parts[0].started_at
    assert other.action == Assignment.KEEP and not lead.HasField("lead_timer")
    assert other.lead_timer == LeadTimer(started_at=started_at, time_limit_seconds=3600)


def test_an_old_agent_or_supervisor_is_not_asked_for_a_signal(world):
    world.add_node("old", capabilities=())
    world.add_node("new", capabilities=tuple(AGENT_CAPABILITIES))
    assert "agent is too old" in obstacle(world.snapshot, Part(node="old"))
    assert "supervisor is too old" in obstacle(
        world.snapshot, Part(node="new", supervisor_version=2)
    )
    assert not obstacle(world.snapshot, Part(node="new", supervisor_version=3))
