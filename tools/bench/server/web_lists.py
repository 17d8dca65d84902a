"""The web page's lists, with 100,000 waiting jobs on 5,000 full nodes of eight GPUs.

The jobs are those of `long_queue`, on a real server; --quick has a fifth of the jobs and nodes.
Before each timed request a job is submitted, one that waits and one that runs are cancelled, an
empty node is uncordoned and given work, and the last answer goes stale. The figure is the CPU time
of the server's whole process, as the median for the kind of request that costs the most. That kind
is timed again after nodes join, which makes the scheduler rebuild its tables.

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
from tests.support.world import KEY, World, inventory
from tools.bench.reference import STANDARD_LIMIT
from tools.bench.report import Row, at_most, main
from tools.bench.server.long_queue import WAITING, fill, median_ms
from tools.bench.sites import cpu_seconds, scratch_site, standard_cpu_seconds, wait_until_idle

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
    seconds, result = standard_cpu_seconds(server, action)
    return 1000 * seconds, result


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
            # The server caps this share itself, so it does not follow the machine's speed.
            before = cpu_seconds(server)
            time.sleep(seconds)
            share = (cpu_seconds(server) - before) / seconds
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
    draw, spare = random.Random(1), [f"spare{n}" for n in range(rounds * (len(QUERIES) + 1))]
    running = iter(draw.sample(range(1, 8 * nodes), 500))
    queued = iter(draw.sample(range(8 * nodes + 1, 8 * nodes + waiting), 2_000))
    with scratch_site() as site, contextlib.ExitStack() as agents:
        site.data.mkdir()
        with open_storage(default_store(site.data)) as storage:
            fill(world := World(storage), waiting, nodes)
            for name in spare:
                world.loop.join(name, KEY, inventory(name, 8))
                world.loop.fleet.cordon(name, True)
        (config := site.folder / "gim.yaml").write_text("{not_ready_after: 1h, lost_after: 1h}")
        server, client = site.server("--config", config, "--web", "127.0.0.1:0"), site.client()
        url, token = url_of(server), load_credentials(site.token("page", "viewer")).token
        assert client.pressure().queued_jobs > 0.99 * waiting
        wait_until_idle(server)
        first, page = cpu_ms(server, lambda: page_of(url, token, "waiting", ""))
        assert page["total"] > 0.99 * waiting

        time.sleep(5)  # So slow an answer is kept this long.

        def cost_after_changes(query):
            client.submit(["work"], gpus=1, inherit_env=False)
            client.cancel(next(queued))
            client.cancel(next(running))
            client.uncordon(spare.pop())
            wait_until_idle(server, seconds=2.5)
            cost, page = cpu_ms(server, lambda: page_of(url, token, *query))
            assert bool(page["rows"]) == QUERIES[query], query
            return cost

        def cost_after_join(query):
            next(
                agents.enter_context(HandAgent(site.data / "agent.yaml", f"n-{len(spare)}")).replies
            )
            return cost_after_changes(query)

        costs = {query: [] for query in QUERIES}
        for query in [*QUERIES] * rounds:
            costs[query].append(cost_after_changes(query))
        for query, each in costs.items():
            print(*query, *(f"{cost:.0f} ms" for cost in each), sep="  ", file=sys.stderr)
        worst, costliest = max((statistics.median(each), query) for query, each in costs.items())
        after_join = statistics.median(cost_after_join(costliest) for _ in range(rounds))

        def submit_and_why():
            client.submit(["work"], gpus=1, inherit_env=False)
            client.why(next(queued))

        why, share = beside_open_pages(server, url, token, submit_and_why, 5 if quick else 15)
    return [
        at_most(
            f"A filtered page of {waiting:,} jobs, server CPU", worst, STANDARD_LIMIT, 200, "ms"
        ),
        at_most("The same just after a node joins", after_join, STANDARD_LIMIT, 200, "ms"),
        at_most("The first page of a term, server CPU", first, STANDARD_LIMIT, 5_000, "ms"),
        at_most(f"{PAGES} open pages, server CPU", 100 * share, "limit", 50, "%"),
        at_most("A submit and a why beside them, median", why, "limit", 500, "ms"),
    ]


if __name__ == "__main__":
    main(measure)
