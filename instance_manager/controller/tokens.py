"""Tokens. The store holds only their hashes."""

import hashlib
import hmac
import secrets

from instance_manager.controller.cluster import Cluster
from instance_manager.reconciler.census import FINAL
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


def instance_token(cluster: Cluster, instance_id: str) -> str:
    """Derived rather than drawn, so that a launch which is tried again is identical."""
    proof = hmac.new(cluster.secret, instance_id.encode(), hashlib.sha256).hexdigest()
    return f"gim.{instance_id}.{proof}"


def find_token(cluster: Cluster, snapshot: Snapshot, secret: str) -> Token | None:
    """A launched machine's token is good only while its instance lives."""
    instance_id = secret.removeprefix("gim.").rpartition(".")[0]
    if not (record := snapshot.instances.get(instance_id)):
        return token_of(snapshot, digest(secret).hex())
    is_right = hmac.compare_digest(digest(secret), digest(instance_token(cluster, instance_id)))
    if is_right and record.value.HasField("launch") and record.value.status not in FINAL:
        return Token(name=instance_id, role=Token.AGENT, instance_id=instance_id)
    return None
