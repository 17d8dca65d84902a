import contextlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.support.processes import ForkedDaemon, Site, processes_in
from tests.support.slow import slow
from tools import demo


def as_a_script(folder, capsys):
    variables = {**os.environ, "TMPDIR": str(folder)}
    return subprocess.check_output([sys.executable, demo.__file__], text=True, env=variables)


def with_forked_commands(folder, capsys):
    def gim(*arguments):
        done = Site(folder, forks=True).gim(*arguments, env=dict(os.environ), cwd=Path.cwd())
        print(done.stdout, done.stderr)
        done.check_returncode()

    @contextlib.contextmanager
    def daemon(name, *arguments):
        process = ForkedDaemon(arguments, Path(f"{name}.log"), dict(os.environ), None)
        try:
            yield
        finally:
            process.terminate()
            process.wait()

    with (
        mock.patch.object(demo, "gim", gim),
        mock.patch.object(demo, "daemon", daemon),
        mock.patch("tempfile.tempdir", str(folder)),
        mock.patch.dict(os.environ, TMPDIR=str(folder)),
    ):
        demo.main()
    return capsys.readouterr().out


@pytest.fixture
def folder(tmp_path):
    """The demo's daemons have sessions of their own, and would outlive a test that times out."""
    yield tmp_path
    Site(tmp_path).close()


@pytest.mark.timeout(300)
@pytest.mark.parametrize("run", [with_forked_commands, slow(as_a_script)])
def test_the_demo_shows_gpus_and_a_reason_and_leaves_nothing_behind(run, folder, capsys):
    output = run(folder, capsys)

    assert "with GPU-fake-" in output
    assert "from step 100" in output
    assert "results/out/step\n200" in output
    assert "2 needed" in output
    assert "Hello from a replica." in output
    assert "the provider no longer lists it" in output
    assert list(folder.iterdir()) == []
    assert not processes_in(folder)
