"""The server's CPU time for `gim queue` over a long queue, and for one job beside idle watchers.

The queue is that of `long_queue`: 100,000 waiting jobs of 90 shapes on 1,000 full nodes, or with
--quick a fifth of the jobs and of the limit. The watchers belong to one viewer, and never read. The
job's figure is the median of several, and includes the time until the server is idle again.
"""

import contextlib
import statistics

import grpc

from instance_manager import open_storage
from instance_manager.common.channels import call_metadata
from instance_manager.common.credentials import load_credentials
from instance_manager.common.paths import default_store
from instance_manager.v1.workload_service_pb2 import WatchWorkloadsRequest
from instance_manager.v1.workload_service_pb2_grpc import WorkloadServiceStub
from tests.support.world import World
from tools.bench.reference import STANDARD_LIMIT
from tools.bench.report import Row, at_most, main
from tools.bench.server.long_queue import WAITING, fill
from tools.bench.server.swarm import Swarm
from tools.bench.sites import scratch_site, standard_cpu_seconds, wait_until_idle

WATCHERS = 1_000


def listing_seconds(waiting):
    with scratch_site() as site:
        site.data.mkdir()
        with open_storage(default_store(site.data)) as storage:
            fill(World(storage), waiting)
        (site.folder / "gim.yaml").write_text("{not_ready_after: 1h, lost_after: 1h}")
        server, client = site.server("--config", site.folder / "gim.yaml"), site.client()
        client.pressure()
        wait_until_idle(server)
        seconds, queue = standard_cpu_seconds(server, client.queue)
        assert len(queue) >= waiting
        return seconds


def job_seconds(server, client):
    def run():
        client.wait(client.submit(["sleep", "0"], gpus=1))
        wait_until_idle(server, seconds=1.5)  # Changes are held back from so many watchers for 1 s.

    return standard_cpu_seconds(server, run)[0]


def watched_job_seconds(rounds):
    with scratch_site() as site, contextlib.ExitStack() as stack:
        server, client = site.server(), site.client()
        stack.enter_context(Swarm(site.data / "agent.yaml", 1)).wait_for("connected", 1)
        stub = WorkloadServiceStub(stack.enter_context(grpc.insecure_channel(site.address)))
        token = call_metadata(load_credentials(site.token("watcher", "viewer")))
        watches = [
            stub.WatchWorkloads(WatchWorkloadsRequest(), metadata=token) for _ in range(WATCHERS)
        ]
        for watch in watches:
            next(watch)  # The first reply confirms that it is open.
        wait_until_idle(server)
        return statistics.median(job_seconds(server, client) for _ in range(rounds))


def measure(quick: bool) -> list[Row]:
    waiting = WAITING // 5 if quick else WAITING
    listing, job = listing_seconds(waiting), watched_job_seconds(3 if quick else 9)
    limit = 8 * waiting / WAITING
    return [
        at_most(f"gim queue of {waiting:,} jobs, server CPU", listing, STANDARD_LIMIT, limit, "s"),
        at_most(
            f"One job beside {WATCHERS:,} idle watchers, server CPU", job, STANDARD_LIMIT, 0.1, "s"
        ),
    ]


if __name__ == "__main__":
    main(measure)
