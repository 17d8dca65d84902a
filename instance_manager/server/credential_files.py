"""The credentials that a server leaves in its data folder."""

import getpass
from pathlib import Path

from instance_manager.common.credentials import Credentials, load_credentials
from instance_manager.common.errors import InvalidInput
from instance_manager.common.files import write_private
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.tokens import create_token, find_token
from instance_manager.v1.cluster_pb2 import Token


def write_credentials(cluster: Cluster, folder: Path, addresses: tuple[str, ...], ca: str) -> None:
    """A token that the store still knows is kept, so copies of the files go on working."""
    files = {"admin.yaml": (Token.ADMIN, getpass.getuser()), "agent.yaml": (Token.AGENT, "agent")}
    for file, (role, name) in files.items():
        secret = _known_token(cluster, folder / file, role) or create_token(cluster, name, role)
        write_private(folder / file, Credentials(addresses, secret, ca).to_yaml().encode())


def _known_token(cluster: Cluster, path: Path, role: Token.Role.ValueType) -> str:
    try:
        secret = load_credentials(path).token
    except InvalidInput:
        return ""
    token = find_token(cluster.snapshots.get(), secret)
    return secret if token and token.role == role else ""
