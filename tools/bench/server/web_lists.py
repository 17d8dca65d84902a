"""The web page's lists, with 100,000 waiting jobs on 5,000 full nodes of eight GPUs.

The jobs are those of `long_queue`, on a real server; --quick has a fifth of the jobs and nodes.
Before each timed request a job is submitted, one is cancelled that waits and one that runs, a node
joins and is given work, and whatever the server had cached goes stale. The figure is the CPU time
of the server's whole process, as the median for the kind of request that costs the most.

Then 40 pages with different filters, and the overview, ask again and again while `why` and
submits are timed.
"""

import contextlib
import json
import random
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

from instance_manager import open_storage
from instance_manager.common.credentials import load_credentials
from instance_manager.common.paths import default_store
from tests.support.agents import HandAgent
from tests.support.browser import url_of
from tests.support.scrapes import get
from tests.support.world import World
from tools.bench.report import Row, at_most, main
from tools.bench.server.long_queue import WAITING, fill, median_ms
from tools.bench.sites import cpu_seconds, scratch_site, wait_until_idle

NODES, PAGES = 5_000, 40
# Each with whether it finds anything.
QUERIES = {
    ("waiting", ""): True,
    ("waiting", "owner:user37"): True,
    ("waiting", "is:queued is:job ser wor"): True,
    ("waiting", "no-such-name"): False,
    ("waiting", "model:a100"): False,
    ("running", "model:h100 pool:default"): True,
    ("running", "node:n0777"): True,
    ("finished", "work"): True,
}


def page_of(url, token, view, words):
    reply = get(f"{url}workloads?{urlencode({'view': view, 'q': words})}", token)
    assert reply.status == 200, reply.body
    return json.loads(reply.body)


def cpu_ms(server, action):
    before, result = cpu_seconds(server), action()
    return 1000 * (cpu_seconds(server) - before), result


def beside_open_pages(server, url, token, action, seconds):
    """The median time of the action, and the share of a core that the pages alone take."""
    stop = threading.Event()

    def poll(number):
        while not stop.wait(1):
            get(f"{url}overview", token, **{"Accept-Encoding": "gzip"})
            page_of(url, token, "waiting", f"owner:user{number}")

    with ThreadPoolExecutor(PAGES) as pool:
        polls = pool.map(poll, range(PAGES))
        try:
            time.sleep(seconds)  # The first overview, and the burst that is allowed, are over.
            share = cpu_ms(server, lambda: time.sleep(seconds))[0] / 1000 / seconds
            times, end = [], time.monotonic() + seconds
            while time.monotonic() < end:
                times.append(median_ms(action, 1))
                time.sleep(0.2)
        finally:
            stop.set()
        list(polls)
    return statistics.median(times), share


def measure(quick: bool) -> list[Row]:
    nodes, waiting, rounds = (NODES // 5, WAITING // 5, 1) if quick else (NODES, WAITING, 3)
    draw = random.Random(1)
    running = iter(draw.sample(range(1, 8 * nodes), 500))
    queued = iter(draw.sample(range(8 * nodes + 1, 8 * nodes + waiting), 2_000))
    with scratch_site() as site, contextlib.ExitStack() as agents:
        site.data.mkdir()
        with open_storage(default_store(site.data)) as storage:
            fill(World(storage), waiting, nodes)
        (config := site.folder / "gim.yaml").write_text("{not_ready_after: 1h, lost_after: 1h}")
        server, client = site.server("--config", config, "--web", "127.0.0.1:0"), site.client()
        url, token = url_of(server), load_credentials(site.token("page", "viewer")).token
        assert client.pressure().queued_jobs > 0.99 * waiting
        wait_until_idle(server)
        first, page = cpu_ms(server, lambda: page_of(url, token, "waiting", ""))
        assert page["total"] > 0.99 * waiting

        costs = {query: [] for query in QUERIES}
        for number, query in enumerate([*QUERIES] * rounds):
            client.submit(["work"], gpus=1, inherit_env=False)
            client.cancel(next(queued))
            client.cancel(next(running))
            agent = agents.enter_context(HandAgent(site.data / "agent.yaml", f"new{number}"))
            next(agent.replies)
            wait_until_idle(server, seconds=2.5)
            cost, page = cpu_ms(server, lambda query=query: page_of(url, token, *query))
            assert bool(page["rows"]) == QUERIES[query], query
            costs[query].append(cost)
        for query, each in costs.items():
            print(*query, *(f"{cost:.0f} ms" for cost in each), sep="  ", file=sys.stderr)

        def submit_and_why():
            client.submit(["work"], gpus=1, inherit_env=False)
            client.why(next(queued))

        why, share = beside_open_pages(server, url, token, submit_and_why, 5 if quick else 15)
    worst = max(map(statistics.median, costs.values()))
    return [
        at_most(f"A filtered page of {waiting:,} jobs, server CPU", worst, "limit", 200, "ms"),
        at_most("The first page of a term, server CPU", first, "limit", 5_000, "ms"),
        at_most(f"{PAGES} open pages, server CPU", 100 * share, "limit", 50, "%"),
        at_most("A submit and a why beside them, median", why, "limit", 500, "ms"),
    ]


if __name__ == "__main__":
    main(measure)
