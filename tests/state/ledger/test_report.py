import datetime

import pytest

from gim_storage import Write
from instance_manager.common.errors import InvalidInput
from instance_manager.controller.commands.auth import Caller
from instance_manager.state.ledger.report import usage_report
from instance_manager.state.snapshot import usage_records
from instance_manager.state.tables import CHARGES, USAGE, WORKLOADS, copy_of
from instance_manager.state.transactions import commit_transactions
from instance_manager.state.usage import settle_charges, usage_so_far
from instance_manager.v1.ledger_pb2 import Charge
from instance_manager.v1.queue_pb2 import Usage
from instance_manager.v1.queue_service_pb2 import GetUsageReportRequest
from instance_manager.v1.readings_pb2 import AttemptReadings, UsageSummary
from instance_manager.v1.workload_pb2 import Environment, WorkloadSpec
from tests.support.usage import held, jump, report_of
from tests.support.world import ADMIN, World

HOUR, DAY = 3_600, 86_400


@pytest.fixture
def world(world):
    world.add_node("a", 4)
    return world


def run(world, seconds, usage=None, **options):
    job = world.submit(**options)
    jump(world, seconds)
    for status in world.attempts["a"].values() if usage else ():
        status.usage.CopyFrom(usage)
    world.exit(job)


def test_work_that_spans_a_bound_is_split_whether_it_runs_or_has_ended(world):
    start = world.clock.now
    job = world.submit(gpus=2, project="p", caller=Caller("eve", is_admin=False))
    jump(world, 1000)

    for _ in ("running", "ended"):
        assert held(world, "user", until=start + 7) == {"eve": 14}
        assert held(world, "project", since=start + 7, until=start + 8) == {"p": 2}
        assert held(world, since=start + 8, until=start + DAY) == {"H100": 1984}
        assert held(world, until=start) == held(world, since=start + 1000) == {}
        if world.get(job).replicas:
            world.exit(job)
            jump(world, 50)


def test_held_time_agrees_with_the_accounts_for_every_kind_of_work(world):
    world.add_node("b", 8)
    retried = world.submit(gpus=1, retries=1)
    world.submit(gpus=0.25)
    world.submit(gpu_memory="10G")
    service = world.serve(gpus=1, replicas=2)
    lease = WorkloadSpec(kind=WorkloadSpec.LEASE, resources={"gpus": 1})
    world.loop.workloads.submit([(lease, Environment())], ADMIN)
    world.submit(gpus=1, node=["b"])
    world.submit(cpus=1)
    world.advance(10)
    world.exit(retried, code=1)
    world.scale(service, 1)
    world.silent.add("b")
    world.advance(200)

    (account,) = usage_so_far(world.snapshot, world.clock.now, DAY)
    assert account.gpu_seconds > 500
    assert held(world) == {"H100": pytest.approx(account.gpu_seconds)}


def test_a_gang_is_split_by_model_even_once_its_nodes_are_gone(world):
    world.loop.fleet.remove("a")
    world.add_node("b", 2, model="A100")
    world.add_node("c", [{"model": "L4"}, {"model": "T4"}])
    world.submit(gpus=2, nodes=2, mix_gpu_models=True)
    world.silent.update("bc")
    world.advance(30)

    world.loop.fleet.remove("b")
    world.loop.fleet.remove("c")
    world.settle()

    assert held(world) == {"A100": 60, "L4": 30, "T4": 30}


def test_busy_time_covers_only_what_was_measured_and_is_spread_evenly(world):
    start = world.clock.now
    run(world, 100, gpus=2, project="unknown")
    run(
        world,
        100,
        UsageSummary(gpu_sampled_seconds=100, mean_gpu_percent=0),
        gpus=2,
        project="idle",
    )
    run(
        world,
        100,
        UsageSummary(gpu_sampled_seconds=80, mean_gpu_percent=50),
        gpus=2,
        project="half",
    )

    half, idle, unknown = report_of(world, until=start + 250).gpus

    assert (half.held_gpu_seconds, half.measured_gpu_seconds, half.busy_gpu_seconds) == (
        100,
        80,
        40,
    )
    assert idle.HasField("busy_gpu_seconds") and idle.busy_gpu_seconds == 0
    assert not unknown.HasField("busy_gpu_seconds") and unknown.measured_gpu_seconds == 0


@pytest.mark.parametrize(("percent", "busy"), [(10, 10), (90, 25)])
def test_a_share_is_busy_for_at_most_what_it_holds(world, percent, busy):
    run(world, 100, UsageSummary(gpu_sampled_seconds=999, mean_gpu_percent=percent), gpus=0.25)

    (row,) = report_of(world).gpus
    assert (row.measured_gpu_seconds, row.busy_gpu_seconds) == (25, pytest.approx(busy))


def test_running_work_is_as_busy_as_its_readings_so_far(world):
    (attempt,) = world.attempts_of(world.submit(gpus=2))
    jump(world, 100)
    summary = UsageSummary(gpu_sampled_seconds=90, mean_gpu_percent=50)
    world.loop.readings.take("a", [AttemptReadings(attempt_id=attempt, summary=summary)])

    (row,) = report_of(world).gpus
    assert (row.held_gpu_seconds, row.measured_gpu_seconds, row.busy_gpu_seconds) == (200, 180, 90)


def test_the_figures_outlast_the_purge_and_a_restart(world):
    world.configure(keep_finished="1h")
    run(world, 100, gpus=1)
    jump(world, DAY)
    assert not world.storage.get_all("finished_workloads")[0]

    world.restart()
    assert held(world) == {"H100": 100}


@pytest.mark.parametrize(
    ("zone", "first", "hours"),
    [
        ("", "2030-03-30T12:00Z", [12, 24, 12]),
        ("Europe/Paris", "2030-03-30T11:00Z", [12, 23, 13]),
        ("Europe/Paris", "2030-10-26T10:00Z", [12, 25, 11]),
        ("Asia/Kathmandu", "2030-03-30T12:00Z", [6.25, 24, 17.75]),
        ("America/Havana", "2030-03-09T17:00Z", [12, 23, 13]),  # That day has no midnight.
    ],
)
def test_days_follow_the_time_zone(zone, first, hours):
    began = datetime.datetime.fromisoformat(first)
    world = World()
    world.clock.now = began.timestamp()
    world.restart()
    world.add_node("a", 1)
    run(world, 2 * DAY, gpus=1)

    days = [str(began.date() + datetime.timedelta(days=n)) for n in range(3)]
    found = held(world, "day", since=began.timestamp() - 5 * DAY, by_day=True, time_zone=zone)
    assert found == {day: count * HOUR for day, count in zip(days, hours, strict=True)}


@pytest.mark.parametrize("zone", ["Mars/Olympus", "Europe", "../zoneinfo/UTC", "a\0b", "zone.tab"])
def test_an_unknown_time_zone_is_refused(world, zone):
    with pytest.raises(InvalidInput, match="no time zone"):
        report_of(world, by_day=True, time_zone=zone)


def test_a_period_must_end_after_it_begins(world):
    with pytest.raises(InvalidInput, match="must end after"):
        report_of(world, since=5, until=5)


def test_a_charge_that_two_servers_settle_counts_once(world):
    charge = Charge(user="eve", gpu_seconds=5, start=10, end=15, gpus=[{"held_seconds": 5}])
    world.storage.commit([CHARGES.put("attempt", charge)])
    stale = world.snapshot
    assert held(world, "user") == {"eve": 5}

    world.settle()
    assert not commit_transactions(world.storage, stale, settle_charges(stale, 99, DAY))
    assert held(world, "user") == {"eve": 5}


def test_work_that_ends_while_a_report_is_read_counts_once(world):
    job = world.submit(gpus=1)
    jump(world, 100)
    before = world.snapshot
    world.exit(job)

    report = usage_report(world.storage, lambda: before, world.clock.now, GetUsageReportRequest())
    assert [row.held_gpu_seconds for row in report.gpus] == [100]


def test_a_new_store_is_complete_from_its_first_pass(world):
    began = world.clock.now
    run(world, 100, gpus=1)
    world.restart()
    run(world, 100, gpus=1)

    report = report_of(world)
    assert (report.since, report.complete_since, report.until) == (began, began, began + 200)


def test_work_that_an_earlier_release_placed_takes_its_model_from_the_node(world):
    job = world.submit(gpus=1)
    record = copy_of(world.snapshot.workloads[job].value)
    record.replicas[0].parts[0].ClearField("gpu_models")
    world.storage.commit([WORKLOADS.put(job, record)])
    jump(world, 100)

    assert held(world) == {"H100": 100}
    world.cancel(job)
    assert held(world) == {"H100": 100}


def test_the_figures_are_complete_only_since_an_earlier_release_settled_charges(world):
    run(world, 100, gpus=1)
    jump(world, 100)
    key, missed_at = f"{ADMIN.name}/", world.clock.now
    account = Usage.FromString(world.storage.get(USAGE.name, [key])[0][key].value)
    account.gpu_seconds, account.recent_at = account.gpu_seconds + 7, missed_at
    world.storage.commit([Write(USAGE.name, key, account.SerializeToString())])
    jump(world, 100)

    assert report_of(world).complete_since == missed_at
    run(world, 100, gpus=1)
    assert report_of(world).complete_since == missed_at


def test_a_charge_from_an_earlier_release_is_settled_and_leaves_a_gap(world):
    charge = Usage(user="eve", gpu_seconds=7).SerializeToString()
    world.storage.commit([Write(CHARGES.name, "attempt", charge)])
    jump(world, 100)
    settled_at = world.clock.now
    jump(world, 100)

    assert [u.gpu_seconds for u in usage_so_far(world.snapshot, world.clock.now, DAY)] == [7]
    assert report_of(world).complete_since == settled_at


@pytest.mark.parametrize(("gpus", "is_settled_at_once"), [(1, False), (4, True)])
def test_only_a_charge_too_small_to_sway_fair_share_waits_for_the_sweep(
    world, gpus, is_settled_at_once
):
    job = world.submit(gpus=gpus)
    world.clock.now += 0.5
    world.exit(job)

    assert bool(usage_records(world.snapshot)) == is_settled_at_once
    assert held(world) == {"H100": gpus / 2}
    world.advance(1)
    assert [each.value.gpu_seconds for each in usage_records(world.snapshot).values()] == [gpus / 2]
