"""Install gim as users do, outside the checkout, and run work with each install.

The wheel goes in with the oldest dependencies that pyproject.toml allows, and the tests run
there too. The last commit goes in from a git URL with the newest.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def install(folder: Path, *requirements: str) -> Path:
    venv.create(folder, with_pip=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", *requirements], check=True)
    return folder / "bin"


def run_a_job(programs: Path, folder: Path) -> None:
    gim = programs / "gim"
    up = [gim, "up", "--data-dir", folder, "--listen", "127.0.0.1:0", "--fake-gpus", "H100:1"]
    with subprocess.Popen(up, cwd=programs, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = []
            for line in server.stderr:
                log.append(line)
                if "is ready" in line:
                    break
            else:
                sys.exit(f"`gim up` failed:\n{''.join(log)}")
            output = subprocess.check_output(
                [gim, "run", "--gpus", "1", "--", "printenv", "CUDA_VISIBLE_DEVICES"],
                env={**os.environ, "GIM_CREDENTIALS": str(folder / "admin.yaml")},
                cwd=programs,
                text=True,
                timeout=60,
            )
        finally:
            server.terminate()
    if not output.startswith("GPU-fake-"):
        sys.exit(f"`gim run` printed {output!r}")
    print(f"{programs.parent.name}: ran a job on {output.strip()}")


def main() -> None:
    bounds = [
        re.fullmatch(r"(.+)>=([^,]+).*", entry) for entry in PROJECT["project"]["dependencies"]
    ]
    oldest = [f"{bound[1]}=={bound[2]}" for bound in bounds]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        run_a_job(install(scratch / "git", f"git+{ROOT.as_uri()}"), scratch / "git-data")

        build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", scratch, ROOT]
        subprocess.run(build, check=True)
        (wheel,) = scratch.glob("*.whl")
        programs = install(scratch / "wheel", wheel, *oldest, *PROJECT["dependency-groups"]["test"])
        run_a_job(programs, scratch / "wheel-data")
        # A copy without the packages, so that the tests can import only what the wheel holds.
        for part in ("tests", "tools", "docs", "deploy"):
            shutil.copytree(ROOT / part, scratch / "copy" / part)
        shutil.copy(ROOT / "pyproject.toml", scratch / "copy")
        tests = [programs / "pytest", "-q", "-n", "2", "-m", "not ray"]
        subprocess.run(tests, cwd=scratch / "copy", check=True)


if __name__ == "__main__":
    main()
