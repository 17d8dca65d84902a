import math

import pytest

from instance_manager.cli.output.top import ORDERS, in_order
from instance_manager.common.errors import InvalidInput, NotFound
from instance_manager.common.units import GIB
from instance_manager.controller.agent_connections import AgentConnection, AgentConnections
from instance_manager.controller.commands.auth import Caller
from instance_manager.controller.readings import recent
from instance_manager.controller.readings.series import Point, Series
from instance_manager.server import reading_gauges
from instance_manager.server.services.fleet_readings import ReadingsListing
from instance_manager.state.events import latest_events
from instance_manager.v1.agent_pb2 import AgentMessage
from instance_manager.v1.fleet_service_pb2 import ListReadingsRequest
from instance_manager.v1.readings_pb2 import Reading, UsageSummary
from instance_manager.v1.workload_pb2 import Environment, Workload, WorkloadSpec
from tests.support.world import ADMIN

HALF_HOUR = 1800


@pytest.fixture(autouse=True)
def nodes(world):
    world.add_node("a", 2)
    world.add_node("b", 2)


def beat(world, job, node=None, idle=0, **figures):
    """A second passes, and then the job's agents, or only this one, send a heartbeat."""
    world.advance(1)
    connections = AgentConnections(world.loop, world.snapshot)
    for name in [node] if node else world.nodes_of(job):
        message = AgentMessage()
        for attempt_id in world.attempts_of(job):
            message.heartbeat.attempts.add(
                attempt_id=attempt_id,
                latest=Reading(**{"at": world.clock.now - 5000, **figures}),
                summary=UsageSummary(sampled_seconds=7),
                gpu_idle_seconds=idle,
            )
        connections.receive(AgentConnection(name, "run", b"", None), message)
    world.advance(1)


def listed(world, **fields):
    return ReadingsListing(world.loop).page(ListReadingsRequest(**fields), ADMIN).parts


def idle_events(world):
    return [e for e in latest_events(world.storage, True) if e.action == "idle"]


def test_a_reading_is_listed_beside_the_claim_and_makes_no_commit(world):
    job = world.submit(gpus=1, name="train")
    assert [(p.workload_id, p.readings, p.HasField("summary")) for p in listed(world)] == [
        (job, [], False)
    ]
    world.advance(2)
    version = world.snapshot.version
    beat(world, job, gpu_percent=0, memory_bytes=GIB)

    [part] = listed(world)
    assert part.readings == [Reading(at=world.clock.now - 1, gpu_percent=0, memory_bytes=GIB)]
    assert (part.name, part.held_gpu_memory_bytes) == ("train", 80 * GIB)
    assert part.summary.sampled_seconds == 7
    assert world.snapshot.version == version


def test_an_agent_cannot_speak_for_another_nodes_attempt(world):
    job = world.submit(gpus=1, node="a")
    beat(world, job, "b", gpu_percent=0, idle=HALF_HOUR)
    assert not listed(world)[0].readings
    assert not world.loop.readings.remembers("b", *world.attempts_of(job))
    assert not world.get(job).gpus_idle_since


def test_impossible_figures_are_held_to_their_limits(world):
    job = world.submit(gpus=1)
    beat(world, job, gpu_percent=math.inf, cpu_milli=-5, idle=math.nan)
    [part] = listed(world)
    assert (part.readings[0].gpu_percent, part.readings[0].cpu_milli) == (100, 0)
    assert part.gpu_idle_seconds == 0


def test_a_reading_that_is_only_repeated_goes_stale_and_leaves_a_gap(world):
    job = world.submit(gpus=1)

    def known():
        [part] = listed(world, workload=job, history=True)
        return [reading.HasField("gpu_percent") for reading in part.readings]

    for _ in range(3):
        beat(world, job, gpu_percent=50, at=1)
        world.advance(20)
    assert not listed(world)[0].readings
    assert known() == [True, False]
    beat(world, job, gpu_percent=50)
    assert known() == [True, False, True]


def test_an_ended_part_has_its_history_for_a_while(world):
    job = world.submit(gpus=1)
    beat(world, job, gpu_percent=50)
    world.exit(job)
    world.advance(2)
    assert not listed(world)
    assert not listed(world, workload=job)
    [part] = listed(world, workload=job, history=True)
    assert (part.ended, len(part.readings)) == (True, 1)
    world.advance(recent.KEEP_ENDED_SECONDS + 10)
    assert not listed(world, workload=job, history=True)


def test_parts_share_a_bounded_number_of_points(world, monkeypatch):
    monkeypatch.setattr(recent, "MAX_PARTS", 2)
    monkeypatch.setattr(recent, "MAX_POINTS", 32)
    jobs = [world.submit(gpus=1) for _ in range(3)]
    for job in jobs * 20:
        beat(world, job, gpu_percent=50)
    counts = [len(listed(world, workload=job, history=True)[0].readings) for job in jobs]
    assert [0 < count <= 16 for count in counts] == [True, True, False]


def test_a_thinned_series_covers_the_whole_time_and_keeps_means_and_peaks():
    series, count = Series(), 5000
    for i in range(count):
        series.add(Point(25.0 * i, i % 2 * 100, memory_bytes=9 if i == 77 else 1), 60)
    points = list(series)
    assert 30 <= len(points) <= 60
    assert sum(point.weight for point in points) == count
    assert max(point.weight for point in points) < count / 14
    assert [point.at for point in points[-15:]] == [25.0 * i for i in range(count - 15, count)]
    assert points[0].gpu_percent == pytest.approx(50, abs=1)
    assert [point.memory_bytes for point in points[:2]] == [9, 1]
    assert all(math.isnan(point.cpu_milli) for point in points)


def test_a_listing_is_filtered_and_paged_in_the_order_of_ids(world):
    world.submit(gpus=1, nodes=2, caller=Caller("eve", False))
    world.submit(array="8-10", project="p")
    listing, request, seen = ReadingsListing(world.loop), ListReadingsRequest(page_size=2), []
    for _ in range(3):
        reply = listing.page(request, ADMIN)
        seen += [(part.workload_id, part.rank) for part in reply.parts]
        request.page_token = reply.next_page_token
    assert seen == [("1", 0), ("1", 1), ("2_8", 0), ("2_9", 0), ("2_10", 0)]
    assert not request.page_token
    assert reply.parts[0].name == world.get("2_10").spec.command[0]
    filters = {"owner": "eve"}, {"project": "p"}, {"workload": "2"}, {"workload": "2_9"}
    pages = [listing.page(ListReadingsRequest(**each), ADMIN) for each in filters]
    assert [len(page.parts) for page in pages] == [2, 3, 3, 1]
    with pytest.raises(NotFound):
        listed(world, workload="7")
    with pytest.raises(InvalidInput, match="history"):
        listed(world, history=True)


def test_the_first_few_parts_are_those_that_sorting_them_all_gives(world):
    eve = Caller("eve", False)
    jobs = [world.submit(gpus=1, nodes=2), *(world.submit(gpus=0.25, caller=eve) for _ in range(3))]
    world.submit(array="8-10", project="p")
    beat(world, jobs[0], gpu_percent=0, cpu_milli=900, idle=2 * HALF_HOUR)
    beat(world, jobs[2], gpu_percent=70, memory_bytes=GIB)
    beat(world, jobs[3], gpu_percent=90, gpu_memory_bytes=GIB, cpu_milli=0)
    for field in ORDERS.values():
        for wanted in ({}, {"owner": "eve"}, {"project": "p"}, {"workload": "5"}):
            expected = in_order(listed(world, **wanted), field)[:4]
            assert list(listed(world, first_by=field, page_size=4, **wanted)) == expected

    request = ListReadingsRequest(first_by="owner", page_size=1)
    totals = ReadingsListing(world.loop).page(request, ADMIN).totals
    assert (totals.parts, totals.workloads, totals.idle_workloads, totals.gpus) == (8, 7, 1, 3)
    with pytest.raises(InvalidInput, match="gpu_percent"):
        listed(world, first_by="at")


def test_gauges_name_few_owners_and_leave_out_what_is_unknown(world, monkeypatch):
    monkeypatch.setattr(reading_gauges, "MAX_OWNERS", 1)
    job = world.submit(gpus=2, cpus=4, caller=Caller("ada", False))
    for owner in ("bob", "eve"):
        world.submit(gpus=0.25, caller=Caller(owner, False))
    beat(world, job, gpu_percent=25, cpu_milli=500)
    families = reading_gauges.reading_gauges(world.snapshot, world.loop.readings)
    gpus, cpus, memory = ({tuple(s.labels.values()): s.value for s in f.samples} for f in families)
    assert gpus == {
        ("ada", "held"): 2,
        ("ada", "measured"): 2,
        ("ada", "used"): 0.5,
        ("(others)", "held"): pytest.approx(0.5),
    }
    assert (cpus["ada", "held"], cpus["ada", "used"]) == (4, 0.5)
    assert {state for _, state in memory} == {"held"}


def test_work_is_flagged_once_all_of_its_gpus_have_been_idle_for_the_set_time(world):
    job = world.submit(gpus=1, nodes=2)
    beat(world, job, "a", gpu_percent=0, idle=2 * HALF_HOUR)
    assert not world.get(job).gpus_idle_since
    beat(world, job, "b", gpu_percent=0, idle=HALF_HOUR - 1)
    assert not world.get(job).gpus_idle_since
    beat(world, job, "b", gpu_percent=0, idle=HALF_HOUR)
    assert world.get(job).gpus_idle_since == world.clock.now - 1 - HALF_HOUR
    assert world.get(job).state == Workload.RUNNING
    assert [(e.name, e.reason) for e in idle_events(world)] == [
        (job, "root has left its GPUs idle for 30m1s")
    ]

    version = world.snapshot.version
    beat(world, job, gpu_percent=0, idle=3 * HALF_HOUR)
    assert world.snapshot.version == version
    world.cancel(job)
    assert not world.get(job).gpus_idle_since


def test_a_spell_has_one_event_despite_a_restart_silence_or_a_blip(world):
    job = world.submit(gpus=1)

    def is_flagged_again():
        beat(world, job, gpu_percent=0, idle=HALF_HOUR)
        return world.get(job).gpus_idle_since > 0

    assert is_flagged_again()
    world.restart()
    world.advance(30)
    assert world.get(job).gpus_idle_since
    assert is_flagged_again()
    world.advance(2 * recent.STALE_SECONDS)
    assert not world.get(job).gpus_idle_since
    assert is_flagged_again()
    for blip in [{}, {"gpu_percent": 90}] * 3:
        beat(world, job, **blip)
        assert not world.get(job).gpus_idle_since
        assert is_flagged_again()
    assert len(idle_events(world)) == 1

    for _ in range(3):
        beat(world, job, gpu_percent=90)
    assert is_flagged_again()
    assert len(idle_events(world)) == 2


def test_a_lease_is_flagged_and_a_service_is_not(world):
    spec = WorkloadSpec(kind=WorkloadSpec.LEASE, resources={"gpus": 1})
    lease = world.loop.workloads.submit([(spec, Environment())], ADMIN, True)[0].id
    service = world.serve(gpus=1)
    for each in (lease, service):
        beat(world, each, gpu_percent=0, idle=HALF_HOUR)
    assert [event.name for event in idle_events(world)] == [lease]


def test_the_config_sets_the_idle_time_or_turns_the_flag_off(world):
    job = world.submit(gpus=1)
    world.configure(flag_idle_after="1m")
    beat(world, job, gpu_percent=0, idle=60)
    assert world.get(job).gpus_idle_since
    world.configure(flag_idle_after=0)
    beat(world, job, gpu_percent=0, idle=HALF_HOUR)
    assert not world.get(job).gpus_idle_since
