"""The first release, taken from git so that it can run beside this checkout."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RELEASE = "6a08f06"


def export_release(folder: Path) -> None:
    archive = subprocess.run(
        ["git", "archive", RELEASE, "instance_manager", "storage"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        sys.exit(f"git cannot export {RELEASE}; in a shallow clone, run `git fetch --unshallow`")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)


def variables_to_run(code: Path) -> dict[str, str]:
    """These make Python import the code in that folder, and not what is installed."""
    return {"PYTHONPATH": str(code), "PYTHONSAFEPATH": "1"}
