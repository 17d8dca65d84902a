"""What workloads are called where their ids alone would say little."""

from collections.abc import Sequence

from gim_storage import Storage
from instance_manager.state.history import read_finished
from instance_manager.state.limits.names import is_workload_id
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.tables import ARRAYS, MAX_TEXT
from instance_manager.v1.cluster_pb2 import Event
from instance_manager.v1.workload_pb2 import Workload


def title(workload: Workload) -> str:
    """Its name, or else its program. Arguments are left out, as they may hold secrets."""
    spec = workload.spec
    program = spec.command[0].rpartition("/")[2] if spec.command else spec.image
    return spec.name or program[:MAX_TEXT]


def add_titles(storage: Storage, snapshot: Snapshot, events: Sequence[Event]) -> None:
    """Name the workload of each event that has one, unless its record has been purged."""
    about = [event for event in events if event.kind == "workload" and is_workload_id(event.name)]
    titles = _titles(storage, snapshot, {event.name for event in about})
    # An array has no record of its own, and its members are all called the same.
    for key in {event.name for event in about} - titles.keys():
        if (array := ARRAYS.get(storage, key)) and (members := array.value.ids):
            found = _titles(storage, snapshot, {members[0], members[-1]})
            titles[key] = max(found.values(), default="")
    for event in about:
        event.title = titles.get(event.name, "")


def _titles(storage: Storage, snapshot: Snapshot, ids: set[str]) -> dict[str, str]:
    live = {key: title(record.value) for key in ids if (record := snapshot.workloads.get(key))}
    return live | {key: title(one) for key, one in read_finished(storage, ids - live.keys()) if one}
