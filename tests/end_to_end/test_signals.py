"""`gim signal`, `--warn-signal`, `--error` and `--truncate`, with a real server and agent."""

import signal

import pytest

from instance_manager import InvalidInput, PermissionDenied, WrongState
from tests.support.processes import assert_one_line_error
from tests.support.waiting import wait_until


def test_a_signal_reaches_each_running_member_or_the_chosen_replica(shared_site, tmp_path):
    client = shared_site.client()
    script = "trap 'exit 10' USR1; trap 'exit 12' USR2; touch $$; sleep 60 & wait"
    array = client.submit(["sh", "-c", script], array="0-2%2", working_dir=tmp_path)
    pair = client.submit(["sh", "-c", script], replicas=2, working_dir=tmp_path)
    wait_until(lambda: len(list(tmp_path.iterdir())) == 4)
    for member in array.members[:2]:
        client.wait(member, until="running")

    with pytest.raises(PermissionDenied):
        shared_site.client(shared_site.token("bob")).signal(pair, "USR1")
    with pytest.raises(WrongState, match="is not running"):
        client.signal(array.members[2], "USR1")
    assert_one_line_error(shared_site.gim("signal", pair.id, "USR3"), "'USR3' is not a signal")
    assert client.signal(pair, "CONT", to="tasks") == 0
    assert "to 1 process " in shared_site.gim("signal", pair.id, "usr2", "--replica", 1).stderr
    assert [(r.index, r.exit.code) for r in client.wait(pair).ended if r.index] == [(1, 12)]
    client.cancel(array.members[2])
    assert client.signal(array, signal.SIGUSR1) == 2
    assert [client.wait(member).exit_code for member in array.members[:2]] == [10, 10]

    with pytest.raises(WrongState, match="has ended"):
        client.signal(pair, "USR1")
    (logged,) = [e for e in client.events(name=pair.id) if e.action == "signal USR2"]
    assert logged.reason == "to command, replica 1"


def test_a_job_is_warned_before_its_limit(shared_site):
    client, script = shared_site.client(), "trap 'exit 0' USR1; sleep 60 & wait"
    job = client.submit(["sh", "-c", script], time="1h", warn_signal="USR1@3599.5s")
    assert client.wait(job).state == job.SUCCEEDED


def test_standard_error_goes_to_its_own_file_and_both_to_the_log(shared_site, tmp_path):
    client = shared_site.client()
    command = ["sh", "-c", "echo out$GIM_RESTART_COUNT; echo err$GIM_RESTART_COUNT >&2; false"]

    def run(**options):
        return client.wait(client.submit(command, working_dir=tmp_path, **options))

    job = run(output="%j.out", error="%j.err", retries=1)
    assert (tmp_path / f"{job.id}.out").read_text() == "out0\nout1\n"
    assert (tmp_path / f"{job.id}.err").read_text() == "err0\nerr1\n"
    assert sorted(b"".join(client.logs(job)).split()) == [b"err1", b"out1"]

    for output, error in (("both", "both"), ("both", tmp_path / "both"), (None, "both")):
        (tmp_path / "both").write_text("what an earlier attempt wrote\n")
        run(output=output, error=error, truncate=True)
        assert sorted((tmp_path / "both").read_text().split()) == ["err0"] + ["out0"] * bool(output)

    assert "cannot open its error file" in run(error="missing/err").reason
    for wrong in ({"error": "%q"}, {"truncate": True}, {"error": "e", "tty": True}):
        with pytest.raises(InvalidInput):
            run(**wrong)
