"""The job that srun makes for itself when it is called outside one."""

import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from instance_manager import Client, GimError, Task, Unavailable, Workload, WrongState
from instance_manager.slurm import claims, labels, messages
from instance_manager.slurm.sbatch import variables
from instance_manager.slurm.sbatch.timing import timing
from instance_manager.slurm.steps.watchdog import StepWatchdog

# The job's command waits to be told the step's exit code, so that the job ends as the step did.
# The signals that it ignores are meant for the tasks.
_HOLDER: Final = ("/bin/sh", "-c", "trap '' HUP INT USR1 USR2; read code; exit ${code:-1}")
_SPENT: Final = ("nodelist", "exclude", "time", "relative")
_QUIET_SECONDS: Final = 1
_END_SECONDS: Final = 5


@dataclass
class Allocation:
    """A running job, with the options and variables for its one step."""

    job: Workload
    options: dict[str, str]
    env: dict[str, str]
    # Set it to the step's exit code.
    code: int = 1


@contextlib.contextmanager
def allocation(
    client: Client, options: Mapping[str, str], command: list[str], watchdog: StepWatchdog
) -> Iterator[Allocation]:
    """If srun is killed, its watchdog cancels the job. If its whole machine goes, the job ends for
    having nobody attached."""
    logging.basicConfig(format="srun: warning: %(message)s")  # for the server's warnings
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda n, _: sys.exit(128 + n))
    claim = claims.claim_for(options, claims.sizes_in(client, options), messages.warn)
    job = _submit(client, options, command, claim)
    watchdog.tell(cancel=job.id)
    try:
        held = Allocation(
            _started(client, job, "quiet" in options),
            {name: value for name, value in options.items() if name not in _SPENT}
            | {"nodes": str(claim.nodes), "ntasks": str(claim.tasks)},
            {
                **os.environ,
                **variables.of_claim(options, claim),
                "SLURM_CLUSTER_NAME": "gim",
                "SLURM_SUBMIT_DIR": str(Path.cwd()),
                "SLURM_SUBMIT_HOST": os.uname().nodename,
            },
        )
        held.options.pop("exclusive", None)
        with _attached(client, held):
            yield held
    finally:
        with contextlib.suppress(Unavailable):  # The watchdog goes on trying.
            with contextlib.suppress(WrongState):
                if not client.show(job).finished_at:
                    client.cancel(job.id, reason="its srun has ended")
            watchdog.tell()


def _submit(
    client: Client, options: Mapping[str, str], command: list[str], claim: claims.Claim
) -> Workload:
    name = options.get("job-name") or Path(command[0]).name
    facts = labels.JobFacts(
        name=name,
        command=command[0],
        work_dir=str(Path(options.get("chdir", "")).absolute()),
        comment=options.get("comment", "")[:1024],
        ntasks=str(claim.tasks),
        cpus_per_task=options.get("cpus-per-task", ""),
        requeue="0",
    )
    when = {name: options[name] for name in ("time", "begin") if name in options}
    try:
        return client.submit(
            _HOLDER,
            **claim.keywords(),
            **claims.placement(options),
            **timing(when, messages.warn),
            name=labels.workload_name(name),
            project=options.get("account") or None,
            labels=labels.to_labels(facts),
            grace="30s",
            inherit_env=False,
            interactive=True,
            lead_only=True,
            job_token=True,
        )
    except GimError as error:
        raise GimError(f"Unable to allocate resources: {error}") from None


def _started(client: Client, job: Workload, is_quiet: bool) -> Workload:
    say = (lambda _: None) if is_quiet else messages.say
    try:
        job = client.wait(job, until="running", timeout=_QUIET_SECONDS)
    except TimeoutError:
        say(f"job {job.id} queued and waiting for resources")
        job = client.wait(job, until="running")
        if not job.finished_at:
            say(f"job {job.id} has been allocated resources")
    if job.finished_at:
        raise GimError(f"Job allocation {job.id} has been revoked: {job.reason}")
    return job


@contextlib.contextmanager
def _attached(client: Client, held: Allocation) -> Iterator[None]:
    is_over = threading.Event()

    def last_word() -> Iterator[bytes]:
        is_over.wait()
        yield b"%d\n" % held.code

    def attach() -> None:
        with contextlib.suppress(GimError):  # The step meets the same trouble, and reports it.
            client.run_task(held.job, Task(id="", stdin=last_word()))

    threading.Thread(target=attach, daemon=True).start()
    yield
    is_over.set()
    with contextlib.suppress(TimeoutError):
        if (ended := client.wait(held.job, timeout=_END_SECONDS)).state == ended.CANCELLED:
            messages.say(f"Force Terminated job {ended.id}")
        elif any(each.exit.timed_out for each in ended.ended):
            messages.error(f"*** JOB {ended.id} CANCELLED DUE TO TIME LIMIT ***")
