"""How quickly work starts, and what an idle agent costs: a real server on SQLite, a real agent,
and eight GPUs from the stand-in for NVML."""

import statistics
import time

import psutil

from tests.agent.stand_in import StandIn
from tools.bench.report import Row, at_most, main
from tools.bench.sites import scratch_site


def start_delay_ms(client):
    """From the submit's reply to the moment that the job itself reads the clock."""
    job = client.submit(["date", "+%s.%N"], gpus=1)
    acknowledged = time.time()
    return 1000 * (float(b"".join(client.logs(client.wait(job)))) - acknowledged)


def seconds_for_200_jobs(client):
    start = time.perf_counter()
    jobs = [client.submit(["true"], gpus=1) for _ in range(200)]
    assert all(client.wait(job).exit_code == 0 for job in jobs)
    return time.perf_counter() - start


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
        burst = seconds_for_200_jobs(client)

        # The agent with its probe, and the process that forks supervisors.
        family = [agent, *agent.children(recursive=True)]
        idle, memory = idle_percent(family, 15 if quick else 60), megabytes(family)
        job = client.submit(["sh", "-c", "echo $PPID; exec sleep 60"], working_dir=site.folder)
        supervisor = megabytes([psutil.Process(int(next(client.logs(job, follow=True))))])
    return [
        at_most("Submit acknowledged to process running, median", delay, "limit", 100, "ms"),
        at_most("200 one-GPU jobs on 8 GPUs", burst, "limit", 10, "s"),
        at_most("An idle agent's share of a core", idle, "limit", 1, "%"),
        at_most("An idle agent's memory", memory, "limit", 120, "MB"),
        at_most("A supervisor's memory", supervisor, "limit", 15, "MB"),
    ]


if __name__ == "__main__":
    main(measure)
