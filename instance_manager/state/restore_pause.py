"""A store that was restored from a backup may not know of every machine, so it starts paused."""

from typing import Final

from gim_storage import Storage, Write
from instance_manager.state.events import event
from instance_manager.state.tables import LEADER, SERVERS, SERVERS_KEY, TERM_KEY, TextTable

_PAUSES: Final = TextTable("pauses")
_RESTORED: Final = "restored"
# This key is set once files have been stored, so that an empty file store is known to be wrong.
FILE_STORE: Final = TextTable("file_store")
HAS_FILES: Final = "has_files"
LOCATION: Final = "location"  # the leader's `files.store`
LEDGER: Final = "ledger"  # the name under which this store's leaders keep unused files' ages
# By owner. Workloads that finished before an entry's version may have had their files pruned.
PRUNES: Final = TextTable("prunes")


def restoring_writes() -> list[Write]:
    """The writes that go with a restore. They pause the store, and forget the leader, the
    servers and the file store of the store that was backed up."""
    forgotten = LEADER.delete(TERM_KEY), SERVERS.delete(SERVERS_KEY), FILE_STORE.delete(HAS_FILES)
    return [_PAUSES.put(_RESTORED, ""), *forgotten, FILE_STORE.delete(LEDGER)]


def is_paused(storage: Storage) -> bool:
    return _PAUSES.get(storage, _RESTORED) is not None


def resume(storage: Storage, actor: str, now: float) -> bool:
    """Returns whether it was paused."""
    logged = event(now, actor, "pool", "*", "resumed after a restore")
    return (
        is_paused(storage) and storage.commit([_PAUSES.delete(_RESTORED), *logged.writes]).success
    )
