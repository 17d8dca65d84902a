"""The threads that a process needs for 1,000 concurrent `AsyncClient.wait` calls.

Each call waits for a held job of its own on a real server. The process's threads, gRPC's own
included, are counted with one call open and then with all of them. The jobs are then cancelled, and
every call must return its own job.
"""

import asyncio
import logging

import psutil

from instance_manager import AsyncClient, Workload
from tools.bench.report import Row, at_most, main
from tools.bench.sites import is_busy, scratch_site

WAITS = 1_000


async def most_threads(server, waits):
    """The highest count from now until the server has taken in every call and is idle."""
    most, idle = 0, False
    while not idle:
        most = max(most, psutil.Process().num_threads())
        idle = not await asyncio.to_thread(is_busy, server, 0.5)
    assert not any(wait.done() for wait in waits)
    return max(most, psutil.Process().num_threads())


async def thread_counts(site):
    server = site.server()
    async with AsyncClient(site.credentials) as client:
        jobs = [await client.submit(["true"], hold=True, inherit_env=False) for _ in range(WAITS)]
        waits = [asyncio.create_task(client.wait(jobs[0]))]
        with_one = await most_threads(server, waits)
        waits += [asyncio.create_task(client.wait(job)) for job in jobs[1:]]
        with_all = await most_threads(server, waits)
        await client.cancel_all()
        ended = [(job.id, job.state) for job in await asyncio.gather(*waits)]
    assert ended == [(job.id, Workload.CANCELLED) for job in jobs]
    return with_one, with_all


def measure(quick: bool) -> list[Row]:
    logging.disable(logging.WARNING)  # Each submit warns that there is no node.
    with scratch_site() as site:
        with_one, with_all = asyncio.run(thread_counts(site))
    # gRPC's own pool may grow by a few threads under load.
    name = f"{WAITS:,} concurrent AsyncClient.wait calls"
    return [at_most(name, with_all, "one call", with_one, "threads", 1.5)]


if __name__ == "__main__":
    main(measure)
