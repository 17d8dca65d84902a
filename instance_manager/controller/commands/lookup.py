"""From an id or a name to the records that it stands for."""

from collections import Counter
from typing import NamedTuple

from gim_storage import Storage
from instance_manager.common.errors import NotFound, WrongState
from instance_manager.controller.commands.auth import Caller
from instance_manager.state.limits.maxima import MAX_NAME_LENGTH
from instance_manager.state.limits.names import is_workload_id
from instance_manager.state.snapshot import Snapshot, is_unreadable
from instance_manager.state.tables import (
    ARRAYS,
    FINISHED,
    OWN_NAMES,
    SERVICE_NAMES,
    WORKLOADS,
    Record,
    own_name_key,
)
from instance_manager.state.workload_lifecycle import FINAL_STATES
from instance_manager.v1.workload_pb2 import Workload


class LookupResult(NamedTuple):
    """The records that an id or a name stands for: one workload, or an array's members."""

    id: str
    # One, or an array's members.
    records: list[Record[Workload]]

    @property
    def workload(self) -> Workload:
        first = self.records[0].value
        return first if first.id == self.id else summary([record.value for record in self.records])


def find(storage: Storage, snapshot: Snapshot, reference: str, caller: Caller) -> LookupResult:
    """Look up a workload or an array by id or name. Raises NotFound.

    A name means the caller's live service of that name. Failing that, it means the caller's latest
    workload of that name, and then anyone's service.
    """
    key = _id_of(storage, snapshot, reference, caller)
    if record := snapshot.workloads.get(key):
        return LookupResult(key, [record])
    array = ARRAYS.get(storage, key) if key else None
    ids = list(array.value.ids) if array else [key]
    if damaged := next((i for i in ids if is_unreadable(snapshot, WORKLOADS, i)), None):
        raise WrongState(f"the record of workload {damaged} is damaged; restore a backup")
    # One read of both tables, as a record may be moving from the one to the other.
    rest = [i for i in ids if i and i not in snapshot.workloads]
    tables, _ = storage.read({WORKLOADS.name: rest, FINISHED.name: rest})
    stored = tables[WORKLOADS.name] | tables[FINISHED.name]
    found = (
        WORKLOADS.decode(*stored[i]) if i in stored else snapshot.workloads.get(i) for i in ids
    )
    if not (records := list(filter(None, found))):
        advice = "`gim queue` lists them"
        if not is_workload_id(reference):
            advice += ", and someone else's job needs its id"
        raise NotFound(f"there is no workload {reference[:200]!r}; {advice}")
    return LookupResult(key, records)


def find_id(storage: Storage, snapshot: Snapshot, reference: str, caller: Caller) -> str:
    """The id of what `find` would return, without reading an array's members."""
    key = _id_of(storage, snapshot, reference, caller)
    if key in snapshot.workloads or (key and storage.get(ARRAYS.name, [key])[0]):
        return key
    return find(storage, snapshot, reference, caller).id


def _id_of(storage: Storage, snapshot: Snapshot, reference: str, caller: Caller) -> str:
    if not 0 < len(reference) <= MAX_NAME_LENGTH:
        return ""
    if is_workload_id(reference):
        return reference
    service = SERVICE_NAMES.get(storage, reference)
    record = service and snapshot.workloads.get(service.value)
    if record and record.value.owner == caller.name:
        return record.value.id
    named = OWN_NAMES.get(storage, own_name_key(caller.name, reference)) or service
    return named.value if named else ""


def summary(members: list[Workload]) -> Workload:
    """An array as one workload. It has succeeded only if every member has."""
    first, states = members[0], Counter(member.state for member in members)
    whole = Workload(id=first.array_id, spec=first.spec, members=[member.id for member in members])
    whole.owner, whole.owner_is_admin = first.owner, first.owner_is_admin
    whole.submitted_at, whole.array_limit = first.submitted_at, first.array_limit
    whole.member_states.update({Workload.State.Name(s).lower(): n for s, n in states.items()})
    failed = [member.id for member in members if member.state == Workload.FAILED]
    which = {Workload.FAILED: f" ({' '.join(failed[:10])}{' ...' * (len(failed) > 10)})"}
    whole.reason = ", ".join(
        f"{n} {Workload.State.Name(s).lower()}{which.get(s, '')}" for s, n in sorted(states.items())
    )
    if live := states.keys() - FINAL_STATES:
        is_waiting = live <= {Workload.QUEUED, Workload.HELD}
        whole.state = min(live) if is_waiting or live == {Workload.STOPPING} else Workload.RUNNING
        return whole
    worst = (Workload.FAILED, Workload.CANCELLED, Workload.SUCCEEDED)
    whole.state = whole.outcome = next(state for state in worst if state in states)
    whole.finished_at = max(member.finished_at for member in members)
    decisive = next(member for member in members if member.state == whole.state)
    if decisive.HasField("exit_code"):
        whole.exit_code = decisive.exit_code
    return whole
