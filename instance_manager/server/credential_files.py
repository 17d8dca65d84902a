"""The credentials that a server leaves in its data folder."""

import os
import pwd
from pathlib import Path

from instance_manager.common.credentials import Credentials, load_credentials
from instance_manager.common.errors import InvalidInput
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.tokens import create_token, find_token
from instance_manager.v1.cluster_pb2 import Token


def credential_files(
    cluster: Cluster, folder: Path, addresses: tuple[str, ...], ca: str
) -> dict[Path, Credentials]:
    """A token that the store still knows is kept, so copies of the files go on working."""
    holders = {
        folder / "agent.yaml": (Token.AGENT, "agent"),
        folder / "admin.yaml": (Token.ADMIN, _account()),
    }
    return {
        path: Credentials(
            addresses, _known_token(cluster, path, role) or create_token(cluster, name, role), ca
        )
        for path, (role, name) in holders.items()
    }


def _account() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # Containers often run under a bare number.
        return "admin"


def _known_token(cluster: Cluster, path: Path, role: Token.Role.ValueType) -> str:
    try:
        secret = load_credentials(path).token
    except InvalidInput:
        return ""
    token = find_token(cluster, cluster.snapshots.get(), secret)
    return secret if token and token.role == role else ""
