import os
import subprocess
import sys

from tests.support.processes import processes_in


def test_the_demo_shows_gpus_and_a_reason_and_leaves_nothing_behind(pytestconfig, tmp_path):
    demo = [sys.executable, pytestconfig.rootpath / "tools/demo.py"]

    output = subprocess.check_output(demo, text=True, env={**os.environ, "TMPDIR": str(tmp_path)})

    assert "with GPU-fake-" in output
    assert "from step 100" in output
    assert "results/out/step\n200" in output
    assert "2 needed" in output
    assert "Hello from a replica." in output
    assert "the provider no longer lists it" in output
    assert list(tmp_path.iterdir()) == []
    assert not processes_in(tmp_path)
