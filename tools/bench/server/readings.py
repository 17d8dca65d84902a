"""What readings cost the server: 5,000 simulated agents, each running 8 attempts, on SQLite.

The same fleet sends none and then sends them, for two heartbeat intervals each, twice over. The
figure is the difference in the server's own CPU time. READINGS_AGENTS sets another size.
"""

import os
import sys
import time

from instance_manager import open_storage
from instance_manager.common.paths import default_store
from instance_manager.state.tables import LEADER
from instance_manager.v1.workload_pb2 import Workload
from tools.bench.report import Row, at_most, main
from tools.bench.server.swarm import GPUS, Swarm
from tools.bench.sites import cpu_seconds, scratch_site, wait_until_idle

AGENTS = int(os.environ.get("READINGS_AGENTS", "5000"))
ARRAY, SCREEN_ROWS = 1_000, 50


def measure(quick: bool) -> list[Row]:
    attempts, percent, commits = AGENTS * GPUS, {False: [], True: []}, 0
    with scratch_site() as site:
        server, client = site.server(), site.client()
        with (
            open_storage(default_store(site.data)) as storage,
            Swarm(site.data / "agent.yaml", AGENTS) as swarm,
        ):
            swarm.wait_for("connected", AGENTS)
            for first in range(0, attempts, ARRAY):
                array = f"1-{min(ARRAY, attempts - first)}"
                client.submit(["work"], gpus=1, array=array, inherit_env=False)
            interval = swarm.wait_for("started", attempts)["heartbeat_seconds"]
            wait_until_idle(server, 3)
            if any(each.state != Workload.RUNNING for each in client.queue()):
                sys.exit("the fleet's work did not all start")
            time.sleep(interval)  # What the burst has left to do is not part of the figure.
            seconds = interval * (1 if quick else 2)
            for sends in (False, True) * (1 if quick else 2):
                swarm.counts("readings" if sends else "no readings")
                version, before = storage.get_version(), cpu_seconds(server)
                time.sleep(seconds)
                percent[sends].append(100 * (cpu_seconds(server) - before) / seconds)
                commits += sends * commits_since(storage, version)
            before = cpu_seconds(server)
            known = sum(bool(part.readings) for part in client.readings())
            listing = cpu_seconds(server) - before
            client.top("gpu_percent", SCREEN_ROWS)
            screen = cpu_seconds(server) - before - listing
    if known < 0.95 * attempts:
        sys.exit(f"the server had readings of only {known:,} of {attempts:,} attempts")
    without, with_them = (sum(each) / len(each) for each in percent.values())
    print(f"CPU, as % of a core: {without:.1f} without, {with_them:.1f} with", file=sys.stderr)
    print(f"Listing them all took {listing:.2f} s of the server's CPU", file=sys.stderr)
    print(f"A screenful of `gim top` took {screen:.2f} s of it", file=sys.stderr)
    name = f"Readings of {attempts:,} attempts on {AGENTS:,} agents: added CPU"
    return [
        at_most(name, with_them - without, "limit", 10, "% of a core"),
        Row("Commits while they were sent", commits, "limit", 0, "", commits, "none", not commits),
    ]


def commits_since(storage, version):
    """All but those with which the leader renews its term."""
    found, goal = set(), storage.get_version()
    while version < goal:
        changes, version = storage.changes(version)
        found.update(change.version for change in changes if change.table != LEADER.name)
    return len(found)


if __name__ == "__main__":
    main(measure)
