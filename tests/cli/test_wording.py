"""What listings and `gim show` say."""

import pytest

from instance_manager.cli.output.formatting import outcome
from instance_manager.cli.output.render import print_listing
from instance_manager.cli.output.tables import print_nodes, print_pools, print_workload
from instance_manager.common.units import in_words
from instance_manager.v1.pool_pb2 import PoolStatus
from instance_manager.v1.workload_pb2 import Workload

ATTEMPT = {"attempt_id": "x", "parts": [{"node": "a", "scratch_dir": "/tmp/gim-x"}]}
LEFT = "/tmp/gim-x on a (deleted, except for files that the work wrote there"


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"replicas": [ATTEMPT]}, ["/tmp/gim-x on a"]),
        ({"ended": [ATTEMPT]}, [f"{LEFT})"]),
        ({"ended": [ATTEMPT], "spec": {"upload": "ab"}}, [f"{LEFT}, which stay for 7 days)"]),
        ({"ended": [ATTEMPT], "owed": [{"attempt_id": "x", "node": "a"}]}, ["/tmp/gim-x on a"]),
        ({"ended": [ATTEMPT], "kept": [{"attempt_id": "x", "node": "a"}]}, []),
    ],
)
def test_show_says_what_is_left_of_a_scratch_folder(capsys, fields, said):
    print_workload(Workload(**fields))
    facts = (line.partition(":") for line in capsys.readouterr().out.splitlines())
    assert [fact.strip() for label, _, fact in facts if label == "scratch folder"] == said


def test_an_empty_table_keeps_its_header_and_gets_a_remark_that_json_does_not(capsys):
    print_listing([], False, print_nodes, "start one")
    out, err = capsys.readouterr()
    assert (out.split()[0], out.count("\n"), err) == ("NAME", 1, "gim: start one\n")

    print_listing([], True, print_nodes, "start one")
    assert capsys.readouterr() == ("[]\n", "")


def test_pools_have_a_column_for_max_time_only_if_one_has_a_limit(capsys):
    print_pools([PoolStatus(name="long")])
    assert "MAX TIME" not in capsys.readouterr().out

    print_pools([PoolStatus(name="debug", max_time_seconds=7200), PoolStatus(name="long")])
    header, *rows = capsys.readouterr().out.splitlines()
    assert [row[header.index("MAX TIME") :] for row in rows] == ["2h", "-"]


@pytest.mark.parametrize(
    ("reason", "said"),
    [
        ("cancelled by ada: typo", "job 7 cancelled by ada: typo"),
        ("its dependency 6 failed", "job 7 cancelled: its dependency 6 failed"),
        ("", "job 7 cancelled"),
    ],
)
def test_an_outcome_names_its_state_once(reason, said):
    assert outcome(Workload(id="7", state=Workload.CANCELLED, reason=reason)) == said


def test_a_list_in_a_sentence_has_one_conjunction():
    assert [in_words("abc"[:count], "or") for count in range(4)] == ["", "a", "a or b", "a, b or c"]
