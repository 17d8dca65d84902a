"""What both clients do, against real servers."""

import asyncio
import inspect
import io
import pydoc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from instance_manager import (
    AsyncClient,
    Client,
    InvalidInput,
    NotFound,
    PermissionDenied,
    Unavailable,
    Workload,
    WrongState,
)
from instance_manager.server.services import cluster
from instance_manager.server.services.workload import WorkloadService
from tests.support.processes import until_exists
from tests.support.slow import slow
from tests.support.waiting import wait_until


def methods(kind):
    return {name: getattr(kind, name) for name in dir(kind) if not name.startswith("_")}


def test_both_have_the_same_methods_with_the_same_parameters():
    def parameters(kind):
        return {name: inspect.signature(each).parameters for name, each in methods(kind).items()}

    # A gateway's callbacks run on its event loop, so that link has no blocking form.
    shared = parameters(AsyncClient)
    del shared["gateway_link"]
    assert parameters(Client) == shared


def test_only_the_async_clients_methods_are_coroutines():
    def plain(kind):
        return {n for n, each in methods(kind).items() if not inspect.iscoroutinefunction(each)}

    streams = {"logs", "watch_workloads", "watch_nodes", "watch_instances"}
    assert plain(AsyncClient) == {"lease", "gateway_link", *streams}
    assert plain(Client) == methods(Client).keys()


def test_help_shows_each_clients_own_form_of_a_method():
    plain, awaited = (pydoc.render_doc(k, renderer=pydoc.plaintext) for k in (Client, AsyncClient))

    assert "async " not in plain
    assert "Stream[" not in plain
    assert "Iterator[bytes]" in plain
    assert "async submit(" in awaited
    assert all("Queue a workload." in text for text in (plain, awaited))


def test_the_plain_client_loads_nothing_that_only_some_calls_need():
    program = "import sys; from instance_manager import Client; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())

    assert "instance_manager.client.driver" in loaded
    assert not loaded & {
        "pydantic",
        "grpc_health.v1.health_pb2",
        "instance_manager.client.async_driver",
    }


@pytest.mark.parametrize(
    ("replicas", "lines"), [(1, [b"hello"]), (2, [b"[0.0] hello", b"[1.0] hello"])]
)
def test_run_copies_the_output_and_returns_the_finished_job(connect, shared_site, replicas, lines):
    output = io.BytesIO()

    job = connect(shared_site.credentials).run(["echo", "hello"], output=output, replicas=replicas)

    assert (job.state, sorted(output.getvalue().splitlines())) == (Workload.SUCCEEDED, lines)


def test_a_lease_is_renewed_until_it_is_cancelled(connect, shared_site):
    client = connect(shared_site.credentials)

    with client.lease(gpus=4, expires_after=2) as lease:
        assert (lease.node, len(lease.gpu_uuids)) == ("a", 4)
        with pytest.raises(TimeoutError), client.lease(gpus=1, timeout=2.2):
            pass
        assert [each.id for each in client.queue()] == [lease.id]
        assert not lease.lost.is_set()

        client.cancel(lease.id)
        wait_until(lease.lost.is_set)


def test_the_servers_errors_are_raised_by_kind(client, connect, tmp_path):
    (viewer := tmp_path / "viewer.yaml").write_text(client.create_token("v", role="viewer"))

    with pytest.raises(NotFound):
        client.show("nothing")
    with pytest.raises(NotFound):
        list(client.logs("nothing"))
    with pytest.raises(InvalidInput, match="gpsu"):
        client.submit(["true"], gpsu=2)
    with pytest.raises(PermissionDenied):
        connect(viewer).submit(["true"])


def test_a_submit_whose_reply_is_lost_is_stored_once(client, lose_reply, tmp_path):
    (file := tmp_path / "job.yaml").write_text("command: [work]")
    lose_reply(WorkloadService, "Submit")

    made = client.apply(file, labels={"test": tmp_path.name[-20:]})

    assert [w.id for w in client.queue(labels={"test": tmp_path.name[-20:]})] == [made[0].id]


def test_an_option_that_the_server_would_ignore_is_not_sent(client, monkeypatch):
    monkeypatch.setattr(cluster, "server_capabilities", list)

    with pytest.raises(WrongState, match="node-names, so nothing was sent"):
        client.submit(["true"], exclude="a")
    with pytest.raises(WrongState, match="workload-labels, so nothing was sent"):
        next(client.watch_workloads(labels={"a": "b"}, since=0))


def test_closing_a_client_ends_its_calls(client):
    job, watch = client.submit(["true"]), client.watch_nodes()
    next(watch)
    with ThreadPoolExecutor() as threads:
        calls = [threads.submit(client.wait, job), threads.submit(next, watch)]
        client.show(job)
        client.close()

        assert [type(call.exception()) for call in calls] == [ValueError] * 2


@pytest.mark.parametrize("connect", ["Client", slow("AsyncClient")], indirect=True)
def test_calls_and_streams_follow_a_failover(connect, site, redis_url):
    leader, standby = site.server("--store", redis_url), site.standby("--store", redis_url)
    site.agent("a")
    client = connect(site.credentials)
    job = client.submit(until_exists(site.folder / "go"))
    logs, watch = client.logs(job, follow=True), client.watch_workloads()
    assert next(logs).strip().isdigit()
    assert next(watch).changed.keys() == {job.id}

    leader.terminate()
    leader.wait()
    (site.folder / "go").touch()

    assert b"".join(logs) == b"done\n"
    for update in watch:
        assert not update.is_listing
        if update.removed:
            break
    assert update.changed[job.id].state == client.wait(job).state == Workload.SUCCEEDED
    standby.crash()
    with pytest.raises(Unavailable, match="no server answers"):
        client.nodes()


def test_the_plain_clients_stream_outlasts_an_event_loop_in_its_thread(server):
    async def start():
        return next(watch)

    with Client(server.admin_credentials) as client:
        watch = client.watch_workloads()
        asyncio.run(start())
        job = client.submit(["true"])

        assert any(job.id in update.changed for update in watch)


def test_run_and_lease_go_through_the_methods_that_a_subclass_overrides(server):
    seen = []

    class Impatient(Client):
        def logs(self, workload, **options):
            return [b"from the subclass"]

        def wait(self, workload, **options):
            raise TimeoutError

        def show(self, workload):
            seen.append("show")
            return super().show(workload)

        def cancel(self, workload):
            seen.append("cancel")
            return super().cancel(workload)

    with Impatient(server.admin_credentials) as client:
        with pytest.raises(TimeoutError):
            client.run(["x"], output=(output := io.BytesIO()), wait_for_nodes=True)
        with pytest.raises(TimeoutError), client.lease(gpus=1, wait_for_nodes=True):
            pass

    assert output.getvalue() == b"from the subclass"
    assert seen == ["cancel", "show", "show"]


@pytest.mark.parametrize("labels", ["team=vision", ["team=vision"]])
def test_labels_to_match_must_be_a_mapping(client, labels):
    with pytest.raises(InvalidInput, match="dict"):
        client.queue(labels=labels)
