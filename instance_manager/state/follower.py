"""Keeping a cache in step with snapshots, at the cost of only what has changed."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from instance_manager.state.snapshot import Changes, Snapshot, changes_between, no_changes


class Update(NamedTuple):
    """The keys that a cache must read again. A key that the snapshot lacks has been deleted."""

    workloads: set[str]
    nodes: set[str]
    instances: set[str]
    # The nodes whose guard, any of whose replicas, or whose owed files changed.
    claimed: set[str]
    # `workloads` without the plain jobs, which wait for no other work, keep no files, and have not
    # been flagged as idle. One that has just become plain is listed, and after a reset all are.
    special: set[str]
    # Whether the sets hold every key, because what changed is not known.
    is_reset: bool


class Follower:
    """Tells one cache which records have changed since it last caught up.

    When that is not known, every record counts as changed, those that have gone included. This
    happens at the first call, after the store was restored, and after the cache's own code has
    raised. A cache therefore needs no recovery of its own.
    """

    def __init__(self) -> None:
        # The snapshot that the cache reflects; None if it reflects none in full.
        self.snapshot: Snapshot | None = None
        # While `snapshot` is None: the keys that the cache may still hold.
        self._leftovers = no_changes()

    @contextlib.contextmanager
    def advance(self, snapshot: Snapshot) -> Iterator[Update]:
        """Update the cache inside the `with` block. The sets are the caller's to change."""
        if changes := changes_between(self.snapshot, snapshot):
            update = Update(*changes, False)
        else:
            self.reset()
            update = Update(*_with_keys_of(snapshot, self._leftovers), True)
        try:
            yield update
        except BaseException:
            self.reset()
            self._leftovers = _with_keys_of(snapshot, self._leftovers)
            raise
        self.snapshot = snapshot
        if update.is_reset:
            self._leftovers = no_changes()

    def reset(self) -> None:
        """Make the next update list every record."""
        if self.snapshot:
            self._leftovers = _with_keys_of(self.snapshot, self._leftovers)
            self.snapshot = None


def _with_keys_of(snapshot: Snapshot, keys: Changes) -> Changes:
    nodes = keys.nodes.union(snapshot.nodes)
    workloads = keys.workloads.union(snapshot.workloads)
    instances = keys.instances.union(snapshot.instances)
    return Changes(workloads, nodes, instances, set(nodes), set(workloads))
