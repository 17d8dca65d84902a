"""How the benchmarks report. Their figures are not tested."""

import json
import os
import subprocess
import sys

import pytest

from tools.bench.reference import STANDARD_SECONDS, Reference
from tools.bench.report import Row, at_most, report, skipping
from tools.needs import need_programs
from tools.release import ROOT


@pytest.mark.parametrize(("seconds", "status"), [(1, 0), (3, 1)])
def test_a_skip_is_listed_and_only_a_miss_fails_the_run(seconds, status, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    rows = []
    with skipping("beside etcd", rows):
        rows.append(at_most("A start", seconds, "limit", 2, "s"))
        need_programs("etcd")

    with pytest.raises(SystemExit) as ended:
        report(rows, as_json=False)

    _, measured, skip = capsys.readouterr().out.splitlines()
    assert ended.value.code == status
    assert measured.startswith("A start")
    assert skip == "beside etcd: skipped. Install the package etcd-server."


def test_without_the_trace_a_benchmark_says_how_to_get_it(tmp_path):
    command = [sys.executable, "-m", "tools.bench.deciding.packing", "--json"]

    output = subprocess.check_output(
        command, cwd=ROOT, env=os.environ | {"GIM_TRACE_DIR": tmp_path}
    )

    rows = [Row(**row) for row in json.loads(output)]
    assert rows
    assert all("alibaba/clusterdata" in row.skipped for row in rows)


def test_a_time_from_a_machine_at_half_the_standard_speed_is_halved():
    reference = Reference()
    reference.samples += [STANDARD_SECONDS, 3 * STANDARD_SECONDS]

    assert reference.standard(10) == pytest.approx(5)
