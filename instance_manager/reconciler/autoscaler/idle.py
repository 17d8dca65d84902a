"""How long a running machine has had nothing to do."""

import math

from instance_manager.reconciler.plan_builder import PlanBuilder
from instance_manager.state.snapshot import claims_on, guard_of, owed_by
from instance_manager.state.tables import copy_of, version_of
from instance_manager.v1.instance_pb2 import Instance


def idle_until(builder: PlanBuilder, instance: Instance) -> float:
    """When the machine's idle timeout ends. The start of its idleness is stored, so that a
    restart of the server does not postpone it."""
    name, pool = instance.instance_id, builder.config.pools.get(instance.instance_type)
    if not pool or claims_on(builder.snapshot, name) or owed_by(builder.snapshot, name):
        return math.inf
    # Every placement rewrites the guard, so even a job that came and went unseen shows here.
    guard_version = version_of(guard_of(builder.snapshot, name))
    if instance.idle_since and instance.idle_guard_version == guard_version:
        return instance.idle_since + pool.idle_timeout
    after = copy_of(instance)
    after.idle_since, after.idle_guard_version = builder.now, guard_version
    builder.add(name, builder.put(after))
    return math.inf
