"""Check that the tests notice one-line bugs in the code behind the three promises.

    python -m tools.planted_bugs [NAME ...]

Each bug in planted_bugs.toml is planted in a temporary copy of the checkout, where the test that
it names must then fail. The run fails if a bug survives, if its text is no longer in the code, or
if a test fails with no bug planted.
"""

import argparse
import compileall
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterable
from pathlib import Path
from py_compile import PycInvalidationMode
from typing import NamedTuple

import pytest

ROOT = Path(__file__).resolve().parent.parent
_FOLDERS = ("instance_manager", "storage", "tests", "tools")


class Bug(NamedTuple):
    """Replacing `old` with `new` in `file` must make `test`, a pytest node id, fail."""

    file: str
    old: str
    new: str
    test: str


def run_tests(copy: Path, tests: Iterable[str]) -> subprocess.CompletedProcess[str]:
    # The path makes the processes that a test starts use the copy too. Python checks the
    # bytecode that it caches by a file's size and second of change, which could hide a bug, so it
    # writes none.
    environment = os.environ | {"PYTHONPATH": str(copy), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-m", "pytest", "-qx", "--tb=short", *tests]
    return subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True)


def problem_with(copy: Path, bug: Bug) -> str:
    """Plant the bug, run its test and take the bug out again. Returns "" if the test caught it."""
    path = copy / bug.file
    source = path.read_text() if path.exists() else ""
    if (count := source.count(bug.old)) != 1:
        return f"NO LONGER APPLIES: its text occurs {count} times in {bug.file}"
    planted = source.replace(bug.old, bug.new)
    if path.suffix == ".py":
        compile(planted, bug.file, "exec")  # A syntax error would fail any test.
    path.write_text(planted)
    try:
        status = run_tests(copy, [bug.test]).returncode
    finally:
        path.write_text(source)
    if status == pytest.ExitCode.TESTS_FAILED:
        return ""
    return f"SURVIVED {bug.test}" if status == pytest.ExitCode.OK else f"CANNOT RUN {bug.test}"


def main() -> None:
    listed = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="the bugs to plant (default: all)")
    names = parser.parse_args().names or listed
    if unknown := [name for name in names if name not in listed]:
        parser.error(f"planted_bugs.toml has no bug named {unknown[0]}")
    bugs = {name: Bug(**listed[name]) for name in names}

    with tempfile.TemporaryDirectory(prefix="gim-planted-") as folder:
        copy, problems = Path(folder), 0
        for name in _FOLDERS:
            shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("pyproject.toml", "gim_storage.py"):
            shutil.copy(ROOT / name, copy)
        # This bytecode is checked by a hash of its source, so a planted bug is always seen.
        compileall.compile_dir(copy, quiet=1, invalidation_mode=PycInvalidationMode.CHECKED_HASH)
        clean = run_tests(copy, sorted({bug.test for bug in bugs.values()}))
        if clean.returncode:
            sys.exit(f"{clean.stdout}{clean.stderr}\nthe tests do not pass with no bug planted")
        for name, bug in bugs.items():
            problem = problem_with(copy, bug)
            problems += bool(problem)
            print(f"{name}: {problem or 'caught'}", flush=True)
    print(f"{len(bugs) - problems} of {len(bugs)} caught")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
