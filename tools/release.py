"""The first release, taken from git so that it can run beside this checkout."""

import subprocess
import sys
from pathlib import Path

from tools.needs import Missing, need_programs

ROOT = Path(__file__).resolve().parent.parent
RELEASE = "6a08f06"


def export_release(folder: Path, *also: str) -> None:
    """`also` names folders to export besides the product's."""
    need_programs("git")
    command = ["git", "archive", RELEASE, "instance_manager", "storage", *also]
    if (archive := subprocess.run(command, cwd=ROOT, capture_output=True)).returncode:
        raise Missing(f"Commit {RELEASE} is needed; use a git clone, and `git fetch --unshallow`.")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)


def variables_to_run(code: Path) -> dict[str, str]:
    """These make Python import the code in that folder, and not what is installed."""
    return {"PYTHONPATH": str(code), "PYTHONSAFEPATH": "1"}
