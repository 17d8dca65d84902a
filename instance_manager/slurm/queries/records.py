"""The KEY=VALUE records of `scontrol show`. Keys that gim knows nothing of are left out."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Final

from instance_manager.slurm import hostlist
from instance_manager.slurm.queries import job_fields
from instance_manager.slurm.queries.job_fields import NULL, VALUES, tres
from instance_manager.slurm.queries.jobs import Job
from instance_manager.slurm.queries.nodes import Host, Partition, gres, natural_order
from instance_manager.slurm.queries.tables import date, shown
from instance_manager.slurm.units import duration_text

# One mapping for each line. A value of None is left out.
Record = Sequence[Mapping[str, object]]

_NODE_STATES: Final = {"draining": "MIXED+DRAIN", "drained": "IDLE+DRAIN"}


def text(record: Record, is_one_line: bool) -> str:
    def pair(key: str, value: object) -> str:
        # Users' text must not read as another key.
        return f"{key}=" + re.sub(r" \S+", lambda word: word[0].replace("=", r"\x3d"), shown(value))

    lines = (" ".join(pair(k, v) for k, v in line.items() if v is not None) for line in record)
    filled = filter(None, lines)
    return " ".join(filled) if is_one_line else "\n   ".join(filled) + "\n"


def sorted_names(names: Iterable[str]) -> list[str]:
    return sorted(names, key=natural_order)


def of_job(job: Job) -> Record:
    workload, spec = job.workload, job.spec

    def fields(**names: str) -> dict[str, object]:
        return {key: VALUES[name](job) for key, name in names.items()}

    array = {"ArrayJobId": workload.array_id or None, "ArrayTaskId": job.task or None}
    array["ArrayTaskThrottle"] = str(workload.array_limit) if workload.array_limit else None
    gpus = VALUES["tres-per-node"](job)
    return [
        {"JobId": job.raw_id, **array, **fields(JobName="name")},
        {"UserId": f"{workload.owner}({job_fields.uid_of(job) or 'N/A'})"},
        fields(Priority="prioritylong", Nice="nice", Account="account", QOS="qos"),
        fields(JobState="state", Reason="reason", Dependency="dependency"),
        fields(Requeue="requeue", Restarts="restartcnt")
        | {"BatchFlag": int(job.is_batch), "ExitCode": job_fields.exit_text(job) or "N/A"},
        {"RunTime": duration_text(job.elapsed), "TimeLimit": job_fields.limit_text(job)},
        fields(SubmitTime="submittime"),
        {"StartTime": date(job.start, "Unknown"), "EndTime": date(job.expected_end, "Unknown")},
        fields(Partition="partition"),
        {
            "ReqNodeList": hostlist.compress(spec.node_names) or NULL,
            "ExcNodeList": hostlist.compress(spec.excluded_nodes) or NULL,
        },
        fields(NodeList="nodelist"),
        {"BatchHost": job.nodes[0] if job.nodes else None},
        fields(NumNodes="numnodes", NumCPUs="numcpus")
        | {"NumTasks": job.facts.ntasks or None, "CPUs/Task": job.facts.cpus_per_task or None},
        fields(TRES="tres-alloc"),
        fields(MinCPUsNode="mincpus", MinMemoryNode="minmemory"),
        fields(Features="feature"),
        fields(OverSubscribe="oversubscribe"),
        fields(Command="command"),
        fields(WorkDir="workdir"),
        {"Comment": job.facts.comment or None},
        fields(StdErr="stderr"),
        fields(StdIn="stdin"),
        fields(StdOut="stdout"),
        {"TresPerNode": None if gpus == "N/A" else gpus},
    ]


def of_node(host: Host) -> Record:
    state = _NODE_STATES.get(host.state, host.state.upper())
    return [
        {"NodeName": host.name},
        {"CPUAlloc": host.used_cpus, "CPUEfctv": host.cpus, "CPUTot": host.cpus},
        {"AvailableFeatures": host.features or NULL},
        {"ActiveFeatures": host.features or NULL},
        {"Gres": gres(host, host.gpus)},
        {"NodeAddr": host.address, "NodeHostName": host.name},
        {"RealMemory": host.memory, "AllocMem": host.used_memory},
        {"State": state if host.responds else f"{state}+NOT_RESPONDING"},
        {"Partitions": host.partition},
        {"CfgTRES": tres((host.cpus, host.memory << 20, host.gpus.total()), 0)},
        {"AllocTRES": tres((host.used_cpus, host.used_memory << 20, host.used_gpus.total()), 0)},
        {"Reason": host.reason or None},
    ]


def of_partition(partition: Partition) -> Record:
    name, is_default, max_time, hosts = partition
    limit = None if max_time is None else duration_text(max_time) if max_time else "UNLIMITED"
    cpus, memory = sum(host.cpus for host in hosts), sum(host.memory for host in hosts)
    return [
        {"PartitionName": name},
        {"AllowGroups": "ALL", "AllowAccounts": "ALL"},
        {"Default": "YES" if is_default else "NO"},
        {"MaxNodes": "UNLIMITED", "MaxTime": limit},
        {"Nodes": hostlist.compress(host.name for host in hosts) or NULL},
        {"State": "UP", "TotalCPUs": cpus, "TotalNodes": len(hosts)},
        {"TRES": tres((cpus, memory << 20, sum(h.gpus.total() for h in hosts)), len(hosts))},
    ]
