"""The site's and the pools' defaults and time limits, which are written into a spec at submit."""

from collections.abc import Collection
from typing import Final

from instance_manager.common.errors import PermissionDenied
from instance_manager.common.units import format_duration
from instance_manager.controller.commands.auth import Caller
from instance_manager.scheduler.queue.policy import QueuePolicy
from instance_manager.scheduler.resources.gpu_names import names_slice
from instance_manager.v1.workload_pb2 import Environment, SiteSettings, WorkloadSpec

_PORT_VARIABLES: Final = ("MASTER_PORT", "PET_MASTER_PORT")


def fill_defaults(
    spec: WorkloadSpec,
    environment: Environment,
    declined: Collection[str],
    policy: QueuePolicy,
    live: WorkloadSpec | None = None,
) -> None:
    """Give a checked spec the default of each option that the user neither set nor declined.

    `live` is the service that the spec updates. It keeps the defaults that it was created with, so
    that a change of config cannot make an unchanged file restart its replicas.
    """
    terms = policy.terms_of(spec.pool)
    defaults = live.site.defaults if live and live.pool == spec.pool else terms.defaults
    spec.ClearField("site")
    if not defaults.ByteSize():
        return
    need = spec.resources
    if spec.kind == WorkloadSpec.SERVICE:
        spec.site.defaults.CopyFrom(defaults)
    # What share of a GPU a claim in bytes or a slice is depends on the card, which is not chosen.
    wants_slice = need.gpu_models and all(map(names_slice, need.gpu_models))
    is_unknown = need.gpu_memory_bytes or wants_slice
    gpu_milli = 0 if is_unknown else need.gpus * (need.gpu_share_milli or 1000)
    is_job, has_command = spec.kind == WorkloadSpec.JOB, spec.kind != WorkloadSpec.LEASE
    # The parts of a gang get a port in any case.
    lacks_port = spec.nodes == 1 and not any(n in environment.variables for n in _PORT_VARIABLES)
    for option, message, field, value in (
        ("cpus", need, "cpu_milli", defaults.cpu_milli_per_gpu * gpu_milli // 1000),
        ("memory", need, "memory_bytes", defaults.memory_bytes_per_gpu * gpu_milli // 1000),
        ("time", spec, "time_limit_seconds", is_job and defaults.time_limit_seconds),
        ("gpu_indexes", spec, "gpu_indexes", has_command and need.gpus and defaults.gpu_indexes),
        (
            "rendezvous_port",
            spec,
            "rendezvous_port",
            has_command and lacks_port and defaults.rendezvous_port,
        ),
    ):
        if value and option not in declined and not getattr(message, field):
            setattr(message, field, value)
            spec.site.defaulted.append(option)


def enforce_max_time(spec: WorkloadSpec, caller: Caller, policy: QueuePolicy) -> None:
    """Refuse a new job whose time limit is too long, or keep it out of pools that allow less."""
    _check_max_time(spec, spec.time_limit_seconds, caller, policy)
    _exclude_pools(spec, policy)


def set_time_limit(spec: WorkloadSpec, seconds: float, caller: Caller, policy: QueuePolicy) -> None:
    """Change a stored spec's time limit, where 0 is no limit.

    Raises PermissionDenied if anyone but an admin lengthens it beyond `max_time`.
    """
    if _is_over(seconds, spec.time_limit_seconds):
        _check_max_time(spec, seconds, caller, policy)
    spec.time_limit_seconds = seconds
    if "time" in spec.site.defaulted:
        spec.site.defaulted.remove("time")
    _exclude_pools(spec, policy)


def keep_stored(spec: WorkloadSpec, caller: Caller, policy: QueuePolicy) -> None:
    """Leave a resubmitted spec as it ran, but cut to `max_time` a limit that nobody chose."""
    most, seconds = policy.terms_of(spec.pool).max_time, spec.time_limit_seconds
    is_chosen = seconds and "time" not in spec.site.defaulted
    if _is_refused(spec, seconds, caller, most) and not is_chosen:
        spec.time_limit_seconds = most
        if "time" not in spec.site.defaulted:
            spec.site.defaulted.append("time")


def _is_over(seconds: float, limit: float) -> bool:
    """In both, 0 stands for no limit."""
    return bool(limit) and not 0 < seconds <= limit


def _is_refused(spec: WorkloadSpec, seconds: float, caller: Caller, most: float) -> bool:
    return spec.kind == WorkloadSpec.JOB and not caller.is_admin and _is_over(seconds, most)


def _check_max_time(
    spec: WorkloadSpec, seconds: float, caller: Caller, policy: QueuePolicy
) -> None:
    most = policy.terms_of(spec.pool).max_time
    if _is_refused(spec, seconds, caller, most):
        where = "this site" if most == policy.terms.max_time else f"pool {spec.pool}"
        raise PermissionDenied(
            f"the `max_time` of {where} is {format_duration(most)}, and only an admin may go "
            "beyond it; give a --time of at most that"
        )


def _exclude_pools(spec: WorkloadSpec, policy: QueuePolicy) -> None:
    """Otherwise a job could escape a pool's `max_time` by not naming the pool."""
    site, is_free = policy.terms.max_time, spec.kind == WorkloadSpec.JOB and not spec.pool
    excluded = [
        name
        for name, terms in (policy.pool_terms.items() if is_free else ())
        # An admin who may pass the site's limit may pass it in the pools that only inherit it.
        if terms.max_time != site and _is_over(spec.time_limit_seconds, terms.max_time)
    ]
    if excluded or spec.HasField("site"):
        spec.site.excluded_pools[:] = sorted(excluded)
        if spec.site == SiteSettings():
            spec.ClearField("site")
