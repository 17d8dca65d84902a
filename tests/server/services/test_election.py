import asyncio

import pytest

from instance_manager.controller.commands.job_tokens import job_token
from instance_manager.controller.commands.tokens import find_token, find_token_in_store
from instance_manager.server.services.election import ElectionService
from instance_manager.v1.election_service_pb2 import WaitForTakeoverRequest


async def is_answered(call):
    await asyncio.sleep(0)
    return call.done()


def ask(service, **fields):
    return asyncio.create_task(service.WaitForTakeover(WaitForTakeoverRequest(**fields), None))


def test_only_a_term_that_began_since_the_caller_heard_from_its_leader_is_a_takeover():
    async def scenario():
        service = ElectionService()
        of_standby = ask(service, within_seconds=60)
        assert not await is_answered(of_standby)

        service.term_began()
        late, of_own_leader = ask(service, within_seconds=60), ask(service, within_seconds=0)
        assert await is_answered(of_standby)
        assert await is_answered(late)
        assert not await is_answered(of_own_leader)

        service.term_ended()
        assert not await is_answered(ask(service))

    asyncio.run(scenario())


def test_a_standby_knows_a_jobs_own_token_as_the_leader_does(world):
    world.add_node("a", gpus=1)
    job = world.submit(gpus=1)
    world.settle()
    cluster, running = world.loop.cluster, world.snapshot.workloads[job].value
    secret = job_token(cluster.secret, running, running.replicas[0].attempt_id)

    assert find_token_in_store(cluster, secret).workload_id == job
    assert find_token_in_store(cluster, secret) == find_token(cluster, world.snapshot, secret)
    assert find_token_in_store(cluster, secret.replace(f".{job}.", f".{job}.0", 1)) is None


@pytest.mark.parametrize("secret", ["", ".", "gim-job.", "gim..", f"gim.{'a' * 5000}.b"])
def test_a_standby_knows_no_malformed_token(world, secret):
    assert find_token_in_store(world.loop.cluster, secret) is None
