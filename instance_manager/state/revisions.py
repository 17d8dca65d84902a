"""The revisions that a service remembers: those that replicas run, and the last two that worked.

While a roll-out is unfinished, the stable revision's spec stays in `earlier_specs`. A server that
knows nothing of this drops that spec together with its environment, so neither is left without the
other.
"""

import math
from typing import Final

from gim_storage import Write
from instance_manager.state.specs import FIELDS_WITHOUT_RESTART, minimum_replicas
from instance_manager.state.tables import ENVIRONMENTS, IMAGE_PINS, environment_key
from instance_manager.v1.workload_pb2 import Workload, WorkloadSpec

# A successor must stay ready this long, or a version that crashes at once would replace them all.
SETTLE_SECONDS: Final = 3.0
# These restart no replica, but they describe a version, and so go back with it.
_OF_A_VERSION: Final = ("artifact", "draft_artifact", "site")
_OF_THE_SERVICE: Final = frozenset(FIELDS_WITHOUT_RESTART).difference(_OF_A_VERSION)


def fallback_revision(service: Workload) -> int | None:
    """The stable revision, if a later one has yet to be fully rolled out."""
    if not (service.earlier_specs and service.revisions.HasField("stable")):
        return None
    return stable if (stable := service.revisions.stable) in service.earlier_specs else None


def with_present_settings(service: Workload, earlier: WorkloadSpec) -> WorkloadSpec:
    """An earlier spec, with the service's present count, priority, access rules and so on."""
    fields = {f.name: value for f, value in earlier.ListFields() if f.name not in _OF_THE_SERVICE}
    fields |= {f.name: value for f, value in service.spec.ListFields() if f.name in _OF_THE_SERVICE}
    return WorkloadSpec(**fields)


def stable_at(service: Workload) -> float:
    """When the latest revision counts as fully rolled out, if nothing changes before then."""
    active = [replica for replica in service.replicas if not replica.stop_cause]
    is_all_new = all(r.ready_at and r.revision == service.revision for r in active)
    if not active or not is_all_new or len(active) < minimum_replicas(service.spec):
        return math.inf
    return max(replica.ready_at for replica in active) + SETTLE_SECONDS


def update_revisions(before: Workload, draft: Workload, now: float) -> list[Write]:
    """Note a finished roll-out in a service's draft, and forget the revisions that it no longer
    needs. Returns the writes that delete their environments and digests."""
    known = _remembered(draft)
    for state in (before, draft):
        _note_if_stable(state, draft, now)
    if draft.earlier_specs and not draft.revisions.HasField("stable"):
        # It has never had a quiet moment, so the best that it has is what was serving.
        serving = {replica.revision for replica in before.replicas if replica.ready_at}
        if earlier := serving.intersection(draft.earlier_specs):
            draft.revisions.stable = min(earlier)
    if draft.HasField("outcome"):
        draft.ClearField("revisions")
    needed = {fallback_revision(draft), *(replica.revision for replica in draft.replicas)}
    for revision in set(draft.earlier_specs) - needed:
        del draft.earlier_specs[revision]
    writes = []
    for revision in sorted(known.keys() - _remembered(draft).keys()):
        key = environment_key(draft.id, revision)
        writes += [ENVIRONMENTS.delete(key), *[IMAGE_PINS.delete(key)] * known[revision]]
    return writes


def _remembered(service: Workload) -> dict[int, bool]:
    """The earlier revisions whose environments are stored, and whether each has an image."""
    found = {revision: bool(spec.image) for revision, spec in service.earlier_specs.items()}
    if (revisions := service.revisions).HasField("previous_spec"):
        found[revisions.previous] = bool(revisions.previous_spec.image)
    return found


def _note_if_stable(state: Workload, draft: Workload, now: float) -> None:
    revisions = draft.revisions
    is_known = revisions.HasField("stable") and revisions.stable >= state.revision
    if is_known or stable_at(state) > now:
        return
    if (former := fallback_revision(draft)) is not None:
        revisions.previous = former
        revisions.previous_spec.CopyFrom(draft.earlier_specs[former])
    revisions.stable = state.revision
