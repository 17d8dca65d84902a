import os
import subprocess
import sys

import pytest

from instance_manager import AlreadyExists
from instance_manager.slurm import COMMANDS
from instance_manager.slurm.install import install


def test_installing_twice_leaves_just_the_commands(tmp_path):
    install(tmp_path / "new")
    install(tmp_path / "new")
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == sorted(COMMANDS)


@pytest.mark.parametrize(
    "make", [lambda p: p.write_text("#!/bin/sh\n"), lambda p: p.symlink_to("x")]
)
def test_nothing_is_written_beside_another_programs_command(tmp_path, make):
    make(tmp_path / "scontrol")
    with pytest.raises(AlreadyExists, match="scontrol"):
        install(tmp_path)
    assert list(tmp_path.iterdir()) == [tmp_path / "scontrol"]


@pytest.mark.parametrize("link", ["venv", "it's a $venv"])
def test_a_command_runs_from_any_path_whatever_a_job_has_set(tmp_path, monkeypatch, link):
    (tmp_path / link).symlink_to(sys.prefix)
    python = tmp_path / link / os.path.relpath(sys.executable, sys.prefix)
    monkeypatch.setattr(sys, "executable", str(python))
    install(tmp_path)
    (tmp_path / "signal.py").write_text("raise SystemExit('the wrong module')")
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run(["./sbatch", "--no"], cwd=tmp_path, env=env, capture_output=True)
    assert done.returncode == 1
    assert done.stderr.startswith(b"sbatch: error: option '--no' is ambiguous")
