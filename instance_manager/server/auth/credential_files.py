"""The credentials that a server leaves in its data folder."""

import contextlib
import dataclasses
import os
import pwd
import threading
from pathlib import Path
from typing import Final

from gim_storage import StorageError
from instance_manager.common.credentials import load_credentials
from instance_manager.common.errors import InvalidInput
from instance_manager.common.files import write_private
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.commands.tokens import create_token, stored_token
from instance_manager.server.peers import Peers
from instance_manager.state.events import SYSTEM
from instance_manager.v1.cluster_pb2 import Token

_LOOK_SECONDS: Final = 0.5


class CredentialFiles:
    """Writes admin.yaml, agent.yaml and gateway.yaml, and keeps their server addresses current."""

    def __init__(self, cluster: Cluster, folder: Path, peers: Peers) -> None:
        """A token that the store still knows is kept, so copies of the files go on working."""
        holders = {
            folder / "agent.yaml": Token(name="agent", role=Token.AGENT),
            folder / "gateway.yaml": Token(name="gateway", role=Token.GATEWAY),
            folder / "admin.yaml": Token(name=_account(), role=Token.ADMIN),
        }
        self._secrets = {
            path: _known_secret(cluster, path, token.role) or create_token(cluster, token, SYSTEM)
            for path, token in holders.items()
        }
        self._peers = peers
        peers.refresh()

    def write(self) -> None:
        for path, secret in self._secrets.items():
            credentials = dataclasses.replace(self._peers.contact, token=secret)
            write_private(path, credentials.to_yaml().encode())

    def follow(self, stop: threading.Event) -> None:
        """Keep their lists of addresses up to date."""
        while not stop.wait(_LOOK_SECONDS):
            with contextlib.suppress(StorageError, OSError):
                if self._peers.refresh():
                    self.write()


def _account() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # Containers often run under a bare number.
        return "admin"


def _known_secret(cluster: Cluster, path: Path, role: Token.Role.ValueType) -> str:
    try:
        secret = load_credentials(path).token
    except InvalidInput:
        return ""
    token = stored_token(cluster, secret)
    return secret if token and token.role == role else ""
