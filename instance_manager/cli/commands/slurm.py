"""Installing Slurm's commands, and noticing scripts that were written for them."""

import contextlib
import re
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


def script_with_directives(command: list[str]) -> str:
    """The script that this command runs, itself or through a shell, if it has #SBATCH lines."""
    words = [word for word in command if not word.startswith("-")]
    is_interpreted = words and re.fullmatch(r"\w{0,2}sh|python[\d.]*", Path(words[0]).name)
    for word in words[: 2 if is_interpreted else 1]:
        with contextlib.suppress(OSError, ValueError):
            if Path(word).is_file():
                with Path(word).open("rb") as file:
                    if re.search(rb"^#SBATCH\b", file.read(2**16), re.MULTILINE):
                        return word
    return ""
