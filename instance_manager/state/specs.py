"""What makes a workload's spec valid, and its defaults."""

import math
from collections.abc import Mapping, Sequence
from typing import Final

from instance_manager.common.amounts import check_resource_names
from instance_manager.common.errors import InvalidInput
from instance_manager.common.images.reference import parse_image
from instance_manager.common.trees.kept_paths import kept_paths
from instance_manager.common.workloads.output_pattern import check_output_pattern
from instance_manager.common.workloads.signals import check_signal
from instance_manager.state.limits.check import within_limits
from instance_manager.state.limits.maxima import (
    MAX_ENVIRONMENT_BYTES,
    MAX_SPEC_BYTES,
)
from instance_manager.state.limits.spec_rules import check_rules
from instance_manager.state.tables import copy_of
from instance_manager.v1.workload_pb2 import (
    Environment,
    Labels,
    Part,
    Replica,
    Workload,
    WorkloadSpec,
)

_DEFAULT_IDLE_AFTER_SECONDS: Final = 600.0
DEFAULT_GRACE_SECONDS: Final = 10.0
DEFAULT_LEASE_SECONDS: Final = 30.0

# Changing these leaves running replicas as they are.
FIELDS_WITHOUT_RESTART: Final = (
    "replicas",
    "min_replicas",
    "priority",
    "project",
    "strategy",
    "artifact",
    "preemptible",
    "wait_for_nodes",
    "draft_artifact",
    "site",
    "labels",
    "serves",
    "callers",
    "public",
    "drain_seconds",
    "autoscale",
)


def checked_spec(given: WorkloadSpec) -> WorkloadSpec:
    """A copy with the defaults filled in. Raises InvalidInput if it breaks a rule."""
    spec = copy_of(given)
    # Holding this stops protobuf from wrapping the field again for each rule.
    need = spec.resources
    if not spec.HasField("replicas"):
        spec.replicas = spec.min_replicas or 1
    if not spec.HasField("grace_seconds"):
        spec.grace_seconds = DEFAULT_GRACE_SECONDS
    spec.nodes = spec.nodes or 1
    spec.port = spec.port or spec.HasField("readiness")
    if spec.kind == WorkloadSpec.LEASE:
        spec.lease_seconds = spec.lease_seconds or DEFAULT_LEASE_SECONDS
    if spec.layers and not spec.HasField("min_gpu_layers"):
        spec.min_gpu_layers = spec.layers
    if need.gpu_uuids:
        need.gpus = need.gpus or max(1, len(set(need.gpu_uuids)) // spec.nodes)
    if need.gpu_share_milli or need.gpu_memory_bytes or need.min_gpu_memory_bytes:
        need.gpus = need.gpus or 1
    if spec.ByteSize() > MAX_SPEC_BYTES:
        raise InvalidInput(f"the spec is over {MAX_SPEC_BYTES >> 10} KiB")
    spec = within_limits(spec)
    check_rules(spec)
    if need.named_resources:
        check_resource_names(need.named_resources)
    if spec.singleton and spec.array:
        spec.array_limit = 1  # Its members share the name.
    if spec.keep:
        spec.keep[:] = kept_paths(spec.keep)
    if spec.image:
        parse_image(spec.image)
    if spec.output:
        check_output_pattern(spec.output)
    if spec.error:
        check_output_pattern(spec.error, "error")
    if spec.HasField("warn_signal"):
        check_signal(spec.warn_signal.signal)
    if spec.HasField("autoscale"):
        spec.replicas = bounded_replicas(spec, spec.replicas)
        if not spec.autoscale.HasField("idle_after_seconds"):
            spec.autoscale.idle_after_seconds = _DEFAULT_IDLE_AFTER_SECONDS
    return spec


def distinct_requests(specs: Sequence[WorkloadSpec]) -> Sequence[WorkloadSpec]:
    """Leaves out each spec that differs from an earlier one only in its command and name, as the
    jobs of a sweep do."""
    first: dict[bytes, WorkloadSpec] = {}
    for spec in specs:
        (draft := copy_of(spec)).ClearField("command")
        draft.ClearField("name")
        first.setdefault(draft.SerializeToString(), spec)
    return list(first.values())


def check_environment(environment: Environment) -> None:
    if environment.ByteSize() > MAX_ENVIRONMENT_BYTES:
        raise InvalidInput(f"the environment is over {MAX_ENVIRONMENT_BYTES >> 20} MiB")
    within_limits(environment)
    for name, value in environment.variables.items() if environment.variables else ():
        if not name or "=" in name or "\0" in name + value:
            # What follows an equals sign may be a secret.
            shown = name.partition("=")[0][:200]
            raise InvalidInput(
                f"the variable {shown!r} is malformed; write `NAME: VALUE`, with no NUL"
            )


def needs_restart(old: WorkloadSpec, new: WorkloadSpec) -> bool:
    old, new = copy_of(old), copy_of(new)
    for field in FIELDS_WITHOUT_RESTART:
        old.ClearField(field)
        new.ClearField(field)
    return old != new


def has_labels(holder: WorkloadSpec | Labels, wanted: Mapping[str, str]) -> bool:
    return all(holder.labels.get(name) == value for name, value in wanted.items())


def minimum_replicas(spec: WorkloadSpec) -> int:
    """The fewest replicas that are worth starting, and with which a service is available."""
    if spec.min_replicas or not spec.HasField("autoscale"):
        return spec.min_replicas or spec.replicas
    return min(1, spec.replicas)


def bounded_replicas(spec: WorkloadSpec, count: int) -> int:
    """The nearest count that an autoscaled service may have. `min_replicas` still allows 0."""
    count = max(count, spec.autoscale.min)
    return min(max(count, spec.min_replicas), spec.autoscale.max) if count else 0


def longest_run(spec: WorkloadSpec) -> float:
    """How long its claims can be held."""
    if not spec.time_limit_seconds or spec.kind == WorkloadSpec.SERVICE:
        return math.inf
    return spec.time_limit_seconds + spec.grace_seconds


def prefers_cached(spec: WorkloadSpec) -> bool:
    """Whether it names something that nodes may already hold."""
    return bool(spec.artifact or spec.draft_artifact or spec.image)


def needs_preparing(spec: WorkloadSpec) -> bool:
    """Whether its nodes must fetch something before it can start."""
    return bool(spec.image or spec.upload or spec.keep)


def prepared_at(spec: WorkloadSpec, replica: Replica) -> float:
    """When the replica could begin to run, as far as is known: once it was placed, and its nodes
    had fetched what it needs."""
    if not needs_preparing(spec):
        return replica.placed_at
    return max(replica.placed_at, *(part.prepared_at for part in replica.parts[:]))


def gpu_milli_of(spec: WorkloadSpec) -> int:
    """What one part counts as, for quotas and usage. A claim in bytes counts as the whole GPU."""
    need = spec.resources
    return need.gpus * (need.gpu_share_milli or 1000)


def held_gpu_milli(spec: WorkloadSpec, parts: Sequence[Part]) -> int:
    """What these placed parts count as. Exclusive ones may hold more than they asked for."""
    if spec.exclusive:
        return 1000 * sum(len(part.claim.gpus) for part in parts)
    return gpu_milli_of(spec) * len(parts)


def replica_milli_of(spec: WorkloadSpec) -> int:
    return gpu_milli_of(spec) * spec.nodes


def has_lead_ended(spec: WorkloadSpec, replica: Replica) -> bool:
    """Whether the one part that ran a command has ended, so that the others have no more to do."""
    return spec.lead_only and replica.parts[0].state == Part.ENDED


def spec_at(workload: Workload, revision: int) -> WorkloadSpec:
    is_latest = revision == workload.revision
    return workload.spec if is_latest else workload.earlier_specs.get(revision) or workload.spec
