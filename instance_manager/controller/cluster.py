"""One cluster in one store: its identity, its snapshots, and how a caller's change commits."""

import contextlib
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Final, TypeVar

from gim_storage import ABSENT, LimitExceeded, Storage, UnusableStore
from instance_manager.common.cancellation import check_cancelled
from instance_manager.common.clock import Clock
from instance_manager.common.errors import Unavailable
from instance_manager.state.snapshot import Snapshot, SnapshotCache
from instance_manager.state.tables import CLUSTER, copy_of
from instance_manager.state.transactions import Transaction, commit_transactions, merged
from instance_manager.v1 import cluster_pb2

T = TypeVar("T")

IDENTITY_KEY: Final = "identity"
# Each conflict means that another writer made progress, so this many in a row is a fault.
MAX_TRIES: Final = 100
_ID_BYTES: Final = 8


def random_id() -> str:
    return secrets.token_hex(_ID_BYTES)


def random_ids(count: int) -> list[str]:
    """Each call to the system for random bytes gives up the GIL, so this makes only one."""
    return secrets.token_bytes(_ID_BYTES * count).hex(" ", _ID_BYTES).split()


class Cluster:
    """One cluster's handle on the store: its id and secret, its snapshots, and `change`.

    Making one on an empty store creates the cluster.
    """

    def __init__(self, storage: Storage, clock: Clock = time) -> None:
        self.storage, self.clock = storage, clock
        while not (identity := CLUSTER.get(storage, IDENTITY_KEY)):
            created = CLUSTER.put(
                IDENTITY_KEY, cluster_pb2.Cluster(id=random_id(), secret=secrets.token_bytes(32))
            )
            storage.commit([created], [CLUSTER.at(IDENTITY_KEY, ABSENT)])
        self.id, self.secret = identity.value.id, identity.value.secret
        self.snapshots = SnapshotCache(self.id, storage)

    def check_identity(self) -> None:
        """Raises if the store was emptied or replaced.

        An emptied store looks like a fleet with no work, and acting on that would stop every job.
        """
        identity = CLUSTER.get(self.storage, IDENTITY_KEY)
        if not identity or identity.value.id != self.id:
            raise self._emptied()

    def amend(self, edit: Callable[[cluster_pb2.Cluster], None]) -> cluster_pb2.Cluster:
        """Edit the cluster's own record. It needs no snapshot, so a standby can do it."""
        while record := CLUSTER.get(self.storage, IDENTITY_KEY):
            edit(draft := copy_of(record.value))
            saved, unchanged = (
                CLUSTER.put(IDENTITY_KEY, draft),
                CLUSTER.at(IDENTITY_KEY, record.version),
            )
            if draft == record.value or self.storage.commit([saved], [unchanged]).success:
                return draft
        raise self._emptied()

    def _emptied(self) -> UnusableStore:
        return UnusableStore(
            f"the store no longer holds cluster {self.id}: it was emptied or replaced; restore "
            "a backup into it, or restart the server to begin a new cluster"
        )

    def change(self, decide: Callable[[Snapshot], tuple[Transaction, T]]) -> T:
        """Commit the transaction that `decide` makes from a fresh snapshot.

        After a conflict, `decide` is called again with a newer snapshot. If the caller has left
        before the commit begins, nothing is stored.
        """
        for _ in range(MAX_TRIES):
            snapshot = self.snapshots.get()
            transaction, result = decide(snapshot)
            check_cancelled()
            if not transaction.writes or commit_transactions(self.storage, snapshot, [transaction]):
                return result
        raise Unavailable("the records kept changing, and nothing was stored; try again")

    def change_each(
        self, decide: Callable[[Snapshot], tuple[Sequence[Transaction], Transaction, T]]
    ) -> T:
        """Like `change`, for a change to many records that must be possible however large and busy
        they are, such as cancelling an array.

        `decide` gives a transaction for each record that has yet to change, and the event that
        tells of them all. They land in one commit if they can. Otherwise they land in several, and
        only those that conflict are decided again.
        """
        has_begun = False
        for tries in range(MAX_TRIES):
            snapshot = self.snapshots.get()
            transactions, event, result = decide(snapshot)
            if not transactions and not has_begun:
                return result
            whole = [merged([*transactions, event])]
            if len(transactions) <= 1:
                if commit_transactions(self.storage, snapshot, whole):
                    return result
                continue
            with contextlib.suppress(LimitExceeded):
                if not tries and commit_transactions(self.storage, snapshot, whole):
                    return result
            landed = commit_transactions(self.storage, snapshot, transactions)
            if landed == len(transactions):
                commit_transactions(self.storage, snapshot, [event])
                return result
            has_begun = has_begun or landed > 0
        raise Unavailable("the records kept changing, and not all were stored; try again")
