"""What sampling costs an agent: a real agent with eight GPUs from the stand-in for NVML, and jobs
that each have a share of one and three processes."""

import sys
import time

import psutil

from instance_manager import Workload
from tests.agent.stand_in import StandIn
from tests.support.waiting import wait_until
from tools.bench.reference import STANDARD_LIMIT, Reference
from tools.bench.report import Row, at_most, main
from tools.bench.sites import scratch_site

# The limit for each number of attempts, in percent of a core.
LIMITS = {8: 1, 200: 3}
# Two of its processes share enough memory that the agent must count their pages.
FORKS = "import os, time; data = b'x' * (12 << 20); os.fork(); time.sleep(600)"
COMMAND = ["sh", "-c", '"$0" -S -c "$1"; true', sys.executable, FORKS]


def cpu_percent(agent, seconds):
    """Of the agent with its probe and launcher, but not the supervisors."""
    family = [agent, *agent.children()]
    before = sum(sum(process.cpu_times()[:2]) for process in family)
    time.sleep(seconds)
    return 100 * (sum(sum(process.cpu_times()[:2]) for process in family) - before) / seconds


def measure(quick: bool) -> list[Row]:
    rows, jobs = [], []
    with scratch_site() as site:
        site.env |= StandIn(site.folder, cards=8).variables
        site.server()
        agent, client = psutil.Process(site.agent("a", gpus="").pid), site.client()
        for count, limit in LIMITS.items():
            for _ in range(count - len(jobs)):
                jobs.append(client.submit(COMMAND, gpu_memory="1G", working_dir=site.folder))
            wait_until(lambda: is_sampled(client.show(jobs[-1])), timeout=120)
            with Reference().sampling() as reference:
                percent = cpu_percent(agent, 15 if quick else 60)
            assert all(is_sampled(client.show(job)) for job in jobs)
            name = f"An agent's share of a core, sampling {count} attempts"
            rows.append(at_most(name, reference.standard(percent), STANDARD_LIMIT, limit, "%"))
    return rows


def is_sampled(job: Workload) -> bool:
    return any(replica.parts[0].usage.HasField("mean_gpu_percent") for replica in job.replicas)


if __name__ == "__main__":
    main(measure)
