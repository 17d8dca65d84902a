"""How quickly a large kept file is stored, and what that costs the server, the agent and other
jobs: a real server on SQLite with its files in a folder, and a real agent, on loopback."""

import contextlib
import os
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from tools.bench.jobs.agent import start_delay_ms
from tools.bench.report import Row, at_least, at_most, main
from tools.bench.sites import cpu_seconds, scratch_site

_BLOCK_BYTES = 10**6


def write_noise(path, megabytes):
    """No two chunks are alike, so every byte has to be sent."""
    with path.open("wb") as file:
        for _ in range(megabytes):
            file.write(os.urandom(_BLOCK_BYTES))
        os.fsync(file.fileno())


@contextlib.contextmanager
def growth_of(daemons):
    """Yields a list that, after the block, holds the most that each one's memory grew, in MB."""
    processes, done = [psutil.Process(daemon.pid) for daemon in daemons], threading.Event()
    before, growth = [each.memory_info().rss for each in processes], [0.0] * len(processes)

    def sample():
        while not done.wait(0.02):
            for n, process in enumerate(processes):
                growth[n] = max(growth[n], (process.memory_info().rss - before[n]) / 1e6)

    with ThreadPoolExecutor(1) as pool:
        sampling = pool.submit(sample)
        try:
            yield growth
        finally:
            done.set()
        sampling.result()


def measure(quick: bool) -> list[Row]:
    megabytes = 300 if quick else 2000
    with scratch_site() as site, ThreadPoolExecutor(1) as pool:
        daemons, client = [site.server(), site.agent("a")], site.client()
        (folder := site.folder / "job").mkdir()
        write_noise(folder / "model.pt", megabytes)
        start_delay_ms(client)
        cpu, delays = [cpu_seconds(daemon) for daemon in daemons], []
        with growth_of(daemons) as growth:
            job = client.submit(["true"], keep="model.pt", working_dir=folder)
            stored = pool.submit(client.wait, job)
            while not stored.done():
                delays.append(start_delay_ms(client))
                time.sleep(0.5)
        job = stored.result()
        assert job.state == job.SUCCEEDED, job.reason
        assert job.kept[0].file_bytes == megabytes * _BLOCK_BYTES
        used = [cpu_seconds(daemon) - before for daemon, before in zip(daemons, cpu, strict=True)]
    print("CPU seconds of the server and the agent: {:.1f}, {:.1f}".format(*used), file=sys.stderr)
    print(f"Median start meanwhile: {statistics.median(delays):.0f} ms", file=sys.stderr)
    rate = megabytes / (job.finished_at - job.ended[0].parts[0].exit.at)
    return [
        at_least(f"Storing a kept file of {megabytes:,} MB", rate, "target", 100, "MB/s"),
        at_most("The server's growth meanwhile", growth[0], "limit", 100, "MB"),
        at_most("The agent's growth meanwhile", growth[1], "limit", 100, "MB"),
        at_most("Another job's start meanwhile, slowest", max(delays), "limit", 200, "ms"),
    ]


if __name__ == "__main__":
    main(measure)
