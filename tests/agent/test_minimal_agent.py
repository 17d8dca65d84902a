import subprocess
import sys
from pathlib import Path

from tests.agent.harness import job, stop

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "minimal_agent.py"


def test_example_agent_runs_and_stops_work(server):
    with subprocess.Popen([sys.executable, EXAMPLE, server.credentials, "example"]) as agent:
        try:
            assert server.run(job("short", "exit 3")).exit.code == 3
            server.assign(job("long", ["sleep", "60"]))
            assert server.run(stop("long")).exit.code == 137
            server.beats(2)
        finally:
            agent.kill()
