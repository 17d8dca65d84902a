"""The command that installs Slurm's commands."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from instance_manager.cli.output.render import say

app = typer.Typer(
    name="slurm", help="Install sbatch, srun and Slurm's other commands.", no_args_is_help=False
)


@app.command()
def install(folder: Annotated[Path, Argument(metavar="DIR")]) -> None:
    """Write sbatch, srun, squeue, scancel, sacct, sinfo and scontrol into a folder.

    Nothing is written if another program has one of those names there.
    """
    from instance_manager.slurm.install import install as write_commands

    write_commands(folder)
    say(f"Slurm's commands are in {folder}; put it on PATH, here and on the nodes")
