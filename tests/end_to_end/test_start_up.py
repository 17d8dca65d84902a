import subprocess
import sys

# Any one of these would add several per cent or more to a command's time.
SLOW_TO_LOAD = {
    *("aiohttp", "cryptography", "numpy", "obstore", "psutil", "redis", "rich", "sqlite3"),
    *("gim_storage", "importlib.metadata", "platformdirs", "pydantic", "pydantic_core"),
    *(f"instance_manager.{name}" for name in ("agent", "controller", "server", "state")),
}
# -X importtime would miss the modules that importlib loads.
PROGRAM = """
import atexit, runpy, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


def loaded_by(site, *arguments):
    command = [sys.executable, "-c", PROGRAM, *arguments]
    done = subprocess.run(command, env=site.env, cwd=site.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stderr.split())


def test_the_usual_commands_load_only_what_they_use(site):
    site.up("--memory", "64G")
    directives = "#SBATCH --gres=gpu:1 --mem=4G --time=60 --hold --array=1-2 --output=%a.out"
    (site.folder / "job.sh").write_text(f"#!/bin/sh\n{directives}\ntrue\n")
    flags = ["--gpus", "1", "--memory", "4G", "--time", "1h", "--retries", "2", "--env", "A=b"]

    submit = loaded_by(site, "instance_manager", "submit", "--hold", *flags, "--", "true")
    sbatch = loaded_by(site, "instance_manager.slurm", "sbatch", "job.sh")
    queue = loaded_by(site, "instance_manager", "queue", "--state", "queued")
    squeue = loaded_by(site, "instance_manager.slurm", "squeue")

    for loaded in (submit, sbatch, queue, squeue):
        assert "grpc" in loaded
        assert not loaded & SLOW_TO_LOAD
    assert "instance_manager.cli.commands.daemons" not in submit | queue
    assert "instance_manager.client.request" not in queue | squeue
    assert "typer" not in sbatch | squeue
