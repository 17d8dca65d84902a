"""Regenerate instance_manager/v1 from proto/. With --check, fail if the committed code differs.

The generator is pinned (the `codegen` group in pyproject.toml) and lives in an environment of its
own, because it needs an older protobuf than the one under test.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv-codegen"
PACKAGE = Path("instance_manager/v1")


def install_generator() -> Path:
    pins = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["codegen"]
    stamp, programs = ENVIRONMENT / "pins", ENVIRONMENT / "bin"
    if not stamp.exists() or stamp.read_text().split() != pins:
        venv.create(ENVIRONMENT, with_pip=True, clear=True)
        subprocess.run([programs / "pip", "install", "--quiet", *pins], check=True)
        stamp.write_text("\n".join(pins))
    return programs


def generate(programs: Path) -> dict[str, str]:
    """Return the generated files' text by name."""
    sources = sorted((ROOT / "proto" / PACKAGE).glob("*.proto"))
    services = [source for source in sources if "\nservice " in source.read_text()]
    protoc = [programs / "python", "-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}"]
    environment = {**os.environ, "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as out:
        for arguments in (
            [f"--python_out={out}", f"--mypy_out=quiet:{out}", *sources],
            [f"--grpc_python_out={out}", f"--mypy_grpc_out=quiet:{out}", *services],
        ):
            subprocess.run([*protoc, *arguments], check=True, env=environment)
        return {path.name: path.read_text() for path in (out / PACKAGE).iterdir()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    fresh = generate(install_generator())
    present = {path.name: path.read_text() for path in (ROOT / PACKAGE).glob("*_pb2*")}
    drifted = sorted(name for name in fresh | present if fresh.get(name) != present.get(name))
    if check and drifted:
        sys.exit(f"generated code is out of date ({', '.join(drifted)}); run `make protos`")
    for name in drifted:
        if name in fresh:
            (ROOT / PACKAGE / name).write_text(fresh[name])
        else:
            (ROOT / PACKAGE / name).unlink()


if __name__ == "__main__":
    main()
