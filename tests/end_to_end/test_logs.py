"""`gim logs` and `--output`, with real servers and agents."""

import os
import shutil
from pathlib import Path

from tests.support.processes import assert_one_line_error, until_exists
from tests.support.waiting import wait_until

NUMBERS = "".join(f"{number}\n" for number in range(1, 100_001))


def stored(site, pattern):
    return list(site.data.glob(f"files/*/logs/{pattern}"))


def test_logs_outlive_their_node_even_if_they_ended_while_nobody_listened(site):
    server, agent, client = site.server(), site.agent("a"), site.client()
    script = "echo try $GIM_RESTART_COUNT; seq 100000; [ $GIM_RESTART_COUNT = 1 ]"
    retried = client.wait(client.submit(["sh", "-c", script], retries=1))
    client.wait(silent := client.submit(["true"]))
    late = client.wait(client.submit(until_exists(site.folder / "go")), until="running")
    server.crash()
    (site.folder / "go").touch()
    agent.wait_for("no server answers")
    wait_until(lambda: not list(site.folder.glob("a/**/unfinished/*")))
    agent.crash()
    site.server()
    agent, client = site.agent("a"), site.client()
    wait_until(lambda: not list(site.folder.glob("a/**/unsent/*")))
    assert stored(site, f"{late.id}.*/*.last") and not stored(site, f"{silent.id}.*")
    assert site.out("logs", retried.id, "--attempt", 1, "--tail", 1) == "100000\n"
    agent.crash()
    wait_until(lambda: "not_ready" in site.out("nodes"))

    done = site.gim("logs", retried.id)
    assert done.stdout == f"try 1\n{NUMBERS}"
    assert done.stderr == "gim: showing attempt 2 of 2; --attempt N shows another\n"
    assert b"".join(client.logs(retried, attempt=1)).decode() == f"try 0\n{NUMBERS}"
    assert b"".join(client.logs(retried, tail=100_000)).decode() == NUMBERS
    assert_one_line_error(site.gim("logs", retried.id, "--attempt", 3), "has had 2")

    (folder,) = site.data.glob("files/*/logs")
    for segment in stored(site, f"{retried.id}.*/*"):
        segment.unlink()
        segment.with_name("588901-588901.deleted").touch()
    done = site.gim("logs", retried.id)
    assert done.stdout == NUMBERS[-16 * 2**10 :] and "deleted for their age" in done.stderr

    shutil.rmtree(folder)
    folder.symlink_to(folder)
    said = site.gim("logs", retried.id).stderr
    assert "out of reach: node a does not answer, and the file store does not answer" in said


def test_the_last_lines_are_followed_by_new_ones(shared_site, tmp_path):
    client = shared_site.client()
    script = 'seq 5; while [ ! -e "$0" ]; do sleep 0.02; done; echo 6'
    job = client.submit(["sh", "-c", script, tmp_path / "go"])
    wait_until(lambda: b"5" in b"".join(client.logs(job)))
    output = client.logs(job, tail=2, follow=True)
    assert next(output) == b"4\n5\n"
    (tmp_path / "go").touch()
    assert b"".join(output) == b"6\n"


def test_an_arrays_lines_are_labelled_and_each_member_has_its_own_file(shared_site, tmp_path):
    client = shared_site.client()
    command = ["sh", "-c", "echo one; printf $GIM_ARRAY_INDEX"]
    options = {"working_dir": tmp_path, "name": "sweep", "output": "%x-%2a%%.out"}
    array = client.submit(command, array="0-9", **options)
    lines = [f"[{array.id}_{index}] {text}" for index in range(10) for text in ("one", index)]

    assert sorted(shared_site.out("logs", "-f", array.id).splitlines()) == sorted(lines)
    assert shared_site.out("logs", array.id).splitlines() == lines
    assert b"".join(client.logs(array, tail=1)).decode().splitlines() == lines[1::2]
    assert (tmp_path / "sweep-02%.out").read_text() == "one\n2"


def test_the_output_file_gets_every_attempt_in_full(shared_site, tmp_path):
    client, command = shared_site.client(), ["sh", "-c", "seq 100000; false"]
    client.wait(client.submit(command, retries=1, output=tmp_path / "out"))
    assert (tmp_path / "out").read_text() == NUMBERS * 2


def test_an_output_file_that_cannot_be_opened_fails_the_job(shared_site, tmp_path):
    client = shared_site.client()
    os.mkfifo(tmp_path / "fifo")
    for name in ("missing/out", "fifo"):
        job = client.wait(client.submit(["true"], output=tmp_path / name))
        assert job.state == job.FAILED and "cannot open its output file" in job.reason
    assert_one_line_error(shared_site.gim("submit", "--output", "%q", "true"), "'%q'")


def test_a_full_or_stuck_output_file_holds_up_nothing(shared_site, tmp_path):
    client = shared_site.client()
    os.mkfifo(fifo := tmp_path / "fifo")
    with os.fdopen(os.open(fifo, os.O_RDWR), "rb"):
        stuck = client.submit(["yes"], output=fifo, time="0.2s")
        full = client.wait(client.submit(["echo", "hi"], output=Path("/dev/full")))
        assert full.state == full.SUCCEEDED
        assert b"missing some output (No space left" in b"".join(client.logs(full))
        assert "time limit" in client.wait(stuck).reason
    assert b"missing some output" in b"".join(client.logs(stuck, tail=1))
