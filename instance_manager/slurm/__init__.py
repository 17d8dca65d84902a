"""Slurm's commands. They translate to and from the public client, and hold no state."""

from typing import Final

# Each is a module of this package, with `OPTIONS`, `USAGE` and `main(arguments) -> exit code`.
COMMANDS: Final = ("sbatch", "srun", "squeue", "scancel", "sacct", "sinfo", "scontrol")
# The release whose behaviour the commands follow. Programs choose their flags by it.
VERSION: Final = "22.05.8"
