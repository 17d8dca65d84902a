"""From a script and its options to the workload that runs it."""

import math
import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

from instance_manager import InvalidInput
from instance_manager.slurm import claims, labels, units
from instance_manager.slurm.options import accept, scan
from instance_manager.slurm.sbatch import paths, prologue, script, table, variables
from instance_manager.slurm.sbatch.timing import array_of, timing

# Slurm's default KillWait.
_GRACE: Final = "30s"
_MAX_COMMENT: Final = 1_024
_TOPOLOGY: Final = ("sockets-per-node", "cores-per-socket", "threads-per-core")
_OPPOSITES: Final = {"requeue": "no-requeue", "no-requeue": "requeue"}


class Submitter(NamedTuple):
    """Who runs sbatch, and where."""

    user: str
    uid: int
    gid: int
    host: str
    folder: str
    environ: Mapping[str, str]
    # The folder that holds gim's srun, if it is known.
    commands: str = ""


class BatchJob(NamedTuple):
    """The arguments of `Client.submit`, and the submitter's variables that the job inherits."""

    command: list[str]
    keywords: dict[str, Any]
    inherited: dict[str, str]


def options_of(
    text: str, flags: Sequence[str], environ: Mapping[str, str], warn: Callable[[str], None]
) -> dict[str, str]:
    """Flags override variables, which override the script's directives."""
    words = script.directive_words(text)
    if {"hetjob", "packjob"} & {word.lower() for word in words}:
        raise InvalidInput("heterogeneous jobs are not supported; submit each part as a job")
    directives, strays = scan(table.OPTIONS, words)
    if strays:
        raise InvalidInput(f"Invalid directive found in batch script: {strays[0]}")
    given = [*directives, *table.given_in(environ), *scan(table.OPTIONS, flags)[0]]
    options: dict[str, str] = {}
    for name, value in accept(given, warn).items():
        options.pop(_OPPOSITES.get(name, ""), None)
        if name == "nodefile":
            options["nodelist"] = str(Path(value).absolute())
        else:
            options["ntasks-per-node" if name == "tasks-per-node" else name] = value
    if tasks := _tasks_by_topology(options):
        options["ntasks"] = str(tasks)
    if "ignore-pbs" not in options:
        script.check_other_directives(text, warn)
    return options


def _tasks_by_topology(options: Mapping[str, str]) -> int:
    """With --nodes and no count of tasks, Slurm has one for each socket, core or thread named."""
    if "nodes" not in options or options.keys() & {"ntasks", "ntasks-per-node", "ntasks-per-gpu"}:
        return 0
    counts = dict(zip(_TOPOLOGY, options.get("extra-node-info", "").split(":"), strict=False))
    counts |= {name: options[name] for name in _TOPOLOGY if name in options}
    each = math.prod(_least(text, name) for name, text in counts.items() if text not in ("", "*"))
    return each * _least(options["nodes"], "nodes") if each > 1 else 0


def _least(span: str, option: str) -> int:
    return units.count(span.partition("-")[0], option)


def batch_job(
    text: str,
    operands: Sequence[str],
    options: Mapping[str, str],
    claim: claims.Claim,
    submitter: Submitter,
    warn: Callable[[str], None],
) -> BatchJob:
    """`operands` are the script's path and its arguments, if it came from a file."""
    path = operands[0] if operands else ""
    name = options.get("job-name") or Path(path).name or ("wrap" if "wrap" in options else "sbatch")
    work_dir = str(Path(submitter.folder, options.get("chdir", "")))
    indexes, limit = array_of(options["array"]) if options.get("array") else ([], 0)
    only_once = "no-requeue" in options

    streams = paths.stream_paths(options, work_dir)
    stdin, stdout, stderr = (
        paths.settled(each, name, submitter.user, bool(indexes))
        for each in (streams.stdin, streams.stdout, streams.stderr)
    )
    # gim's %j is not a member's decimal id, and gim would empty the files of a job that then
    # declines to run again. In those cases the prologue opens them.
    if only_once or (indexes and paths.has_job_id(stdout + stderr)):
        files: dict[str, Any] = {}
        lines = prologue.redirections(paths.StreamPaths(stdin, stdout, stderr, streams.append))
    else:
        files = {"output": stdout, "error": stderr or None, "truncate": not streams.append}
        lines = prologue.redirections(paths.StreamPaths(stdin, "", "", streams.append))

    inherited, env = variables.exported(options.get("export", ""), submitter.environ)
    # The client would leave out these, which an outer batch job has marked as its own.
    env = {key: inherited[key] for key in inherited if key.startswith("SLURM_")} | env
    # Slurm's own srun may be installed too, and would take this job's id for one of its own.
    srun = shutil.which("srun", path=(inherited | env).get("PATH", ""))
    if submitter.commands and srun != str(Path(submitter.commands, "srun")):
        lines.append(f'export PATH={shlex.quote(submitter.commands)}:"$PATH"')
    env |= variables.of_claim(options, claim) | variables.of_options(options)
    env |= variables.of_array(indexes, options["array"]) if indexes else {}
    env |= {
        "SLURM_CLUSTER_NAME": "gim",
        "SLURM_JOB_NAME": name,
        "SLURM_JOB_USER": submitter.user,
        "SLURM_JOB_UID": str(submitter.uid),
        "SLURM_JOB_GID": str(submitter.gid),
        "SLURM_SUBMIT_DIR": submitter.folder,
        "SLURM_SUBMIT_HOST": submitter.host,
    }
    env |= prologue.carrying(
        text,
        inherited | env,
        nodes=claim.nodes,
        is_array=bool(indexes),
        only_once=only_once,
        last_lines=lines,
    )
    facts = labels.JobFacts(
        name=name,
        command=path,
        work_dir=work_dir,
        comment=options.get("comment", "")[:_MAX_COMMENT],
        stdin=streams.stdin,
        stdout=streams.stdout,
        stderr=streams.stderr,
        ntasks=str(claim.tasks),
        cpus_per_task=options.get("cpus-per-task", ""),
        requeue="0" if only_once else "",
    )
    members = ",".join(map(str, indexes)) + (f"%{limit}" if limit else "")
    keywords = {
        **claim.keywords(),
        **claims.placement(options),
        **timing(options, warn),
        **files,
        "name": labels.workload_name(name),
        "project": options.get("account") or None,
        "labels": labels.to_labels(facts),
        "array": members or None,
        "working_dir": work_dir,
        "env": env,
        "grace": _GRACE,
        "lead_only": True,
        "job_token": True,
    }
    return BatchJob([*prologue.COMMAND, path or name, *operands[1:]], keywords, inherited)
