"""How quickly work starts, and what an idle agent costs: a real server on SQLite, a real agent,
and eight GPUs from the stand-in for NVML.

The peer for short jobs is `xargs -P 8`, which runs the same commands, each through the least Python
program that starts a command and waits for it. The two sides take turns.
"""

import statistics
import subprocess
import sys
import time

import psutil

from tests.agent.stand_in import StandIn
from tools.bench.report import Row, at_most, main
from tools.bench.sites import scratch_site

JOBS = 200
# It imports nothing that the interpreter has not loaded anyway, and does not copy itself to fork.
WRAPPER = """\
import os, sys
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def start_delay_ms(client):
    """From the submit's reply to the moment that the job itself reads the clock."""
    job = client.submit(["date", "+%s.%N"], gpus=1)
    acknowledged = time.time()
    return 1000 * (float(b"".join(client.logs(client.wait(job)))) - acknowledged)


def run_one_by_one(client):
    jobs = [client.submit(["true"], gpus=1) for _ in range(JOBS)]
    assert all(client.wait(job).exit_code == 0 for job in jobs)


def run_as_array(client):
    array = client.wait(client.submit(["true"], gpus=1, array=f"1-{JOBS}"))
    assert (array.state, len(array.members)) == (array.SUCCEEDED, JOBS)


def run_with_xargs():
    command = ["xargs", "-P", "8", "-n", "1", sys.executable, "-c", WRAPPER]
    subprocess.run(command, input=b"true\n" * JOBS, check=True)


def short_job_rows(client, rounds):
    ways = {
        "one by one": lambda: run_one_by_one(client),
        "xargs": run_with_xargs,
        "as an array": lambda: run_as_array(client),
    }
    times = {name: [] for name in ways}
    for _ in range(rounds):
        for name, run in ways.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    peer = medians.pop("xargs")
    return [
        at_most(f"{JOBS} one-GPU jobs on 8 GPUs, {name}", ours, "xargs", peer, "s", times=1.4)
        for name, ours in medians.items()
    ]


def megabytes(processes):
    return sum(process.memory_info().rss for process in processes) / 1e6


def idle_percent(processes, seconds):
    def used():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = used()
    time.sleep(seconds)
    return 100 * (used() - before) / seconds


def measure(quick: bool) -> list[Row]:
    with scratch_site() as site:
        site.env |= StandIn(site.folder, cards=8).variables
        site.server()
        agent, client = psutil.Process(site.agent("a", gpus="").pid), site.client()
        delay = statistics.median(start_delay_ms(client) for _ in range(20 if quick else 100))
        short_jobs = short_job_rows(client, rounds=1 if quick else 5)

        # The agent with its probe, and the process that forks supervisors.
        family = [agent, *agent.children(recursive=True)]
        idle, memory = idle_percent(family, 15 if quick else 60), megabytes(family)
        job = client.submit(["sh", "-c", "echo $PPID; exec sleep 60"], working_dir=site.folder)
        supervisor = megabytes([psutil.Process(int(next(client.logs(job, follow=True))))])
    return [
        at_most("Submit acknowledged to process running, median", delay, "limit", 100, "ms"),
        *short_jobs,
        at_most("An idle agent's share of a core", idle, "limit", 1, "%"),
        at_most("An idle agent's memory", memory, "limit", 120, "MB"),
        at_most("A supervisor's memory", supervisor, "limit", 15, "MB"),
    ]


if __name__ == "__main__":
    main(measure)
