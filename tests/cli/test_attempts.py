import re

import pytest

from instance_manager.cli.output.attempts import first_failure, print_attempts, run_time
from instance_manager.common.workloads.attempts import all_attempts


@pytest.fixture
def listed(world, capsys):
    def rows(workload_id):
        print_attempts(world.get(workload_id))
        header, *lines = (re.split(r"\s{2,}", s) for s in capsys.readouterr().out.split("\n")[1:-1])
        return [dict(zip(header, line, strict=False)) for line in lines]

    return rows


def test_every_attempt_is_listed_with_why_it_ended_and_counts_as_run_time(world, listed):
    world.add_node("a", 1)
    job = world.submit(gpus=1, retries=1, preemptible=True)
    world.advance(10)
    world.exit(job, 3)
    world.advance(21)
    urgent = world.submit(gpus=1, priority=1)
    world.advance(500)
    world.exit(urgent)
    world.advance(30)
    world.exit(job)

    assert [(row["ATTEMPT"], row["NODE"], row["RAN"], row["WHY"]) for row in listed(job)] == [
        ("1", "a", "10s", "exited with code 3"),
        ("2", "a", "20s", "preempted"),
        ("3", "a", "30s", "succeeded"),
    ]
    assert run_time(world.get(job)) == "1m"
    starts = (start for start in world.starts if start.workload_id == job)
    assert [start.environment.variables["GIM_RESTART_COUNT"] for start in starts] == list("012")


def test_the_part_that_failed_first_is_named_with_the_command_for_its_log(world, listed):
    for name in "abc":
        world.add_node(name, 1)
    job = world.submit(gpus=1, nodes=3)
    node = world.get(job).replicas[0].parts[2].node
    world.exit(job, 7, part=2)

    assert first_failure(world.get(job)) == f"part 2, on {node}; see `gim logs {job} --part 2`"
    assert listed(job)[0]["WHY"] == "part 2: exited with code 7"


def test_a_replica_that_was_stopped_for_anothers_failure_is_not_blamed(world, listed):
    world.add_node("a", 2)
    job = world.submit(gpus=1, replicas=2)
    world.exit(job, 7, replica=1)

    assert [row["WHY"] for row in listed(job)] == [
        "stopped, as its job failed",
        "exited with code 7",
    ]
    assert first_failure(world.get(job)).endswith(f"`gim logs {job} --replica 1`")


@pytest.mark.slow
def test_a_crash_loop_keeps_only_its_latest_attempts_and_says_so(world, listed):
    world.add_node("a")
    service = world.serve()
    for _ in range(250):
        world.exit(service, 1)
        world.advance(60)

    numbers = [replica.restarts + 1 for replica in all_attempts(world.get(service))]
    assert numbers == list(range(numbers[0], 252))
    assert 100 <= len(numbers) < 250
    assert listed(service)[-1] == {"ATTEMPT": f"({numbers[0] - 1} older attempts are not listed)"}


def test_a_lost_attempt_s_row_stays_as_it_was_when_its_node_returns(world, listed):
    world.add_node("a", 1)
    job = world.submit(gpus=1, retries=1)
    world.silent.add("a")
    world.advance(600)
    (before,) = listed(job)

    world.silent.clear()
    world.advance(1)

    assert (listed(job)[0], before["WHY"]) == (before, "its node was lost")
