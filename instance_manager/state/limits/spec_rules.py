"""The rules for a workload's spec that the limits on single fields cannot state."""

import functools
import re
from collections.abc import Callable
from typing import Any, Final

from instance_manager.common.errors import InvalidInput
from instance_manager.state.limits.maxima import MAX_GPUS_PER_WORKLOAD, MAX_PARTS, TOO_MANY_PARTS
from instance_manager.state.limits.names import is_token_name, is_workload_id
from instance_manager.v1.workload_pb2 import WorkloadSpec

MAX_LEASE_SECONDS: Final = 86_400
_LEAST_TARGET: Final = 0.01
_TOO_MANY_GPUS: Final = f"replicas times nodes times GPUs may be at most {MAX_GPUS_PER_WORKLOAD:,}"
_JOB, _SERVICE, _LEASE = WorkloadSpec.JOB, WorkloadSpec.SERVICE, WorkloadSpec.LEASE
_ALWAYS: Final = ""

# The fields that it is about, what is wrong, and what to tell the user. It applies only to a spec
# that sets one of those fields, and most set few. A job does not set `kind`.
_Rule = tuple[str, Callable[[WorkloadSpec], object], str]

_RULES: Final[tuple[_Rule, ...]] = (
    (
        _ALWAYS,
        lambda s: s.kind != _LEASE and not (s.command[0] if s.command else s.image),
        "there is no command; give the program to run",
    ),
    (
        "kind",
        lambda s: (
            s.kind == _LEASE
            and (
                s.command or s.port or s.retries or s.time_limit_seconds or s.replicas * s.nodes > 1
            )
        ),
        "a lease is one claim on one node, with no command, port, retries or time limit",
    ),
    ("image", lambda s: s.kind == _LEASE, "a lease runs nothing, so it has no image"),
    ("upload", lambda s: s.kind == _LEASE, "a lease runs nothing, so it has no upload"),
    (
        "upload",
        lambda s: not re.fullmatch(r"[0-9a-f]{64}", s.upload),
        "`upload` must be the id of a stored tree, as FileService.PutTree gives it",
    ),
    ("output error", lambda s: s.kind == _LEASE, "a lease runs nothing, so it has no output"),
    ("warn_signal", lambda s: s.kind == _LEASE, "a lease runs nothing, so it gets no signal"),
    (
        "truncate",
        lambda s: not (s.output or s.error),
        "`truncate` empties the files `output` and `error`; set one of them",
    ),
    (
        "error",
        lambda s: s.interactive.tty,
        "a terminal does not keep standard error apart; leave out -t or `error`",
    ),
    (
        "keep",
        # A service's new replica starts before the old one has stopped, so nothing could follow it.
        lambda s: s.kind != _JOB,
        "only a job can keep files; have a service write its state to storage of its own",
    ),
    ("mounts", lambda s: not s.image, "only a container has mounts; set `image`"),
    (
        "mounts",
        lambda s: (
            not all(_is_plain(m.source) and _is_plain(m.target or m.source) for m in s.mounts)
        ),
        "a mount's paths must be absolute and below /, with no `.`, `..` or control character",
    ),
    (
        "mounts",
        lambda s: len({m.target or m.source for m in s.mounts}) < len(s.mounts),
        "two mounts have the same target; give each its own",
    ),
    (
        "job_token",
        lambda s: s.kind != _JOB,
        "only a job can have a token for itself; leave out `job_token`",
    ),
    (
        "rendezvous_port",
        lambda s: s.kind == _LEASE,
        "a lease runs nothing, so it has no rendezvous port",
    ),
    (
        "kind",
        lambda s: s.kind == _LEASE and not 1 <= s.lease_seconds <= MAX_LEASE_SECONDS,
        "a lease must need renewing after 1 second to 1 day",
    ),
    (
        "readiness",
        lambda s: s.kind != _SERVICE,
        "only a service has a readiness check; set `kind: service`",
    ),
    (
        "readiness",
        lambda s: not re.fullmatch(r"(/[!-~]*)?", s.readiness.http_path),
        "the readiness path must start with / and hold no spaces; percent-encode it",
    ),
    ("command", lambda s: "\0" in "".join(s.command[:]), "the command holds a NUL character"),
    ("kind", lambda s: s.kind == _SERVICE and not s.name, "a service needs a name"),
    (
        "name project",
        lambda s: "\0" in s.name + s.project,
        "a name or project holds a NUL character",
    ),
    (
        "labels",
        lambda s: not all(re.fullmatch(r"\w[\w./-]*", key) for key in s.labels),
        "a label's name must be letters, digits or ._-/, and start with a letter or a digit",
    ),
    (
        "name",
        lambda s: is_workload_id(s.name),
        "the name would be taken for an id; put a letter in it",
    ),
    (
        "resources",
        lambda s: s.resources.gpu_share_milli and s.resources.gpu_memory_bytes,
        "ask for a share of a GPU or for GPU memory, not both",
    ),
    (
        "resources",
        lambda s: not s.resources.gpus and s.resources.gpu_models,
        "GPU models are named but no GPU is asked for; set `gpus`",
    ),
    (
        "resources",
        lambda s: 0 < len(set(s.resources.gpu_uuids[:])) < s.resources.gpus * s.nodes,
        "more GPUs are asked for than `gpu_uuids` names; name more, or ask for fewer",
    ),
    (
        "node_names",
        # The machines that a pool could launch are weighed under names that hold a space.
        lambda s: not all(re.fullmatch(r"\S+", name) for name in s.node_names),
        "a node's name is empty or holds a space; `gim nodes` lists the names",
    ),
    (
        "node_names",
        lambda s: len(set(s.node_names) - set(s.excluded_nodes)) < s.nodes,
        "`node` lists too few nodes for it, not counting those in `exclude`; list more",
    ),
    (
        "interactive",
        lambda s: s.kind != _JOB or s.array or s.replicas * (s.lead_only or s.nodes) > 1,
        "-i and -t are for one job with one replica on one node; submit it without them, and use "
        "`gim exec -it` on the part that you want",
    ),
    ("array", lambda s: s.kind != _JOB, "only a job can be an array"),
    (
        "kind",
        lambda s: s.kind == _SERVICE and (s.dependencies or s.start_at or s.hold),
        "a service has no dependencies, start time or hold; scale it when it should start",
    ),
    (
        "layers",
        lambda s: not s.resources.gpu_memory_bytes,
        "`layers` needs `gpu_memory`: what the whole model takes of each GPU",
    ),
    (
        "min_gpu_layers",
        lambda s: s.min_gpu_layers > s.layers,
        "`min_gpu_layers` is above `layers`; set both",
    ),
    (_ALWAYS, lambda s: s.kind != _SERVICE and not s.replicas, "a job needs a replica or more"),
    (
        "min_replicas",
        lambda s: s.min_replicas > s.replicas > 0,
        "`min_replicas` is above `replicas`; lower the one or raise the other",
    ),
    (_ALWAYS, lambda s: s.replicas * s.nodes > MAX_PARTS, TOO_MANY_PARTS),
    (
        "resources",
        lambda s: s.replicas * s.nodes * s.resources.gpus > MAX_GPUS_PER_WORKLOAD,
        _TOO_MANY_GPUS,
    ),
    (
        "singleton",
        lambda s: s.kind != _JOB or not s.name,
        "`singleton` is for a job with a name; give it one with --name",
    ),
    ("lead_only", lambda s: s.kind != _JOB, "only a job can be `lead_only`"),
    (
        "exclusive",
        lambda s: s.resources.gpu_share_milli or s.resources.gpu_memory_bytes,
        "exclusive work takes every GPU of its node whole; ask for no share or `gpu_memory`",
    ),
    (
        "exclusive",
        lambda s: s.strategy,
        "exclusive work gets the smallest empty node that fits; leave out `strategy`",
    ),
    (
        "serves callers public drain_seconds autoscale",
        lambda s: s.kind != _SERVICE or not s.port,
        "`serves`, `callers`, `public`, `drain_timeout` and `autoscale` are for a service with a "
        "port; set `kind: service`, and `readiness` or `port`",
    ),
    (
        "serves",
        # Look-alike letters would let one user's model pass for another's.
        lambda s: not all(re.fullmatch(r"[!-~]+", model) for model in s.serves),
        "a model's name in `serves` must be ASCII letters, digits or punctuation, with no space",
    ),
    (
        "callers",
        lambda s: not all(map(is_token_name, s.callers)),
        "`callers` must list the names of tokens; to let anyone call, set `public: true` instead",
    ),
    ("public", lambda s: s.callers, "anyone may call a public service; drop `public` or `callers`"),
    (
        "autoscale",
        lambda s: s.autoscale.max < max(1, s.autoscale.min),
        "`autoscale` needs a `max` of 1 or more, and no lower than its `min`",
    ),
    (
        "autoscale",
        lambda s: s.autoscale.target < _LEAST_TARGET,
        f"`autoscale` needs a `target` of {_LEAST_TARGET} or more requests for each replica",
    ),
    (
        "autoscale",
        lambda s: s.min_replicas > s.autoscale.max,
        "`min_replicas` is above the `max` of `autoscale`; lower the one or raise the other",
    ),
    ("autoscale", lambda s: s.autoscale.max * s.nodes > MAX_PARTS, TOO_MANY_PARTS),
    (
        "autoscale",
        lambda s: s.autoscale.max * s.nodes * s.resources.gpus > MAX_GPUS_PER_WORKLOAD,
        _TOO_MANY_GPUS,
    ),
)


def check_rules(spec: WorkloadSpec) -> None:
    """Raises InvalidInput for the first rule that the spec breaks."""
    for _, is_broken, message in _rules_about(tuple([field for field, _ in spec.ListFields()])):
        if is_broken(spec):
            raise InvalidInput(message)


@functools.lru_cache(maxsize=1024)
def _rules_about(fields: tuple[Any, ...]) -> list[_Rule]:
    by_name = WorkloadSpec.DESCRIPTOR.fields_by_name
    return [
        rule
        for rule in _RULES
        if rule[0] == _ALWAYS or any(by_name[name] in fields for name in rule[0].split())
    ]


def _is_plain(path: str) -> bool:
    return re.fullmatch(r"(/(?!\.\.?(/|\Z))[^/\0-\x1f]+)+", path) is not None
