"""How long a running machine has had nothing to do, and when a leaving one has waited enough."""

import math

from instance_manager.reconciler.draft import Draft
from instance_manager.state.node_steps import save_node
from instance_manager.state.snapshot import bookings_on, guard_of
from instance_manager.state.tables import copy_of, version_of
from instance_manager.state.workload_lifecycle import is_service
from instance_manager.v1.instance_pb2 import Instance


def idle_until(draft: Draft, instance: Instance) -> float:
    """When its idle timeout ends. The start is stored, so that restarts do not put it off."""
    name, pool = instance.instance_id, draft.config.pools.get(instance.instance_type)
    if not pool or bookings_on(draft.snapshot, name):
        return math.inf
    # Every placement rewrites the guard, so even a job that came and went unseen shows here.
    guard_version = version_of(guard_of(draft.snapshot, name))
    if instance.idle_since and instance.idle_guard_version == guard_version:
        return instance.idle_since + pool.idle_timeout
    after = copy_of(instance)
    after.idle_since, after.idle_guard_version = draft.now, guard_version
    draft.add(name, draft.put(after))
    return math.inf


def hurry_services(draft: Draft, instance: Instance, since: float) -> float:
    """Services never finish, and this machine may itself be what leaves them no room to move to.
    Returns when to look again."""
    snapshot, name = draft.snapshot, instance.instance_id
    held = (snapshot.workloads[b.workload_id].value for b in bookings_on(snapshot, name))
    if not all(map(is_service, held)) or not (record := snapshot.nodes.get(name)):
        return math.inf
    if draft.now < (due := since + draft.config.timeouts.move):
        return due
    if not 0 < record.value.drain.deadline <= draft.now:
        node = copy_of(record.value)
        node.drain.deadline = draft.now
        draft.add(name, save_node(snapshot, node))
    return math.inf
