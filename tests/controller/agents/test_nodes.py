import pytest

from gim_storage import OutcomeUnknown
from instance_manager import AlreadyExists, InvalidInput, Workload
from instance_manager.controller.agents.heartbeats import HeartbeatMonitor
from instance_manager.controller.agents.registration import Join
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.tables import Record
from instance_manager.v1.node_pb2 import Node
from tests.support.world import KEY, inventory


def state(world, name):
    return world.snapshot.nodes[name].value.state


def test_a_silent_node_takes_no_work_keeps_its_claims_and_recovers(world):
    world.add_node("a", 2)
    service = world.serve(gpus=1)
    attempts = world.attempts_of(service)

    world.silent.add("a")
    world.advance(21)
    job = world.submit(gpus=1)
    assert (state(world, "a"), world.reason(job)) == (Node.NOT_READY, "1 node: not ready")

    world.silent.clear()
    world.advance(1)
    assert (world.attempts_of(service), world.gpus_of(job)) == (attempts, ["a-1"])


def test_a_lost_nodes_service_moves_and_its_old_attempt_is_stopped_on_return(world):
    world.add_node("a", 1)
    service = world.serve(gpus=1)
    world.add_node("b", 1)

    world.silent.add("a")
    world.advance(121)
    assert (state(world, "a"), world.nodes_of(service)) == (Node.LOST, ["a", "b"])
    assert world.get(service).ready_replicas == 1

    world.silent.clear()
    world.advance(1)
    assert (world.nodes_of(service), len(world.starts)) == (["b"], 2)


def test_a_lost_nodes_job_reruns_only_if_it_allows_retries(world):
    world.add_node("a", 2)
    careful, repeatable = world.submit(gpus=1), world.submit(gpus=1, retries=1)
    world.add_node("b", 2)

    world.silent.add("a")
    world.advance(121)

    assert (world.nodes_of(careful), world.nodes_of(repeatable)) == (["a"], ["a", "b"])
    assert "not answering" in world.reason(careful)
    world.cancel(careful)
    assert (world.get(careful).state, world.gpus_of(careful)) == (Workload.CANCELLED, ["a-0"])


def test_a_new_server_gives_every_node_its_full_time_and_promotes_none_unheard():
    liveness = HeartbeatMonitor(1000, not_ready_after=20, lost_after=120)
    ready, lost = Node(name="a", state=Node.READY), Node(name="b", state=Node.LOST)

    assert [liveness.state_of(ready, t) for t in (1019, 1020, 1120)] == [
        Node.READY,
        Node.NOT_READY,
        Node.LOST,
    ]
    assert {liveness.state_of(lost, t) for t in (1001, 1050)} == {Node.LOST}


def test_a_server_that_was_frozen_does_not_blame_the_nodes(world):
    world.add_node("a", 1)
    world.silent.add("a")

    world.clock.now += 3600
    world.settle()

    assert state(world, "a") == Node.READY


def test_joining_again_unchanged_stores_nothing(world):
    world.add_node("a", 1)
    version = world.snapshot.version

    world.add_node("a", 1)

    assert world.snapshot.version == version


def test_a_gpu_belongs_to_one_node_until_that_node_has_let_go_of_it(world):
    world.add_node("a", [{"uuid": "shared"}])
    job = world.submit(gpus=1)
    world.add_node("a", 0)

    with pytest.raises(AlreadyExists, match="belongs to node a"):
        world.add_node("b", [{"uuid": "shared"}])
    world.exit(job)
    world.add_node("b", [{"uuid": "shared"}])
    world.add_node("a", [{"uuid": "shared"}])

    assert world.nodes_of(world.submit(gpus=1)) == ["b"]
    assert world.nodes_of(world.submit(gpus=1)) == []


@pytest.mark.parametrize(
    ("name", "gpus"),
    [("", 0), ("a b", 0), ("a", [{"uuid": "x"}] * 2), ("a", [{"memory_bytes": -1}]), ("a", 200)],
)
def test_a_nonsensical_node_is_refused(world, name, gpus):
    with pytest.raises(InvalidInput):
        world.loop.join(name, KEY, inventory("a", gpus))


def test_a_large_fleet_beats_less_often_and_is_given_as_much_longer():
    nodes = {str(n): Record(Node(name=str(n), state=Node.READY), 1) for n in range(5_000)}
    snapshot, liveness = Snapshot("", nodes=nodes), HeartbeatMonitor(0, 20, 120)

    def states_at(now):
        return {node.state for node in liveness.state_changes(snapshot, now)}

    assert [liveness.heartbeat_seconds(count) for count in (0, 1_000, 5_000)] == [5, 5, 25]
    assert [states_at(now) for now in (1, 99, 100, 199, 200)] == [
        *(set(), set()),
        *({Node.NOT_READY}, {Node.NOT_READY}, {Node.LOST}),
    ]


def test_nodes_that_join_together_share_a_commit_and_still_never_a_name_or_a_gpu(world):
    before = world.storage.get_version()
    joins = [Join(name, KEY, inventory(name, 1)) for name in "ab"]
    joins += [Join("c", KEY, inventory("a", 1)), Join("b", KEY * 2, inventory("d", 1))]

    refusals = world.loop.join_all(joins)

    assert list(map(type, refusals)) == [type(None)] * 2 + [AlreadyExists] * 2
    assert (sorted(world.snapshot.nodes), world.storage.get_version()) == (["a", "b"], before + 1)


def test_a_join_that_is_stored_late_does_not_replace_a_newer_one(world, monkeypatch):
    def hold_back(*arguments):
        on_its_way.append(arguments)
        raise OutcomeUnknown("no answer")

    on_its_way, well, full = [], inventory("a"), inventory("a")
    full.trouble = "its disk is full"
    world.loop.join("a", KEY, well)
    with monkeypatch.context() as patch, pytest.raises(OutcomeUnknown):
        patch.setattr(world.storage, "commit", hold_back)
        world.loop.join("a", KEY, full)

    world.loop.join("a", KEY, well)
    world.storage.commit(*on_its_way[0])
    version = world.snapshot.version
    world.loop.join("a", KEY, well)

    assert world.snapshot.nodes["a"].value.inventory == well
    assert world.snapshot.version == version
