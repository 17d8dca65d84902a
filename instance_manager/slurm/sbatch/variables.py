"""The variables of a batch job that are known at submit. The prologue adds the rest."""

import re
from collections.abc import Mapping, Sequence
from typing import Final

from instance_manager import InvalidInput
from instance_manager.slurm import hostlist, units
from instance_manager.slurm.claims import MEMORY_OPTIONS, Claim

# These describe the job or the step that sbatch itself runs in, and would mislead the new one.
_OF_OUTER_JOB: Final = re.compile(
    r"GIM_SBATCH_.*|SLURMD_.*|SLURM_("
    r"(ARRAY|CPU|CPUS|GPU|GPUS|JOB|MEM|NTASKS|PTY|SRUN|STEP|SUBMIT|TASK|TOPOLOGY)_.*|"
    r"DISTRIBUTION|EXPORT_ENV|GPUS|GTIDS|JOBID|LAUNCH_NODE_IPADDR|LOCALID|NNODES|NODEID|NODELIST|"
    r"NPROCS|NTASKS|OPEN_MODE|OVERCOMMIT|PROCID|RESTART_COUNT|STEPID|TASKS_PER_NODE)"
)
# Slurm repeats each of these options in SLURM_ and its name.
_REPEATED: Final = (
    *("cpus-per-task", "cpus-per-gpu", "gpus", "gpus-per-node", "gpus-per-task"),
    *("ntasks-per-node", "ntasks-per-gpu", "distribution", "gpu-bind"),
)
# SLURM_NTASKS is set only with one of these. Lightning takes it to mean that srun starts the ranks.
_COUNT_TASKS: Final = {"ntasks", "ntasks-per-node", "ntasks-per-gpu", "gpus-per-task"}
# These are to gim what SLURM_CONF is to Slurm, so --export never leaves them out.
_ALWAYS: Final = ("SLURM_", "GIM_CREDENTIALS", "GIM_OWN_VARIABLES")


def exported(export: str, environ: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """What --export passes on from the submitter's variables, and what it names or sets."""
    entries = re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", export) or ["ALL"]
    modes = {entry.upper() for entry in entries} & {"ALL", "NONE", "NIL"}
    if modes - {"ALL"} and len(entries) > 1:
        raise InvalidInput("--export=NONE takes no variables; list them without NONE")
    passed = {
        name: value
        for name, value in environ.items()
        if ("ALL" in modes or name.startswith(_ALWAYS)) and not _OF_OUTER_JOB.fullmatch(name)
    }
    named = {}
    for name, equals, value in (entry.partition("=") for entry in entries):
        if equals or (name in environ and name.upper() not in modes):
            named[name] = value if equals else environ[name]
    return passed, named


def of_claim(options: Mapping[str, str], claim: Claim) -> dict[str, str]:
    cpus, per_task = claim.whole_cpus or claim.cpus, int(options.get("cpus-per-task", 1))
    counts_tasks = bool(options.keys() & _COUNT_TASKS)
    tasks = claim.tasks // claim.nodes if counts_tasks else max(1, cpus // per_task)
    tasks = int(options.get("ntasks-per-node", tasks))
    values: dict[str, object] = {
        **{name: options[name] for name in _REPEATED if name in options},
        "nnodes": claim.nodes,
        "job-num-nodes": claim.nodes,
        "cpus-on-node": cpus,
        "job-cpus-per-node": hostlist.compress_counts([cpus] * claim.nodes),
        "tasks-per-node": hostlist.compress_counts([tasks] * claim.nodes),
    }
    if counts_tasks:
        values |= {"ntasks": claim.tasks, "nprocs": claim.tasks}
    for name in options.keys() & MEMORY_OPTIONS:
        if size := units.mebibytes(options[name]):
            values["mem-per-node" if name == "mem" else name] = size
    if "overcommit" in options:
        values["overcommit"] = 1
    return _named(values)


def of_array(indexes: Sequence[int], spelling: str) -> dict[str, str]:
    """Slurm takes the step from the first that --array spells out, whatever the indexes are."""
    step = re.search(r":([0-9]+)", spelling)
    values = {"count": len(indexes), "min": indexes[0], "max": indexes[-1]}
    values["step"] = int(step[1]) if step else 1
    return _named({f"array-task-{name}": value for name, value in values.items()})


def of_options(options: Mapping[str, str]) -> dict[str, str]:
    export = options.get("export", "")
    values = {
        "job-account": options.get("account"),
        "job-qos": options.get("qos"),
        "job-dependency": options.get("dependency"),
        "open-mode": options.get("open-mode", "")[:1].lower(),
        "export-env": "" if export.upper() == "ALL" else export,
    }
    return _named({name: value for name, value in values.items() if value})


def _named(values: Mapping[str, object]) -> dict[str, str]:
    return {f"SLURM_{name.upper().replace('-', '_')}": str(values[name]) for name in values}
