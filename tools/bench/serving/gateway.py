"""What a gateway adds to a request: delay, CPU and memory, beside a direct connection, HAProxy and
a bare aiohttp proxy. All stand before one stand-in replica, which a real agent runs."""

import asyncio
import contextlib
import http.client
import json
import re
import resource
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

import aiohttp
import psutil

from tools.bench.report import Row, at_least, at_most, main, skipping
from tools.bench.sites import cpu_seconds, scratch_site
from tools.needs import need_programs
from tools.serving import harness
from tools.serving.harness import CHAT, MODEL, bearer, free_address, running

OURS, DIRECT, HAPROXY, BARE = "gateway", "direct", "HAProxy", "bare aiohttp"
STREAMS = 2000
# Without http-no-delay, HAProxy holds events back for about 200 ms.
HAPROXY_CONFIG = """
global
  maxconn 4096
  nbthread 1
defaults
  mode http
  option http-no-delay
  timeout connect 10s
  timeout client 60s
  timeout server 60s
listen models
  bind {address}
  option http-buffer-request
  http-request deny unless {{ req.body,json_query('$.model') -m str {model} }}
  server only {replica}
"""


class Way(NamedTuple):
    """One way to the replica, and the process that it leads through."""

    address: str
    process: object = None


def chat(**fields):
    """A request of about 1 KB. OpenAI's client, too, puts `model` after the messages."""
    return json.dumps(
        {"messages": [{"role": "user", "content": "x" * 950}], "model": MODEL} | fields
    )


def beside(name, ours, peer_name, peer, unit):
    """A comparison that has no target."""
    return Row(name, ours, peer_name, peer, unit, ours / peer, "-", True)


def time_stream(connection, headers):
    """The milliseconds to the first event, and those that each later one spent on its way."""
    body, began = chat(events=10, gap=0.005).encode(), time.monotonic()
    connection.request("POST", CHAT, body, headers)
    reply = connection.getresponse()
    arrivals = [(time.monotonic(), line) for line in reply if line.startswith(b"data: ")]
    assert (reply.status, len(arrivals)) == (200, 10), reply.status
    delays = [1000 * (at - json.loads(line[6:])["sent_at"]) for at, line in arrivals[1:]]
    return [1000 * (arrivals[0][0] - began)], delays


def delay_rows(ways, headers, rounds):
    connections = {
        name: http.client.HTTPConnection(ways[name].address, timeout=30) for name in ways
    }
    samples = {what: {name: [] for name in ways} for what in ("the first byte", "each event")}
    for _ in range(rounds):
        for name, connection in connections.items():
            for taken, new in zip(samples.values(), time_stream(connection, headers), strict=True):
                taken[name] += new
    for what, taken in samples.items():
        ms = {name: statistics.median(values) for name, values in taken.items()}
        added = ms[OURS] - ms[DIRECT]
        yield at_most(f"Gateway: added to {what}, median", added, "limit", 2, "ms")
        for peer in [name for name in ways if name != OURS]:
            yield beside(f"Gateway: time to {what}, median", ms[OURS], peer, ms[peer], "ms")


def requests_per_cpu_second(way, script, seconds):
    before = cpu_seconds(way.process)
    flags = ["-t1", "-c32", f"-d{seconds}s", "--timeout=30s", "-s", script]
    said = subprocess.check_output(["wrk", *flags, f"http://{way.address}{CHAT}"], text=True)
    assert not re.search("Non-2xx|Socket errors", said), said
    return int(re.search(r"(\d+) requests in", said)[1]) / (cpu_seconds(way.process) - before)


def rate_rows(site, proxies, headers, rounds):
    lines = ['wrk.method = "POST"', f"wrk.body = [[{chat()}]]"]
    lines += [f'wrk.headers["{name}"] = "{value}"' for name, value in headers.items()]
    (script := site.folder / "post.lua").write_text("\n".join(lines))
    runs = {name: [] for name in proxies}
    for _ in range(rounds):
        for name, way in proxies.items():
            runs[name].append(requests_per_cpu_second(way, script, 2))
    rates = {name: statistics.median(values) for name, values in runs.items()}
    title = "Gateway: requests a CPU-second"
    yield at_least(title, rates[OURS], BARE, rates[BARE], "/s", 0.7)
    if HAPROXY in rates:
        yield beside(title, rates[OURS], HAPROXY, rates[HAPROXY], "/s")


async def megabytes_with_streams(way, headers):
    """Every stream has had two events, and none has ended, when the memory is read."""
    connector, body = aiohttp.TCPConnector(limit=0), chat(events=1000, gap=2)
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:

        async def open_stream():
            reply = await session.post(f"http://{way.address}{CHAT}", data=body)
            for _ in range(2):
                assert (await reply.content.readuntil(b"\n\n")).startswith(b"data: "), reply
            return reply

        replies = await asyncio.gather(*(open_stream() for _ in range(STREAMS)))
        resident = psutil.Process(way.process.pid).memory_info().rss
        assert not any(reply.closed for reply in replies)
        return resident / 1e6


def memory_rows(proxies, headers):
    title = f"Gateway: memory with {STREAMS:,} open streams"
    ours = asyncio.run(megabytes_with_streams(proxies[OURS], headers))
    yield at_most(title, ours, "limit", 200, "MB")
    if HAPROXY in proxies:
        peers = asyncio.run(megabytes_with_streams(proxies[HAPROXY], headers))
        yield beside(title, ours, HAPROXY, peers, "MB")


def start_bare_proxy(stack, site, replica):
    address = free_address()
    command = [sys.executable, harness.BARE_PROXY, address.split(":")[1], MODEL, replica]
    return Way(address, stack.enter_context(running(site, address, *command)))


def start_haproxy(stack, site, replica):
    need_programs("haproxy")
    address, file = free_address(), site.folder / "haproxy.cfg"
    file.write_text(HAPROXY_CONFIG.format(address=address, model=MODEL, replica=replica))
    return Way(address, stack.enter_context(running(site, address, "haproxy", "-db", "-f", file)))


def measure(quick: bool) -> list[Row]:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with scratch_site() as site, contextlib.ExitStack() as stack:
        site.server()
        harness.start_node(site)
        client = site.client()
        headers = {"Content-Type": "application/json", **bearer(client.create_api_key())}
        harness.apply(site, "chat", "--wait", serves=[MODEL])
        (replica,) = client.show("chat").endpoints
        process, address = harness.start_gateway(site)
        proxies = {OURS: Way(address, process), BARE: start_bare_proxy(stack, site, replica)}
        rows = []
        with skipping("gateway, beside HAProxy", rows):
            proxies[HAPROXY] = start_haproxy(stack, site, replica)
        ways = {DIRECT: Way(replica), **{n: way for n, way in proxies.items() if n != BARE}}
        rows += delay_rows(ways, headers, 20 if quick else 100)
        with skipping("gateway, requests a CPU-second", rows):
            need_programs("wrk")
            rows += rate_rows(site, proxies, headers, 1 if quick else 3)
        return [*rows, *memory_rows(proxies, headers)]


if __name__ == "__main__":
    main(measure)
