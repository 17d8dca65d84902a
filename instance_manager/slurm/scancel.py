"""`scancel`: cancelling or signalling jobs."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Final, Literal

from instance_manager import Client, GimError, InvalidInput, NotFound, Unavailable
from instance_manager.slurm import messages
from instance_manager.slurm.options import harmless, honoured, refused
from instance_manager.slurm.queries import selection
from instance_manager.slurm.queries.jobs import Job, parse_states
from instance_manager.slurm.queries.selection import JobFilter, listed
from instance_manager.v1.workload_pb2 import Workload, WorkloadSpec

USAGE: Final = "scancel [OPTIONS] [JOB[_INDEX]...]"
OPTIONS: Final = [
    *honoured("u|user= me", "without ids or --user, a filter reaches only your own jobs"),
    *honoured("n|name= jobname= A|account= p|partition= t|state= w|nodelist="),
    *honoured("s|signal=", "goes to the tasks of srun"),
    *honoured("b|batch", "signal the script alone"),
    *honoured("f|full", "signal every process"),
    *honoured("i|interactive Q|quiet v|verbose"),
    *selection.CLUSTERS,
    *harmless("H|hurry ctld", "it changes nothing here"),
    *refused("q|qos= R|reservation= wckey= sibling=", "jobs have none; name them by id or --name"),
]
_VARIABLES: Final = {
    "SCANCEL_ACCOUNT": "account",
    "SCANCEL_BATCH": "batch",
    "SCANCEL_FULL": "full",
    "SCANCEL_INTERACTIVE": "interactive",
    "SCANCEL_NAME": "name",
    "SCANCEL_PARTITION": "partition",
    "SCANCEL_QOS": "qos",
    "SCANCEL_STATE": "state",
    "SCANCEL_USER": "user",
    "SCANCEL_WCKEY": "wckey",
}
_FILTERS: Final = frozenset(
    {"user", "me", "name", "jobname", "account", "partition", "state", "nodelist"}
)
# How long a signal waits for a job that is placed, and so listed as running, to start.
_START_SECONDS: Final = 30


def main(arguments: Sequence[str]) -> int:
    defaults = selection.from_variables(os.environ, _VARIABLES)
    for flag in ("batch", "full", "interactive"):
        if defaults.get(flag, "").lower() in ("f", "false"):
            del defaults[flag]
    options, operands = selection.read_options(OPTIONS, arguments, defaults)
    if step := next((text for text in operands if "." in text), None):
        raise InvalidInput(f"a step such as {step} cannot be named; use --signal or --batch")
    references = selection.parse_references(operands)
    # An id that came from an empty variable must not leave the filters to act alone.
    if not references and (operands or not _FILTERS & options.keys()):
        raise InvalidInput("No job identification provided")
    if options.get("signal") == "":
        raise InvalidInput("Unknown job signal: ''")
    with Client() as client:
        targets = _targets(client, options, references)
        return max([_act(client, target, options) for target in targets], default=0)


def filter_of(options: Mapping[str, str]) -> JobFilter:
    """Unlike those of `squeue`, each of these takes one value, commas and all."""

    def one(*spellings: str) -> list[str]:
        return [options[name] for name in spellings if listed(options, name)][:1]

    nodes = selection.nodes_of(options)
    users = [selection.user_name(user) for user in one("user")]
    return JobFilter(users, one("name", "jobname"), one("account"), one("partition"), nodes)


def chosen(jobs: Sequence[Job], wanted: JobFilter, states: set[str]) -> list[Job]:
    """Those that wait come first, or they would start in the others' place."""
    matching = (
        job
        for job in jobs
        if job.state in (states or {"PENDING", "RUNNING"})
        and wanted.matches(job)
        # A job that may still go to another pool is not this one's.
        and (not wanted.partitions or job.partition in wanted.partitions)
    )
    return sorted(matching, key=lambda job: (job.state == "PENDING", job.order), reverse=True)


def _targets(
    client: Client, options: Mapping[str, str], references: Sequence[selection.JobReference]
) -> list[str]:
    """The ids of the workloads and arrays to act on."""
    finder, wanted = selection.Finder(client), filter_of(options)
    states = parse_states(listed(options, "state"))
    if not (_FILTERS | {"interactive"}) & options.keys():
        targets = []
        for reference in references:
            if not reference.spans:
                targets.append(reference.workload)
            else:
                members = finder.named(reference, finished=False) or []
                targets += [job.id for job in chosen(members, wanted, states)]
        return list(dict.fromkeys(targets))
    if "me" in options or not (references or wanted.users):
        me = client.whoami()
        if wanted.users and list(wanted.users) != [me]:
            raise InvalidInput("--me and --user name different users")
        wanted = wanted._replace(users=[me])
    if references:
        jobs = chosen(finder.all_named(references, finished=False), wanted, states)
    else:
        matching = chosen(finder.matching(wanted), wanted, states)
        jobs = [job for job in matching if job.spec.kind == WorkloadSpec.JOB]
        if len(jobs) < len(matching) and "quiet" not in options:
            messages.warn("services and leases are left alone unless they are named by id")
    if "interactive" in options:
        return [job.id for job in jobs if _is_confirmed(job, options)]
    # The other filters take all of an array or none of it, which one call can then cancel.
    is_whole = not references and not {"state", "partition", "nodelist", "signal"} & options.keys()
    return list(dict.fromkeys((is_whole and job.workload.array_id) or job.id for job in jobs))


def _is_confirmed(job: Job, options: Mapping[str, str]) -> bool:
    verb = "Signal" if "signal" in options else "Cancel"
    question = f"{verb} job_id={job.id} name={job.name} partition={job.partition} [y/n]? "
    try:
        return input(messages.printable(question)).lower().startswith("y")
    except EOFError:
        return False


def _act(client: Client, target: str, options: Mapping[str, str]) -> int:
    signal = options.get("signal", "").upper().removeprefix("SIG")
    to: Literal["all", "command", "tasks"] = (
        "all" if "full" in options else "command" if "batch" in options else "tasks"
    )
    # To Slurm, SIGKILL is the ordinary way to cancel.
    cancels = "signal" not in options or signal in ("KILL", "9")
    if "verbose" in options:
        messages.say(f"Terminating job {target}" if cancels else f"Signal {signal} to job {target}")
    try:
        if cancels:
            client.cancel(target, force=bool(signal) and to != "tasks")
            return 0
        if client.show(target).state == Workload.STARTING:
            with contextlib.suppress(TimeoutError):
                client.wait(target, until="running", timeout=_START_SECONDS)
        if not client.signal(target, signal, to=to) and "quiet" not in options:
            messages.warn(f"job {target} has no task of srun to signal; use --batch or --full")
    except NotFound:
        if cancels and "verbose" not in options:
            return 0
        if "quiet" not in options:
            messages.error(f"Kill job error on job id {target}: {selection.INVALID_ID}")
        return int(not cancels)
    except (Unavailable, InvalidInput):
        raise  # It would be the same for every other job.
    except GimError as error:
        messages.error(f"Kill job error on job id {target}: {error}")
        return 1
    return 0
