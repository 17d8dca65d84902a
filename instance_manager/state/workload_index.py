"""The live workloads, sorted into groups that are kept in step with snapshots."""

from collections.abc import Callable, Hashable, Mapping, Set
from typing import Generic, TypeVar

from instance_manager.state.follower import Follower
from instance_manager.state.snapshot import Snapshot
from instance_manager.v1.workload_pb2 import Workload

G = TypeVar("G", bound=Hashable)


class WorkloadIndex(Generic[G]):
    """Groups the live workloads by a function of each, reading only those that have changed.

    A workload for which the function returns None is left out. If it does so for every plain job,
    `only_special` spares reading those.
    """

    def __init__(
        self, group_of: Callable[[Workload], G | None], only_special: bool = False
    ) -> None:
        self._group_of, self._only_special = group_of, only_special
        self._follower = Follower()
        self._groups: dict[str, G] = {}  # by id
        self._members: dict[G, set[str]] = {}

    def at(self, snapshot: Snapshot) -> Mapping[G, Set[str]]:
        """The ids in each group that has any. Good until the next call."""
        with self._follower.advance(snapshot) as changes:
            for key in changes.special if self._only_special else changes.workloads:
                if (group := self._groups.pop(key, None)) is not None:
                    (ids := self._members[group]).remove(key)
                    if not ids:
                        del self._members[group]
                record = snapshot.workloads.get(key)
                if record and (group := self._group_of(record.value)) is not None:
                    self._groups[key] = group
                    self._members.setdefault(group, set()).add(key)
        return self._members
