"""What `gim show` says of a service's address, callers, load and autoscaling."""

from instance_manager.cli.output import formatting
from instance_manager.common.units import format_duration, plural
from instance_manager.v1.workload_pb2 import Workload


def serving_facts(workload: Workload) -> dict[str, object]:
    spec, change = workload.spec, workload.last_scaling
    is_called = workload.HasField("traffic") or spec.serves or spec.callers or spec.public
    return {
        "address": " ".join(workload.traffic.urls),
        "models": " ".join(spec.serves),
        "callers": is_called and _callers(workload),
        "load": _load(workload),
        "autoscale": spec.HasField("autoscale") and _policy(workload),
        "last scaled": change.at
        and f"from {change.previous_replicas} to {spec.replicas}, "
        f"{formatting.age(change.at)} ago: {change.reason}",
    }


def _callers(workload: Workload) -> str:
    if workload.spec.public:
        return "anyone, with no token"
    names = dict.fromkeys([workload.owner] * (not workload.owner_is_admin))
    return ", ".join([*names | dict.fromkeys(workload.spec.callers), "admins"])


def _load(workload: Workload) -> str:
    traffic = workload.traffic
    if not traffic.reporting_gateways:
        is_held = workload.spec.HasField("autoscale") and not workload.HasField("outcome")
        if not (is_held or traffic.silent_gateways):
            return ""
        return "unknown, as no gateway is reporting" + "; the count is held" * is_held
    silent = traffic.silent_gateways
    rest = f", not counting {plural(silent, 'silent gateway')}" if silent else ""
    return f"{traffic.in_flight:,} in flight and {traffic.waiting:,} waiting{rest}"


def _policy(workload: Workload) -> str:
    policy = workload.spec.autoscale
    idle = f"; {policy.min} after {format_duration(policy.idle_after_seconds)} with no request"
    return f"{policy.min} to {policy.max} replicas, each for a load of {policy.target:g}{idle}"
