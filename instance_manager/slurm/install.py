"""Writing the commands into a folder, as small scripts that run this installation of gim."""

import os
import re
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Final

from instance_manager import AlreadyExists
from instance_manager.slurm import COMMANDS

_MARK: Final = "# Written by `gim slurm install`, which may replace it."


def install(folder: Path) -> None:
    """Write every command or, if one of their names is taken by another program, none."""
    if taken := [name for name in COMMANDS if not _may_write(folder / name)]:
        raise AlreadyExists(
            f"{folder} already has another program's {', '.join(taken)}, so nothing was "
            "written; choose another folder, and put it first on PATH"
        )
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".gim-", dir=folder) as staging:
        for name in COMMANDS:
            Path(staging, name).write_bytes(_script(name))
            Path(staging, name).chmod(0o755)
        for name in COMMANDS:
            Path(staging, name).replace(folder / name)


def _may_write(path: Path) -> bool:
    return not os.path.lexists(path) or (not path.is_symlink() and is_ours(path))


def is_ours(path: Path) -> bool:
    if not (os.access(path, os.R_OK) and path.is_file()):
        return False
    with path.open("rb") as file:
        return file.read(512).split(b"\n")[1:2] == [_MARK.encode()]


def _script(command: str) -> bytes:
    # -E and -P keep a job's PYTHONPATH, PYTHONHOME and folder from replacing gim's own modules.
    if re.fullmatch(r"[!-~]{1,120}", sys.executable):
        first = f"#!{sys.executable} -EP"
        body = f"from instance_manager.slurm.__main__ import main\n\nmain({command!r})"
    else:
        # This path does not fit a #! line. sh would drop exported functions, such as `module`.
        first = "#!/usr/bin/env bash"
        words = [sys.executable, "-EP", "-m", "instance_manager.slurm", command]
        body = f'exec {shlex.join(words)} "$@"'
    return os.fsencode(f"{first}\n{_MARK}\n{body}\n")
