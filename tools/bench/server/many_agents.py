"""5,000 simulated agents with 40,000 GPUs on one server, on SQLite.

Idle CPU is the server's own, over two heartbeat intervals. The server is then killed and started
again; an agent is back once it has been sent its assignments.
"""

import time

import psutil

from instance_manager.v1.node_pb2 import Node
from tools.bench.report import Row, at_most, main
from tools.bench.server.swarm import Swarm
from tools.bench.sites import cpu_seconds, scratch_site

AGENTS = 5_000
HEARTBEAT_SECONDS = 25


def measure(quick: bool) -> list[Row]:
    with scratch_site() as site:
        server = site.server()
        with Swarm(site.data / "agent.yaml", AGENTS) as swarm:
            swarm.wait_for("connected", AGENTS)
            time.sleep(10 if quick else HEARTBEAT_SECONDS)
            seconds, before = HEARTBEAT_SECONDS * (1 if quick else 2), cpu_seconds(server)
            time.sleep(seconds)
            idle = 100 * (cpu_seconds(server) - before) / seconds
            memory = psutil.Process(server.pid).memory_info().rss / 1e6

            server.crash()
            began, crashed_at = time.monotonic(), time.time()
            server = site.server()
            swarm.wait_for("connected", AGENTS)
            back = time.monotonic() - began
            memory = max(memory, psutil.Process(server.pid).memory_info().rss / 1e6)
            client = site.client()
            doubted = {e.name for e in client.events(kind="node", limit=1000) if e.at > crashed_at}
            doubted |= {s.node.name for s in client.nodes() if s.node.state != Node.READY}
    marked = len(doubted)
    return [
        at_most(f"{AGENTS:,} idle agents: the server's CPU", idle, "limit", 30, "% of a core"),
        at_most("The server's memory with them", memory, "limit", 1000, "MB"),
        at_most("From kill -9 until all are back", back, "limit", 60, "s"),
        Row(
            "Nodes marked not ready or lost",
            marked,
            "all",
            AGENTS,
            "",
            marked / AGENTS,
            "none",
            not marked,
        ),
    ]


if __name__ == "__main__":
    main(measure)
