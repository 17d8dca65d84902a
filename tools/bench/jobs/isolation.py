"""What isolation adds to a start, and what it leaves behind: one server and two real agents, of
which one isolates. It needs root and cgroup v2, and isolates all that the machine can."""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

from instance_manager.agent.isolation import cgroup, root
from instance_manager.agent.settings import ISOLATION_KINDS
from tests.support.cgroups import CAN_ISOLATE, remove_trees
from tools.bench.report import Row, at_most, main
from tools.bench.sites import scratch_site
from tools.needs import Missing

CLAIM = {"gpus": 1, "cpus": 1, "memory": "64M"}


def deliverable():
    offered = cgroup.read(root.own_group(ISOLATION_KINDS), "cgroup.controllers").split()
    return [kind for kind in ISOLATION_KINDS if {*root.controllers_for([kind])} <= {*offered}]


def start_delay_ms(client, node):
    """From the submit's reply to the moment that the job itself reads the clock."""
    time.sleep(0.05)  # The kernel makes a move between groups cheap if it closely follows another.
    job = client.submit(["date", "+%s.%N"], node=node, **CLAIM)
    acknowledged = time.time()
    return 1000 * (float(b"".join(client.logs(client.wait(job)))) - acknowledged)


def traces(tree, temporary):
    groups = [path for path in tree.rglob("*") if path.is_dir()]
    return {*groups, *temporary.iterdir(), *Path("/proc/self/mounts").read_text().splitlines()}


def left_behind(client, count, tree, temporary):
    """A third of the jobs fail, and a third leave a process running. Each has a scratch folder."""
    before = traces(tree, temporary)
    scripts = {"true": 0, "exit 3": 3, "setsid sleep 600 &": 0}
    cases = (list(scripts) * count)[:count]
    client.cordon("fenced")
    # A job gets a scratch folder if the one that it was submitted from is gone.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        jobs = [client.submit(["sh", "-c", script], node="fenced", **CLAIM) for script in cases]
    client.uncordon("fenced")
    assert [client.wait(job).exit_code for job in jobs] == [scripts[script] for script in cases]
    return len(traces(tree, temporary) - before)


def measure(quick: bool) -> list[Row]:
    if not CAN_ISOLATE:
        raise Missing("Run it as root, on a machine with cgroup v2.")
    kinds, count = ",".join(deliverable()), 100 if quick else 1000
    with scratch_site() as site:
        (temporary := site.folder / "tmp").mkdir()
        site.env["TMPDIR"] = str(temporary)
        site.server()
        try:
            site.agent("plain", "--cpus", 8, gpus="H100:8")
            site.agent("fenced", "--cpus", 8, "--isolate", kinds, gpus="H100:8")
            client, tree = site.client(), Path((site.folder / "fenced/agent/cgroups").read_text())
            added = statistics.median(
                start_delay_ms(client, "fenced") - start_delay_ms(client, "plain")
                for _ in range(20 if quick else 100)
            )
            left = left_behind(client, count, tree, temporary)
        finally:
            remove_trees(site.folder / "fenced/agent")
    name = f"Groups, mounts and folders left by {count:,} attempts"
    return [
        at_most(f"Added to a start by --isolate {kinds}, median", added, "limit", 10, "ms"),
        Row(name, left, "limit", 0, "", left, "none", not left),
    ]


if __name__ == "__main__":
    main(measure)
