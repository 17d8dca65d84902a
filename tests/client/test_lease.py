import pytest

from instance_manager.client.lease import Renewal
from instance_manager.v1.workload_pb2 import Part, Replica, Workload, WorkloadSpec
from tests.support.waiting import wait_until


def lease(submitted_at=1, attempt_id="first"):
    replicas = [Replica(attempt_id=attempt_id, parts=[Part(node="a")])]
    spec = WorkloadSpec(lease_seconds=0.01)
    return Workload(id="1", spec=spec, submitted_at=submitted_at, replicas=replicas)


@pytest.mark.parametrize("afterwards", [lease(submitted_at=2), lease(attempt_id="second")])
def test_a_lease_is_lost_if_the_store_has_forgotten_it_or_where_it_was_placed(afterwards):
    replies = [lease(), lease(), afterwards]

    with Renewal(lambda _: replies.pop(0), lease()) as renewal:
        wait_until(renewal.granted(lease()).lost.is_set)

    assert not replies
