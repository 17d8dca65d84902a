import pytest

from instance_manager import InvalidInput
from instance_manager.simulation.trace import read_arrivals

NODES = "sn,cpu_milli,memory_mib,gpu,model\nz,8000,1024,2,T4\na,8000,1024,1,A10\n"
HEADER = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec"
WORKLOADS = f"""{HEADER}
pair,1000,1,2,1000,
wrong-model,1000,1,1,500,T4
half,1000,1,1,500,A10|T4
too-much-cpu,7500,1,1,100,
rest,1000,1,1,500,
"""


def test_simulate_gives_each_arrival_one_try_and_prints_the_allocation(site):
    (site.folder / "n.csv").write_text(NODES)
    (site.folder / "w.csv").write_text(WORKLOADS)

    output = site.out(
        "simulate", "--nodes", "n.csv", "--workloads", "w.csv", "--placements", "p.csv"
    )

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
        ("rest", "half", "row 6, column name: row 4"),
        ("num_gpu", "gpus", "no column named num_gpu"),
    ],
)
def test_a_fault_is_named_by_row_and_column(tmp_path, old, new, cause):
    (tmp_path / "w.csv").write_text(WORKLOADS.replace(old, new))

    with pytest.raises(InvalidInput, match=cause):
        read_arrivals(tmp_path / "w.csv")
