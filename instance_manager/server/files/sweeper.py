"""Deleting the trees and chunks that nothing has named or used for `files.keep_unused`."""

import contextlib
import functools
import json
import logging
import threading
from collections.abc import Callable, Mapping
from typing import Final

from gim_storage import ABSENT, NoResetSince, StorageError
from instance_manager.common.errors import GimError, Unavailable
from instance_manager.controller.cluster import Cluster, random_id
from instance_manager.server.files.expiry import Age, Ages, Holdings, aged, plan_expiry
from instance_manager.server.files.keys import CHUNKS, TREES, Owner, chunk_key, tree_key
from instance_manager.server.files.references import ReferenceReader, References
from instance_manager.server.files.trees import Trees
from instance_manager.server.files.verifying import read_trees
from instance_manager.state.restore_pause import FILE_STORE, LEDGER, LOCATION, is_paused
from instance_manager.state.tables import BEAT

log = logging.getLogger(__name__)

# A ledger holds the ages, so that they outlast a restart. A restored store has the cluster's id
# but a ledger of its own, by which it and the original see that they share a file store.
LEDGERS: Final = "ledgers"
_SWEEPS_IN_A_WAIT: Final = 8
_LONGEST_PERIOD_SECONDS: Final = 900.0
_FIRST_SWEEP_SECONDS: Final = 60.0
_BATCH: Final = 32
# No standby takes over this soon after a heartbeat.
_SURE_SECONDS: Final = 2.0
# `Trees` remembers uses for this long.
_REMEMBERED_SECONDS: Final = 86_400


class Sweeper:
    """Sweeps the file store for one term of a leader. `cluster` is on the term's fenced store."""

    def __init__(self, cluster: Cluster, trees: Trees, references: ReferenceReader) -> None:
        self._cluster, self._trees, self._references = cluster, trees, references
        self._storage, self._store = cluster.storage, trees.store
        self._wait = trees.limits.keep_unused
        self.period = min(self._wait / _SWEEPS_IN_A_WAIT, _LONGEST_PERIOD_SECONDS)
        # By owner, and under LEDGERS for the other stores' ledgers. None until they are loaded.
        self._ages: dict[str, Ages] | None = None
        self._swept_at: float | None = None
        # For the owners who had nothing unreferenced: a hash of what they had.
        self._tidy: dict[Owner, int] = {}
        # Why nothing is being deleted, for `gim check`.
        self.obstacle = ""

    def run(self, stop: threading.Event) -> None:
        with contextlib.suppress(GimError, StorageError):
            self._record_location()
        pause = min(self.period, _FIRST_SWEEP_SECONDS)
        while not stop.wait(pause):
            pause = self.period
            try:
                self._record_location()
                self.sweep(stop.is_set)
            except (GimError, StorageError):
                pass  # Both stores report their own failures, and the next sweep tries again.
            except Exception as error:
                log.exception("cannot delete unused files")
                self.obstacle = f"the sweep failed with {error!r}"

    def sweep(self, should_stop: Callable[[], bool] = lambda: False) -> None:
        """It looks at one owner at a time, and reads no record unless there are files."""
        self._store.remove_drafts(self._wait)
        owners = sorted({Owner(n) for kind in (TREES, CHUNKS) for n in self._store.folders(kind)})
        if not owners:
            self.obstacle = ""
            return
        ledger, now = self._own_ledger(), self._cluster.clock.monotonic()
        # A server that was frozen or cut off has not been watching.
        step = 0 if self._swept_at is None else min(now - self._swept_at, 2 * self.period)
        before = self._load(ledger) if self._ages is None else self._ages
        snapshot = self._cluster.snapshots.get()
        if is_paused(self._storage):
            self._save(ledger, {})
            return
        references = self._references.read(snapshot)

        confirm = functools.partial(self._confirm, snapshot.version, should_stop)
        listed = {one.key: one.modified for one in self._store.list(LEDGERS) if one.key != ledger}
        others = aged(before.get(LEDGERS, {}), listed, step)
        self.obstacle = _obstacle(references, before.get(LEDGERS, {}), others)
        is_held = references.unreadable or any(a.seconds <= self._wait for a in others.values())
        ages: dict[str, Ages] = {} if is_held else {one: before.get(one, {}) for one in owners}
        ages[LEDGERS] = others
        self._swept_at, self._ages = None, ages
        used_since = now - min(self._wait, _REMEMBERED_SECONDS)
        for owner in () if is_held else owners:
            if should_stop():
                return
            with contextlib.suppress(Unavailable):  # One owner's failure holds up no other.
                holdings = self._holdings(owner, references)
                plan = plan_expiry(holdings, ages[owner], step, self._wait)
                ages[owner] = plan.ages
                if self._delete(owner, plan.trees, used_since, confirm):
                    self._delete(owner, plan.chunks, used_since, confirm)
        # From the end, as what this sweep saw last must not be taken for older than it is.
        self._swept_at = self._cluster.clock.monotonic()
        if others and not is_held:
            self._store.delete(others, confirm())
        self._save(ledger, ages)

    def _confirm(self, version: int, should_stop: Callable[[], bool]) -> Callable[[], None]:
        """Commit a heartbeat. Returns a guard that raises once a standby might have taken over."""
        clock = self._cluster.clock
        sure_until = clock.monotonic() + _SURE_SECONDS
        is_confirmed = self._storage.commit([BEAT], [NoResetSince(version)]).success

        def guard() -> None:
            if not is_confirmed or should_stop() or clock.monotonic() > sure_until:
                raise Unavailable("this server may no longer lead")

        return guard

    def _holdings(self, owner: Owner, references: References) -> Holdings:
        trees, chunks = (
            {one.key: one.modified for one in self._store.list(f"{kind}/{owner}")}
            for kind in (TREES, CHUNKS)
        )
        named = {tree_key(owner, key): one for key, one in references.trees.get(owner, {}).items()}
        summary = hash(frozenset([*trees, *chunks])) ^ hash((frozenset(named),))
        debts = references.debts.get(owner, ())
        if self._tidy.get(owner) == summary:
            return Holdings({}, {}, (), (), {}, debts)
        is_lost = any(k not in trees and not references.may_be_pruned(named[k]) for k in named)
        needed: set[str] = set()
        contents = {}
        for key, tree in read_trees(self._store, sorted(trees)):
            if tree is None:
                is_lost = is_lost or key in named
            elif key in named:
                needed.update(chunk_key(owner, ref.sha256) for ref in tree.chunks)
            else:
                contents[key] = {chunk_key(owner, ref.sha256) for ref in tree.chunks}
        if trees.keys() <= named.keys() and chunks.keys() <= needed:
            self._tidy[owner] = summary
        return Holdings(trees, chunks, named, None if is_lost else needed, contents, debts)

    def _delete(
        self,
        owner: Owner,
        keys: list[str],
        used_since: float,
        confirm: Callable[[], Callable[[], None]],
    ) -> bool:
        """Returns whether all of them went."""
        batches = (keys[first : first + _BATCH] for first in range(0, len(keys), _BATCH))
        gone = sum(len(self._trees.delete(owner, some, used_since, confirm)) for some in batches)
        return gone == len(keys)

    def _own_ledger(self) -> str:
        while not (name := FILE_STORE.get(self._storage, LEDGER)):
            unnamed = FILE_STORE.at(LEDGER, ABSENT)
            self._storage.commit([FILE_STORE.put(LEDGER, random_id())], [unnamed])
        return f"{LEDGERS}/{name.value}"

    def _load(self, ledger: str) -> dict[str, Ages]:
        """A ledger that is lost or damaged only makes everything wait afresh."""
        try:
            return {
                owner: {key: Age(*map(float, age)) for key, age in ages.items()}
                for owner, ages in json.loads(self._store.get(ledger) or b"{}").items()
            }
        except (ValueError, TypeError, AttributeError):
            return {}

    def _save(self, ledger: str, ages: Mapping[str, Ages]) -> None:
        """A full disk refuses this, and must still be swept."""
        self._cluster.check_identity()  # This read raises if the term is over.
        with contextlib.suppress(GimError):
            self._store.put(ledger, json.dumps({k: v for k, v in ages.items() if v}).encode())

    def _record_location(self) -> None:
        """`gim backup` reads no config file, and finds the file store by this."""
        recorded, configured = FILE_STORE.get(self._storage, LOCATION), self._trees.limits.store
        if (recorded.value if recorded else "") != configured:
            self._storage.commit([FILE_STORE.put(LOCATION, configured)])


def _obstacle(references: References, before: Ages, other_ledgers: Ages) -> str:
    if references.unreadable:
        return f"the record {references.unreadable[0]} is damaged, and might name any of them"
    # The ledger of an original that a restore has replaced just stays as it is, until it goes.
    if any(
        key in before and age.modified != before[key].modified for key, age in other_ledgers.items()
    ):
        return (
            "a restored copy of this cluster and its original both use this file store; stop one, "
            "or give it another `files.store`"
        )
    return ""
