"""What makes a workload's spec valid, and its defaults."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Final

from instance_manager.common.amounts import check_resource_names
from instance_manager.common.errors import InvalidInput
from instance_manager.common.images.reference import parse_image
from instance_manager.common.trees.kept_paths import kept_paths
from instance_manager.common.workloads.output_pattern import check_output_pattern
from instance_manager.common.workloads.signals import check_signal
from instance_manager.state.limits.check import within_limits
from instance_manager.state.limits.fields import (
    MAX_ENVIRONMENT_BYTES,
    MAX_GPUS_PER_WORKLOAD,
    MAX_PARTS,
    MAX_SPEC_BYTES,
    TOO_MANY_PARTS,
)
from instance_manager.state.tables import copy_of
from instance_manager.v1.workload_pb2 import (
    Environment,
    Labels,
    Part,
    Replica,
    Workload,
    WorkloadSpec,
)

MAX_LEASE_SECONDS: Final = 86_400
_DEFAULT_IDLE_AFTER_SECONDS: Final = 600.0
DEFAULT_GRACE_SECONDS: Final = 10.0
DEFAULT_LEASE_SECONDS: Final = 30.0
_LEAST_TARGET: Final = 0.01
_TOO_MANY_GPUS: Final = f"replicas times nodes times GPUs may be at most {MAX_GPUS_PER_WORKLOAD:,}"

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

# The rules that `limits.fields` cannot state: what is wrong, and what to tell the user.
_RULES: Final[tuple[tuple[Callable[[WorkloadSpec], object], str], ...]] = (
    (
        lambda s: s.kind != WorkloadSpec.LEASE and not (s.command[0] if s.command else s.image),
        "there is no command; give the program to run",
    ),
    (
        lambda s: (
            s.kind == WorkloadSpec.LEASE
            and (
                s.command or s.port or s.retries or s.time_limit_seconds or s.replicas * s.nodes > 1
            )
        ),
        "a lease is one claim on one node, with no command, port, retries or time limit",
    ),
    (
        lambda s: s.image and s.kind == WorkloadSpec.LEASE,
        "a lease runs nothing, so it has no image",
    ),
    (
        lambda s: s.upload and s.kind == WorkloadSpec.LEASE,
        "a lease runs nothing, so it has no upload",
    ),
    (
        lambda s: s.upload and not re.fullmatch(r"[0-9a-f]{64}", s.upload),
        "`upload` must be the id of a stored tree, as FileService.PutTree gives it",
    ),
    (
        lambda s: s.kind == WorkloadSpec.LEASE and (s.output or s.error),
        "a lease runs nothing, so it has no output",
    ),
    (
        lambda s: s.kind == WorkloadSpec.LEASE and s.HasField("warn_signal"),
        "a lease runs nothing, so it gets no signal",
    ),
    (
        lambda s: s.truncate and not (s.output or s.error),
        "`truncate` empties the files `output` and `error`; set one of them",
    ),
    (
        lambda s: s.error and s.interactive.tty,
        "a terminal does not keep standard error apart; leave out -t or `error`",
    ),
    (
        # A service's new replica starts before the old one has stopped, so nothing could follow it.
        lambda s: s.keep and s.kind != WorkloadSpec.JOB,
        "only a job can keep files; have a service write its state to storage of its own",
    ),
    (lambda s: s.mounts and not s.image, "only a container has mounts; set `image`"),
    (
        lambda s: (
            s.mounts
            and not all(_is_plain(m.source) and _is_plain(m.target or m.source) for m in s.mounts)
        ),
        "a mount's paths must be absolute and below /, with no `.`, `..` or control character",
    ),
    (
        lambda s: s.mounts and len({m.target or m.source for m in s.mounts}) < len(s.mounts),
        "two mounts have the same target; give each its own",
    ),
    (
        lambda s: s.job_token and s.kind != WorkloadSpec.JOB,
        "only a job can have a token for itself; leave out `job_token`",
    ),
    (
        lambda s: s.kind == WorkloadSpec.LEASE and s.rendezvous_port,
        "a lease runs nothing, so it has no rendezvous port",
    ),
    (
        lambda s: s.kind == WorkloadSpec.LEASE and not 1 <= s.lease_seconds <= MAX_LEASE_SECONDS,
        "a lease must need renewing after 1 second to 1 day",
    ),
    (
        lambda s: s.HasField("readiness") and s.kind != WorkloadSpec.SERVICE,
        "only a service has a readiness check; set `kind: service`",
    ),
    (
        lambda s: s.port and not re.fullmatch(r"(/[!-~]*)?", s.readiness.http_path),
        "the readiness path must start with / and hold no spaces; percent-encode it",
    ),
    (lambda s: "\0" in "".join(s.command[:]), "the command holds a NUL character"),
    (lambda s: s.kind == WorkloadSpec.SERVICE and not s.name, "a service needs a name"),
    (lambda s: "\0" in s.name + s.project, "a name or project holds a NUL character"),
    (
        lambda s: s.labels and not all(re.fullmatch(r"\w[\w./-]*", key) for key in s.labels),
        "a label's name must be letters, digits or ._-/, and start with a letter or a digit",
    ),
    (
        lambda s: s.name and is_workload_id(s.name),
        "the name would be taken for an id; put a letter in it",
    ),
    (
        lambda s: s.resources.gpu_share_milli and s.resources.gpu_memory_bytes,
        "ask for a share of a GPU or for GPU memory, not both",
    ),
    (
        lambda s: s.resources.gpu_models and not s.resources.gpus,
        "GPU models are named but no GPU is asked for; set `gpus`",
    ),
    (
        lambda s: 0 < len(set(s.resources.gpu_uuids[:])) < s.resources.gpus * s.nodes,
        "more GPUs are asked for than `gpu_uuids` names; name more, or ask for fewer",
    ),
    (
        # The machines that a pool could launch are weighed under names that hold a space.
        lambda s: s.node_names and not all(re.fullmatch(r"\S+", name) for name in s.node_names),
        "a node's name is empty or holds a space; `gim nodes` lists the names",
    ),
    (
        lambda s: s.node_names and len(set(s.node_names) - set(s.excluded_nodes)) < s.nodes,
        "`node` lists too few nodes for it, not counting those in `exclude`; list more",
    ),
    (
        lambda s: (
            s.HasField("interactive")
            and (s.kind != WorkloadSpec.JOB or s.array or s.replicas * (s.lead_only or s.nodes) > 1)
        ),
        "-i and -t are for one job with one replica on one node; submit it without them, and use "
        "`gim exec -it` on the part that you want",
    ),
    (lambda s: s.array and s.kind != WorkloadSpec.JOB, "only a job can be an array"),
    (
        lambda s: s.kind == WorkloadSpec.SERVICE and (s.dependencies or s.start_at or s.hold),
        "a service has no dependencies, start time or hold; scale it when it should start",
    ),
    (
        lambda s: s.layers and not s.resources.gpu_memory_bytes,
        "`layers` needs `gpu_memory`: what the whole model takes of each GPU",
    ),
    (lambda s: s.min_gpu_layers > s.layers, "`min_gpu_layers` is above `layers`; set both"),
    (lambda s: s.kind != WorkloadSpec.SERVICE and not s.replicas, "a job needs a replica or more"),
    (
        lambda s: s.min_replicas > s.replicas > 0,
        "`min_replicas` is above `replicas`; lower the one or raise the other",
    ),
    (lambda s: s.replicas * s.nodes > MAX_PARTS, TOO_MANY_PARTS),
    (
        lambda s: s.replicas * s.nodes * s.resources.gpus > MAX_GPUS_PER_WORKLOAD,
        _TOO_MANY_GPUS,
    ),
)

# These are checked only for a spec that sets one of the flags that they are about.
_FLAG_RULES: Final[tuple[tuple[Callable[[WorkloadSpec], object], str], ...]] = (
    (
        lambda s: s.singleton and (s.kind != WorkloadSpec.JOB or not s.name),
        "`singleton` is for a job with a name; give it one with --name",
    ),
    (lambda s: s.lead_only and s.kind != WorkloadSpec.JOB, "only a job can be `lead_only`"),
    (
        lambda s: s.exclusive and (s.resources.gpu_share_milli or s.resources.gpu_memory_bytes),
        "exclusive work takes every GPU of its node whole; ask for no share or `gpu_memory`",
    ),
    (
        lambda s: s.exclusive and s.strategy,
        "exclusive work gets the smallest empty node that fits; leave out `strategy`",
    ),
)

# These are checked only for a spec that sets one of the fields that they are about.
_SERVING_RULES: Final[tuple[tuple[Callable[[WorkloadSpec], object], str], ...]] = (
    (
        lambda s: s.kind != WorkloadSpec.SERVICE or not s.port,
        "`serves`, `callers`, `public`, `drain_timeout` and `autoscale` are for a service with a "
        "port; set `kind: service`, and `readiness` or `port`",
    ),
    (
        # Look-alike letters would let one user's model pass for another's.
        lambda s: not all(re.fullmatch(r"[!-~]+", model) for model in s.serves),
        "a model's name in `serves` must be ASCII letters, digits or punctuation, with no space",
    ),
    (
        lambda s: not all(map(is_token_name, s.callers)),
        "`callers` must list the names of tokens; to let anyone call, set `public: true` instead",
    ),
    (
        lambda s: s.public and s.callers,
        "anyone may call a public service; drop `public` or `callers`",
    ),
    (
        lambda s: s.HasField("autoscale") and s.autoscale.max < max(1, s.autoscale.min),
        "`autoscale` needs a `max` of 1 or more, and no lower than its `min`",
    ),
    (
        lambda s: s.HasField("autoscale") and s.autoscale.target < _LEAST_TARGET,
        f"`autoscale` needs a `target` of {_LEAST_TARGET} or more requests for each replica",
    ),
    (
        lambda s: s.min_replicas > s.autoscale.max > 0,
        "`min_replicas` is above the `max` of `autoscale`; lower the one or raise the other",
    ),
    (lambda s: s.autoscale.max * s.nodes > MAX_PARTS, TOO_MANY_PARTS),
    (
        lambda s: s.autoscale.max * s.nodes * s.resources.gpus > MAX_GPUS_PER_WORKLOAD,
        _TOO_MANY_GPUS,
    ),
)


def _sets_serving_fields(spec: WorkloadSpec) -> bool:
    has_access = spec.serves or spec.callers or spec.public
    return bool(has_access or spec.HasField("drain_seconds") or spec.HasField("autoscale"))


def is_token_name(name: str) -> bool:
    # Names are parts of keys, with slashes and spaces between them.
    return re.fullmatch(r"\w[\w.@:-]{0,127}", name, re.ASCII) is not None


def _is_plain(path: str) -> bool:
    return re.fullmatch(r"(/(?!\.\.?(/|\Z))[^/\0-\x1f]+)+", path) is not None


def is_workload_id(reference: str) -> bool:
    return re.fullmatch(r"[0-9]+(_[0-9]+)?", reference) is not None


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
    rules = _RULES + _FLAG_RULES * (spec.singleton or spec.lead_only or spec.exclusive)
    for is_broken, message in rules + _SERVING_RULES * _sets_serving_fields(spec):
        if is_broken(spec):
            raise InvalidInput(message)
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
