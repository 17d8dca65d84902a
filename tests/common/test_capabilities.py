"""Options that stand in for newer ones are added to the tables for the length of a test."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from gim_storage.formats import FORMATS_TABLE, NEWEST_FORMAT, format_of
from instance_manager import Client, Server, Unavailable, WrongState
from instance_manager.common import capabilities
from instance_manager.common.credentials import Credentials, load_credentials
from instance_manager.server.services import cluster
from tests.support.cloud import CloudWorld, pool
from tests.support.protos import request_fields, services
from tests.support.waiting import wait_until


@pytest.fixture
def projects_need_an_agent_capability(monkeypatch):
    monkeypatch.setitem(capabilities.AGENT_CAPABILITIES, "projects", lambda spec: spec.project)


@pytest.fixture
def retries_need_a_server_capability(monkeypatch):
    monkeypatch.setitem(capabilities.NEWER_REQUEST_FIELDS, "gim.v1.WorkloadSpec.retries", "retries")
    capabilities._telling_fields.cache_clear()
    yield
    capabilities._telling_fields.cache_clear()


def test_work_goes_only_to_an_agent_that_states_what_it_needs(
    world, projects_need_an_agent_capability
):
    world.add_node("released", 2)
    plain, needy = world.submit(gpus=1), world.submit(gpus=1, project="p")
    assert (world.nodes_of(plain), world.nodes_of(needy)) == (["released"], [])
    assert world.reason(needy) == "1 node: the agent does not support projects; upgrade it"

    world.add_node("released", 2, capabilities=["projects"])
    assert world.nodes_of(needy) == ["released"]


def test_a_pool_is_taken_to_have_a_capability_until_one_of_its_machines_lacks_it(monkeypatch):
    world = CloudWorld(pool(idle_timeout="1s"))
    world.exit(world.submit(gpus=1))
    world.advance(60)
    assert not world.cloud.machines

    monkeypatch.setitem(capabilities.AGENT_CAPABILITIES, "projects", lambda spec: spec.project)
    job = world.submit(gpus=1, project="p")
    assert len(world.cloud.machines) == 1
    world.advance(60)
    assert (world.nodes_of(job), world.cloud.machines, world.cloud.calls["launch"]) == ([], {}, 2)


def test_a_client_asks_again_after_its_server_was_replaced(
    tmp_path, monkeypatch, retries_need_a_server_capability
):
    with contextlib.ExitStack() as stack:
        with Server(tmp_path) as server:
            client = stack.enter_context(Client(server.admin_credentials))
            address = load_credentials(server.admin_credentials).addresses[0]
            first = client.submit(["true"], retries=1)

        monkeypatch.setattr(cluster, "server_capabilities", list)
        stack.enter_context(Server(tmp_path, address))
        wait_until(lambda: _answers(client))
        with pytest.raises(WrongState, match="does not support retries, so nothing was sent"):
            client.submit(["true"], retries=1)
        plain = client.submit(["true"])
        assert [workload.id for workload in client.queue()] == [first.id, plain.id]


def test_a_server_that_lacks_the_call_has_no_capabilities(
    tmp_path, retries_need_a_server_capability
):
    released = grpc.server(ThreadPoolExecutor(1))
    port = released.add_insecure_port("127.0.0.1:0")
    released.start()
    (file := tmp_path / "user.yaml").write_text(Credentials((f"127.0.0.1:{port}",), "t").to_yaml())
    try:
        with Client(file) as client, pytest.raises(WrongState, match="does not support retries"):
            client.submit(["true"], retries=1)
    finally:
        released.stop(None)


def test_every_field_that_the_first_release_would_ignore_needs_a_capability():
    """A call that it lacks altogether fails by itself, and so do the fields of its request."""
    # It lists the request messages of that release, and their fields.
    released = set(Path(__file__).with_name("first_release_requests.txt").read_text().split())
    fields = request_fields(service for service in services() if service.name != "AgentService")
    newer = {name for name in fields.keys() - released if name.rpartition(".")[0] in released}

    assert newer == capabilities.NEWER_REQUEST_FIELDS.keys() | capabilities.BEST_EFFORT_FIELDS


def _answers(client):
    with contextlib.suppress(Unavailable):
        return client.queue()


def test_only_work_that_an_earlier_release_would_misread_raises_the_format(
    world, retries_need_a_server_capability
):
    def stored_format():
        return format_of(world.storage.get_all(FORMATS_TABLE)[0])

    world.submit(gpus=1, time="1h")
    assert stored_format() == 1
    world.submit(gpus=1, labels={"a": "b"}, exclude=["n"], min_gpu_memory="1G", wait_for_nodes=True)
    assert stored_format() == 2
    world.submit(gpus=1, retries=1)
    assert stored_format() == NEWEST_FORMAT
