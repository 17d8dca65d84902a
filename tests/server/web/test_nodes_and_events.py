"""What the page and the CLI say of a closed or silent node, and of an event's workload."""

import json
import time

import pytest

from instance_manager.cli.output.tables import print_nodes
from instance_manager.server.queries.titles import add_titles
from instance_manager.server.web.gpu_map import GpuMap
from instance_manager.server.web.recent_events import RecentEvents
from instance_manager.state.events import latest_events
from instance_manager.v1.fleet_service_pb2 import NodeStatus
from instance_manager.v1.node_pb2 import Node
from tests.support.world import KEY, inventory


@pytest.fixture
def shown(world, capsys, monkeypatch):
    """A function that gives node `a` as the page has it, and the end of its line in `gim nodes`."""

    def show():
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", world.clock.time)
            print_nodes([NodeStatus(node=world.snapshot.nodes["a"].value)])
        (row,) = json.loads(GpuMap().json(world.snapshot, world.clock.now))
        keys = ("cordonReason", "lastHeard", "lastHeardBefore")
        note = capsys.readouterr().out.rpartition(" - ")[2].strip()
        return {key: row[key] for key in keys if row.get(key)}, note

    world.add_node("a", 1)
    return show


def test_a_cordons_reason_stays_until_the_node_is_uncordoned(world, shown):
    world.loop.fleet.cordon("a", True, reason="a loud fan")
    world.restart()
    world.loop.join("a", KEY, inventory("a", 2))
    world.loop.fleet.drain("a", None)
    assert shown() == ({"cordonReason": "a loud fan"}, "a loud fan")

    world.loop.fleet.drain("a", None, reason="smoke")
    assert shown()[1] == "smoke"

    world.loop.fleet.cordon("a", False, reason="mended")
    world.loop.fleet.cordon("a", True)
    assert shown()[0] == {}


def test_when_an_agent_was_last_heard_outlasts_the_leader_that_heard_it(world, shown):
    heard = world.clock.now
    world.silent.add("a")
    world.advance(30)
    assert shown() == ({"lastHeard": heard}, "last heard 30s ago")

    world.restart()
    world.advance(600)
    assert world.snapshot.nodes["a"].value.state == Node.LOST
    assert shown()[0] == {"lastHeard": heard}

    world.silent.clear()
    world.advance(1)
    assert not world.snapshot.nodes["a"].value.HasField("silence")


def test_a_leader_that_never_heard_an_agent_gives_only_a_bound(world, shown):
    world.silent.add("a")
    world.clock.now += 3600
    world.restart()
    began = world.clock.now
    world.advance(30)
    assert shown() == ({"lastHeardBefore": began}, "last heard over 30s ago")


def test_events_name_live_finished_and_array_work_and_show_no_argument(world):
    world.submit(name="live")
    world.cancel(world.submit(command=["/bin/train", "--key=secret"]))
    world.cancel(world.submit(name="sweep", array="3-5"))
    titles = {"1": "live", "2": "train", "3": "sweep"}

    rows = RecentEvents().table(world.loop.cluster)["rows"]
    assert {row["name"]: row["title"] for row in rows} == titles
    add_titles(world.storage, world.snapshot, events := list(latest_events(world.storage, True)))
    assert {event.name: event.title for event in events if event.kind == "workload"} == titles
