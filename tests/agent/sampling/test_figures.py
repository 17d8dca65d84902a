"""The arithmetic of samples, and whose use of a GPU is whose."""

import os

import pytest

from instance_manager.agent.inventory.gpu_processes import TrackedAttempt, attribute_processes
from instance_manager.agent.inventory.gpu_use import gpu_use_by_attempt
from instance_manager.agent.runtime.state_dir import AttemptRecord
from instance_manager.agent.runtime.supervisor_protocol import ExitRecord, StartRecord
from instance_manager.agent.runtime.usage_totals import GpuUse, UsageTotals
from instance_manager.agent.sampling.host_use import HostUse, group_use
from instance_manager.agent.sampling.series import SampleSeries
from instance_manager.agent.sampling.shared_pages import PageWalk, estimate
from instance_manager.common.units import GIB

OURS, OTHER, UNSEEN = os.getpid(), os.getppid(), 2**23
IDLE, BUSY, UNKNOWN = GpuUse(0, 0), GpuUse(80, 80), GpuUse()


def series_of(*samples):
    """Each sample is the seconds since the last, the count of CPU time, and the GPUs' use."""
    series, age = SampleSeries("a", UsageTotals()), 0
    for seconds, cpu_seconds, gpus in samples:
        age += seconds or 1000
        series.add(age, age, seconds, HostUse(cpu_seconds), gpus)
    return series


def test_latest_is_the_mean_since_the_last_heartbeat():
    series = series_of((5, 10, BUSY), (5, 10, IDLE), (5, 20, UNKNOWN))
    first = series.take_readings()
    assert (first.latest.gpu_percent, first.latest.cpu_milli) == (40, 1333)
    assert not first.latest.HasField("memory_bytes")
    assert (first.summary.sampled_seconds, first.summary.gpu_sampled_seconds) == (15, 10)
    assert series.take_readings() == first
    series.add(20, 20, 5, HostUse(25), BUSY)
    second = series.take_readings()
    assert (second.latest.gpu_percent, second.latest.cpu_milli) == (80, 1000)
    assert (second.summary.mean_cpu_milli, second.summary.peak_cpu_milli) == (1250, 2000)


@pytest.mark.parametrize(
    ("samples", "idle_seconds"),
    [
        ([(5, BUSY), (5, IDLE), (5, GpuUse(1, 1))], 10),
        ([(5, IDLE), (0, IDLE), (5, IDLE)], 10),
        ([(5, IDLE), (5, GpuUse(0.5, 4))], 0),
        ([(5, IDLE), (5, UNKNOWN)], 0),
    ],
)
def test_idle_time_is_observed_time_with_every_gpu_idle(samples, idle_seconds):
    series = series_of(*((seconds, None, gpus) for seconds, gpus in samples))
    assert series.take_readings().gpu_idle_seconds == idle_seconds


def test_cpu_time_that_the_kernel_forgets_is_kept_and_makes_no_false_reading():
    series = series_of((5, 5, UNKNOWN))
    series.take_readings()
    series.add(10, 10, 5, HostUse(1), UNKNOWN)
    assert not series.take_readings().latest.HasField("cpu_milli")
    series.add(15, 15, 5, HostUse(6), UNKNOWN)
    assert series.take_readings().latest.cpu_milli == 1000
    assert series.totals.cpu_seconds == 10


def test_older_supervisor_leaves_the_samples_as_they_are():
    totals, start = series_of((5, 5, BUSY)).totals, StartRecord(0, (1, 1), (2, 1))
    assert totals.with_exit(start, ExitRecord(8, 0)).summary().mean_cpu_milli == 1000
    assert not UsageTotals().with_exit(start, ExitRecord(8, 0)).summary().ListFields()


def test_memory_follows_resident_sizes_between_walks():
    forked = {1: 4 * GIB, 2: 4 * GIB}
    assert estimate(forked, None) is None
    assert estimate({1: 4 * GIB, 2: 2**20}, None) == 4 * GIB + 2**20
    walk = PageWalk(5 * GIB, forked)
    assert estimate({1: 4 * GIB, 2: 6 * GIB, 3: 4 * GIB}, walk) == 7 * GIB
    assert estimate({4: GIB, 5: GIB}, walk) == 2 * GIB


def test_group_leaves_out_cached_files_and_is_unknown_once_gone(tmp_path):
    assert group_use(tmp_path) == HostUse(None, None)
    (tmp_path / "cpu.stat").write_text("usage_usec 2500000\nuser_usec 1\n")
    (tmp_path / "memory.stat").write_text("anon 100\nfile 9000\nshmem 20\nfile_mapped 30\n")
    assert group_use(tmp_path) == HostUse(2.5, 130)


def device(processes, card=None, percents=(), uuid="GPU-a"):
    usage = {} if card is None else {"utilization_percent": card, "memory_used_bytes": 9 * GIB}
    listed = None if processes is None else [(pid, GIB) for pid in processes]
    return {"uuid": uuid, "processes": listed, "usage": usage, "process_percents": percents}


def use_of(tmp_path, devices, share=0, leases=("a",)):
    """What the first lease uses. OTHER was on the GPUs before it."""
    gpus = {each["uuid"]: share for each in devices}
    records = [
        AttemptRecord(key, "c", 1, "boot", 0, 1, gpus, [], 0, None, False, True, [OTHER, UNSEEN])
        for key in leases
    ]
    tracked = [TrackedAttempt(record, tmp_path / "start.json") for record in records]
    return gpu_use_by_attempt(records, devices, attribute_processes(devices, tracked, (), {}, 0))[
        "a"
    ]


@pytest.mark.parametrize(
    ("reading", "percent", "memory"),
    [
        (device([OURS, OTHER], 90, [(OURS, 30), (OTHER, 60)]), 30, GIB),
        (device([OURS, OTHER], 90, [(OTHER, 90)]), 0, GIB),
        (device([OURS, OTHER], 90), None, GIB),
        (device([OURS, OTHER], 0), 0, GIB),
        (device([OURS, UNSEEN], 90, [(UNSEEN, 90)]), None, None),
        (device([OTHER], 90, [(OTHER, 90)]), None, None),
        (device(None, 90), None, None),
        # A MIG slice has no percentage, but is idle if nothing runs on it.
        (device([OURS]), None, GIB),
        (device([]), 0, 0),
    ],
)
def test_share_never_gets_a_neighbours_use(tmp_path, reading, percent, memory):
    assert use_of(tmp_path, [reading], share=4 * GIB) == GpuUse(percent, percent, memory)


def test_process_that_either_lease_may_own_is_neithers(tmp_path):
    reading = device([OURS], 90, [(OURS, 90)])
    assert use_of(tmp_path, [reading], share=GIB, leases=("a", "b")) == UNKNOWN


def test_several_gpus_give_their_mean_only_if_all_are_known(tmp_path):
    first = device([OURS], 90)
    assert use_of(tmp_path, [first, device([], 10, uuid="b")]) == GpuUse(50, 90, 9 * GIB)
    assert use_of(tmp_path, [first, device([OURS], uuid="b")]) == GpuUse(None, None, 9 * GIB)
