import json
import subprocess

import pytest

from tests.support.processes import GIM, assert_one_line_error
from tests.support.waiting import wait_until


def test_an_array_runs_and_shows_in_history_and_usage(shared_site):
    flags = ["--array", "1-4%2", "--gres", "gpu:2", "--time", "1-00:00:00", "--project", "sweep"]

    assert shared_site.out("run", *flags, "printenv", "GIM_ARRAY_INDEX") == "1\n2\n3\n4\n"

    assert len(json.loads(shared_site.out("history", "--project", "sweep", "--json"))) == 4
    assert "succeeded" in shared_site.out("history", "-n", "1")
    assert "sweep" in shared_site.out("usage")


def test_a_held_job_is_listed_changed_released_and_resubmitted(shared_site):
    job = shared_site.out("submit", "--hold", "echo", "again").strip()

    assert job in shared_site.out("queue", "--state", "held")
    assert json.loads(shared_site.out("queue", "--user", "nobody", "--json")) == []
    assert "JobHeldUser 1" in shared_site.out("pressure")
    shared_site.out("update", job, "--priority", "3", "--time", "90m")
    shared_site.out("release", job)
    shared_site.out("wait", job)
    again = shared_site.out("resubmit", job).strip()
    assert shared_site.out("logs", "-f", again) == "again\n"


def test_why_and_a_dry_run_give_the_same_answer(shared_site):
    client = shared_site.client()
    holder = client.wait(client.submit(["sleep", "60"], gpus=3, time="1h"), until="running")

    preview = shared_site.out("submit", "--dry-run", "--gpus", "2", "true")
    assert len(client.queue()) == 1
    waiting = client.submit(["true"], gpus=2)
    answer = shared_site.out("why", waiting.id)

    assert preview.splitlines()[1:] == answer.splitlines()[1:]
    for words in ("number 1 in the queue", "1 GPU free, 2 needed", "can start by", "with --gpus 1"):
        assert words in answer
    assert "chosen by its scores: placement" in shared_site.out("why", holder.id)
    client.cancel(holder)
    client.wait(waiting)
    assert "(40 GiB)" in shared_site.out("submit", "--dry-run", "--gpus", "0.5", "true")


def test_a_dry_run_of_a_file_knows_its_earlier_workloads(shared_site):
    file = shared_site.folder / "chain.yaml"
    file.write_text("- {name: first, command: a}\n- {command: b, after: first}\n")

    first, second = shared_site.out("submit", "--dry-run", "-f", file).split("job (not")[1:]

    assert "would start now" in first
    assert "waiting for" in second


def test_a_request_that_no_node_could_meet_is_refused_unless_it_asks_to_wait(shared_site):
    assert_one_line_error(shared_site.gim("submit", "--gpus", "99", "true"), "4 GPUs installed, 99")
    too_large = ["--gpu-memory", "500G", "true"]
    assert_one_line_error(shared_site.gim("submit", *too_large), "80 GiB", "500 GiB")

    shared_site.out("cancel", shared_site.out("submit", "--wait-for-nodes", *too_large).strip())


def test_flags_override_only_what_they_name_in_a_file(shared_site):
    file = shared_site.folder / "job.yaml"
    file.write_text("command: [printenv, A, B, GIM_GPU_COUNT]\ngpus: 1\nenv: {A: a, B: b}\n")

    assert shared_site.out("run", "-f", file, "--gpus", "2", "--env", "B=c") == "a\nc\n2\n"


def test_a_reservation_keeps_gpus_until_it_is_cancelled(shared_site):
    made = shared_site.out(
        "reserve", "--gpus", "h100:4", "--duration", "1h", "--user", "ada"
    ).strip()
    job = shared_site.out("submit", "--gpus", "1", "true").strip()

    assert "4 on a" in shared_site.out("reservations")
    assert "reserved for ada" in shared_site.out("why", job)
    assert shared_site.out("gpus").count(f"reserved ({made})") == 4
    assert " 0/4 " in shared_site.out("nodes")
    shared_site.out("unreserve", made)
    shared_site.out("wait", job)


def test_a_preempted_job_gets_to_checkpoint_and_runs_again(shared_site):
    script = "[ -e saved ] && exit; trap 'touch saved; exit 1' TERM; echo up; sleep 60 & wait"
    client = shared_site.client()
    low = client.submit(
        ["sh", "-c", script], gpus=4, preemptible=True, working_dir=shared_site.folder
    )
    next(client.logs(low, follow=True))

    assert f"preempts workload {low.id}" in client.dry_run(["true"], gpus=1, priority=1).causes[0]
    shared_site.out("run", "--gpus", "1", "--priority", "1", "test", "-e", "saved")

    assert client.wait(low).exit_code == 0


def test_watching_the_queue_prints_it_as_it_changes(site):
    site.server()
    watcher = site.start("queue", "--watch").wait_for("STATE")

    done = site.gim("submit", "--name", "newcomer", "true")

    assert "no node has joined yet" in done.stderr
    wait_until(lambda: "newcomer" in watcher.log.read_text())


def test_the_shell_completes_commands_and_flags(site):
    def complete(*words):
        typed = {"COMP_WORDS": " ".join(["gim", *words]), "COMP_CWORD": str(len(words))}
        env = {**site.env, **typed, "_GIM_COMPLETE": "complete_bash"}
        return subprocess.check_output(GIM, env=env, text=True).split()

    assert (complete("pre"), complete("run", "--pri")) == (["pressure"], ["--priority"])


def test_the_history_is_filtered_before_it_is_limited(shared_site):
    client = shared_site.client()
    failed, _ = (client.wait(client.submit([word], name="sift")) for word in ("false", "true"))

    def ids(*flags):
        return [each["id"] for each in json.loads(shared_site.out("history", "--json", *flags))]

    assert ids("-n", "1", "--state", "Cancelled,FAILED", "--name", "sift") == [failed.id]
    assert len(ids("--name", "sift", "--since", "1h")) == 2
    assert ids("--since", "+1h") == []
    assert_one_line_error(shared_site.gim("history", "--state", "running"), "never running")


def test_a_report_on_a_period_agrees_with_the_totals(shared_site):
    shared_site.out("run", "--gpus", "2", "--project", "period", "true")

    (total,) = (each for each in shared_site.client().usage() if each.project == "period")
    report = json.loads(shared_site.out("usage", "--since", "1h", "--json"))
    (row,) = (each for each in report["gpus"] if each["project"] == "period")

    assert row["held_gpu_hours"] * 3_600 == pytest.approx(total.gpu_seconds, abs=0.001)
    assert "H100" in row["model"] and not report["complete"]
    assert '"period"' in shared_site.out("usage", "--by", "day,project", "--csv")
    assert_one_line_error(shared_site.gim("usage", "--by", "colour"), "grouped by 'colour'")
