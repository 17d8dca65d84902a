import os
import uuid
from pathlib import Path

import pytest

from instance_manager import InvalidInput
from instance_manager.slurm.steps import table, variables
from instance_manager.slurm.steps.layout import Node, StepShape
from instance_manager.slurm.steps.ledger import Ledger, own_folder
from instance_manager.slurm.steps.stdio import LineBuffer, file_name

NODES = [Node(part, f"n{part + 1}", range(8), range(2)) for part in range(2)]
JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_NTASKS": "4"}


def shape_of(flags, env=JOB):
    return StepShape(table.read([*flags.split(), "true"], env)[0], NODES, lambda _: None)


def described(ranks):
    return " ".join(f"{rank.node.name}:{''.join(map(str, rank.gpus))}" for rank in ranks)


@pytest.mark.parametrize(
    ("flags", "tasks"),
    [
        ("", "n1:01 n1:01 n2:01 n2:01"),
        ("-n1", "n1:01"),
        ("-n3 --gres=none", "n1: n1: n2:"),
        ("-n3 -m cyclic --gres=gpu:h100:1", "n1:0 n2:0 n1:0"),
        ("-n1 -w n2", "n2:01"),
        ("-n2 -w n2", "n1:01 n2:01"),
        ("-n2 -N1 -x n1", "n2:01 n2:01"),
        ("-n1 -r1", "n2:01"),
        ("--gpus-per-task=1", "n1:0 n1:1 n2:0 n2:1"),
        ("--gpus-per-task=1 --gpu-bind=none", "n1:01 n1:01 n2:01 n2:01"),
        ("-N1 --ntasks-per-gpu=2", "n1:0 n1:0 n1:1 n1:1"),
        ("-n2 --gpus=2", "n1:0 n2:0"),
    ],
)
def test_tasks_get_slurms_nodes_and_gpus(flags, tasks):
    assert described(shape_of(flags).place(NODES)) == tasks


@pytest.mark.parametrize(("flags", "counts"), [("", [1, 1]), ("--ntasks-per-node=3", [3, 3])])
def test_without_a_count_of_tasks_each_node_gets_the_same(flags, counts):
    assert shape_of(flags, {"SLURM_JOB_ID": "7"}).counts == counts


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("-N3", "Only allocated 2 nodes"),
        ("-n17", "More processors"),
        ("-n1 -c9", "More processors"),
        ("--gres=gpu:3", "gres"),
        ("--gpus-per-task=2", "gres"),
        ("-w n9", "not available"),
        ("-m plane=2", "--distribution"),
        ("--mpi=pmix", "--mpi=pmix"),
        ("--multi-prog", "--multi-prog"),
    ],
)
def test_a_step_that_cannot_be_honoured_is_refused(flags, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        shape_of(flags)


@pytest.mark.parametrize(("binding", "warnings"), [("q", 0), ("none", 0), ("cores", 1)])
def test_only_a_real_binding_gets_a_warning(binding, warnings, capsys):
    table.read([f"--cpu-bind={binding}", "true"], JOB)

    assert capsys.readouterr().err.count("--cpu-bind") == warnings


def test_steps_side_by_side_never_share_a_gpu():
    attempt, shape = uuid.uuid4().hex, shape_of("-n1 --exact --gres=gpu:1")
    *running, waiting = ledgers = [Ledger(attempt) for _ in range(5)]

    assert [ledger.next_step() for ledger in ledgers] == [0, 1, 2, 3, 4]
    taken = [described(ledger.take(shape, NODES)) for ledger in running]
    assert taken == ["n1:0", "n1:1", "n2:0", "n2:1"]
    assert waiting.take(shape, NODES) is None
    os.close(running.pop(2)._file)
    assert described(waiting.take(shape, NODES)) == "n2:0"
    for ledger in (*running, waiting):
        os.close(ledger._file)
    Path(waiting._folder, attempt).unlink()


@pytest.mark.parametrize(
    ("export", "passed"),
    [("ALL,B=3", {"A": "1", "B": "3"}), ("NONE", {}), ("A,C='x,y'", {"A": "1", "C": "x,y"})],
)
def test_export_always_passes_slurms_variables(export, passed):
    assert variables.exported(export, {"A": "1", "B": "2", **JOB}) == passed | JOB


def test_a_task_is_told_its_place_in_the_step():
    ranks = shape_of("-n3 -m cyclic").place(NODES)
    last = variables.of_tasks(JOB, {}, 5, ranks, {0: 8, 1: 8})[2]

    names = ("PROCID", "LOCALID", "NODEID", "GTIDS", "NTASKS", "TASKS_PER_NODE", "STEP_NODELIST")
    assert [last[f"SLURM_{name}"] for name in names] == ["2", "1", "0", "0,2", "3", "2,1", "n[1-2]"]


def test_patterns_pad_numbers_and_a_backslash_turns_them_off():
    assert file_name("%3t-%3N-%%-%q", {"t": 7, "N": "n1"}) == "007-n1-%-%q"
    assert file_name("a\\%t", {"t": 7}) == "a%t"


def test_only_whole_lines_are_passed_on_each_with_its_label():
    written = []
    lines = LineBuffer(written.append, b"3: ", is_buffered=True)
    for data in (b"a", b"b\nc\nd"):
        lines(data)
    lines.close()

    assert written == [b"3: ab\n3: c\n", b"3: d\n"]


def test_a_name_that_is_taken_in_tmp_stops_no_step(tmp_path):
    (tmp_path / "steps").symlink_to(tmp_path)
    (tmp_path / "steps.1").touch()
    assert [own_folder(f"{tmp_path}/steps").name for _ in range(2)] == ["steps.2"] * 2
