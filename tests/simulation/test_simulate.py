import json
import sys

import pytest

from instance_manager import GimError, InvalidInput
from instance_manager.simulation.outputs import check_plottable
from instance_manager.simulation.trace import read_arrivals, read_stays
from tests.support.slow import slow

NODES = "sn,cpu_milli,memory_mib,gpu,model\nz,8000,1024,2,T4\na,8000,1024,1,A10\n"
HEADER = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec"
WORKLOADS = f"""{HEADER}
pair,1000,1,2,1000,
wrong-model,1000,1,1,500,T4
half,1000,1,1,500,A10|T4
too-much-cpu,7500,1,1,100,
rest,1000,1,1,500,
"""
TIMED = """name,cpu_milli,memory_mib,num_gpu,gpu_milli,creation_time,deletion_time,scheduled_time
second,0,0,2,1000,110,250,200
first,0,0,2,1000,100,150,
too-big,0,0,8,1000,120,130,120
"""
WAITS = ("placed", "mean_wait_seconds", "p95_wait_seconds", "longest_wait_seconds")
NONE_PLACED = dict.fromkeys(WAITS) | {"placed": 0}
SIMULATE = ("simulate", "--nodes", "n.csv", "--workloads", "w.csv")


@pytest.fixture
def site(site):
    (site.folder / "n.csv").write_text(NODES)
    (site.folder / "w.csv").write_text(WORKLOADS)
    return site


def test_simulate_gives_each_arrival_one_try_and_prints_the_allocation(site):
    output = site.out(*SIMULATE, "--placements", "p.csv")

    assert "100.00%" in output
    assert (site.folder / "p.csv").read_text().split() == [
        "name,node,gpus",
        "pair,z,0|1",
        "wrong-model,,",
        "half,a,0",
        "too-much-cpu,,",
        "rest,a,0",
    ]


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + WORKLOADS.replace("\n", "\r\n"),
        WORKLOADS.replace(",", ";"),
        WORKLOADS.replace("7500", "7.5000E+03"),
        WORKLOADS.replace(",", "\t"),
        WORKLOADS.replace(",1000,1,", ',"1,000",1.0,'),
        f"My trace,,,,,\n\n{WORKLOADS.replace(HEADER, HEADER.upper())},,,,,\n",
    ],
)
def test_a_spreadsheets_csv_reads_as_the_clean_one_does(tmp_path, saved):
    (tmp_path / "clean.csv").write_text(WORKLOADS)
    (tmp_path / "saved.csv").write_text(saved)

    assert read_arrivals(tmp_path / "saved.csv") == read_arrivals(tmp_path / "clean.csv")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("half,1000", "half,1.000", "row 4, column cpu_milli"),
        ("half,1000,1,1,500", "half,1000,1,1,1500", "row 4, column gpu_milli"),
        ("half,1000", "half,1.25E+01", "row 4, column cpu_milli"),
        ("rest", "half", "row 6, column name: row 4"),
        ("pair,1000,1,2,1000,\nw", '"two\nlines",0,0,0,0,\nx,y\nw', "row 3, column"),
        ("num_gpu", "gpus", "no column named num_gpu"),
    ],
)
def test_a_fault_is_named_by_row_and_column(tmp_path, old, new, cause):
    (tmp_path / "w.csv").write_text(WORKLOADS.replace(old, new))

    with pytest.raises(InvalidInput, match=cause):
        read_arrivals(tmp_path / "w.csv")


def test_several_strategies_are_compared_in_one_run(site):
    names = ["pack", "binpack", "spread", "fgd", "best-fit"]

    report = json.loads(site.out(*SIMULATE, "--json", *(f"--strategy={name}" for name in names)))

    assert report["gpus"] == 3
    assert [(r["strategy"], r["placed"]) for r in report["results"]] == [(n, 3) for n in names]


def test_a_replay_queues_work_until_earlier_work_has_left(site):
    (site.folder / "w.csv").write_text(TIMED)

    [result] = json.loads(site.out(*SIMULATE, "--replay", "--max-nodes=1", "--json"))["results"]

    assert result == {
        "strategy": "pack",
        "placed": 2,
        "waited": 1,
        "mean_wait_seconds": 20,
        "p95_wait_seconds": 40,
        "longest_wait_seconds": 40,
        "utilisation_percent": 100,
        "peak_percent": 100,
        "waits_by_size": {
            "no_gpu": NONE_PLACED,
            "share": NONE_PLACED,
            "one_gpu": NONE_PLACED,
            "several_gpus": dict(zip(WAITS, (2, 20, 40, 40), strict=True)),
        },
    }


def test_a_replay_prints_the_waits_of_each_size_of_request(site):
    rows = [
        "two,0,0,2,1000,0,30",
        "one,0,0,1,1000,10,50",
        "half,0,0,1,500,25,50",
        "cpu,1,0,0,0,5,9",
    ]
    (site.folder / "w.csv").write_text("\n".join([TIMED.split()[0], *rows]))

    output = site.out(*SIMULATE, "--replay", "--max-nodes=1")

    assert [line.split() for line in output.splitlines()[-5:]] == [
        ["SIZE", "STRATEGY", "PLACED", "MEAN-WAIT", "P95-WAIT", "LONGEST-WAIT"],
        ["no-gpu", "pack", "1", "0s", "0s", "0s"],
        ["share", "pack", "1", "5s", "5s", "5s"],
        ["one-gpu", "pack", "1", "20s", "20s", "20s"],
        ["several-gpus", "pack", "1", "0s", "0s", "0s"],
    ]


def test_a_stay_that_ends_before_it_starts_is_named(tmp_path):
    (tmp_path / "w.csv").write_text(TIMED.replace("250", "199"))

    with pytest.raises(InvalidInput, match="row 2, column deletion_time: it is before scheduled"):
        read_stays(tmp_path / "w.csv")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--strategy=pack", "--strategy=best"], "no strategy 'best'"),
        (["--placements=missing/p.csv"], "cannot write missing/p.csv"),
        (["--placements=w.csv"], "would be overwritten"),
        (["--placements=p.csv", "--strategy=pack", "--strategy=fgd"], "one strategy"),
        (["--plot=p.bmp"], ".png"),
        (["--replay", "--placements=p.csv"], "no column named creation_time"),
    ],
)
def test_a_run_that_could_not_finish_is_refused_before_it_starts(site, flags, cause):
    result = site.gim(*SIMULATE, *flags)

    assert (result.returncode, result.stdout) == (1, "")
    assert cause in result.stderr
    assert (site.folder / "w.csv").read_text() == WORKLOADS
    assert not (site.folder / "p.csv").exists()


def test_a_name_is_never_written_as_a_formula(site):
    (site.folder / "w.csv").write_text(WORKLOADS.replace("pair", "=1+1"))
    (site.folder / "n.csv").write_text(NODES.replace("z,", "@z,"))

    site.out(*SIMULATE, "--placements", "p.csv")

    assert "\n'=1+1,'@z,0|1\n" in (site.folder / "p.csv").read_text()


@pytest.mark.parametrize(("trace", "flags"), [(WORKLOADS, []), slow(TIMED, ["--replay"])])
def test_the_plot_names_each_strategy(site, trace, flags):
    (site.folder / "w.csv").write_text(trace)

    site.out(*SIMULATE, *flags, "--strategy=spread", "--strategy=best-fit", "--plot=p.svg")

    drawing = (site.folder / "p.svg").read_text()
    assert "spread" in drawing and "best-fit" in drawing


def test_plotting_without_matplotlib_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)

    with pytest.raises(GimError, match="pip install matplotlib"):
        check_plottable(tmp_path / "p.png")


def test_simulate_counts_named_resources(site):
    nodes = "sn,cpu_milli,memory_mib,gpu,model,named_resources\nz,1,1,4,T4,\na,1,1,4,T4,x=3|y=1\n"
    (site.folder / "n.csv").write_text(nodes)
    (site.folder / "w.csv").write_text(
        f"{HEADER},named_resources\none,0,0,1,1000,,x=2|y=1\ntwo,0,0,1,1000,,x=2\n"
    )

    site.out(*SIMULATE, "--placements", "p.csv")

    assert (site.folder / "p.csv").read_text().split()[1:] == ["one,a,0", "two,,"]
