"""An hour of churn, to show that memory, the store and the change feed stop growing.

Forty named jobs a second run for one to five seconds on 100 simulated agents, on SQLite. Some are
cancelled, a service is scaled and rolled over, and someone keeps asking why. One watcher never
reads. Finished work is kept for a minute, so that its deletion is part of the run.

The first half of the time fills the feed and the events to their bounds. The last quarter is then
compared with the one before. It takes too long for `make bench`; --quick runs for three minutes,
which shows only that the run works.
"""

import contextlib
import itertools
import random
import sqlite3
import statistics
import sys
import time

import grpc
import psutil

from instance_manager.client.request import submission_of
from instance_manager.common.channels import call_metadata
from instance_manager.common.credentials import load_credentials
from instance_manager.v1.workload_service_pb2 import WatchWorkloadsRequest
from instance_manager.v1.workload_service_pb2_grpc import WorkloadServiceStub
from tools.bench.report import Row, at_most, main
from tools.bench.server.swarm import Swarm
from tools.bench.sites import scratch_site

AGENTS, CALLS_PER_SECOND, SAMPLE_SECONDS = 100, 20, 20
UNITS = {"memory": "MB", "store file": "MB", "entries": "", "change feed": "MB"}


def sample(site, server):
    file = site.data / "store.db"
    with contextlib.closing(sqlite3.connect(f"file:{file}?mode=ro", uri=True)) as db:
        query = "SELECT (SELECT count(*) FROM entries), feed_bytes FROM head"
        entries, feed = db.execute(query).fetchone()
    on_disk = sum(path.stat().st_size for path in site.data.glob("store.db*"))
    memory = psutil.Process(server.pid).memory_info().rss
    return dict(zip(UNITS, (memory / 1e6, on_disk / 1e6, entries, feed / 1e6), strict=True))


def act(client, draw, number):
    def job(letter):
        command, gpus = ["sleep", str(draw.uniform(1, 5))], draw.choice((0.25, 0.5, 1, 2, 4))
        options = {"name": f"{letter}{number}", "gpus": gpus, "env": {"SEED": str(number)}}
        return submission_of({"command": command, "inherit_env": False, **options})

    first, _ = client._submit([job("a"), job("b")], False)
    if number % 10 == 0:
        client.cancel(first.id)
    if number % 100 == 0:
        client.why(first), client.pressure(), client.nodes()
    if number % 400 == 0:
        service = {"kind": "service", "name": "web", "gpus": 1, "replicas": draw.randint(2, 6)}
        client._submit([submission_of({"command": ["serve", str(number)], **service})], True)


def measure(quick: bool) -> list[Row]:
    seconds, draw, samples = 180 if quick else 3600, random.Random(0), []
    with scratch_site() as site:
        (site.folder / "gim.yaml").write_text("queue: {keep_finished: 1m}")
        server, client = site.server("--config", site.folder / "gim.yaml"), site.client()
        with (
            Swarm(site.data / "agent.yaml", AGENTS) as swarm,
            grpc.insecure_channel(site.address) as channel,
        ):
            swarm.wait_for("connected", AGENTS)
            token = call_metadata(load_credentials(site.credentials))
            unread = WorkloadServiceStub(channel).WatchWorkloads(
                WatchWorkloadsRequest(), metadata=token
            )
            began = time.monotonic()
            for number in itertools.count():
                if (elapsed := time.monotonic() - began) >= seconds:
                    break
                if elapsed >= len(samples) * SAMPLE_SECONDS:
                    samples.append(sample(site, server))
                    print(f"{elapsed:.0f} s", samples[-1], file=sys.stderr, flush=True)
                act(client, draw, number)
                time.sleep(max(0, began + (number + 1) / CALLS_PER_SECOND - time.monotonic()))
            print(f"{swarm.counts()['started']:,} attempts ran", file=sys.stderr)
            unread.cancel()
            if findings := client.check().findings:
                sys.exit(f"gim check: {findings[0]}")
    quarter = len(samples) // 4

    def mean(name, part):
        return statistics.fmean(
            each[name] for each in samples[part * quarter : (part + 1) * quarter]
        )

    return [
        at_most(f"{name}, last quarter", mean(name, 3), "the one before", mean(name, 2), unit, 1.05)
        for name, unit in UNITS.items()
    ]


if __name__ == "__main__":
    main(measure)
