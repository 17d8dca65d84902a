"""Tokens. The store holds only their hashes."""

import hashlib
import hmac
import re
import secrets
from typing import Final

from instance_manager.common.errors import InvalidInput, NotFound, WrongState
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.commands.auth import Caller
from instance_manager.state.events import SYSTEM, event
from instance_manager.state.instances.lifecycle import FINAL
from instance_manager.state.snapshot import Snapshot, tokens_of
from instance_manager.state.tables import TOKENS, copy_of
from instance_manager.state.transactions import Transaction, merged
from instance_manager.v1.cluster_pb2 import Token

# Revoking a name deletes all of its tokens in one commit, with an event for each.
MAX_TOKENS: Final = 50_000
_ID_LENGTH: Final = 12


def digest(secret: str) -> bytes:
    # The secrets are long and random, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).digest()


def checked_token(name: str, role: Token.Role.ValueType) -> Token:
    if role not in Token.Role.values() or not role:
        raise InvalidInput("the role must be user, viewer, admin, agent, gateway or api_key")
    # Names are parts of keys, with slashes and spaces between them.
    if not re.fullmatch(r"\w[\w.@:-]{0,127}", name, re.ASCII):
        raise InvalidInput(
            f"{name[:200]!r} cannot be a token's name; use 1 to 128 letters, digits or ._-@:"
        )
    return Token(name=name, role=role, node=name if role == Token.AGENT else "")


def create_token(cluster: Cluster, token: Token, actor: str) -> str:
    """Returns the secret, and fills in the token's time and id."""
    # A server makes its own tokens as it starts, when it has no snapshot and must not fail.
    if actor != SYSTEM and len(tokens_of(cluster.snapshots.get())) >= MAX_TOKENS:
        raise InvalidInput(f"there are {MAX_TOKENS:,} tokens already; revoke some")
    secret = f"gim_{secrets.token_urlsafe(32)}"
    key, token.created_at = digest(secret).hex(), cluster.clock.time()
    stored, token.id = TOKENS.put(key, token), key[:_ID_LENGTH]
    action = f"created as {token.id}, with the role {Token.Role.Name(token.role).lower()}"
    logged = event(token.created_at, actor, "token", token.name, action)
    cluster.storage.commit([stored, *logged.writes])
    return secret


def listed_tokens(snapshot: Snapshot) -> dict[str, Token]:
    """By key, oldest first."""
    listed = {key: copy_of(record.value) for key, record in tokens_of(snapshot).items()}
    for key, token in listed.items():
        token.id = key[:_ID_LENGTH]
    return dict(sorted(listed.items(), key=lambda item: item[1].created_at))


def revoke(cluster: Cluster, reference: str, caller: Caller) -> list[Token]:
    def decide(snapshot: Snapshot) -> tuple[Transaction, list[Token]]:
        listed = listed_tokens(snapshot)
        ended = {key: token for key, token in listed.items() if reference in (token.id, token.name)}
        if not ended:
            # Not quoted, as it may be a secret that was given by mistake.
            raise NotFound("no token has that id or name; `gim token list` shows them")
        if not any(t.role == Token.ADMIN for key, t in listed.items() if key not in ended):
            raise WrongState("that would leave no admin's token; create another first")
        now = cluster.clock.time()
        logged = (
            event(now, caller.name, "token", t.name, f"{t.id} revoked") for t in ended.values()
        )
        return merged([Transaction(tuple(map(TOKENS.delete, ended))), *logged]), list(
            ended.values()
        )

    return cluster.change(decide)


def stored_token(cluster: Cluster, secret: str) -> Token | None:
    """For a server that keeps no snapshot."""
    record = TOKENS.get(cluster.storage, digest(secret).hex())
    return record.value if record else None


def instance_token(cluster: Cluster, instance_id: str) -> str:
    """The token of a launched machine. It is derived from the cluster's secret, so that a launch
    which is retried is identical to the first try."""
    proof = hmac.new(cluster.secret, instance_id.encode(), hashlib.sha256).hexdigest()
    return f"gim.{instance_id}.{proof}"


def find_token(cluster: Cluster, snapshot: Snapshot, secret: str) -> Token | None:
    """A launched machine's token is good only while its instance lives."""
    instance_id = secret.removeprefix("gim.").rpartition(".")[0]
    if not (record := snapshot.instances.get(instance_id)):
        stored = tokens_of(snapshot).get(digest(secret).hex())
        return stored.value if stored else None
    is_right = hmac.compare_digest(digest(secret), digest(instance_token(cluster, instance_id)))
    if is_right and record.value.HasField("launch") and record.value.status not in FINAL:
        return Token(name=instance_id, role=Token.AGENT, instance_id=instance_id)
    return None
