"""What the server refuses of a stream, with an agent that runs nothing."""

import contextlib

import pytest

from instance_manager import GimError, InvalidInput, Unavailable, WrongState
from instance_manager.client.driver import finish
from instance_manager.client.streams.call import StreamCall
from instance_manager.common.capabilities import STREAMS
from instance_manager.server.agents import stream_relay
from instance_manager.server.services import stream
from instance_manager.v1.agent_pb2 import Hello
from instance_manager.v1.stream_service_pb2 import OpenStream
from tests.support.processes import wait_until
from tests.support.world import KEY, inventory
from tools.fuzz_rpcs.agent import Agent
from tools.fuzz_rpcs.rig import Rig


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    (rig := Rig(tmp_path_factory.mktemp("server"))).start()
    yield rig
    rig.stop()


def job_on(rig, node, *capabilities):
    offered = inventory(node, 1, capabilities=capabilities)
    rig.agents.append(agent := Agent(Hello(node_name=node, node_key=KEY, inventory=offered)))
    agent.connect(rig.rpc("Connect"), lambda _: None, lambda _: None)
    return rig.admin.wait(rig.admin.submit(["obey"], node=[node]), until="running")


def test_an_old_agent_is_named(rig):
    with pytest.raises(WrongState, match="agent of node old does not support streams; upgrade"):
        rig.admin.exec(job_on(rig, "old"), ["true"])


def test_a_node_that_does_not_answer_is_named_and_the_use_is_still_an_event(rig, monkeypatch):
    monkeypatch.setattr(stream_relay, "_ANSWER_SECONDS", 0.01)
    job = job_on(rig, "mute", STREAMS)

    with pytest.raises(Unavailable, match="node mute does not answer"):
        rig.admin.exec(job, ["true"])
    assert (job.id, "exec") in [(event.name, event.action) for event in rig.admin.events()]


def test_a_resumed_stream_may_try_again_if_the_store_has_lost_the_attempts_start(rig, monkeypatch):
    monkeypatch.setattr(stream, "_START_SECONDS", 0)
    job_on(rig, "slow", STREAMS)
    monkeypatch.setattr(rig.agents[-1], "_apply", lambda assignments: None)
    job = rig.admin.submit(["obey"], node=["slow"])
    (attempt,) = wait_until(lambda: rig.admin.show(job).replicas)

    def enter(**more):
        request = OpenStream(workload=job.id, task={"task_id": "a"}, **more)
        finish(StreamCall.open(rig.admin._calls._connection, request))

    with pytest.raises(WrongState, match="does not run yet"):
        enter()
    with pytest.raises(Unavailable, match="yet to start"):
        enter(attempt_id=attempt.attempt_id)


@pytest.mark.parametrize("command", [["a" * 2**19], ["a\0"], [""], [], "ls -l"], ids=range(5))
def test_a_bad_command_is_refused(rig, command):
    with pytest.raises(InvalidInput):
        rig.admin.exec(rig.admin.submit(["obey"], hold=True), command)


def test_one_users_streams_are_limited(rig, monkeypatch):
    monkeypatch.setattr(stream, "MAX_STREAMS", 2)
    request = OpenStream(workload=job_on(rig, "busy", STREAMS).id, port={"port": 1, "hold": True})

    def hold():
        return contextlib.closing(finish(StreamCall.open(rig.admin._calls._connection, request)))

    with hold(), hold(), pytest.raises(GimError, match="2 streams open already"):
        hold()
