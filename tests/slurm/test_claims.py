import pytest

from instance_manager import InvalidInput
from instance_manager.slurm import claims
from instance_manager.slurm.options import parse

FLEET = [claims.NodeOffer(cpus=16, memory_mib=64_000, gpus=4)] * 4


def claim(line, fleet=FLEET):
    options, _ = parse(claims.OPTIONS, line.split())
    return claims.claim_for(options, lambda _: fleet, lambda _: None)


# Nodes, tasks in all, and then each node's CPUs, MiB and GPUs.
RULES = {
    "": (1, 1, 1, 0, 0),
    "--gres=gpu:h100:2 -c6 --mem=2G": (1, 1, 6, 2048, 2),
    "--gres=gpu": (1, 1, 1, 0, 1),
    "--gres=gpu:1 --gpus-per-node=2": (1, 1, 1, 0, 1),
    "-N2 --gpus=4": (2, 2, 1, 0, 2),
    "--gpus=8": (2, 2, 1, 0, 4),
    "--gpus=4 --gres=gpu:2": (2, 2, 1, 0, 2),
    "--gpus=2 --gpus-per-task=1": (1, 2, 2, 0, 2),
    "-n8 --gpus-per-task=1": (2, 8, 4, 0, 4),
    "-N2 --ntasks-per-node=2 -c3 --mem-per-cpu=10": (2, 4, 6, 60, 0),
    "-G2 --cpus-per-gpu=3 --mem-per-gpu=10": (1, 1, 6, 20, 2),
    "-G2 --ntasks-per-gpu=2": (1, 4, 4, 0, 2),
    "-n16": (1, 16, 16, 0, 0),
    "-n20 --gres=gpu:1": (2, 20, 10, 0, 1),
    "-n6 --ntasks-per-node=4": (2, 6, 4, 0, 0),
    "-n2 --ntasks-per-node=4": (1, 2, 4, 0, 0),
    "-n1 --ntasks-per-node=4": (1, 1, 1, 0, 0),
    "-N4 -n2": (2, 2, 1, 0, 0),
    "-N2 -n8 -c2 --overcommit": (2, 8, 2, 0, 0),
    "-N2-8": (4, 4, 1, 0, 0),
    "-N2-8 --use-min-nodes": (2, 2, 1, 0, 0),
    "-w n[1-3]": (3, 3, 1, 0, 0),
    "--mem=0 --mincpus=4": (1, 1, 4, 64_000, 0),
}


def test_claims_follow_slurms_rules():
    assert {line: claim(line)[:5] for line in RULES} == RULES


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-N2 -n3", "ask for 4 tasks"),
        ("-n21", "ask for 22 tasks"),
        ("-N2 --gpus=3", "ask for 4 GPUs"),
        ("-N1 -n8 --ntasks-per-node=4", "more than"),
        ("-n2 --gres=gpu:4 --gpus-per-task=1", "leave out"),
        ("--mem=1G --mem-per-cpu=1G", "mutually exclusive"),
        ("--gres=gpu:a100:1,gpu:v100:1", "one model"),
        ("-N2 -w n1", "name them all"),
        ("--exclusive=user", "alone"),
        ("-c0", "Invalid numeric value"),
    ],
)
def test_what_gim_cannot_claim_exactly_is_refused(line, message):
    with pytest.raises(InvalidInput, match=message):
        claim(line)


def test_a_range_does_not_wait_for_busy_nodes():
    assert claim("-N1-4", [*FLEET[:2], *[FLEET[0]._replace(is_idle=False)] * 2]).nodes == 2


def test_all_the_memory_is_that_of_the_smallest_node_that_fits():
    fleet = [claims.NodeOffer(4, 1000, 0), *FLEET]
    assert claim("--mem=0 -G1", fleet).memory_mib == 64_000
    assert claim("--mem=0", []).exclusive


def test_a_plain_request_does_not_list_the_fleet():
    assert claim("-N2 -n4 --gres=gpu:1", fleet=None).nodes == 2


def test_a_constraint_is_node_labels():
    assert claims.placement({"constraint": "ib&zone=a"})["node_labels"] == {
        "ib": "true",
        "zone": "a",
    }
    with pytest.raises(InvalidInput, match="join node labels"):
        claims.placement({"constraint": "a|b"})
