"""The calls of Nextflow's Slurm executor, with the replies read by its rules."""

import getpass
import os
import re
import subprocess

import pytest

from instance_manager.slurm.install import install
from tests.support.waiting import wait_until

LAUNCHER = """#!/bin/bash
#SBATCH -J nf-align_(1)
#SBATCH -o {folder}/.command.log
#SBATCH --no-requeue
#SBATCH --signal B:USR2@30
#SBATCH -c 2
#SBATCH -t 01:30:00
#SBATCH --mem 2048M
#SBATCH -p long
echo "$SLURM_JOB_NAME $SLURM_CPUS_ON_NODE $SLURM_MEM_PER_NODE" >&2
{command}
"""


@pytest.mark.slow
def test_nextflow_submits_polls_and_kills_its_tasks(site):
    site.up("--pool", "long", "--cpus", "4", "--memory", "8G")
    install(site.folder / "bin")
    env = {**site.env, "PATH": f"{site.folder / 'bin'}:{os.defpath}"}
    client = site.client()

    def call(*command, folder=site.folder):
        # Nextflow reads standard error with the output, so a warning would be a line to parse.
        options = {"env": env, "cwd": folder, "text": True, "stderr": subprocess.STDOUT}
        return subprocess.check_output(command, **options)

    def submit(name, command):
        (folder := site.folder / name).mkdir()
        (folder / ".command.run").write_text(LAUNCHER.format(folder=folder, command=command))
        reply = call("sbatch", ".command.run", folder=folder)
        return re.fullmatch(r"Submitted batch job (\d+)\n", reply)[1]

    def states():
        poll = ["--noheader", "-o", "%i %t", "-t", "all", "-p", "long", "-u", getpass.getuser()]
        return dict(re.split(r"\s+", line) for line in call("squeue", *poll).splitlines())

    done, killed = submit("done", "true"), submit("killed", "exec sleep 60")
    client.wait(done)
    wait_until(lambda: (job := client.show(killed)).state == job.RUNNING)
    assert states() == {done: "CD", killed: "R"}
    assert (site.folder / "done/.command.log").read_text() == "nf-align_(1) 2 2048\n"

    assert call("scancel", killed) == ""
    client.wait(killed)
    assert states() == {done: "CD", killed: "CA"}
