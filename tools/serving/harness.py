"""What the checks and benchmarks of serving share. Everything listens on loopback."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from collections import Counter
from pathlib import Path

import aiohttp

from tests.support.processes import processes_in
from tests.support.redis import free_port
from tests.support.waiting import wait_until

REPLICA = str(Path(__file__).with_name("replica.py"))
BARE_PROXY = str(Path(__file__).with_name("bare_proxy.py"))
MODEL = "stand-in"
CHAT = "/v1/chat/completions"


def free_address():
    return f"127.0.0.1:{free_port()}"


def start_node(site):
    return site.agent("node", "--address", "127.0.0.1")


def start_gateway(site):
    """Returns the process and its address."""
    address = free_address()
    return site.start("gateway", "--listen", address).wait_for("the gateway is at"), address


def apply(site, name, *flags, version=1, load_seconds=0, **keys):
    """Apply a service of stand-in replicas."""
    # The shell notes when the replica's own start-up begins.
    command = ["sh", "-c", 'exec "$0" "$1" "$(date +%s.%N)"', sys.executable, REPLICA]
    env = {"VERSION": str(version), "LOAD_SECONDS": str(load_seconds)}
    service = {"kind": "service", "name": name, "command": command, "readiness": "/health"}
    (file := site.folder / "service.json").write_text(json.dumps({**service, "env": env, **keys}))
    site.out("apply", "-f", file, *flags)


def replica_pids(site):
    return {process.pid for process in processes_in(site.folder, REPLICA)}


def await_exit(site, pids):
    wait_until(lambda: not pids & replica_pids(site), 90, 0.2)


def bearer(key, scheme="Bearer"):
    return {"Authorization": f"{scheme} {key}"} if key else {}


def get(address, path, key="", scheme="Bearer"):
    """Returns the status and the body."""
    request = urllib.request.Request(f"http://{address}{path}", headers=bearer(key, scheme))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        reply = direct.open(request, timeout=60)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.read()


def _is_listening(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


@contextlib.contextmanager
def running(site, address, *command):
    """Another program, from when it listens on the address."""
    log = site.folder / f"{address}.log"
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, cwd=site.folder)
    try:
        wait_until(lambda: process.poll() is not None or _is_listening(address), 60, 0.05)
        assert process.poll() is None, log.read_text()
        yield process
    except Exception as error:
        error.add_note(f"{command[0]} wrote: {log.read_text()[-2000:]}")
        raise
    finally:
        process.kill()
        process.wait()


class Load:
    """Callers who each ask for one stream after another, and never retry, in a `with` block.

    A caller is the number of events in its streams, and the seconds between them.
    """

    def __init__(self, url, key, callers):
        self.by_version, self.failures = Counter(), []
        self._url, self._key, self._callers = url, key, callers
        self._is_stopping = False
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()))

    @property
    def total(self):
        return sum(list(self.by_version.values())) + len(self.failures)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._is_stopping = True
        self._thread.join()

    async def _run(self):
        options = {"headers": bearer(self._key), "timeout": aiohttp.ClientTimeout(60)}
        async with aiohttp.ClientSession(**options) as session:
            await asyncio.gather(*(self._call(session, *caller) for caller in self._callers))

    async def _call(self, session, events, gap):
        asked = {"model": MODEL, "events": events, "gap": gap}
        while not self._is_stopping:
            try:
                async with session.post(self._url, json=asked) as reply:
                    text = await reply.text()
                assert (reply.status, text.count("data: ")) == (200, events), (reply.status, text)
                self.by_version[json.loads(text.split("data: ")[-1])["version"]] += 1
            except Exception as error:
                self.failures.append(f"at {time.time():.2f}: {error!r}")
                await asyncio.sleep(gap)
