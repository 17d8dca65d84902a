import pytest

from instance_manager.cli.output.held_and_used import oversized_claims, print_held_and_used
from instance_manager.cli.output.top import in_order, top_lines
from instance_manager.common.units import GIB
from instance_manager.v1.fleet_service_pb2 import PartReadings
from instance_manager.v1.workload_pb2 import Claim, Part, Workload, WorkloadSpec

HOUR = 3600
CLAIM = Claim(cpu_milli=16_000, memory_bytes=64 * GIB, gpus=[{"uuid": "a"}, {"uuid": "b"}])
WELL_USED = {
    "sampled_seconds": HOUR,
    "gpu_sampled_seconds": HOUR,
    "mean_gpu_percent": 10,
    "peak_gpu_memory_bytes": 2 * GIB,
    "mean_cpu_milli": 1000,
    "peak_cpu_milli": 4001,
    "peak_memory_bytes": 16 * GIB + 1,
}
HARDLY_USED = {**WELL_USED, "mean_gpu_percent": 3, "peak_cpu_milli": 1, "peak_memory_bytes": 1}


def running(*usages, claim=CLAIM, **fields):
    parts = [Part(state=Part.RUNNING, started_at=1, claim=claim, usage=each) for each in usages]
    return Workload(replicas=[{"parts": parts}], **fields)


@pytest.mark.parametrize(
    ("usage", "advice"),
    [
        ({"peak_cpu_milli": 4000}, "at most 25% of its CPUs; try --cpus 6"),
        ({"peak_memory_bytes": 3 * GIB}, "at most 5% of its memory; try --memory 5G"),
        ({"mean_gpu_percent": 9}, "fewer with --gpus, or a share with --gpu-memory 3G"),
        ({"mean_gpu_percent": 0, "peak_gpu_memory_bytes": 70 * GIB}, "ask for fewer with --gpus"),
        ({"mean_gpu_percent": 0, "peak_gpu_memory_bytes": 0}, "none, by leaving out --gpus"),
    ],
)
def test_a_claim_that_is_far_too_large_is_named_with_its_flag(usage, advice):
    [said] = oversized_claims(running(WELL_USED | usage), HOUR)
    assert said.endswith(advice)


def test_a_share_of_a_gpu_is_judged_by_its_memory():
    job = running(WELL_USED, claim=Claim(gpus=[{"memory_bytes": 40 * GIB}]))
    assert [*oversized_claims(job, HOUR)] == [
        "it used at most 5% of its GPU memory; try --gpu-memory 3G"
    ]


@pytest.mark.parametrize(
    ("workload", "now"),
    [
        (running(WELL_USED), HOUR),
        (running(None), HOUR),
        (running({"sampled_seconds": HOUR}), HOUR),
        (running(HARDLY_USED | {"sampled_seconds": 599, "gpu_sampled_seconds": 599}), 600),
        (running(HARDLY_USED), 3 * HOUR),
        (running(HARDLY_USED, None), HOUR),
        (running(HARDLY_USED, WELL_USED), HOUR),
        (running(HARDLY_USED, outcome=Workload.FAILED), HOUR),
        (running(HARDLY_USED, spec={"exclusive": True}), HOUR),
        (running(HARDLY_USED, claim=Claim(cpu_milli=2000, memory_bytes=GIB)), HOUR),
        (running(WELL_USED | {"mean_gpu_percent": 0}, spec={"kind": WorkloadSpec.SERVICE}), HOUR),
    ],
)
def test_work_that_is_busy_short_small_or_unmeasured_is_not_judged(workload, now):
    assert not [*oversized_claims(workload, now)]


def test_show_tells_unknown_from_zero(capsys):
    known = {"sampled_seconds": 90, "mean_gpu_percent": 0, "peak_cpu_milli": 1500}
    print_held_and_used(running(known, {**known, "mean_gpu_percent": 50}, None))
    assert capsys.readouterr().out.splitlines()[1:] == [
        "EACH PART   HELD    MEAN  PEAK",
        "GPUs        2       25%   -",
        "GPU memory  whole   -     ?",
        "CPUs        16      ?     1.5",
        "memory      64 GiB  -     ?",
        "(measured for 1m30s, on 2 of 3 parts)",
    ]


def test_top_puts_unknown_after_zero_and_escapes_names():
    parts = [
        PartReadings(workload_id=str(n), name="a\x1b[2J", claim=CLAIM, readings=readings)
        for n, readings in enumerate([[], [{"gpu_percent": 0}], [{"gpu_percent": 80}]])
    ]
    rows = [line.split() for line in top_lines(in_order(parts, "gpu_percent"))[1:]]
    assert [(row[0], row[4]) for row in rows] == [("2", "80%"), ("1", "0%"), ("0", "?")]
    assert rows[0][2] == r"a\x1b[2J"


@pytest.mark.parametrize(("size", "text"), [(0, "0"), (1, "1K"), (300_000, "293K"), (2**21, "2M")])
def test_top_shows_only_nothing_at_all_as_zero(size, text):
    part = PartReadings(workload_id="1", readings=[{"memory_bytes": size}], node="a")
    assert top_lines([part])[1].split()[-3] == text


def test_top_leaves_out_whole_columns_to_fit_and_keeps_gpu_use():
    readings = [{"gpu_percent": 70, "gpu_memory_bytes": 2**33, "memory_bytes": 2**33}]
    names = dict.fromkeys(("name", "owner", "node"), "x" * 30)
    parts = [PartReadings(workload_id="1234_56", claim=CLAIM, readings=readings, **names)]
    for width in (200, 100, 80, 40):
        header, row = top_lines(parts, width)
        assert max(len(header), len(row)) <= width
        assert ("70%" in row, "IDLE" in header, "NODE" in header) == (True, True, width == 200)


@pytest.mark.parametrize("usage", [None, {"sampled_seconds": 1}])
def test_show_has_no_table_for_work_that_was_never_measured(capsys, usage):
    print_held_and_used(running(usage))
    assert capsys.readouterr().out == ""
