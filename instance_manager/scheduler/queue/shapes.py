"""What the queue needs to know of a spec, read once for all specs that are alike."""

import functools
from collections.abc import Hashable
from typing import Final, NamedTuple

from instance_manager.scheduler.placement.strategies import strategy_name
from instance_manager.scheduler.resources.request import Request, request_of
from instance_manager.state.specs import longest_run, prefers_cached
from instance_manager.v1.workload_pb2 import WorkloadSpec

# These differ among jobs that are otherwise alike, or may be large. `_shape` must not need them.
_LEFT_OUT: Final = ("command", "name", "dependencies", "array", "labels")


class SpecShape(NamedTuple):
    """The part of a spec that says where its replicas fit, and for how long they stay."""

    request: Request
    # All else that decides whether a replica fits.
    layout: Hashable
    # The longest that it can hold its claims.
    seconds: float
    # Its strategy, if a replica is a single part whose request alone decides where it goes.
    simple_strategy: str


def shape_of(spec: WorkloadSpec, admin: bool) -> SpecShape:
    # Most workloads repeat a few shapes, and serialising is quicker than reading each field.
    (copy := WorkloadSpec()).CopyFrom(spec)
    for field in _LEFT_OUT:
        copy.ClearField(field)
    return _shape(copy.SerializeToString(), admin)


@functools.lru_cache(maxsize=1024)
def _shape(serialized: bytes, admin: bool) -> SpecShape:
    spec = WorkloadSpec.FromString(serialized)
    nodes, limit, layers = spec.nodes, spec.max_replicas_per_node, spec.layers
    is_simple = nodes == 1 and not (limit or layers or prefers_cached(spec))
    return SpecShape(
        request_of(spec, admin),
        (nodes, limit, layers, layers and spec.min_gpu_layers),
        longest_run(spec),
        strategy_name(spec) if is_simple else "",
    )
