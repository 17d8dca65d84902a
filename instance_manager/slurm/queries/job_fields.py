"""What `squeue`, `sacct` and `scontrol show job` can say of a job."""

import contextlib
import pwd
import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any, Final

from instance_manager.slurm import hostlist
from instance_manager.slurm.queries.jobs import STATE_CODES, Job
from instance_manager.slurm.queries.selection import CLUSTER_NAME
from instance_manager.slurm.queries.tables import Field, clock, date, size
from instance_manager.slurm.units import duration_text

NULL: Final = "(null)"


def uid_of(job: Job) -> str:
    """The owner's uid on this machine, or "" if they have no account here."""
    with contextlib.suppress(KeyError, ValueError):
        return str(pwd.getpwnam(job.workload.owner).pw_uid)
    return ""


def exit_text(job: Job) -> str:
    return "{}:{}".format(*job.exit) if job.exit else ""


def limit_text(job: Job, written: Callable[[float], str] = duration_text) -> str:
    return written(job.time_limit) if job.time_limit else "UNLIMITED"


def tres(amounts: tuple[int, int, int], nodes: int, unit: str = "") -> str:
    cpus, memory, gpus = amounts
    each = {"cpu": cpus, "gres/gpu": gpus, "mem": memory and size(memory, unit), "node": nodes}
    return ",".join(f"{name}={amount}" for name, amount in each.items() if amount)


def features(job: Job) -> str:
    labels = sorted(job.spec.node_labels.items())
    return "&".join(name if value == "true" else f"{name}={value}" for name, value in labels)


def command(job: Job) -> str:
    return job.facts.command if any(job.facts) else shlex.join(job.spec.command)


def _gres(job: Job) -> str:
    asked = job.spec.resources
    gpu = ":".join(["gpu", *asked.gpu_models[: len(asked.gpu_models) == 1]])
    counts = {gpu: asked.gpus, **asked.named_resources}
    return ",".join(f"gres:{name}:{count}" for name, count in counts.items() if count) or "N/A"


def _dependency(job: Job) -> str:
    if not job.workload.awaits_dependencies:
        return NULL
    conditions = [
        f"after{'notok' if each.failure else 'any' if each.any_end else 'ok'}:{each.workload}"
        for each in job.spec.dependencies
    ]
    return ",".join(
        f"{each}(unfulfilled)" for each in conditions + ["singleton"] * job.spec.singleton
    )


def _nodes_or_reason(job: Job) -> str:
    has_reason = job.state == "PENDING" or job.reason != "None"
    return f"({job.reason})" if has_reason else hostlist.compress(job.nodes)


def _start(job: Job) -> float:
    return job.start or (job.spec.start_at if job.reason == "BeginTime" else 0)


def _time_left(job: Job) -> str:
    return limit_text(job, lambda limit: clock(max(0, limit - job.elapsed)))


def _wait_status(job: Job) -> object:
    return job.exit[0] << 8 | job.exit[1] if job.exit else "N/A"


def _path(job: Job, pattern: str) -> str:
    """With the patterns filled in whose values are known."""
    workload = job.workload
    values = {"%": "%", "A": str(job.order[0]), "u": workload.owner, "x": job.name}
    if any(job.facts):
        values |= {"n": "0", "t": "0", "s": "batch"}
    if not job.indexes:
        own = job.raw_id if any(job.facts) else workload.id
        absent = "4294967294" if any(job.facts) else "0"
        values |= {"j": own, "J": own, "a": job.task or absent}
    if job.nodes:
        values["N"] = job.nodes[0]

    def value(found: re.Match[str]) -> str:
        text = values.get(found[2], found[0])
        return text.zfill(min(int(found[1] or 0), 10)) if text.isdecimal() else text

    return re.sub(r"%([0-9]{0,2})(.)", value, pattern) or NULL


def _stdout(job: Job) -> str:
    return _path(job, job.facts.stdout or job.spec.output)


def _stderr(job: Job) -> str:
    return _path(job, job.facts.stderr or job.facts.stdout or job.spec.error or job.spec.output)


def _rows(*rows: tuple[str, str, str, Callable[[Job], object]]) -> list[Field]:
    return [Field(*row) for row in rows]


FIELDS: Final = _rows(
    ("i", "jobarrayid", "JOBID", lambda job: job.id),
    ("A", "jobid", "JOBID", lambda job: job.raw_id),
    ("F", "arrayjobid", "ARRAY_JOB_ID", lambda job: job.order[0]),
    ("K", "arraytaskid", "ARRAY_TASK_ID", lambda job: job.task or "N/A"),
    ("j", "name", "NAME", lambda job: job.name or NULL),
    ("u", "username", "USER", lambda job: job.workload.owner),
    ("U", "userid", "UID", lambda job: uid_of(job) or "N/A"),
    ("g", "groupname", "GROUP", lambda _: "N/A"),
    ("G", "groupid", "GROUP", lambda _: "N/A"),
    ("a", "account", "ACCOUNT", lambda job: job.spec.project or NULL),
    ("P", "partition", "PARTITION", lambda job: job.partition or "N/A"),
    ("T", "state", "STATE", lambda job: job.state),
    ("t", "statecompact", "ST", lambda job: STATE_CODES[job.state]),
    ("r", "reason", "REASON", lambda job: job.reason),
    ("R", "reasonlist", "NODELIST(REASON)", _nodes_or_reason),
    ("E", "dependency", "DEPENDENCY", _dependency),
    ("Q", "prioritylong", "PRIORITY", lambda job: job.spec.priority),
    ("p", "priority", "PRIORITY", lambda job: job.spec.priority),
    ("y", "nice", "NICE", lambda job: max(0, -job.spec.priority)),
    ("V", "submittime", "SUBMIT_TIME", lambda job: date(job.workload.submitted_at, "N/A")),
    ("S", "starttime", "START_TIME", lambda job: date(_start(job), "N/A")),
    ("e", "endtime", "END_TIME", lambda job: date(job.expected_end, "N/A")),
    ("M", "timeused", "TIME", lambda job: clock(job.elapsed)),
    ("l", "timelimit", "TIME_LIMIT", lambda job: limit_text(job, clock)),
    ("L", "timeleft", "TIME_LEFT", _time_left),
    ("D", "numnodes", "NODES", lambda job: job.node_count),
    ("N", "nodelist", "NODELIST", lambda job: hostlist.compress(job.nodes)),
    ("B", "batchhost", "EXEC_HOST", lambda job: job.nodes[0] if job.nodes else "n/a"),
    ("n", "reqnodes", "REQ_NODES", lambda job: hostlist.compress(job.spec.node_names)),
    ("x", "excnodes", "EXC_NODES", lambda job: hostlist.compress(job.spec.excluded_nodes)),
    (
        "Y",
        "schednodes",
        "SCHEDNODES",
        lambda j: hostlist.compress(j.workload.promised_nodes) or NULL,
    ),
    ("C", "numcpus", "CPUS", lambda job: job.size[0]),
    ("c", "mincpus", "MIN_CPUS", lambda job: -(-job.spec.resources.cpu_milli // 1000)),
    ("m", "minmemory", "MIN_MEMORY", lambda job: size(job.spec.resources.memory_bytes)),
    ("b", "tres-per-node gres", "TRES_PER_NODE", _gres),
    ("", "tres-alloc tres", "TRES_ALLOC", lambda job: tres(job.size, job.node_count)),
    ("", "numtasks", "TASKS", lambda job: job.facts.ntasks or "N/A"),
    ("", "cpus-per-task", "CPUS_PER_TASK", lambda job: job.facts.cpus_per_task or "N/A"),
    ("f", "feature", "FEATURES", lambda job: features(job) or NULL),
    ("h", "oversubscribe", "OVER_SUBSCRIBE", lambda job: "NO" if job.spec.exclusive else "OK"),
    ("o", "command", "COMMAND", lambda job: command(job) or NULL),
    ("Z", "workdir", "WORK_DIR", lambda job: job.facts.work_dir or NULL),
    ("k", "comment", "COMMENT", lambda job: job.facts.comment or NULL),
    ("", "stdin", "STDIN", lambda job: _path(job, job.facts.stdin or "/dev/null")),
    ("", "stdout", "STDOUT", _stdout),
    ("", "stderr", "STDERR", _stderr),
    ("", "exit_code", "EXIT_CODE", _wait_status),
    ("", "restartcnt", "RESTART_COUNT", lambda job: job.restarts),
    ("", "requeue", "REQUEUE", lambda job: job.facts.requeue or "1"),
    ("", "cluster", "CLUSTER", lambda _: CLUSTER_NAME),
    ("q", "qos", "QOS", lambda _: NULL),
    ("v", "reservation", "RESERVATION", lambda _: NULL),
    ("W", "licenses", "LICENSES", lambda _: NULL),
    ("w", "wckey", "WCKEY", lambda _: NULL),
)
VALUES: Final = {field.names.split()[0]: field.value for field in FIELDS}

SORT_KEYS: Final[Mapping[str, Callable[[Job], Any]]] = {
    **{field.letter: field.value for field in FIELDS if field.letter},
    # The text of these does not sort as their values do.
    **dict.fromkeys("iAK", lambda job: job.order),
    **dict.fromkeys("pQ", lambda job: (not job.workload.held, job.spec.priority)),
    "V": lambda job: job.workload.submitted_at,
    "S": lambda job: _start(job) or float("inf"),
    "e": lambda job: job.expected_end or float("inf"),
    "M": lambda job: job.elapsed,
    "l": lambda job: job.time_limit or float("inf"),
    "L": lambda job: (job.time_limit or float("inf")) - job.elapsed,
    "m": lambda job: job.spec.resources.memory_bytes,
}
