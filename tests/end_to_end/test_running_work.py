import io
import json
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import GIM, assert_one_line_error, until_exists
from tests.support.slow import slow
from tests.support.waiting import wait_until


def test_run_streams_output_with_the_assigned_gpus_and_exits_with_the_jobs_code(shared_site):
    script = "echo $CUDA_VISIBLE_DEVICES; echo oops >&2; exit 7"
    done = shared_site.gim("run", "--name", "seven", "--gpus", "2", "--", "sh", "-c", script)

    shown = json.loads(shared_site.out("show", "seven", "--json"))
    claimed = [gpu["uuid"] for gpu in shown["ended"][0]["parts"][0]["claim"]["gpus"]]
    assert (done.returncode, done.stdout) == (7, f"{','.join(claimed)}\noops\n")
    assert (len(set(claimed)), shown["state"], shown["exit_code"]) == (2, "FAILED", 7)


def test_show_says_how_many_layers_are_on_gpus(shared_site):
    model = ["--gpu-memory", "80.5G", "--layers", "805", "--min-gpu-layers", "1"]

    told = shared_site.out("run", "--name", "big", *model, "printenv", "GIM_GPU_LAYERS")

    assert told == "800\n"
    assert "800 of 805 layers on GPUs" in shared_site.out("show", "big")


def test_a_job_gets_the_submitters_folder_and_variables_unless_they_opt_out(shared_site):
    env = {**shared_site.env, "MINE": "é $x"}
    command = ["--env", "EXTRA=1=2", "sh", "-c", 'pwd; echo "$MINE|$EXTRA|$CUDA_VISIBLE_DEVICES"']

    inherited = shared_site.gim("run", *command, env=env).stdout
    clean = shared_site.gim("run", "--no-inherit-env", *command, env=env).stdout

    assert inherited == f"{shared_site.folder}\né $x|1=2|\n"
    assert clean == f"{shared_site.folder}\n|1=2|\n"


def test_a_job_submitted_from_a_job_gets_only_the_users_variables(shared_site):
    parent = ["--array", "7", "--port", "--env", "MINE", "--no-inherit-env"]
    parent += ["--env", "GIM_CREDENTIALS"]
    child = [*GIM, "run", "sh", "-c", 'echo "$MINE|$GIM_ARRAY_INDEX|$PORT|$GIM_ARRAY_ID"']
    env = {**shared_site.env, "MINE": "kept"}

    done = shared_site.gim("run", *parent, "env", "GIM_ARRAY_ID=changed", *child, env=env)

    assert done.stdout.splitlines()[-1] == "kept|||changed"


def test_a_job_that_a_signal_killed_is_described_by_its_name(shared_site):
    done = shared_site.gim("run", "--name", "killed", "sh", "-c", "kill -9 $$")

    assert (done.returncode, "137 (SIGKILL)" in done.stderr) == (137, True)
    assert shared_site.out("show", "killed").count("137 (SIGKILL)") == 4


def test_submit_prints_only_the_id_and_wait_fails_if_any_job_did(shared_site):
    good = shared_site.out("submit", "--", "echo", "hello")
    bad = shared_site.out("submit", "false")

    assert good.strip().isdecimal()
    assert shared_site.gim("wait", good.strip()).returncode == 0
    assert shared_site.gim("wait", good.strip(), bad.strip()).returncode == 1
    assert shared_site.out("logs", good.strip()) == "hello\n"


def test_a_waiting_job_says_why_and_starts_when_the_gpus_are_freed(shared_site):
    client = shared_site.client()
    holder = client.wait(client.submit(["sleep", "60"], gpus=3), until="running")
    waiter = client.submit(["true"], gpus=2, name="\x1b[31mred")

    listing = shared_site.out("queue")
    assert "1 node: 1 GPU free, 2 needed" in listing
    assert "\\x1b[31mred" in listing
    assert "1/4" in shared_site.out("nodes")
    with pytest.raises(TimeoutError):
        client.wait(waiter, timeout=0.1)

    shared_site.out("cancel", holder.id)
    assert client.wait(waiter).state == waiter.SUCCEEDED
    assert client.show(holder).state == holder.CANCELLED


def test_a_program_that_does_not_exist_is_named_and_exits_127(shared_site):
    done = shared_site.gim("run", "--", "no-such-program")

    assert_one_line_error(done, "no-such-program", "PATH")
    assert done.returncode == 127


def test_a_folder_that_the_user_named_must_exist(shared_site):
    done = shared_site.gim("run", "--working-dir", "/no/such/folder", "pwd")

    assert_one_line_error(done, "/no/such/folder")


def test_run_cancels_the_job_when_its_output_cannot_be_written(shared_site):
    command = ["run", "--name", "full", "--", *until_exists(shared_site.folder / "never")]
    with Path("/dev/full").open("w") as full:
        options = {"env": shared_site.env, "cwd": shared_site.folder, "stderr": subprocess.PIPE}
        done = subprocess.run([*GIM, *command], stdout=full, text=True, **options)

    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert shared_site.client().wait("full").reason.startswith("cancelled")


def test_a_job_past_its_time_limit_is_stopped(shared_site):
    done = shared_site.gim("run", "--time", "0.2s", "sleep", "60")

    assert_one_line_error(done, "time limit")
    assert done.returncode == 124


@pytest.mark.parametrize("number", [slow(signal.SIGINT), signal.SIGTERM])
def test_interrupting_run_cancels_the_job(shared_site, number):
    name = f"interrupted-{number}"
    command = [*GIM, "run", "--name", name, "--", *until_exists(shared_site.folder / "never")]
    with subprocess.Popen(
        command, env=shared_site.env, cwd=shared_site.folder, stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.send_signal(number)

    finished = shared_site.client().wait(name)
    assert (process.returncode, finished.state) == (130, finished.CANCELLED)


def test_interrupting_run_cancels_every_workload_of_its_file(shared_site):
    command = until_exists(shared_site.folder / "never")
    entries = [
        {"name": "followed", "command": command},
        {"name": "beside", "command": command},
        {"name": "later", "command": ["true"], "after_any": "followed"},
    ]
    (file := shared_site.folder / "several.json").write_text(json.dumps(entries))
    with subprocess.Popen(
        [*GIM, "run", "-f", file],
        env=shared_site.env,
        cwd=shared_site.folder,
        stdout=subprocess.PIPE,
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)

    finished = [shared_site.client().wait(entry["name"], timeout=30) for entry in entries]
    assert [job.state for job in finished] == [finished[0].CANCELLED] * 3


def test_client_run_copies_large_binary_output_whole(shared_site):
    output = io.BytesIO()

    job = shared_site.client().run(["head", "-c", "3000000", "/dev/zero"], output=output)

    assert (job.exit_code, output.getvalue()) == (0, bytes(3_000_000))


def test_following_goes_on_through_a_retry(shared_site):
    marker = shared_site.folder / "tried"
    script = f"if [ -e {marker} ]; then echo second; else touch {marker}; echo first; exit 1; fi"

    assert shared_site.out("run", "--retries", "1", "sh", "-c", script) == "first\nsecond\n"


def test_an_applied_service_is_scaled_and_applied_again_without_a_restart(shared_site):
    file = shared_site.folder / "web.yaml"
    file.write_text("kind: service\nname: web\ncommand: sleep 60\ngpus: 1\nmin_replicas: 2\n")
    client = shared_site.client()

    shared_site.out("apply", "-f", file)
    first = {replica.attempt_id for replica in client.wait("web", until="running").replicas}
    shared_site.out("apply", "-f", file)
    shared_site.out("scale", "web", "5")
    wait_until(lambda: client.show("web").ready_replicas == 4)

    assert "4/5" in shared_site.out("queue")
    assert first < {replica.attempt_id for replica in client.show("web").replicas}
    client.wait(client.cancel("web"))


def test_the_agent_is_a_node_and_a_running_instance(shared_site):
    wait_until(lambda: "running" in shared_site.out("instances"))

    (node,) = json.loads(shared_site.out("nodes", "--json"))
    (instance,) = json.loads(shared_site.out("instances", "--json"))
    assert [gpu["fake"] for gpu in node["node"]["inventory"]["gpus"]] == [True] * 4
    assert (instance["instance_id"], instance["node_id"]) == (node["node"]["instance_id"], "a")
    assert [h["instance_status"] for h in instance["status_history"]] == ["ALLOCATED", "RUNNING"]


def test_the_parts_of_a_gang_are_told_how_to_meet_or_only_hold_their_nodes(site):
    site.up()
    site.agent("b")
    script = "echo $NODE_RANK/$NNODES $MASTER_ADDR $MASTER_PORT"
    script = f'[ "$({script})" = "$({script.replace("$", "$PET_")})" ] && {script}'

    lines = sorted(site.out("run", "--nodes", "2", "--gpus", "2", "sh", "-c", script).splitlines())

    port = lines[0].split()[-1]
    assert port.isdecimal()
    assert lines == [f"[0.0] 0/2 127.0.0.1 {port}", f"[0.1] 1/2 127.0.0.1 {port}"]

    client, go = site.client(), site.folder / "go"
    job = client.submit(until_exists(go), nodes=2, lead_only=True, exclusive=True, grace="1h")
    client.wait(job, until="running")
    assert site.out("exec", "--part", "1", job.id, "printenv", "NODE_RANK") == "1\n"
    go.touch()
    assert client.wait(job, timeout=30).state == job.SUCCEEDED


@pytest.mark.parametrize("kind", ["memory", slow("redis")])
def test_other_stores_run_work_and_leave_no_database_file(site, request, kind):
    site.up("--store", "memory://" if kind == "memory" else request.getfixturevalue("redis_url"))

    assert site.out("run", "--gpus", "1", "echo", "hi") == "hi\n"
    assert not list(site.data.glob("*.db*"))
