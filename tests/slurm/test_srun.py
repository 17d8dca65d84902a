import contextlib
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from instance_manager import Task
from tests.support.processes import Site
from tests.support.waiting import wait_until

SRUN = [sys.executable, "-m", "instance_manager.slurm", "srun"]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with contextlib.closing(Site(tmp_path_factory.mktemp("site"), forks=True)) as site:
        site.daemons = [site.server(), site.agent("n1"), site.agent("n2")]
        yield site


def submit(site, script, folder):
    """A job of two nodes, on which there is no credentials file."""
    env = {"GIM_CREDENTIALS": str(folder / "missing")}
    command = ["sh", "-c", f"export SLURM_JOB_ID=$GIM_WORKLOAD_ID; {script}"]
    return site.client().submit(
        command, nodes=2, gpus=2, lead_only=True, job_token=True, env=env, working_dir=folder
    )


def srun(flags, script):
    return shlex.join([*SRUN, *flags.split(), "sh", "-c", script])


@pytest.mark.slow
def test_tasks_outlive_the_server_and_an_agent_and_keep_the_grace_period(fleet, tmp_path):
    task = (
        "trap 'echo saved; exit $SLURM_PROCID' TERM; touch up$SLURM_PROCID; "
        "until [ -e go ]; do sleep 0.02; done; echo $GIM_NODE $GIM_GPU_COUNT $(cat); "
        "touch done$SLURM_PROCID; sleep 600 & wait"
    )
    step = srun("-n4 -O -l --gpus-per-task=1 -o out", task)
    job = submit(fleet, f"trap : TERM; echo in > in; {step} < in 2> err; echo $? > code", tmp_path)
    wait_until(lambda: len(list(tmp_path.glob("up?"))) == 4)

    fleet.daemons[0].crash()
    fleet.daemons[2].crash()
    (tmp_path / "go").touch()
    fleet.server(), fleet.agent("n2")
    wait_until(lambda: (tmp_path / "out").read_text().count("in") == 4)
    wait_until(lambda: len(list(tmp_path.glob("done?"))) == 4)
    client = fleet.client()
    client.wait(client.cancel(job.id))

    expected = [f"{n}: {line}" for n in range(4) for line in (f"n{n // 2 + 1} 1 in", "saved")]
    assert sorted((tmp_path / "out").read_text().splitlines()) == expected
    assert "srun: error: n2: task 3: Exited with exit code 3" in (tmp_path / "err").read_text()
    assert (tmp_path / "code").read_text() == "3\n"


def test_killing_srun_ends_its_tasks_but_not_the_job(fleet, tmp_path):
    step = srun("-o pid%t", "echo $$; exec sleep 600")
    job = submit(fleet, f"{step} & echo $! > srun; exec sleep 600", tmp_path)

    def process(name):
        file = tmp_path / name
        return psutil.Process(int(wait_until(lambda: file.exists() and file.read_text())))

    tasks = [process("pid0"), process("pid1")]
    process("srun").kill()

    wait_until(lambda: not any(task.is_running() for task in tasks))
    client = fleet.client()
    assert client.show(job).state == job.RUNNING
    client.wait(client.cancel(job))


def test_outside_a_job_it_allocates_and_the_job_ends_as_the_step_did(fleet):
    command = [*SRUN, "-N2", "--gres=gpu:1", "sh", "-c", "echo $SLURM_JOB_ID $SLURM_NODEID; exit 4"]
    done = subprocess.run(command, env=fleet.env, cwd=fleet.folder, input=b"", capture_output=True)

    (job, first), (_, second) = sorted(map(str.split, done.stdout.decode().splitlines()))
    assert (done.returncode, first, second) == (4, "0", "1")
    assert fleet.client().wait(job).exit_code == 4


def test_a_task_starts_once_and_a_callers_tasks_make_one_event(fleet, tmp_path):
    client = fleet.client()
    job = client.wait(submit(fleet, "exec sleep 600", tmp_path), until="running")
    for _ in range(2):
        task = Task(["sh", "-c", "echo ran; exit 5"], id="once", stdout=str(tmp_path / "out"))
        assert client.run_task(job, task).code == 5
    (early := Task(id="late")).kill()
    client.run_task(job, early)
    client.run_task(job, Task(["echo", "late"], id="late", stdout=str(tmp_path / "out")))
    with ThreadPoolExecutor() as threads:
        end = threads.submit(client.run_task, job, task := Task(["sleep", "600"], part=1))
        task.signal(signal.SIGKILL)

    assert (end.result().code, end.result().reason) == (137, "Killed")
    assert (tmp_path / "out").read_text() == "ran\n"
    assert [e.action for e in client.events() if e.name == job.id].count("ran tasks") == 1
    client.wait(client.cancel(job))
