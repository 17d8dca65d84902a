"""Tokens. The store holds only their hashes."""

import functools
import hashlib
import hmac
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final

from gim_storage import MAX_KEY_BYTES
from instance_manager.common.errors import InvalidInput, NotFound, WrongState
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.commands.auth import Caller
from instance_manager.controller.commands.job_tokens import (
    JOB_PREFIX,
    WorkloadLookup,
    find_job_token,
)
from instance_manager.state.events import SYSTEM, event
from instance_manager.state.instances.lifecycle import FINAL
from instance_manager.state.limits.names import is_token_name
from instance_manager.state.snapshot import Snapshot, tokens_of
from instance_manager.state.tables import TOKENS, WORKLOADS, InstanceTable, Record, Table, copy_of
from instance_manager.state.transactions import Transaction, bump_guard, merged
from instance_manager.v1.cluster_pb2 import Token
from instance_manager.v1.instance_pb2 import Instance

# Revoking a name deletes all of its tokens in one commit, with an event for each.
MAX_TOKENS: Final = 50_000
# Revoking tokens and making an API key both rewrite this guard, so that no key outlives its maker's
# access in a race. No node's name has a space.
GUARD: Final = "all tokens"
_ID_LENGTH: Final = 12


def digest(secret: str) -> bytes:
    # The secrets are long and random, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).digest()


def checked_token(name: str, role: Token.Role.ValueType) -> Token:
    if role not in Token.Role.values() or role in (Token.ROLE_UNSPECIFIED, Token.JOB):
        raise InvalidInput("the role must be user, viewer, admin, agent, gateway or api_key")
    if not is_token_name(name):
        raise InvalidInput(
            f"{name[:200]!r} cannot be a token's name; use 1 to 128 letters, digits or ._-@:"
        )
    return Token(name=name, role=role, node=name if role == Token.AGENT else "")


def check_room(snapshot: Snapshot) -> None:
    if len(tokens_of(snapshot)) >= MAX_TOKENS:
        raise InvalidInput(f"there are {MAX_TOKENS:,} tokens already; revoke some")


def new_token(token: Token, actor: str, now: float) -> tuple[Transaction, str]:
    """What stores the token, and its secret. Fills in the token's time and id."""
    secret = f"gim_{secrets.token_urlsafe(32)}"
    key, token.created_at, token.id = digest(secret).hex(), now, ""
    stored, token.id = TOKENS.put(key, token), key[:_ID_LENGTH]
    action = f"created as {token.id}, with the role {Token.Role.Name(token.role).lower()}"
    return merged([Transaction((stored,)), event(now, actor, "token", token.name, action)]), secret


def create_token(cluster: Cluster, token: Token, actor: str) -> str:
    """Returns the secret, and fills in the token's time and id."""
    # A server makes its own tokens as it starts, when it has no snapshot and must not fail.
    if actor != SYSTEM:
        check_room(cluster.snapshots.get())
    saved, secret = new_token(token, actor, cluster.clock.time())
    cluster.storage.commit(saved.writes)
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
        ended |= _orphaned_keys(listed, ended)
        deleted = revocation(ended, caller.name, cluster.clock.time())
        return merged([deleted, bump_guard(snapshot, GUARD)]), list(ended.values())

    return cluster.change(decide)


def revocation(ended: Mapping[str, Token], actor: str, now: float) -> Transaction:
    logged = (event(now, actor, "token", t.name, f"{t.id} revoked") for t in ended.values())
    return merged([Transaction(tuple(map(TOKENS.delete, ended))), *logged])


def _orphaned_keys(listed: Mapping[str, Token], ended: Mapping[str, Token]) -> dict[str, Token]:
    """The API keys of the members who lose their last token."""

    def members(tokens: Iterable[Token]) -> set[tuple[str, bool]]:
        people = (t for t in tokens if t.role in (Token.USER, Token.ADMIN))
        return {(token.name, token.role == Token.ADMIN) for token in people}

    left = members(token for key, token in listed.items() if key not in ended)
    gone = members(ended.values()) - left
    # Another admin may have made keys for an admin's name.
    gone |= {(name, False) for name, is_admin in gone if is_admin} - left
    return {
        key: token
        for key, token in listed.items()
        if token.role == Token.API_KEY and (token.name, token.of_admin) in gone
    }


def stored_token(cluster: Cluster, secret: str) -> Token | None:
    record = TOKENS.get(cluster.storage, digest(secret).hex())
    return record.value if record else None


def instance_token(cluster: Cluster, instance_id: str) -> str:
    """The token of a launched machine. It is derived from the cluster's secret, so that a launch
    which is retried is identical to the first try."""
    proof = hmac.new(cluster.secret, instance_id.encode(), hashlib.sha256).hexdigest()
    return f"gim.{instance_id}.{proof}"


def find_token(cluster: Cluster, snapshot: Snapshot, secret: str) -> Token | None:
    return _find_token(
        cluster, secret, snapshot.workloads.get, snapshot.instances.get, tokens_of(snapshot).get
    )


def find_token_in_store(cluster: Cluster, secret: str) -> Token | None:
    """For a standby, which keeps no snapshot."""

    def read(table: Table[Any], key: str) -> Record[Any] | None:
        return table.get(cluster.storage, key) if 0 < len(key.encode()) <= MAX_KEY_BYTES else None

    tables = WORKLOADS, InstanceTable(cluster.id), TOKENS
    return _find_token(cluster, secret, *(functools.partial(read, table) for table in tables))


def _find_token(
    cluster: Cluster,
    secret: str,
    workload_of: WorkloadLookup,
    instance_of: Callable[[str], Record[Instance] | None],
    token_of: Callable[[str], Record[Token] | None],
) -> Token | None:
    """A launched machine's token is good only while its instance lives."""
    if secret.startswith(JOB_PREFIX):
        return find_job_token(cluster.secret, workload_of, secret)
    instance_id = secret.removeprefix("gim.").rpartition(".")[0]
    if not (record := instance_of(instance_id)):
        stored = token_of(digest(secret).hex())
        return stored.value if stored else None
    is_right = hmac.compare_digest(digest(secret), digest(instance_token(cluster, instance_id)))
    if is_right and record.value.HasField("launch") and record.value.status not in FINAL:
        return Token(name=instance_id, role=Token.AGENT, instance_id=instance_id)
    return None
