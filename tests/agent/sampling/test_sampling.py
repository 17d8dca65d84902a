"""What real agents say of real processes, on GPUs from the stand-in for NVML."""

import sys

import pytest

from instance_manager.common.units import GIB, MIB
from tests.agent.harness import is_alive, job, keep, stop
from tests.agent.stand_in import HANG
from tests.support.cgroups import needs_cgroups
from tests.support.waiting import wait_until

WAITS = "echo $$; exec sleep 60"
BURN = "import time\nwhile time.process_time() < 0.2: pass"
FORKS = """
import os, time
data = b"x" * (64 << 20)
[os.fork() for _ in range(2)]
time.sleep(60)
"""


def python(code):
    return f"{sys.executable} -S -c '{code}'"


def readings(server, attempt_id, condition=lambda _: True):
    """Wait for a new heartbeat whose readings of the attempt meet the condition."""

    def find():
        said = (each for beat in server.heartbeats[seen:] for each in beat.attempts)
        return next((r for r in said if r.attempt_id == attempt_id and condition(r)), None)

    seen = len(server.heartbeats)
    return wait_until(find)


def cpu_seconds(summary):
    return summary.mean_cpu_milli * summary.sampled_seconds / 1000


@pytest.fixture
def gpu_agent(start_agent, driver):
    return start_agent(fake_gpus="", variables=driver.variables, probe_seconds=0.05)


def test_job_that_ends_before_a_sample_has_its_cpu_time_and_peak_memory(server, start_agent):
    start_agent(probe_seconds=60)
    usage = server.run(job("a", python(f'x = b"x" * (64 << 20)\n{BURN}'), gpus=server.uuids)).usage
    assert 0.19 < cpu_seconds(usage) < 1
    assert 64 * MIB < usage.peak_memory_bytes < 100 * MIB
    assert not usage.HasField("mean_gpu_percent")
    assert not usage.HasField("peak_gpu_memory_bytes")
    assert not server.run(job("never-ran", ["no-such-program"])).HasField("usage")


@pytest.mark.parametrize(
    "isolate", [[], pytest.param(["gpus"], marks=[needs_cgroups, pytest.mark.slow])]
)
def test_exited_children_count_and_shared_pages_count_once(server, start_agent, isolate):
    start_agent(probe_seconds=0.05, isolate=isolate)
    script = f"{python(BURN)}; ({python(BURN)} &); {python(FORKS)}"
    server.assign(job("a", script, gpus=server.uuids), job("idle", WAITS))
    readings(server, "a", lambda r: cpu_seconds(r.summary) > 0.38)
    busy = readings(
        server, "a", lambda r: r.latest.memory_bytes > 64 * MIB and not r.latest.cpu_milli
    )
    assert busy.summary.peak_memory_bytes < 128 * MIB
    assert not busy.latest.HasField("gpu_percent")  # Fake GPUs have no readings.
    assert busy.gpu_idle_seconds == 0
    idle = readings(server, "idle", lambda r: r.latest.HasField("cpu_milli"))
    assert cpu_seconds(idle.summary) < 0.1
    assert 0 < idle.latest.memory_bytes < 16 * MIB


def test_whole_gpus_shares_and_leases_get_their_own_use(server, driver, gpu_agent):
    whole, shared = driver.uuids
    shares = [job(name, WAITS, gpus=[shared], memory=8 * GIB) for name in ("busy", "quiet")]
    server.assign(job("lease", None, gpus=[whole]), *shares)
    busy, quiet = (int(server.first_line(name)) for name in ("busy", "quiet"))
    driver.set(0, utilization=35, used=5 * GIB)
    driver.set(
        1, utilization=90, processes={busy: 2 * GIB, quiet: GIB}, process_utilization={busy: 80}
    )
    said = readings(server, "busy", lambda r: r.latest.gpu_percent == 80)
    assert (said.latest.gpu_memory_bytes, said.gpu_idle_seconds) == (2 * GIB, 0)
    said = readings(server, "quiet", lambda r: r.latest.gpu_memory_bytes == GIB)
    said = readings(server, "quiet", lambda r: r.gpu_idle_seconds > said.gpu_idle_seconds)
    assert said.summary.HasField("mean_gpu_percent")
    assert said.summary.mean_gpu_percent == 0
    said = readings(server, "lease", lambda r: r.latest.gpu_percent == 35)
    assert not said.latest.HasField("cpu_milli")

    driver.set(1, process_utilization=None)
    assert readings(server, "quiet", lambda r: not r.latest.HasField("gpu_percent"))
    server.assign(stop("lease"))
    usage = server.ended("lease").usage
    assert usage.peak_gpu_memory_bytes == 5 * GIB
    assert not usage.HasField("peak_memory_bytes")


def test_totals_outlive_restarts_of_the_agent(server, driver, gpu_agent, tmp_path):
    driver.set(0, used=3 * GIB)
    server.assign(job("a", WAITS, gpus=driver.uuids[:1]))
    pid = int(server.first_line("a"))
    before = readings(server, "a", lambda r: r.summary.peak_gpu_memory_bytes and r.gpu_idle_seconds)
    driver.set(0, used=GIB)
    saved = gpu_agent.data_dir / "usage.json"
    saved.unlink(missing_ok=True)
    wait_until(saved.exists)

    server.restart(gpu_agent)
    after = readings(server, "a")
    assert after.gpu_idle_seconds >= before.gpu_idle_seconds
    assert after.summary.peak_gpu_memory_bytes == 3 * GIB

    server.assign(stop("a"))
    usage = server.ended("a").usage
    assert not is_alive(pid)
    assert usage.peak_gpu_memory_bytes == 3 * GIB
    server.restart(gpu_agent, lambda: saved.write_text('{"attempts": {"a": {"seconds": []}}}'))
    assert server.run(keep("a")).usage == usage


@pytest.mark.slow
def test_hung_driver_makes_use_unknown_and_not_idle(server, driver, gpu_agent):
    server.assign(job("a", WAITS, gpus=driver.uuids))
    readings(server, "a", lambda r: r.gpu_idle_seconds)
    driver.set_driver(all=HANG)
    said = readings(server, "a", lambda r: not r.latest.HasField("gpu_percent"))
    assert said.gpu_idle_seconds == 0
    assert said.latest.memory_bytes


@pytest.mark.slow
def test_error_in_sampling_leaves_jobs_alone(server, start_agent, tmp_path):
    (switch := tmp_path / "bug").touch()
    bugs = {"sampling.host_use.HostMeter.measure": str(switch)}
    agent = start_agent(probe_seconds=0.05, bugs=bugs)
    server.assign(job("a", WAITS))
    wait_until(lambda: any("cannot measure" in line for line in agent.error_lines))
    switch.unlink()
    assert readings(server, "a").latest.memory_bytes
    assert server.running("a")
