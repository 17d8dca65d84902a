import csv
import io
import json

import pytest

from instance_manager.cli.output.usage import print_usage_csv, print_usage_json, print_usage_table
from instance_manager.v1.queue_service_pb2 import UsageReport

MEASURED = {"measured_gpu_seconds": 3_600, "busy_gpu_seconds": 900}
REPORT = UsageReport(
    since=1_000,
    until=9_000,
    complete_since=2_000,
    gpus=[
        {"user": "ada", "model": "A100", "held_gpu_seconds": 3_600},
        {"user": "ada", "model": "H100", "held_gpu_seconds": 7_200, **MEASURED},
        {"user": "eve\x1b[2J", "model": "H100", "held_gpu_seconds": 1_800},
    ],
    machines=[
        {"pool": "burst", "machine_seconds": 3_600, "priced_machine_seconds": 3_600, "cost": 2.5},
        {"pool": "rack", "machine_seconds": 3_600},
    ],
)


def test_the_table_sums_by_the_chosen_keys_and_says_what_is_unknown(capsys):
    print_usage_table(REPORT, ["user"])

    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "complete only since" in lines[1]
    assert lines[4:7] == [
        "ada 3.000 1.000 0.250",
        r"eve\x1b[2J 0.500 0.000 unknown",
        "(total) 3.500 1.000 0.250",
    ]
    assert lines[-2:] == ["rack 1.000 0.000 unknown", "(total) 2.000 1.000 2.500"]


def test_json_and_csv_say_what_is_unknown_or_incomplete(capsys):
    print_usage_json(REPORT, ["model"])
    content = json.loads(capsys.readouterr().out)
    print_usage_csv(REPORT, ["model"])
    out, err = capsys.readouterr()
    rows = list(csv.DictReader(io.StringIO(out)))

    assert [row["busy_gpu_hours"] for row in content["gpus"]] == [None, 0.25]
    assert (content["complete"], content["complete_since"]) == (False, 2_000)
    assert [(row["kind"], row["busy_gpu_hours"], row["cost"]) for row in rows] == [
        ("gpus", "", ""),
        ("gpus", "0.25", ""),
        ("machines", "", "2.5"),
        ("machines", "", ""),
    ]
    assert rows[0]["complete"] == "no" and "complete only since" in err


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *((name, f"'{name}") for name in ("=1+1", "+a", "-a", "@a", " =a", "007", "1e5", "'a")),
        *((name, f"'{name}") for name in ("TRUE", "sept2", "Mar-1", "#N/A")),
        *((name, name) for name in ("", "vision", "mary", 'a,"b";=c', "größe")),
        ("\t=a\n", r"'\t=a\n"),
    ],
)
def test_names_stay_text_in_a_spreadsheet(capsys, name, cell):
    print_usage_csv(UsageReport(gpus=[{"project": name, "held_gpu_seconds": 1}]), ["project"])

    out = capsys.readouterr().out
    assert [row["project"] for row in csv.DictReader(io.StringIO(out))] == [cell]
    assert out.startswith("\ufeff") != name.isascii()
