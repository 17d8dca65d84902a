import asyncio
import subprocess

import psutil
import pytest

from gim_storage import OutcomeUnknown, open_storage
from gim_storage.backup import restore_backup, write_backup
from instance_manager import AsyncClient, Instance, Workload
from instance_manager.common.errors import NotFound, Unavailable
from instance_manager.controller.election import ElectionTimers
from tests.support.processes import GIM, address_of, health, processes_in, until_exists
from tests.support.redis import DURABLE
from tests.support.waiting import wait_until
from tests.support.world import ADMIN, World, submission

# The timeout still leaves a leader on a busy machine time for several heartbeats.
QUICK_ELECTION = {"election_timers": ElectionTimers(heartbeat=0.2, timeout=2.5)}


def takeovers(client):
    return [event.reason for event in reversed(client.events(kind="server"))]


def answers(client):
    try:
        return client.nodes()
    except Unavailable:
        return None


def test_a_run_and_a_lease_outlast_the_crash_of_the_leader(site, redis_url):
    site.server_options = QUICK_ELECTION
    leader, _ = site.server("--store", redis_url), site.standby("--store", redis_url)
    site.agent("a")
    client = site.client()
    script = "echo before; while [ ! -e go ]; do sleep 0.02; done; echo after; exit 7"
    command = [*GIM, "run", "--gpus", "1", "--", "sh", "-c", script]
    run = subprocess.Popen(command, env=site.env, stdout=subprocess.PIPE)

    # It is shorter than the takeover, so it lasts only if the new leader restarts its timer.
    with client.lease(gpus=1, expires_after=2) as lease:
        assert run.stdout.readline() == b"before\n"
        leader.crash()
        (site.folder / "go").touch()

        assert (run.communicate()[0], run.returncode) == (b"after\n", 7)
        assert client.show(lease.id).state == Workload.RUNNING
        assert lease.lost.is_set()  # Meanwhile its holder could not know that.
    assert takeovers(client)[-1].endswith("fell silent")


@pytest.mark.slow
def test_a_leader_that_stops_hands_over_its_pool_without_a_wait(site, redis_url):
    site.forks = False  # The leader must get through the whole of an interpreter's exit.
    pool = '{name: burst, provider: local, gpus: "H100:1", max_machines: 2, idle_timeout: 1s}'
    (config := site.folder / "gim.yaml").write_text("pools: []")
    flags = "--store", redis_url, "--config", config
    leader = site.server(*flags)
    site.forks = True
    standby, client = site.standby(*flags), site.client()
    config.write_text(f"pools: [{pool}]")
    for server in (leader, standby):
        server.wait_for("reloaded")
    job = client.submit(until_exists(site.folder / "go"), gpus=1)
    client.wait(job, until="running")

    leader.terminate()
    assert leader.wait() == 0
    (site.folder / "go").touch()

    assert client.wait(job).state == Workload.SUCCEEDED
    assert takeovers(client) == ["no server led"] * 2
    wait_until(lambda: [each.status for each in client.instances()] == [Instance.TERMINATED])
    assert not processes_in(site.data / "machines", "agent")


@pytest.mark.slow
def test_a_frozen_leader_is_replaced_and_stands_by_when_it_wakes(site, redis_url):
    site.server_options = QUICK_ELECTION
    leader, _ = site.server("--store", redis_url), site.standby("--store", redis_url)
    agent = site.agent("a")

    leader.freeze()
    job = site.client().submit(["true"], gpus=2)
    leader.thaw()

    leader.wait_for("standing by")
    agent.wait_for(f"reconnected to the server at {address_of(site.folder / 'standby')}")
    assert site.client().wait(job).state == Workload.SUCCEEDED
    assert (health(site.address), health(site.address, "store")) == (False, True)


def test_calls_and_agents_are_told_by_the_standby_to_leave_a_frozen_leader(site, redis_url):
    site.server_options = QUICK_ELECTION
    leader, _ = site.server("--store", redis_url), site.standby("--store", redis_url)
    agent, client = site.agent("a"), site.client()
    job, held = client.submit(until_exists(site.folder / "go")), client.submit(["true"], hold=True)
    logs = client.logs(job, follow=True)
    next(logs)

    async def through_the_failover():
        async with AsyncClient(site.credentials) as awaited:
            watch = awaited.watch_workloads()
            await anext(watch)
            leader.freeze()
            (site.folder / "go").touch()
            return await asyncio.gather(
                asyncio.to_thread(client.cancel, held.id),
                awaited.cancel(held.id),
                asyncio.to_thread(b"".join, logs),
                awaited.wait(job),
                anext(watch),
                return_exceptions=True,
            )

    *cancels, output, ended, update = asyncio.run(through_the_failover())

    # A keepalive's failure would say that the server did not answer.
    assert all("was replaced before it answered" in str(error) for error in cancels), cancels
    assert client.show(held).state == Workload.HELD  # Neither was sent again.
    assert (output, ended.state, list(update.changed)) == (b"done\n", Workload.SUCCEEDED, [job.id])
    agent.wait_for("has taken over")


def test_work_runs_on_and_writes_fail_while_redis_is_down(site, start_redis):
    redis = start_redis(*DURABLE)
    site.up("--store", redis.url)
    client = site.client()
    job = client.submit(until_exists(site.folder / "go"), gpus=1)
    process = psutil.Process(int(next(client.logs(job, follow=True))))

    redis.kill()
    wait_until(lambda: health(site.address, "store") is False)
    assert health(site.address) is False
    with pytest.raises(Unavailable, match="the store is unavailable"):
        client.submit(["true"])
    assert process.is_running()
    (site.folder / "go").touch()
    redis.start()

    assert client.wait(job).state == Workload.SUCCEEDED
    wait_until(lambda: health(site.address))


@pytest.mark.slow
def test_an_emptied_store_stops_no_work_and_can_be_restored_under_the_server(site, start_redis):
    redis = start_redis()
    server, client = site.up("--store", redis.url), site.client()
    job = client.submit(until_exists(site.folder / "go"), gpus=1)
    client.wait(job, until="running")
    with open_storage(redis.url) as store:
        write_backup(store, site.folder / "backup")

        redis.client.flushall()
        server.wait_for("emptied or replaced")
        restore_backup(site.folder / "backup", store)

    wait_until(lambda: answers(client))
    (site.folder / "go").touch()
    assert client.wait(job).state == Workload.SUCCEEDED


def test_what_redis_has_lost_keeps_its_gpus_and_is_not_taken_for_other_work(site, start_redis):
    redis = start_redis()
    site.server("--store", redis.url)
    redis.client.save()  # All that follows is lost, the node's joining too.
    agent, client = site.agent("a", gpus="H100:1"), site.client()
    script = "trap 'touch told' TERM; echo $$; while [ ! -e go ]; do sleep 0.02; done"
    forgotten = client.submit(["sh", "-c", script], gpus=1, grace="10m")
    process = psutil.Process(int(next(client.logs(forgotten, follow=True))))

    redis.kill()
    redis.start()
    agent.wait_for("reconnected")
    wait_until((site.folder / "told").exists)
    successor = client.submit(["true"], gpus=1)

    def details():
        return [part.detail for r in client.show(successor).replicas for part in r.parts]

    wait_until(lambda: any("waiting for attempt" in detail for detail in details()))
    assert process.is_running()
    assert successor.id == forgotten.id
    with pytest.raises(NotFound, match="other work has its id"):
        client.cancel(forgotten)
    (site.folder / "go").touch()
    assert client.wait(successor).state == Workload.SUCCEEDED
    with pytest.raises(NotFound, match="other work has its id"):
        client.wait(forgotten)


def test_a_repeated_submit_is_not_acknowledged_before_the_replica_has_it(start_redis):
    primary = start_redis()
    with open_storage(primary.url) as store:
        World(store)
    with open_storage(f"{primary.url}?wait_replicas=1&wait_timeout=0.2") as store:
        workloads = World(store).loop.workloads
        for _ in range(2):
            with pytest.raises(OutcomeUnknown):
                workloads.submit([submission()], ADMIN, key="same")
