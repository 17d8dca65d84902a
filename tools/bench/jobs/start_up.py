"""The CPU time of whole commands against a real server, beside that of a Python process that only
imports gRPC and protobuf. The programs take turns, and each one's least time counts."""

import os
import subprocess
import sys
from pathlib import Path

from tools.bench.report import Row, at_most, main
from tools.bench.sites import scratch_site

TARGET, QUEUED = 1.8, 40
# Every generated module imports these, so no client of the server can do with less.
REFERENCE = "import grpc, google.protobuf.descriptor_pool, google.protobuf.internal.builder"
FLAGS = ["--gpus", "1", "--memory", "4G", "--time", "1h"]
SCRIPT = """#!/bin/bash
#SBATCH --job-name=train
#SBATCH --gres=gpu:1
#SBATCH --mem=4G
#SBATCH --time=1:00:00
python train.py
"""


def cpu_ms(command, site):
    options = {"env": site.env, "cwd": site.folder, "stdout": subprocess.DEVNULL}
    with subprocess.Popen(command, **options) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return 1000 * (usage.ru_utime + usage.ru_stime)


def measure(quick: bool) -> list[Row]:
    with scratch_site() as site:
        site.env.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed gim is compiled.
        site.up("--memory", "64G")
        site.out("slurm", "install", site.folder / "bin")
        (site.folder / "job.sh").write_text(SCRIPT)
        client, gim = site.client(), Path(sys.executable).with_name("gim")
        client.cordon("a")  # The jobs stay in the queue, and take no CPU from the commands.
        for _ in range(QUEUED):
            client.submit(["python", "train.py"], gpus=1, memory="4G", time="1h")
        commands = {
            "reference": [sys.executable, "-c", REFERENCE],
            "gim submit": [gim, "submit", *FLAGS, "--", "python", "train.py"],
            "gim queue": [gim, "queue"],
            "sbatch": [site.folder / "bin/sbatch", "job.sh"],
            "squeue": [site.folder / "bin/squeue"],
        }
        rounds = [
            {name: cpu_ms(command, site) for name, command in commands.items()}
            for _ in range(7 if quick else 21)
        ]
    least = {name: min(times[name] for times in rounds) for name in commands}
    reference = least.pop("reference")
    return [
        at_most(f"{name}, CPU", ms, "importing gRPC", reference, "ms", TARGET)
        for name, ms in least.items()
    ]


if __name__ == "__main__":
    main(measure)
