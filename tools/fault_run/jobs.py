"""The jobs: submitting them as a careful user would, and reading what became of them."""

import random
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from instance_manager import Workload
from instance_manager.common.errors import NotFound, Unavailable

WITNESS = [sys.executable, "-I", "-S", str(Path(__file__).with_name("witness.py"))]
_PER_SECOND = 12
_PROJECTS = 20
STALL_SECONDS = 180


class Job(NamedTuple):
    """One that was acknowledged."""

    workload: Workload
    asked_at: float
    acknowledged_at: float
    # The span of time in which it was cancelled, if it was.
    cancelled: tuple[float, float] | None = None


class Line(NamedTuple):
    what: str
    attempt: str
    at: float


def submit_all(client, folder, count, seed, stop):
    """Each is asked for, under one key, until it is acknowledged."""
    dice, jobs = random.Random(seed), {}
    for name in (f"job-{number}" for number in range(count)):
        # Some are long enough to still hold GPUs when a store that has forgotten them is back.
        seconds = dice.uniform(10, 20) if dice.random() < 0.12 else dice.uniform(0, 1)
        command, asked_at = [*WITNESS, str(folder), f"{seconds:.2f}"], time.time()
        options = {"name": name, "gpus": dice.choice((1, 1, 2, 4)), "inherit_env": False}
        options["project"] = f"project-{len(jobs) % _PROJECTS}"
        while name not in jobs and not stop.wait(1 / _PER_SECOND):
            try:
                workload = client.submit(command, idempotency_key=name, **options)
            except Unavailable:
                continue
            jobs[name] = Job(workload, asked_at, time.time())
    return jobs


def stored(client, job):
    """None if the store has lost it, in which case other work may have its id."""
    try:
        found = client.show(job.workload)
    except NotFound:
        return None
    return found if found.spec.name == job.workload.spec.name else None


def await_progress(check, folder, pause=0.3):
    """Return the first true result. A slow machine still adds to the ledger, so this gives up
    only once that has stood still for a long time."""
    ledger, began = folder / "ledger", time.time()
    while not (result := check()):
        if time.time() - max(began, ledger.stat().st_mtime) > STALL_SECONDS:
            raise TimeoutError
        time.sleep(pause)
    return result


def read_ledger(folder):
    """The witnesses' lines, by job."""
    lines, ledger = defaultdict(list), folder / "ledger"
    for line in ledger.read_text().splitlines() if ledger.exists() else ():
        what, name, attempt, at = line.split()
        lines[name].append(Line(what, attempt, float(at)))
    return lines
