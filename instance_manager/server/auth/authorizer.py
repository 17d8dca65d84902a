"""Checking each call's token, and ending the calls of a token that is revoked."""

import asyncio
import contextlib
import contextvars
import math
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Final, TypeVar

from instance_manager.common.errors import GimError, PermissionDenied, Unauthenticated
from instance_manager.common.units import in_words
from instance_manager.controller.commands.auth import Caller, beyond_job, caller_of
from instance_manager.controller.commands.job_tokens import JOB_PREFIX
from instance_manager.server.auth.roles import Roles
from instance_manager.server.lanes import Lanes, Traffic
from instance_manager.v1.cluster_pb2 import Token

K = TypeVar("K")

# For one name, or one job's own token. `gim run` keeps up to 64 open. Agents have one to a node,
# and one for each log.
MAX_OPEN_CALLS: Final = 2_000
_NOBODY: Final = Caller("", is_admin=False)
_TRAFFIC: Final = {
    Token.ADMIN: Traffic.ADMINS,
    Token.AGENT: Traffic.AGENTS,
    Token.GATEWAY: Traffic.AGENTS,
}

TokenLookup = Callable[[str], Awaitable[Token | None]]


class TooManyCalls(GimError):
    """The caller has as many calls open as one may."""


@dataclass(eq=False)
class _Call:
    secret: str
    scope: asyncio.Timeout
    ended_with: Exception | None = None


_CURRENT: Final[contextvars.ContextVar[_Call]] = contextvars.ContextVar("call")


def was_revoked() -> bool:
    """Whether the current call is ending because its token was revoked."""
    call = _CURRENT.get(None)
    return call is not None and isinstance(call.ended_with, Unauthenticated)


class Authorizer:
    """Admits a call if its token has a role that may make it.

    It keeps a list of the open calls, so that it can limit how many one caller has, and end them
    when a token is revoked or the server stops leading. It also puts each call in its caller's
    lane.
    """

    def __init__(self, lookup: TokenLookup) -> None:
        self._lookup = lookup
        self._calls: set[_Call] = set()
        self._counts: Counter[tuple[int, str]] = Counter()
        self._lanes = Lanes()

    @contextlib.asynccontextmanager
    async def admit(
        self, authorization: str, roles: Roles, traffic: Traffic | None = None
    ) -> AsyncIterator[Caller]:
        """The block is cut short, with an error, if the call is ended from outside.

        Without `traffic`, the token's role decides which threads the call uses.
        """
        scheme, _, secret = authorization.partition(" ") if roles else ("", "", "")
        if roles and scheme.lower() != "bearer":
            raise Unauthenticated("no token was sent; send `authorization: Bearer TOKEN`")
        call = _Call(secret, asyncio.timeout(None))
        current = _CURRENT.set(call)
        try:
            async with call.scope:
                # Listed before its token is looked up, so that no revocation falls between.
                self._calls.add(call)
                token = await self._checked(secret, roles) if roles else None
                with self._counted(token), self._lane_of(token or Token(), traffic):
                    yield caller_of(token) if token else _NOBODY
        except TimeoutError:
            if call.ended_with:
                raise call.ended_with from None
            raise
        finally:
            self._calls.discard(call)
            _CURRENT.reset(current)

    def end_calls(self, error: Exception, is_ended: Callable[[str], bool]) -> None:
        """`is_ended` is asked once about each token that has a call open."""
        ended = set(filter(is_ended, {call.secret for call in self._calls if call.secret}))
        for call in self._calls:
            if call.secret in ended and not call.ended_with:
                call.ended_with = error
                call.scope.reschedule(0)

    def job_secrets(self) -> set[str]:
        """The jobs' own tokens that have a call open."""
        return {call.secret for call in self._calls if call.secret.startswith(JOB_PREFIX)}

    async def _checked(self, secret: str, roles: Roles) -> Token:
        with self._lanes.use(Traffic.TOKEN_LOOKUPS):
            token = await self._lookup(secret)
        if not token:
            raise attempt_ended() if secret.startswith(JOB_PREFIX) else unknown_token()
        if token.role not in roles:
            if token.role == Token.JOB:
                raise beyond_job(token.workload_id)
            allowed = (Token.Role.Name(role).lower() for role in sorted(roles - {Token.JOB}))
            raise PermissionDenied(
                f"this token's role is {Token.Role.Name(token.role).lower()}; "
                f"use credentials whose role is {in_words(allowed, 'or')}"
            )
        return token

    def _lane_of(self, token: Token, traffic: Traffic | None) -> AbstractContextManager[None]:
        # Launched machines come and go, each under a new name, so they share a lane.
        name = "" if token.instance_id else token.name
        return self._lanes.use(traffic or _TRAFFIC.get(token.role, Traffic.USERS), name)

    @contextlib.contextmanager
    def _counted(self, token: Token | None) -> Iterator[None]:
        # A whole fleet may share one agent's token. `Health` limits the calls that have none.
        if not token or token.role == Token.AGENT:
            yield
            return
        # A user's token may bear an admin's name, and must not lock that admin out.
        holder = token.role, token.workload_id or token.name
        with counted(self._counts, holder, MAX_OPEN_CALLS, "calls"):
            yield


@contextlib.contextmanager
def counted(counts: Counter[K], key: K, most: float = math.inf, what: str = "") -> Iterator[None]:
    """Count one more under this key for the length of the block, or raise TooManyCalls."""
    if counts[key] >= most:
        raise TooManyCalls(f"you have {most:,} {what} open already; close some")
    counts[key] += 1
    try:
        yield
    finally:
        counts[key] -= 1
        if not counts[key]:
            del counts[key]


def attempt_ended() -> Unauthenticated:
    return Unauthenticated("this is a job's own credential, and its attempt has ended")


def unknown_token() -> Unauthenticated:
    return Unauthenticated(
        "the server does not know this token, or it was revoked; ask an admin for new "
        "credentials, or copy them again from the server's data folder"
    )
