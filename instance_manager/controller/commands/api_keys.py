"""API keys: tokens that only call services, and that members manage for themselves."""

from typing import Final

from instance_manager.common.errors import InvalidInput, NotFound, PermissionDenied
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.commands import tokens
from instance_manager.controller.commands.auth import Caller
from instance_manager.state.formats import FORMAT_FOR_API_KEYS
from instance_manager.state.snapshot import Snapshot, tokens_of
from instance_manager.state.transactions import Transaction, bump_guard, merged
from instance_manager.v1.cluster_pb2 import Token

MAX_KEYS_PER_NAME: Final = 100


def create(cluster: Cluster, name: str, caller: Caller) -> tuple[Token, str]:
    """Returns the key and its secret. An empty name means the caller's own."""
    key = tokens.checked_token(name or caller.name, Token.API_KEY)
    if key.name != caller.name and not caller.is_admin:
        raise PermissionDenied("only an admin may make a key for another name; leave the name out")
    key.of_admin = caller.is_admin and key.name == caller.name
    role = Token.ADMIN if caller.is_admin else Token.USER

    def decide(snapshot: Snapshot) -> tuple[Transaction, tuple[Token, str]]:
        tokens.check_room(snapshot)
        stored = [record.value for record in tokens_of(snapshot).values()]
        if not any(token.name == caller.name and token.role == role for token in stored):
            raise PermissionDenied("your access has just been revoked; ask an admin")
        holder = key.name, key.of_admin
        held = sum(t.role == Token.API_KEY and (t.name, t.of_admin) == holder for t in stored)
        if held >= MAX_KEYS_PER_NAME:
            raise InvalidInput(f"{key.name} has {held} API keys already; revoke one")
        saved, secret = tokens.new_token(key, caller.name, cluster.clock.time())
        guard = bump_guard(snapshot, tokens.GUARD)
        return merged([saved, guard, Transaction(FORMAT_FOR_API_KEYS)]), (key, secret)

    return cluster.change(decide)


def listed(snapshot: Snapshot, caller: Caller) -> dict[str, Token]:
    """The caller's own keys, or everyone's for an admin."""
    return {
        key: token
        for key, token in tokens.listed_tokens(snapshot).items()
        if token.role == Token.API_KEY
        if caller.is_admin or (token.name == caller.name and not token.of_admin)
    }


def revoke(cluster: Cluster, key_id: str, caller: Caller) -> list[Token]:
    def decide(snapshot: Snapshot) -> tuple[Transaction, list[Token]]:
        ended = {key: t for key, t in listed(snapshot, caller).items() if t.id == key_id}
        if not ended:
            # Not quoted, as it may be a secret that was given by mistake.
            raise NotFound("you have no API key with that id; `gim key list` shows them")
        return tokens.revocation(ended, caller.name, cluster.clock.time()), list(ended.values())

    return cluster.change(decide)
