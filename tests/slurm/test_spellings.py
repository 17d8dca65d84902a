"""Units, ids, node lists and labels."""

import subprocess
from datetime import datetime

import pytest

from instance_manager import InvalidInput
from instance_manager.slurm import hostlist, ids, labels, sacct, units
from instance_manager.slurm.queries.selection import parse_references


def test_times_are_minutes_rounded_up():
    expected = {"10": 10, "10:00": 10, "0:30": 1, "1:00:01": 61, "2-3": 3060, "1-0:5": 1445}
    expected |= {"1-00:00:01": 1441, "2-": 2880, "0": 0, "UNLIMITED": 0}
    assert {text: units.minutes(text) for text in expected} == expected


def test_sizes_are_mebibytes():
    expected = {"4000": 4000, "16G": 16384, "16gb": 16384, "1T": 2**20, "1025K": 2}
    assert {text: units.mebibytes(text) for text in expected} == expected


def test_a_moment_is_the_next_one_that_fits():
    expected = {
        "now+90": "2030-06-15 13:01:30",
        "now+2hours": "2030-06-15 15:00:00",
        "16:00": "2030-06-15 16:00:00",
        "noon": "2030-06-16 12:00:00",
        "4:30 PM": "2030-06-15 16:30:00",
        "tomorrow": "2030-06-16 00:00:00",
        "2031-01-20T12:34:56": "2031-01-20 12:34:56",
        "01/20": "2031-01-20 00:00:00",
        "07/04/30-08:00": "2030-07-04 08:00:00",
    }
    assert {t: str(units.moment(t, datetime(2030, 6, 15, 13))) for t in expected} == expected


@pytest.mark.parametrize(
    ("read", "texts"),
    [
        (units.minutes, ["", "2h", "1:2:3:4", "1.5"]),
        (units.mebibytes, ["1.5G", "1GiB", "-1", "G"]),
        (lambda text: units.moment(text, datetime.now()), ["", "25:00", "now+1h", "2030-13-01"]),
        (hostlist.expand, ["a[1", "a[2-1]", "a[x]", "a[1-99999999999]", "a[1-999]b[1-999]"]),
        (lambda text: units.moment(text, datetime.now()), [f"now+{10**18}", "0001-01-01"]),
        (lambda text: units.count(text, "nodes"), ["", "0", "\x1c3"]),
        (lambda text: parse_references([text]), ["1_[2", "[" * 500_000]),
        (hostlist.expand, ["a" * 255 + "[1-2]", "a" + "[1-60000]" * 10_000]),
        (lambda text: sacct.columns_for({"format": text}), ["all," * 1000]),
        (ids.workload_id, ["", "train", "1_", "-1"]),
    ],
)
def test_bad_values_are_refused(read, texts):
    for text in texts:
        with pytest.raises(InvalidInput):
            read(text)


MEMBERS = ["1_0", "15_3", "15_9999", "15_10000", "299999_5", "7_999999999"]


def test_a_decimal_id_leads_back_to_its_workload():
    for each in ["15", *MEMBERS]:
        assert ids.job_id(each).isdecimal()
        assert ids.workload_id(ids.job_id(each)) == ids.workload_id(each) == each


def test_members_of_neighbouring_arrays_end_in_different_digits():
    numbers = [ids.job_id(f"{array}_{index}") for array in range(40, 45) for index in range(500)]
    assert len({number[-4:] for number in numbers}) == len(numbers)
    assert max(map(int, numbers)) < 2**31


def test_the_shell_works_out_the_same_ids():
    lines = (f"a={m.replace('_', ' i=')}; echo {ids.shell_job_id('a', 'i')}" for m in MEMBERS)
    printed = subprocess.check_output(["sh", "-c", "\n".join(lines)], text=True)
    assert printed.split() == list(map(ids.job_id, MEMBERS))


@pytest.mark.parametrize(
    ("short", "names"),
    [
        ("gpu[08-10,12],login", "gpu08 gpu09 gpu10 gpu12 login"),
        ("n[9-10],a,n1", "n9 n10 a n1"),
        ("n[2,1,01]", "n2 n1 n01"),
    ],
)
def test_a_node_list_keeps_its_order_and_its_zeros(short, names):
    assert (hostlist.expand(short), hostlist.compress(names.split())) == (names.split(), short)


def test_counts_are_written_in_runs():
    assert hostlist.compress_counts([4, 4, 3]) == "4(x2),3"


def test_labels_hold_long_and_odd_text():
    facts = labels.JobFacts(work_dir="/é %j\udcff" * 100, ntasks="2")
    stored = labels.to_labels(facts)
    assert max(len(value.encode()) for value in stored.values()) <= 256
    assert labels.facts_of(stored) == facts
