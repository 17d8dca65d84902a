"""Deleting an owner's files at their own request, which is their way back under their limit."""

import contextlib
import time
from typing import Final

from instance_manager.common.errors import NotFound, WrongState
from instance_manager.controller.cluster import Cluster
from instance_manager.server.files.access import trees_of
from instance_manager.server.files.keys import CHUNKS, TREES, Owner, chunk_key, owner_of
from instance_manager.server.files.trees import Trees, charge
from instance_manager.state.events import event
from instance_manager.state.restore_pause import PRUNES, is_paused
from instance_manager.state.snapshot import unreadable_records
from instance_manager.state.transactions import Transaction, merged

# What was used this recently may belong to a submit that is not yet committed.
RECENT_SECONDS: Final = 60.0
# How far the file store's clock may be behind the server's.
_SKEW_SECONDS: Final = 900


def prune(owner: Owner, cluster: Cluster, trees: Trees, actor: str, older_than: float) -> int:
    """Delete the trees that no unfinished workload names and that were last used this many seconds
    ago, and then the chunks that no remaining tree has. Returns the bytes freed."""
    recently, now = time.monotonic() - RECENT_SECONDS, cluster.clock.time()
    snapshot = cluster.snapshots.get()
    if is_paused(cluster.storage) or unreadable_records(snapshot):
        raise WrongState(
            "the store was restored or has damaged records, so it may not name every file in use; "
            "ask an admin to run `gim check`, and `gim resume` after a restore"
        )
    trees.sharing.check_readable()
    live = [one.value for one in snapshot.workloads.values() if owner_of(one.value) == owner]
    named = set[str]().union(*map(trees_of, live))
    cutoff = now - older_than
    # A node may have stored kept files that it has not yet reported.
    for workload in live:
        if workload.spec.keep and (workload.replicas or workload.owed):
            since = min([now, *(files.ended_at for files in workload.owed)])
            cutoff = min(cutoff, since - _SKEW_SECONDS)

    listed = list(trees.store.list(f"{TREES}/{owner}"))
    old = [one.key for one in listed if one.modified < cutoff and _id_of(one.key) not in named]
    # The commit also confirms that this server still leads.
    logged = event(now, actor, "files", actor, "pruned")
    cluster.change(lambda _: (merged([logged, Transaction((PRUNES.put(owner, ""),))]), None))
    gone = set(trees.delete(owner, old, recently))
    freed = sum(charge(one.size) for one in listed if one.key in gone)

    unused = {one.key: one.size for one in trees.store.list(f"{CHUNKS}/{owner}")}
    for kept in (one.key for one in listed if one.key not in gone):
        with contextlib.suppress(NotFound):  # A tree that is gone or damaged needs no chunks.
            for ref in trees.get_tree(owner, _id_of(kept)).chunks:
                unused.pop(chunk_key(owner, ref.sha256), None)
    cluster.check_identity()  # This read raises if the term has ended meanwhile.
    return freed + sum(charge(unused[key]) for key in trees.delete(owner, unused, recently))


def _id_of(key: str) -> str:
    return key.rpartition("/")[2]
