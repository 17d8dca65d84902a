"""A process that ends a step's tasks, and gives its allocation back, if srun is killed.

The nodes cannot tell a dead srun from an outage, so they let tasks run. Only a process beside srun
knows the difference.
"""

import contextlib
import json
import os
import signal
import time
from collections.abc import Callable
from typing import Any, TypeVar

import instance_manager as gim

T = TypeVar("T")


def patiently(call: Callable[[], T], is_wanted: Callable[[], bool] = lambda: True) -> T:
    """Repeat a call through an outage."""
    pause = 0.05
    while True:
        try:
            return call()
        except gim.Unavailable:
            if not is_wanted():
                raise
        time.sleep(pause := min(2 * pause, 2))


class StepWatchdog:
    """Make it before gRPC is used, as it forks."""

    def __init__(self) -> None:
        theirs, ours = os.pipe()
        self._pid = os.fork()
        if not self._pid:
            try:
                os.close(ours)
                _watch(theirs)
            finally:
                os._exit(0)
        os.close(theirs)
        self._pipe = os.fdopen(ours, "w")

    def tell(self, **duty: object) -> None:
        """Say what to do if srun dies from now on: `cancel` a job, kill a `job`'s `tasks` in an
        `attempt`, or with no argument, nothing."""
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(duty), file=self._pipe, flush=True)

    def has_ended(self) -> bool:
        """It ends before srun only if all of the job's processes are signalled, as at a stop."""
        try:
            return bool(os.waitpid(self._pid, os.WNOHANG)[0])
        except ChildProcessError:
            return True


def _watch(pipe: int) -> None:
    os.setsid()
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    nothing = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):  # Whoever reads srun's output must not wait for this process.
        os.dup2(nothing, standard)
    with os.fdopen(pipe) as lines:
        whole = [line for line in lines if line.endswith("\n")]
    if duty := whole and json.loads(whole[-1]):
        _clean_up(duty)


def _clean_up(duty: dict[str, Any]) -> None:
    from concurrent.futures import ThreadPoolExecutor

    with gim.Client() as client:
        if "cancel" in duty:
            patiently(lambda: client.cancel(duty["cancel"], reason="its srun has gone"))
            return
        job = gim.Workload(id=duty["job"])
        job.replicas.add(attempt_id=duty["attempt"])
        with ThreadPoolExecutor(len(duty["tasks"])) as threads:
            for task_id, part in duty["tasks"]:
                (task := gim.Task(id=task_id, part=part)).kill()
                threads.submit(client.run_task, job, task)
