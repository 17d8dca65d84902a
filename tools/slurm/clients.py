"""Run Slurm's real clients, unchanged, against a real gim fleet of two agents.

It needs the dependency group `slurm-clients`, in this Python or in the one that --python names.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from tools.slurm.fleet import gim_fleet

PROGRAMS = Path(__file__).with_name("programs")
_PATIENCE_SECONDS = 300

# Each client's command, and the files that it must leave. Its own assertions check the rest.
CLIENTS = {
    "submitit-array": ("python submitit_array.py", {}),
    "submitit-timeout": ("python submitit_timeout.py", {}),
    "hydra": (
        "python hydra_sweep.py --multirun hydra/launcher=submitit_slurm +rate=5,6,7"
        " hydra.launcher.gpus_per_node=1 hydra.launcher.partition=main",
        {"rate-5": "0", "rate-6": "1", "rate-7": "2"},
    ),
    "dask": ("python dask_cluster.py", {}),
    "snakemake": (
        "python -m snakemake --executor slurm --jobs 2 --seconds-between-status-checks 2"
        " --slurm-init-seconds-before-status-checks 2",
        {"all.txt": "a\nb\n"},
    ),
    "ddp": (
        "sbatch --wait ddp.sbatch",
        {"rank-0": "n1 0 1.5", "rank-1": "n1 1 1.5", "rank-2": "n2 0 1.5", "rank-3": "n2 1 1.5"},
    ),
}


def problem_with(name, site):
    """Run one client in a copy of the programs' folder, and say what went wrong, if anything."""
    command, expected = CLIENTS[name]
    folder = shutil.copytree(PROGRAMS, site.folder / name)
    env = {**site.env, "XDG_CACHE_HOME": str(site.folder / "cache")}
    with (folder / "client.log").open("w") as log:
        options = {"stdout": log, "stderr": log, "start_new_session": True}
        client = subprocess.Popen(command.split(), env=env, cwd=folder, **options)
    with contextlib.suppress(subprocess.TimeoutExpired):
        client.wait(_PATIENCE_SECONDS)
    if client.returncode is None:
        os.killpg(client.pid, signal.SIGKILL)
    files = {file: (folder / file).read_text() for file in expected if (folder / file).exists()}
    if client.wait() == 0 and files == expected:
        return None
    logs = sorted(file for file in folder.rglob("*") if file.suffix in (".log", ".out", ".err"))
    tails = (f"--- {file.relative_to(folder)}\n{file.read_text()[-2000:]}" for file in logs)
    return "\n".join([f"It exited with {client.returncode}, and left {files}.", *tails])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"run only these: {', '.join(CLIENTS)}")
    parser.add_argument("--python", type=Path, default=sys.executable, help="a venv's Python")
    flags = parser.parse_args()
    if unknown := set(flags.names) - CLIENTS.keys():
        parser.error(f"no such client: {', '.join(sorted(unknown))}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the fleet is stopped.
    failed = False
    with gim_fleet(first_on_path=[flags.python.absolute().parent]) as site:
        for name in flags.names or CLIENTS:
            began = time.monotonic()
            problem = problem_with(name, site)
            verdict = f"FAILED\n{problem}" if problem else "passed"
            print(f"{name} took {time.monotonic() - began:.0f} s, and {verdict}", flush=True)
            failed |= bool(problem)
    sys.exit(failed)


if __name__ == "__main__":
    main()
