"""Install gim as users do, outside the checkout, and run work with each install.

The wheel goes in with the oldest dependencies that pyproject.toml allows, and the tests run
there too. The last commit goes in from a git URL with the newest. Where micromamba is present, the
demo also runs on a Python from conda-forge, whose `os` lacks some calls.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

from generate_protos import install_generator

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


def compile_the_protos(programs: Path, folder: Path) -> None:
    where = "import instance_manager; print(*instance_manager.__path__)"
    package = subprocess.check_output([programs / "python", "-c", where], cwd=programs, text=True)
    root = Path(package.strip(), "proto")
    names = [path.relative_to(ROOT / "proto") for path in (ROOT / "proto").rglob("*.proto")]
    protoc = [install_generator() / "python", "-m", "grpc_tools.protoc", f"-I{root}"]
    subprocess.run([*protoc, f"-o{folder / 'descriptors'}", *names], cwd=programs, check=True)
    print(f"{programs.parent.name}: compiled {len(names)} installed .proto files")


def run_the_demo_on_conda(folder: Path, wheel: Path, version: str) -> None:
    channel = ["--override-channels", "-c", "conda-forge"]
    create = ["micromamba", "create", "-q", "-y", "-p", folder, *channel]
    subprocess.run([*create, f"python={version}", "pip"], check=True)
    python = folder / "bin/python"
    subprocess.run([python, ROOT / "tools/check_system_names.py"], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", wheel], check=True)
    subprocess.run([python, ROOT / "tools/demo.py"], cwd=folder, check=True, timeout=300)
    print(f"conda-forge's Python {version}: ran the demo")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conda", nargs="*", default=["3.13"], metavar="VERSION")
    conda_versions = parser.parse_args().conda
    if not shutil.which("micromamba"):
        print("conda-forge's Python is skipped, as micromamba is not on PATH")
        conda_versions = []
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
        compile_the_protos(programs, scratch)
        for version in conda_versions:
            run_the_demo_on_conda(scratch / f"conda-{version}", wheel, version)
        # A copy without the packages, so that the tests can import only what the wheel holds.
        for part in ("tests", "tools", "docs", "deploy"):
            shutil.copytree(ROOT / part, scratch / "copy" / part)
        shutil.copy(ROOT / "pyproject.toml", scratch / "copy")
        tests = [programs / "pytest", "-q", "-n", "2", "-m", "not ray"]
        subprocess.run(tests, cwd=scratch / "copy", check=True)


if __name__ == "__main__":
    main()
