"""The walk-throughs' commands, as they are written.

Each runs as an ordinary user in a network namespace of its own, so its fixed ports are free. A
comment `# prints: TEXT` says what the line's output must hold.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import Site, processes_in
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.programs("bash", "ip", "unshare")]

ISOLATED = [
    *("unshare", "--map-root-user", "--net", "sh", "-c"),
    'ip link set lo up && exec unshare --map-user=1000 --map-group=1000 "$@"',
    "sh",
]
CHECKED_LINE = re.compile(r"^(.*?) +# prints: (.*)$", re.MULTILINE)


def script_of(page):
    commands = "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.M | re.S))
    return CHECKED_LINE.sub(r'printed=$(\1); echo "$printed"; [[ $printed == *"\2"* ]]', commands)


@pytest.fixture
def follow(pytestconfig, tmp_path):
    if (probe := subprocess.run([*ISOLATED, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"cannot make user and network namespaces: {probe.stderr.strip()}")
    env = {key: value for key, value in os.environ.items() if not key.startswith("GIM_")}
    path = f"{Path(sys.executable).parent}:{env['PATH']}"
    env |= {"HOME": str(tmp_path), "TMPDIR": str(tmp_path), "PATH": path}

    def run(name):
        root, log = pytestconfig.rootpath, tmp_path / "output"
        command = [*ISOLATED, "bash", "-exc", script_of(root / "docs/walkthroughs" / name)]
        with log.open("w") as file:
            done = subprocess.run(command, cwd=root, env=env, stdout=file, stderr=file)
        assert done.returncode == 0, log.read_text()
        wait_until(lambda: not processes_in(tmp_path))
        return log.read_text()

    yield run
    Site(tmp_path).close()


def test_the_lab_gets_its_results_and_waits_less_with_a_fifth_machine(follow):
    output = follow("lab.md")

    assert "\nepoch 3\n" in output
    assert "\nweights\n" in output
    assert re.findall(r"^pack +6 +(\d+) ", output, re.MULTILINE) == ["1", "0"]


def test_the_model_wakes_from_zero_rolls_out_and_rolls_back(follow):
    answers = re.findall(r"^(\w+) answer$", follow("serving.md"), re.MULTILINE)

    assert answers == ["first", "second", "first"]


def test_the_autoscaler_launches_one_machine_across_a_restart(follow):
    machines = re.findall(r"^machines: (.*)", follow("autoscaler.md"), re.MULTILINE)

    assert machines == ["['gpu1']"] * 2
