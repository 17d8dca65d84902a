"""Taking a service back to the last version that was fully rolled out before its present one."""

from typing import Final

from gim_storage import Storage
from instance_manager.common.errors import InvalidInput, WrongState
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.commands.auth import Caller, check_owner
from instance_manager.controller.commands.lookup import find
from instance_manager.controller.commands.submit import (
    begin_revision,
    stored_environment,
    take_over,
)
from instance_manager.state.events import event
from instance_manager.state.limits.records import check_earlier_specs
from instance_manager.state.revisions import fallback_revision, with_present_settings
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.specs import checked_spec
from instance_manager.state.tables import ENVIRONMENTS, copy_of, environment_key
from instance_manager.state.transactions import Transaction, merged
from instance_manager.state.workload_lifecycle import is_service, save_edit
from instance_manager.v1.workload_pb2 import Workload, WorkloadSpec

_KEYS_KEPT: Final = 8


def roll_back(cluster: Cluster, reference: str, caller: Caller, key: str = "") -> Workload:
    """A repeat with the same key changes nothing, and returns the service as it is by then."""

    def decide(snapshot: Snapshot) -> tuple[Transaction, Workload]:
        record = find(cluster.storage, snapshot, reference, caller).records[0]
        check_owner(caller, record.value)
        if not is_service(draft := copy_of(record.value)) or draft.HasField("outcome"):
            raise WrongState(
                f"workload {reference[:200]} is not a live service, so it cannot be rolled back"
            )
        now = cluster.clock.time()
        if key in draft.revisions.rollback_keys:
            # The first try may be one that the replicas never confirmed. A write waits for them.
            return save_edit(record, draft, now), draft
        target, spec = _target(cluster.storage, draft)
        begun = _go_back(cluster.storage, draft, target, spec)
        if key:
            draft.revisions.rollback_keys[:] = [*draft.revisions.rollback_keys, key][-_KEYS_KEPT:]
        action = f"rolled back to revision {target}, now at revision {draft.revision}"
        logged = event(now, caller.name, "workload", draft.id, action)
        return merged([save_edit(record, draft, now), begun, logged]), draft

    return cluster.change(decide)


def _target(storage: Storage, service: Workload) -> tuple[int, WorkloadSpec]:
    if (stable := fallback_revision(service)) is not None:
        return stable, service.earlier_specs[stable]
    # A server of an earlier release deletes an environment once no replica runs its revision.
    key = environment_key(service.id, service.revisions.previous)
    if service.revisions.HasField("previous_spec") and ENVIRONMENTS.get(storage, key):
        return service.revisions.previous, service.revisions.previous_spec
    raise WrongState(
        f"service {service.spec.name} has no earlier version that was fully rolled out; "
        "apply the file of the version that you want"
    )


def _go_back(storage: Storage, draft: Workload, target: int, earlier: WorkloadSpec) -> Transaction:
    try:
        spec = checked_spec(with_present_settings(draft, earlier))
    except InvalidInput as error:
        raise WrongState(
            f"revision {target} does not suit the service's present settings ({error}); "
            "apply its file instead"
        ) from None
    begun = begin_revision(storage, draft, stored_environment(storage, draft, target))
    draft.spec.CopyFrom(spec)
    taken = take_over(storage, draft, {target}, bool(spec.image))
    check_earlier_specs(draft)
    return merged([begun, taken])
