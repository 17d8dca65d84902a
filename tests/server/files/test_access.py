"""What an agent may reach."""

from instance_manager.server.files.access import node_serves, trees_of
from instance_manager.v1.workload_pb2 import Workload, WorkloadSpec

JOB = Workload(
    spec={"upload": "new"},
    earlier_specs={0: WorkloadSpec(upload="old")},
    replicas=[{"attempt_id": "live", "parts": [{"node": "a"}]}],
    ended=[{"attempt_id": "done", "parts": [{"node": "c"}]}],
    owed=[{"attempt_id": "owing", "node": "b"}],
    kept=[{"attempt_id": "done", "node": "c", "tree_id": "checkpoint"}, {}],
)


def test_a_node_serves_only_the_attempts_that_it_holds_or_owes():
    pairs = [(attempt, node) for attempt in ("live", "owing", "done") for node in "abc"]

    assert [pair for pair in pairs if node_serves(JOB, *pair)] == [("live", "a"), ("owing", "b")]


def test_a_workload_names_the_uploads_of_its_revisions_and_its_kept_files():
    assert trees_of(JOB) == {"new", "old", "checkpoint"}
