"""Nodes and pools, as Slurm would describe nodes and partitions."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from instance_manager import Client
from instance_manager.v1.fleet_service_pb2 import NodeStatus
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.pool_pb2 import PoolStatus


class Host(NamedTuple):
    """One node. Memory is in MiB."""

    name: str
    address: str
    partition: str
    # idle, mixed, allocated, draining, drained or down.
    state: str
    responds: bool
    # Why it takes no work.
    reason: str
    cpus: int
    used_cpus: int
    memory: int
    used_memory: int
    # By model.
    gpus: Counter[str]
    used_gpus: Counter[str]
    features: str

    @property
    def is_usable(self) -> bool:
        return not self.reason


def host_of(status: NodeStatus) -> Host:
    node, has = status.node, status.node.inventory
    claims = [holder.claim for holder in status.holders]
    claimed = {gpu.uuid for claim in claims for gpu in claim.gpus}
    used_milli = sum(claim.cpu_milli for claim in claims)
    responds = node.state == Node.READY
    reason = (has.trouble or "cordoned" * node.cordoned) if responds else "Not responding"
    if node.state == Node.LOST:
        state = "down"
    elif node.cordoned or has.trouble:
        state = "draining" if claims else "drained"
    else:
        state = "idle" if not claims else "allocated" if used_milli >= has.cpu_milli else "mixed"
    models = {gpu.uuid: re.sub(r"[^\w.-]+", "_", gpu.model.lower()) for gpu in has.gpus}
    labels = sorted(has.labels.items())
    return Host(
        name=node.name,
        address=has.address,
        partition=has.pool or "default",
        state=state,
        responds=responds,
        reason=reason,
        cpus=has.cpu_milli // 1000,
        used_cpus=min(-(-used_milli // 1000), has.cpu_milli // 1000),
        memory=has.memory_bytes >> 20,
        used_memory=sum(claim.memory_bytes for claim in claims) >> 20,
        gpus=Counter(models.values()),
        used_gpus=Counter(model for uuid, model in models.items() if uuid in claimed),
        features=",".join(name if value == "true" else f"{name}={value}" for name, value in labels),
    )


def gres(host: Host, counts: Counter[str]) -> str:
    return ",".join(f"gpu:{model}:{counts[model]}" for model in sorted(host.gpus)) or "(null)"


def natural_order(name: str) -> list[str | int]:
    """Sorts n9 before n10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name))]


class Partition(NamedTuple):
    """A pool and its nodes. One that grows on demand may have none."""

    name: str
    is_default: bool
    # In seconds. 0 means no limit, and None that the server did not say.
    max_time: float | None
    hosts: list[Host]


def partitions_of(hosts: Iterable[Host], pools: Iterable[PoolStatus]) -> list[Partition]:
    limits = {
        pool.name: pool.max_time_seconds if pool.HasField("max_time_seconds") else None
        for pool in pools
        if not pool.removed
    }
    members: dict[str, list[Host]] = {name: [] for name in limits}
    for host in sorted(hosts, key=lambda host: natural_order(host.name)):
        members.setdefault(host.partition, []).append(host)
    # With several pools, a job that names none may use any, so none is the default.
    is_default = len(members) == 1
    return [
        Partition(name, is_default, limits.get(name), members[name]) for name in sorted(members)
    ]


def read_partitions(client: Client) -> list[Partition]:
    return partitions_of(map(host_of, client.nodes()), client.pools().pools)
