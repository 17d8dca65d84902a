"""The same `sbatch` and `srun` commands on gim and on a tuned Slurm, each with two nodes of four
GPUs on loopback. Times are by the wall clock, and include the start of the command."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tools.bench.report import Row, at_most, main, skipped
from tools.slurm.fleet import gim_fleet
from tools.slurm.real import missing, real_slurm

JOBS, TASKS = 200, 16

# The job times each srun itself, and counts the tasks that ran.
STEPS = """#!/bin/bash -e
for _ in $(seq "$1"); do
  began=$(date +%s.%N)
  ranks=$(srun printenv SLURM_PROCID)
  echo "$began $(date +%s.%N) $(sort -u <<<"$ranks" | wc -l)"
done
"""


def sbatch(env, folder, *arguments, script=None):
    options = {"env": env, "cwd": folder, "input": script, "text": True, "timeout": 600}
    subprocess.run(["sbatch", "--quiet", *arguments], check=True, **options)


def wait_for_empty_queue(env):
    while subprocess.check_output(["squeue", "--noheader"], env=env):
        time.sleep(0.2)


def array_seconds(env):
    """`sbatch --wait` is not used, as Slurm's looks ever more rarely, and would add seconds."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.time()
        flags = [f"--array=1-{JOBS}", "--gres=gpu:1", "--output=%a.out"]
        sbatch(env, folder, *flags, "--wrap", "echo $CUDA_VISIBLE_DEVICES")
        files = [Path(folder, f"{index + 1}.out") for index in range(JOBS)]
        while not files[-1].exists():
            assert time.time() < began + 600, "The array's last member did not start."
            time.sleep(0.1)
        wait_for_empty_queue(env)
        assert all(file.read_text().strip().isdigit() for file in files)
        return max(file.stat().st_mtime for file in files) - began


def srun_seconds(env, runs):
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--nodes=2", f"--ntasks-per-node={TASKS // 2}", "--output=times", "--wait"]
        sbatch(env, folder, *flags, "/dev/stdin", str(runs), script=STEPS)
        lines = [line.split() for line in Path(folder, "times").read_text().splitlines()]
    assert [int(count) for *_, count in lines] == [TASKS] * runs, lines
    return statistics.median(float(ended) - float(began) for began, ended, _ in lines)


def figures(env, quick):
    arrays = [array_seconds(env) for _ in range(1 if quick else 3)]
    return statistics.median(arrays), srun_seconds(env, 5 if quick else 21)


def measure(quick: bool) -> list[Row]:
    with gim_fleet() as site:
        array, step = figures(site.env, quick)
    step_name = f"srun runs {TASKS} tasks on two nodes, median"
    if reason := missing():
        print(f"gim ran the array of {JOBS} jobs in {array:.1f} s.", file=sys.stderr)
        skip = skipped("slurm_commands, beside Slurm", f"{reason[0].upper()}{reason[1:]}.")
        return [at_most(step_name, step, "limit", 1, "s"), skip]
    with real_slurm() as env:
        slurms_array, slurms_step = figures(env, quick)
    name, ratio = f"An array of {JOBS} one-GPU jobs from sbatch", array / slurms_array
    return [
        Row(name, array, "Slurm", slurms_array, "s", ratio, "at most a third", ratio <= 1 / 3),
        Row(
            step_name, step, "Slurm", slurms_step, "s", step / slurms_step, "within 1 s", step <= 1
        ),
    ]


if __name__ == "__main__":
    main(measure)
