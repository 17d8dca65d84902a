"""What one part asks of a node, as a value that can key a cache."""

import functools
import math
from collections.abc import Hashable
from typing import NamedTuple

from instance_manager.common.amounts import Amounts, amounts_of
from instance_manager.common.capabilities import agent_capabilities_for
from instance_manager.scheduler.resources.gpu_names import GpuKind, accepts
from instance_manager.v1.workload_pb2 import Resources, WorkloadSpec


class Constraints(NamedTuple):
    """The limits on which nodes and GPUs will do, however much is free on them."""

    models: tuple[str, ...] = ()
    admin: bool = False
    uuids: tuple[str, ...] = ()
    mix_models: bool = False
    labels: tuple[tuple[str, str], ...] = ()
    pool: str = ""
    capabilities: tuple[str, ...] = ()  # that the node's agent must state
    excluded_pools: tuple[str, ...] = ()  # whose `max_time` is too short
    nodes: tuple[str, ...] = ()  # the only ones
    excluded: tuple[str, ...] = ()
    min_gpu_size: int = 0  # nominal
    mounts: tuple[str, ...] = ()  # their sources, which the node must allow
    exclusive: bool = False
    # For exclusive work: the most GPUs that its quotas let it take with a node.
    most_gpus: float = math.inf
    # The models of which the fleet has no whole card. `with_slices` fills this in.
    as_slices: tuple[str, ...] = ()

    def accepts(self, kind: GpuKind) -> bool:
        return accepts(kind, self.models, self.min_gpu_size, self.as_slices)


class Request(NamedTuple):
    """What one part asks of a node. It is hashable, so that equal requests can share work."""

    amounts: Amounts
    gpus: int
    share: int  # thousandths of each GPU, or 0
    gpu_bytes: int  # of each GPU, or 0
    constraints: Constraints
    # A `Filtering`, if the scheduler has users' filters.
    filtering: Hashable = None

    @property
    def whole(self) -> bool:
        return not self.share and not self.gpu_bytes

    @property
    def may_take_gpus(self) -> bool:
        return bool(self.gpus) or self.constraints.exclusive

    def with_memory(self, memory_bytes: int) -> "Request":
        return self._replace(amounts=self.amounts.with_memory(memory_bytes))

    def bytes_on(self, gpu_size: int) -> int:
        """The claim on one GPU; 0 is all of it. A share rounds down, so that shares add up."""
        return max(1, gpu_size * self.share // 1000) if self.share else self.gpu_bytes


def request_of(spec: WorkloadSpec, admin: bool) -> Request:
    labels = tuple(sorted(spec.node_labels.items())) if spec.node_labels else ()
    nodes, excluded = spec.node_names, spec.excluded_nodes
    # Most workloads repeat a few requests, and serialising is quicker than reading each field.
    return _request(
        spec.resources.SerializeToString(),
        admin,
        labels,
        spec.pool,
        agent_capabilities_for(spec),
        tuple(spec.site.excluded_pools) if spec.HasField("site") else (),
        tuple(nodes) if nodes else (),
        tuple(excluded) if excluded else (),
        tuple(mount.source for mount in spec.mounts) if spec.image else (),
        spec.exclusive,
    )


@functools.lru_cache(maxsize=4096)
def _request(
    resources: bytes,
    admin: bool,
    labels: tuple[tuple[str, str], ...],
    pool: str,
    capabilities: tuple[str, ...],
    excluded_pools: tuple[str, ...],
    nodes: tuple[str, ...],
    excluded: tuple[str, ...],
    mounts: tuple[str, ...],
    exclusive: bool,
) -> Request:
    need = Resources.FromString(resources)
    constraints = Constraints(
        tuple(need.gpu_models),
        admin,
        tuple(need.gpu_uuids),
        # Whoever names the GPUs has chosen their models too.
        need.mix_gpu_models or bool(need.gpu_uuids),
        labels,
        pool,
        capabilities,
        excluded_pools,
        nodes,
        excluded,
        need.min_gpu_memory_bytes,
        mounts,
        exclusive,
    )
    return Request(
        amounts_of(need),
        need.gpus,
        need.gpu_share_milli,
        need.gpu_memory_bytes,
        constraints,
    )
