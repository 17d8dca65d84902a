"""What a finished workload waits for when it is submitted again."""

from collections.abc import Iterable, Sequence

from gim_storage import Storage
from instance_manager.common.cancellation import check_cancelled
from instance_manager.common.errors import NotFound
from instance_manager.controller.commands.auth import Caller
from instance_manager.controller.commands.lookup import find
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.tables import ARRAYS, RESUBMITS
from instance_manager.state.transactions import Transaction
from instance_manager.v1.workload_pb2 import Dependency, Workload


def note_resubmit(old: Iterable[Workload], new_id: str) -> Transaction:
    """Record what takes the place of each old workload or member, for their dependants to find."""
    return Transaction(
        tuple(RESUBMITS.put(w.id, new_id + f"_{w.array_index}" * bool(w.array_id)) for w in old)
    )


def inherit_kept_files(new: Iterable[Workload], old: Iterable[Workload]) -> None:
    """A job that did not succeed goes on from its checkpoint. One that did starts afresh."""
    earlier = {w.array_index: w.kept for w in old if w.state != Workload.SUCCEEDED}
    for workload in new:
        for kept in earlier.get(workload.array_index, ()):
            if kept.tree_id:
                (inherited := workload.kept.add()).CopyFrom(kept)
                inherited.placed_at, inherited.detail = 0, "from the run that was resubmitted"


def renewed_dependencies(
    storage: Storage, snapshot: Snapshot, dependencies: Iterable[Dependency], caller: Caller
) -> tuple[list[Dependency], list[str]]:
    """The dependencies of a resubmitted workload, and a warning for each that had to be left out.

    One that was resubmitted too is replaced by its latest run. One that did not succeed, and was
    not resubmitted, is left out: the user may have done its work by hand.
    """
    renewed, warnings = [], []
    for needed in dependencies:
        check_cancelled()
        try:
            found = find(storage, snapshot, needed.workload, caller)
        except NotFound:  # It finished so long ago that it has been deleted.
            continue
        members = [record.value for record in found.records]
        latest = _latest_runs(storage, [member.id for member in members])
        rest = [member for member in members if member.id not in latest]
        broken = [m.id for m in rest if m.outcome in (Workload.FAILED, Workload.CANCELLED)]
        if needed.failure and not latest and all(m.outcome == Workload.SUCCEEDED for m in rest):
            warnings.append(f"it does not wait for {found.id} to fail, as that has succeeded")
        elif broken and not (needed.any_end or needed.failure):
            warnings.append(
                f"it does not wait for {broken[0]}, which did not succeed; resubmit a dependency "
                "before the work that needs it"
            )
        elif not latest:
            renewed.append(needed)
            continue
        unfinished = [member.id for member in rest if not member.HasField("outcome")]
        ids = _as_arrays(storage, [*latest.values(), *unfinished])
        renewed += (
            Dependency(workload=key, any_end=needed.any_end, failure=needed.failure) for key in ids
        )
    return renewed, warnings


def _latest_runs(storage: Storage, ids: list[str]) -> dict[str, str]:
    """For each of these that was resubmitted, the id at the end of its chain of resubmits."""
    latest: dict[str, str] = {}
    origins = {key: key for key in ids}
    while origins and (entries := storage.get(RESUBMITS.name, origins)[0]):
        origins = {str(entry.value): origins[key] for key, entry in entries.items()}
        latest |= {origin: key for key, origin in origins.items()}
    return latest


def _as_arrays(storage: Storage, ids: Sequence[str]) -> list[str]:
    """The ids, with an array in place of its members if all of them are there."""
    left, whole = set(ids), []
    for array_id in sorted({key.partition("_")[0] for key in ids if "_" in key}):
        if (array := ARRAYS.get(storage, array_id)) and left.issuperset(array.value.ids):
            left.difference_update(array.value.ids)
            whole.append(array_id)
    return whole + sorted(left)
