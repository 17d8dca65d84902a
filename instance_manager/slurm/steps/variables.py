"""A task's variables."""

import re
from collections.abc import Mapping, Sequence
from typing import Final

from instance_manager import Workload
from instance_manager.slurm import hostlist, ids, labels
from instance_manager.slurm.steps.layout import Node, Rank, by_node

# Each option's value is passed on in a variable.
_OF_OPTIONS: Final = {
    "cpus-per-task": "SLURM_CPUS_PER_TASK",
    "gpus-per-task": "SLURM_GPUS_PER_TASK",
    "ntasks-per-node": "SLURM_NTASKS_PER_NODE",
    "distribution": "SLURM_DISTRIBUTION",
}
_SIZES: Final = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NNODES")
_OWN: Final = "GIM_OWN_VARIABLES"


def exported(export: str, env: Mapping[str, str]) -> dict[str, str]:
    """What --export passes on. Slurm's own variables always go, and so do the credentials."""
    entries = re.findall(r"""(?:[^,'"]|'[^']*'|"[^"]*")+""", export)
    is_all = any(entry.upper() == "ALL" for entry in entries)
    passed = {
        name: value
        for name, value in env.items()
        if (is_all or name.startswith(("SLURM_", "GIM_")))
        and not name.startswith(("SLURM_STEP_", "SLURM_GPUS_ON_NODE", "SLURM_TASK_PID"))
    }
    for name, equals, value in (entry.partition("=") for entry in entries):
        if equals:
            passed[name] = re.sub(r"""^(['"])(.*)\1$""", r"\2", value)
        elif name in env:
            passed[name] = env[name]
    return passed


def of_job(job: Workload, nodes: Sequence[Node]) -> dict[str, str]:
    """For an srun that was not started by the job's script, which would have had them."""
    number, names = ids.job_id(job.id), hostlist.compress(node.name for node in nodes)
    known = {
        "SLURM_JOB_ID": number,
        "SLURM_JOBID": number,
        "SLURM_JOB_NAME": labels.facts_of(job.spec.labels).name or job.spec.name,
        "SLURM_JOB_USER": job.owner,
        "SLURM_JOB_NODELIST": names,
        "SLURM_NODELIST": names,
        "SLURM_JOB_NUM_NODES": str(len(nodes)),
        "SLURM_JOB_CPUS_PER_NODE": hostlist.compress_counts(len(node.cpus) for node in nodes),
        "SLURM_JOB_PARTITION": job.spec.pool,
        "SLURM_JOB_ACCOUNT": job.spec.project,
    }
    return {name: value for name, value in known.items() if value}


def of_tasks(
    base: Mapping[str, str],
    options: Mapping[str, str],
    step: int,
    ranks: Sequence[Rank],
    cpus: Mapping[int, int],
) -> list[dict[str, str]]:
    """Each task's variables. `cpus` says how many the step may use of each part."""
    nodes = by_node(ranks)
    counts = hostlist.compress_counts(len(numbers) for _, numbers in nodes)
    shared: dict[str, object] = {
        **{name: options[option] for option, name in _OF_OPTIONS.items() if option in options},
        "SLURM_STEP_ID": step,
        "SLURM_STEPID": step,
        "SLURM_STEP_NODELIST": hostlist.compress(node.name for node, _ in nodes),
        "SLURM_STEP_NUM_NODES": len(nodes),
        "SLURM_STEP_NUM_TASKS": len(ranks),
        "SLURM_STEP_TASKS_PER_NODE": counts,
        "SLURM_TASKS_PER_NODE": counts,
        # This keeps them from ordinary gim jobs that a task submits.
        _OWN: f"{base.get(_OWN, '')} SLURM_* SLURMD_*".strip(),
        **dict(zip(_SIZES, (len(ranks), len(ranks), len(nodes)), strict=True)),
    }
    if address := base.get("GIM_SBATCH_ADDRESS"):
        shared["SLURM_LAUNCH_NODE_IPADDR"] = address
    if "preserve-env" in options:
        shared |= {name: base[name] for name in (*_SIZES, "SLURM_TASKS_PER_NODE") if name in base}

    def of_task(number: int, rank: Rank) -> dict[str, str]:
        own = shared | {
            "SLURM_PROCID": number,
            "SLURM_LOCALID": rank.local_id,
            "SLURM_NODEID": rank.node_id,
            "SLURM_GTIDS": ",".join(map(str, nodes[rank.node_id][1])),
            "SLURM_CPUS_ON_NODE": cpus[rank.node.part],
            "SLURMD_NODENAME": rank.node.name,
        }
        if rank.node.gpus:
            own["SLURM_GPUS_ON_NODE"] = len(rank.node.gpus)
        return {**base, **{name: str(value) for name, value in own.items()}}

    return [of_task(number, rank) for number, rank in enumerate(ranks)]
