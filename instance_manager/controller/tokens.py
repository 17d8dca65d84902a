"""Tokens. The store holds only their hashes."""

import hashlib
import secrets

from instance_manager.controller.cluster import Cluster
from instance_manager.state.snapshot import Snapshot, token_of
from instance_manager.state.tables import TOKENS
from instance_manager.v1.cluster_pb2 import Token


def digest(secret: str) -> bytes:
    # The secrets are long and random, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).digest()


def create_token(cluster: Cluster, name: str, role: Token.Role.ValueType) -> str:
    secret = f"gim_{secrets.token_urlsafe(32)}"
    token = Token(name=name, role=role, created_at=cluster.clock.time())
    cluster.storage.commit([TOKENS.put(digest(secret).hex(), token)])
    return secret


def find_token(snapshot: Snapshot, secret: str) -> Token | None:
    return token_of(snapshot, digest(secret).hex())
