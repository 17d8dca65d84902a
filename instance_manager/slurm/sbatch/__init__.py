"""sbatch: submit a batch script as one workload."""

import logging
import math
import os
import pwd
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Final

import instance_manager
from instance_manager import GimError, InvalidInput, PermissionDenied
from instance_manager.slurm import claims, hostlist, messages
from instance_manager.slurm.install import is_ours
from instance_manager.slurm.options import scan
from instance_manager.slurm.sbatch import script, table
from instance_manager.slurm.sbatch.job import BatchJob, Submitter, batch_job, options_of

if TYPE_CHECKING:
    from instance_manager import Client, Workload

OPTIONS: Final = table.OPTIONS
USAGE: Final = "sbatch [OPTIONS] [SCRIPT [ARGUMENTS]]"

_Translation = tuple[BatchJob, claims.Claim]


def main(arguments: list[str]) -> int:
    text, operands = _script(arguments)
    options = options_of(text, arguments, os.environ, messages.warn)
    logging.basicConfig(format="sbatch: warning: %(message)s")  # for the server's warnings
    with instance_manager.Client() as client:
        submitter = _submitter()

        def translate(given: Mapping[str, str], warn: Callable[[str], None]) -> _Translation:
            claim = claims.claim_for(given, claims.sizes_in(client, given), warn)
            return batch_job(text, operands, given, claim, submitter, warn), claim

        def start_in(pool: str) -> float:
            job, _ = translate(options | {"partition": pool}, lambda _: None)
            found = client.dry_run(job.command, **job.keywords)
            return 0 if found.preview else found.estimated_start or math.inf

        if "," in (pools := options.get("partition", "")):
            options["partition"] = pool = soonest_pool(pools, start_in)
            messages.warn(f"a job has one partition, so of {pools} it goes to {pool}")
        job, claim = translate(options, messages.warn)
        # The client passes on this process's variables.
        for name in os.environ.keys() - job.inherited.keys():
            del os.environ[name]
        try:
            if "test-only" in options:
                messages.say(_forecast(client, job, claim))
                return 0
            workload = client.submit(job.command, **job.keywords)
        except GimError as error:
            raise GimError(f"Batch job submission failed: {error}") from None
        if "quiet" not in options:
            prefix = "" if "parsable" in options else "Submitted batch job "
            print(prefix + workload.id, flush=True)
        return _wait(client, workload) if "wait" in options else 0


def soonest_pool(pools: str, start_in: Callable[[str], float]) -> str:
    """Of a list, the pool where the job would start first. Those that refuse it are passed over."""
    starts, refusals = {}, []
    for pool in filter(None, pools.split(",")):
        try:
            starts[pool] = start_in(pool)
        except (InvalidInput, PermissionDenied) as error:
            refusals.append(f"{pool}: {error}")
    if not starts:
        raise InvalidInput("; ".join(["no partition in the list can take the job", *refusals]))
    return min(starts, key=starts.__getitem__)


def _script(arguments: list[str]) -> tuple[str, list[str]]:
    """The script's text, and its path and arguments if it is a file."""
    given, operands = scan(OPTIONS, arguments)
    flags = {option.name: value for option, value in given}
    if operands[:1] == [":"]:
        raise InvalidInput("heterogeneous jobs are not supported; submit each part as a job")
    if "wrap" in flags:
        if operands:
            raise InvalidInput("Script arguments not permitted with --wrap option")
        # The second line ends the header, so that the command holds no directives.
        return f"#!/bin/sh\n:\n{flags['wrap']}\n", []
    if operands:
        operands[0] = script.find(operands[0], flags.get("chdir", "."))
        if not operands[0]:
            raise InvalidInput("the script's name is empty")
    text = script.read(operands[0] if operands else "")
    script.check(text)
    return text, operands


def _submitter() -> Submitter:
    try:
        user = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        user = str(os.getuid())
    folders = map(Path, [*os.get_exec_path(), str(Path(sys.argv[0]).parent)])
    commands = next((str(each.absolute()) for each in folders if is_ours(each / "srun")), "")
    host, folder = os.uname().nodename, str(Path.cwd())
    return Submitter(user, os.getuid(), os.getgid(), host, folder, dict(os.environ), commands)


def _forecast(client: "Client", job: BatchJob, claim: claims.Claim) -> str:
    found = client.dry_run(job.command, **job.keywords)
    for warning in found.warnings:
        messages.warn(warning)
    start = time.time() if found.preview else found.estimated_start
    when = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(start)) if start else "Unknown"
    nodes = hostlist.compress(part.node for each in found.preview[:1] for part in each.parts)
    return (
        f"Job 0 to start at {when} using {claim.nodes * (claim.whole_cpus or claim.cpus)} "
        f"processors on nodes {nodes or '(null)'} in partition {job.keywords['pool'] or 'default'}"
    )


def _wait(client: "Client", workload: "Workload") -> int:
    """The job's exit code, or the highest of an array's."""
    finished = client.wait(workload)
    if finished.state == finished.SUCCEEDED:
        return 0
    return max(
        map(_exit_code, map(client.show, finished.members) if finished.members else [finished])
    )


def _exit_code(job: "Workload") -> int:
    """As under Slurm, it is 1 for a job that was stopped, or whose script never ran."""
    if job.state == job.SUCCEEDED:
        return 0
    is_own = job.state == job.FAILED and all(
        each.exit.unprompted and not each.exit.reason for each in job.ended
    )
    return (is_own and job.exit_code) or 1
