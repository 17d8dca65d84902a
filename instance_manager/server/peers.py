"""The servers that share a store. Each lists itself there, so that credentials name them all."""

import contextlib
from collections.abc import Callable

from gim_storage import StorageError
from instance_manager.common.credentials import Credentials
from instance_manager.controller.cluster import Cluster
from instance_manager.state.tables import SERVERS, SERVERS_KEY, version_of
from instance_manager.v1.cluster_pb2 import Servers


class Peers:
    """Lists this server in the store, and learns the addresses of the others from there."""

    def __init__(self, cluster: Cluster, name: str, own: Credentials, is_complete: bool) -> None:
        """`is_complete` says that the operator has listed all of the addresses."""
        self._cluster, self._name, self._is_complete = cluster, name, is_complete
        self._entry = Servers.Server(addresses=own.addresses, ca=own.ca)
        # How to reach the servers, this one first. It has no token.
        self.contact = own
        self.names = frozenset({name})

    def refresh(self) -> bool:
        """Returns whether `contact` has changed."""
        servers = self._edit(lambda listed: listed.by_name[self._name].CopyFrom(self._entry))
        self.names = frozenset(servers.by_name)
        # A credentials file has one authority, or none, for all of its addresses.
        others = (s for _, s in sorted(servers.by_name.items()) if s.ca == self._entry.ca)
        named = [self._entry, *(() if self._is_complete else others)]
        addresses = tuple(dict.fromkeys(address for one in named for address in one.addresses))
        before, self.contact = self.contact, Credentials(addresses, "", self._entry.ca)
        return before != self.contact

    def leave(self) -> None:
        with contextlib.suppress(StorageError):
            self._edit(lambda listed: listed.by_name.pop(self._name, None))

    def _edit(self, edit: Callable[[Servers], object]) -> Servers:
        while True:
            record, servers = SERVERS.get(self._cluster.storage, SERVERS_KEY), Servers()
            servers.MergeFrom(record.value if record else Servers())
            edit(servers)
            if record and servers == record.value:
                return servers
            self._cluster.check_identity()  # A restore needs an emptied store to stay empty.
            unchanged = SERVERS.at(SERVERS_KEY, version_of(record))
            if self._cluster.storage.commit(
                [SERVERS.put(SERVERS_KEY, servers)], [unchanged]
            ).success:
                return servers
