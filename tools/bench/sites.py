"""Real servers for benchmarks."""

import contextlib
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.processes import Site
from tests.support.redis import DURABLE, RedisServer
from tools.bench.reference import Reference
from tools.needs import need_programs


@contextlib.contextmanager
def scratch_site(store="sqlite"):
    """On Redis, each commit is flushed to disk, as on SQLite."""
    with contextlib.ExitStack() as stack:
        # A supervisor may still be recording an exit when its folder is removed.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        site = stack.enter_context(contextlib.closing(Site(folder)))
        if store == "redis":
            need_programs("redis-server")
            site.redis = RedisServer(folder / "redis", *DURABLE)
            stack.callback(site.redis.kill)
            site.env["GIM_STORE"] = site.redis.url
        yield site


def cpu_seconds(process):
    return sum(psutil.Process(process.pid).cpu_times()[:2])


def standard_cpu_seconds(process, action):
    """Its CPU time during the action, at the standard speed; and the action's result."""
    with Reference().sampling() as reference:
        before, result = cpu_seconds(process), action()
        seconds = cpu_seconds(process) - before
    return reference.standard(seconds), result


def is_busy(process, seconds):
    """Whether it uses over a quarter of a core during the next so many seconds."""
    before = cpu_seconds(process)
    time.sleep(seconds)
    return cpu_seconds(process) - before > seconds / 4


def wait_until_idle(process, seconds=1.0):
    while is_busy(process, seconds):
        pass
