import contextlib
import shutil
import threading

import psutil
import pytest
from redis import Redis

from instance_manager import GimError
from tests.support.processes import until_exists
from tests.support.slow import slow
from tests.support.waiting import wait_until


@pytest.mark.parametrize("kind", ["sqlite", slow("redis")])
def test_killing_the_server_loses_no_workload_touches_no_process_and_reuses_no_id(
    site, request, kind
):
    store = ["--store", request.getfixturevalue("redis_url")] if kind == "redis" else []
    server = site.server(*store)
    site.agent("a")
    client = site.client()
    running = client.submit(until_exists(site.folder / "go"), gpus=2)
    output = client.logs(running, follow=True)
    process = psutil.Process(int(next(output)))
    acknowledged = []

    def submit_until_refused():
        with contextlib.suppress(GimError):
            while server.returncode is None:
                acknowledged.append(client.submit(["true"], hold=True, inherit_env=False).id)

    submitter = threading.Thread(target=submit_until_refused)
    submitter.start()
    wait_until(lambda: len(acknowledged) >= 30)
    server.crash()
    site.server(*store)
    submitter.join()

    client = site.client()
    stored = [workload.id for workload in client.queue()]
    # A submit whose reply was lost is repeated, and makes no second workload.
    assert stored == [running.id, *acknowledged]
    assert int(client.submit(["true"]).id) > max(map(int, stored))
    assert process.is_running()
    (site.folder / "go").touch()
    assert b"".join(output) == b"done\n"
    assert client.wait(running).state == running.SUCCEEDED


def test_an_exit_while_everything_was_down_is_reported_afterwards(site):
    both = site.up()
    client = site.client()
    script = "echo $$; while [ ! -e go ]; do sleep 0.02; done; exit 9"
    job = client.submit(["sh", "-c", script], gpus=1)
    process = psutil.Process(int(next(client.logs(job, follow=True))))

    both.crash()
    (site.folder / "go").touch()
    process.wait(30)
    site.up()

    assert client.wait(job).exit_code == 9


def test_a_server_on_an_empty_store_stops_no_work(site):
    server = site.server()
    agent = site.agent("a")
    client = site.client()
    job = client.submit(until_exists(site.folder / "go"), gpus=1)
    process = psutil.Process(int(next(client.logs(job, follow=True))))

    server.crash()
    wrong = site.server("--store", "memory://")
    agent.wait_for("start the server on the right store")
    assert site.client().nodes() == []
    wrong.crash()
    site.server()

    assert process.is_running()
    (site.folder / "go").touch()
    assert site.client().wait(job).state == job.SUCCEEDED


def test_the_tail_of_the_log_outlives_the_machine(site):
    (site.folder / "gim.yaml").write_text("{logs: {max_total: 0}}")
    site.server("--config", "gim.yaml")
    agent = site.agent("a")
    client = site.client()
    job = client.wait(client.submit(["seq", "100000"]))

    agent.crash()
    wait_until(lambda: "not_ready" in site.out("nodes"))

    done = site.gim("logs", job.id)
    assert "out of reach: node a does not answer, and the file store has no copy" in done.stderr
    assert done.stdout.endswith("99999\n100000\n")


@pytest.mark.parametrize("fault", ["crash", slow("freeze")])
def test_following_moves_on_from_a_lost_node_to_the_retry(site, fault):
    (site.folder / "gim.yaml").write_text("{not_ready_after: 1s, lost_after: 1s}")
    site.server("--config", "gim.yaml")
    first, client = site.agent("a"), site.client()
    script = "echo $GIM_NODE; [ $GIM_NODE = b ] || sleep 60"
    output = client.logs(client.submit(["sh", "-c", script], retries=1), follow=True)
    assert next(output) == b"a\n"
    second = site.agent("b")

    getattr(first, fault)()
    assert b"".join(output) == b"b\n"

    first.crash()
    second.crash()
    site.agent("a")
    wait_until(lambda: not client.queue())
    assert site.out("logs", "1") == "b\n"


@pytest.mark.slow
def test_an_old_copy_of_the_store_is_refused_by_name(site):
    site.server().crash()
    shutil.copytree(site.data, site.folder / "old")
    server, agent = site.server(), site.agent("a")
    site.out("run", "true")

    server.crash()
    site.server("--store", f"sqlite://{site.folder}/old/store.db")

    agent.wait_for("the store is an old copy")
    assert site.client().nodes() == []


def test_a_server_says_so_when_its_store_is_emptied(site, start_redis):
    redis = start_redis()
    server = site.server("--store", redis.url)

    with Redis.from_url(redis.url) as connection:
        connection.flushall()

    server.wait_for("emptied or replaced")
