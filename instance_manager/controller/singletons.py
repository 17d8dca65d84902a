"""Telling when a singleton's turn has come: its owner's earlier jobs of its name have finished."""

import bisect
from collections import defaultdict
from collections.abc import Iterable

from instance_manager.state.snapshot import Snapshot
from instance_manager.state.workload_index import WorkloadIndex
from instance_manager.state.workload_lifecycle import FINAL_STATES
from instance_manager.v1.workload_pb2 import Workload, WorkloadSpec

_Name = tuple[str, str]  # an owner and a job's name


def _name_if_unfinished(workload: Workload) -> _Name | None:
    spec = workload.spec
    counts = spec.name and spec.kind == WorkloadSpec.JOB and workload.state not in FINAL_STATES
    return (workload.owner, spec.name) if counts else None


def _number(workload_id: str) -> int:
    return int(workload_id.partition("_")[0])


class Singletons:
    """Each waiting singleton watches only the nearest job ahead of it, and looks again when that
    changes. Ids are committed in order, so a snapshot that has a job has all that came before."""

    def __init__(self) -> None:
        self._named = WorkloadIndex(_name_if_unfinished)
        # Singletons are known by the id of the job, or of its array.
        self._unchecked: dict[str, _Name] = {}
        self._behind: defaultdict[str, dict[str, _Name]] = defaultdict(dict)

    def add(self, key: str, workload: Workload) -> None:
        self._unchecked[key] = workload.owner, workload.spec.name

    def take_turns(self, snapshot: Snapshot, changed: Iterable[str]) -> list[str]:
        """Those whose turn has come since the last call."""
        for key in self._behind.keys() & changed if self._behind else ():
            if not (record := snapshot.workloads.get(key)) or record.value.state in FINAL_STATES:
                self._unchecked |= self._behind.pop(key)
        if not self._unchecked:
            return []
        named, due = self._named.at(snapshot), []
        lines = {
            name: sorted(named.get(name, ()), key=_number) for name in {*self._unchecked.values()}
        }
        for key, name in self._unchecked.items():
            if ahead := bisect.bisect_left(lines[name], int(key), key=_number):
                self._behind[lines[name][ahead - 1]][key] = name
            else:
                due.append(key)
        self._unchecked.clear()
        return due
