"""A real gim fleet of the same shape as the reference cluster, with gim's Slurm commands."""

import contextlib
import os
from pathlib import Path

from tools.bench.sites import scratch_site
from tools.slurm.real import CPUS, MEMORY_MIB, NODES, PARTITION, outside_slurm

_SLURMS_PROGRAMS = {
    *("sacct", "sacctmgr", "salloc", "sattach", "sbatch", "sbcast", "scancel", "scontrol"),
    *("scrontab", "sdiag", "sinfo", "sprio", "squeue", "sreport", "srun", "sshare", "sstat"),
    "strigger",
}


@contextlib.contextmanager
def gim_fleet(gpus=4, first_on_path=()):
    """Yield a `Site` with two agents. Its `env` reaches gim's Slurm commands, and no others."""
    with scratch_site() as site:
        ours, others = site.folder / "bin", site.folder / "other-programs"
        _link_programs_but_slurms(others)
        site.env = outside_slurm(site.env)
        site.env["PATH"] = os.pathsep.join(map(str, (ours, *first_on_path, others)))
        # Should one of Slurm's programs run all the same, it must not search for a controller.
        site.env["SLURM_CONF"] = os.devnull
        site.server()
        site.out("slurm", "install", ours)
        shape = ["--pool", PARTITION, "--cpus", CPUS, "--memory", f"{MEMORY_MIB}M"]
        for node in NODES:
            site.agent(node, *shape, "--address", "127.0.0.1", gpus=f"H100:{gpus}")
        yield site


def _link_programs_but_slurms(folder):
    """Debian puts Slurm in /usr/bin, and clients call whichever of its programs they find."""
    folder.mkdir()
    paths = [Path(path).absolute() for path in reversed(os.get_exec_path())]
    programs = {file.name: file for path in paths for file in path.glob("*")}
    for name in programs.keys() - _SLURMS_PROGRAMS:
        (folder / name).symlink_to(programs[name])
