import contextlib
import itertools
import json
import signal

import pytest

from instance_manager.v1.agent_pb2 import Heartbeat, Report
from instance_manager.v1.workload_pb2 import Part
from tests.support.agents import HandAgent
from tests.support.processes import assert_one_line_error
from tests.support.terminals import Terminal
from tests.support.waiting import wait_until

_SAMPLES = itertools.count(1)


@contextlib.contextmanager
def reporting(site, percent):
    """The node `a` runs its one job, and has said that the job's GPU is this busy."""
    client = site.client()
    with HandAgent(site.data / "agent.yaml", "a") as agent:
        wanted = next(m.assignments for m in agent.replies if m.assignments.assignments)
        attempt = {"attempt_id": wanted.assignments[0].attempt_id}
        status = {**attempt, "state": Part.RUNNING, "ready": True, "started_at": 1}
        agent.send(report=Report(applied_version=wanted.version, attempts=[status]))

        def is_known():
            readings = {
                "latest": {"at": next(_SAMPLES), "gpu_percent": percent},
                "summary": {"sampled_seconds": 5, "mean_gpu_percent": percent},
                "gpu_idle_seconds": 0 if percent else 7200,
            }
            agent.send(heartbeat=Heartbeat(attempts=[attempt | readings]))
            return client.readings()[0].readings

        wait_until(is_known, pause=0.1)
        yield


@pytest.fixture
def server(site):
    server = site.server()
    site.client().submit(["work"], name="train", gpus=1, wait_for_nodes=True)
    return server


def test_an_idle_job_is_seen_in_top_queue_and_show(site, server):
    with reporting(site, 0):
        wait_until(lambda: site.client().show("train").gpus_idle_since)
        row = site.out("top").splitlines()[1].split()
        assert row == [
            "1",
            "0.0",
            "train",
            site.client().show(1).owner,
            "1",
            "0%",
            "?/80G",
            "?",
            "?",
            "2h!",
            "a",
        ]
        [part] = json.loads(site.out("top", "train", "--json"))
        assert (part["readings"][0]["gpu_percent"], part["readings"][0]["cpu_milli"]) == (0, None)
        assert "GPUs idle for 2h" in site.out("queue")
        shown = " ".join(site.out("show", "train").split())
        assert "flagged: GPUs idle for 2h" in shown
        assert "GPUs 1 0% - GPU memory whole - ?" in shown
    assert_one_line_error(site.gim("top", "--sort", "size"), "gpu-memory")


@pytest.mark.slow
def test_the_live_view_outlasts_a_resize_and_its_server(site, server):
    with reporting(site, 42), contextlib.closing(Terminal(site, "top")) as terminal:
        terminal.expect("train +\\S+ +1 +42%")
        terminal.resize(5, 16)
        terminal.expect(r"\[K1   train  42%  \r\n")
        terminal.resize(24, 100)
        server.crash()
        terminal.expect("old, waiting for the server")
        site.server()
        with reporting(site, 77):
            terminal.expect("77%")
        terminal.type("q")
        assert terminal.wait() == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("end", "code"),
    [(lambda t: t.type("\x03"), 0), (lambda t: t.process.send_signal(signal.SIGTERM), 143)],
)
def test_the_live_view_restores_the_terminal(site, server, end, code):
    with contextlib.closing(Terminal(site, "top")) as terminal:
        terminal.expect("q quits")
        end(terminal)
        assert terminal.wait() == code
        assert terminal.shown.endswith(b"\x1b[?1049l")
