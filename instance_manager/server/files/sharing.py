"""Telling whether this server's file store is the one that the whole cluster uses.

Equal paths may be different disks, and different paths the same one. So servers leave marks in
their file stores, and look for each other's.
"""

import contextlib
import hashlib
import threading
import time
from collections.abc import Callable, Collection
from typing import Final

from gim_storage import Storage
from instance_manager.common.errors import GimError, Unavailable, WrongState
from instance_manager.server.files.store import FileStore
from instance_manager.state.restore_pause import FILE_STORE, HAS_FILES
from instance_manager.state.tables import SERVERS, SERVERS_KEY, copy_of

_IN_USE: Final = "in-use"
_LOOK_SECONDS: Final = 0.25
# A running server looks at its entry twice a second.
ANSWER_SECONDS: Final = 3.0


def announce(
    store: FileStore, name: str, servers: Callable[[], Collection[str]], stop: threading.Event
) -> None:
    """Leave this server's mark, as soon as there is another server to look for it."""
    while True:
        with contextlib.suppress(GimError):
            if len(servers()) > 1:
                store.put(_mark_of(name), b"")
                return
        if stop.wait(_LOOK_SECONDS):
            return


class Sharing:
    """The checks that keep files from being stored where a later leader would not find them."""

    def __init__(self, storage: Storage, store: FileStore, name: str) -> None:
        self._storage, self._store, self._name = storage, store, name
        self._asking = threading.Lock()

    def check_writable(self) -> None:
        """Raise WrongState unless every running server has this file store, and it is the
        cluster's."""
        listed = SERVERS.get(self._storage, SERVERS_KEY)
        for other in sorted(listed.value.by_name if listed else ()):
            # One that has only just started leaves its mark while it is being asked.
            if self._lacks_mark(other) and self._is_running(other) and self._lacks_mark(other):
                raise WrongState(
                    f"--upload and --keep need a file store that all servers share, and the server "
                    f"{other} has another; ask an admin to set `files.store` on each to the same "
                    f"bucket or shared folder"
                )
        if not self._is_the_clusters():
            raise WrongState(self._not_the_clusters())

    def check_readable(self) -> None:
        """Raise Unavailable if a file that is missing here may well be in another file store."""
        if not self._is_the_clusters():
            raise Unavailable(self._not_the_clusters())

    def claim(self) -> None:
        """Record that the cluster's files are here. Call it before acknowledging any."""
        if not FILE_STORE.get(self._storage, HAS_FILES):
            self._store.put(_IN_USE, b"")
            self._storage.commit([FILE_STORE.put(HAS_FILES, "")], [])

    def _lacks_mark(self, server: str) -> bool:
        return server != self._name and self._store.size(_mark_of(server)) is None

    def _is_running(self, server: str) -> bool:
        """A server that crashed stays listed, even if it now runs under another name. Only the
        first call waits for such a one, as the question then stays unanswered in its entry."""
        with self._asking:
            while True:
                record = SERVERS.get(self._storage, SERVERS_KEY)
                if not record or not self._has_answered(server):
                    return False
                (listed := copy_of(record.value)).by_name[server].unanswered = True
                unchanged = SERVERS.at(SERVERS_KEY, record.version)
                if self._storage.commit([SERVERS.put(SERVERS_KEY, listed)], [unchanged]).success:
                    break
            deadline = time.monotonic() + ANSWER_SECONDS
            while time.monotonic() < deadline:
                time.sleep(_LOOK_SECONDS)
                if self._has_answered(server):
                    return True
            return False

    def _has_answered(self, server: str) -> bool:
        record = SERVERS.get(self._storage, SERVERS_KEY)
        entry = record.value.by_name.get(server) if record else None
        return entry is not None and not entry.unanswered

    def _is_the_clusters(self) -> bool:
        return not FILE_STORE.get(self._storage, HAS_FILES) or self._store.size(_IN_USE) is not None

    def _not_the_clusters(self) -> str:
        return (
            "the cluster's files are in another file store than this server's; ask an admin to set "
            "`files.store` to that one, or to copy all of it here, or if it is lost, to create the "
            f"empty file {self._store.location}/{_IN_USE}"
        )


def _mark_of(server: str) -> str:
    return f"server-{hashlib.sha256(server.encode()).hexdigest()[:16]}"
