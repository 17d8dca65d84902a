"""Each attempt's cgroup, with real groups. Limits need controllers; see tests/isolation."""

from tests.agent.harness import job
from tests.support.cgroups import group_of, needs_cgroups

pytestmark = needs_cgroups


def test_a_command_runs_in_a_group_that_goes_with_it(server, start_agent):
    agent = start_agent(isolate=["gpus"])
    server.assign(job("a", "echo $$; exec sleep 60"))
    group = group_of(int(server.first_line("a")))

    assert server.inventory.isolation == ["gpus"]
    assert group.name == "attempt-a"
    assert group_of(agent.supervisor("a")) == group_of(agent.process.pid) == group.parent.parent
    server.assign()
    server.ended("a")
    assert not group.exists()
