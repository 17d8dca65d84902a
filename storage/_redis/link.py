"""Connections to Redis. redis-py's own retries are off: they would apply a commit twice."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Final

import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import Sentinel

from storage._errors import (
    OutcomeUnknown,
    StorageError,
    StoreFull,
    StoreUnavailable,
    UnusableStore,
    closed_error,
    newer_format_error,
    not_empty_error,
)
from storage._redis.settings import Settings
from storage._types import FORMAT

# As many as there are threads: a cap would only turn a busy moment into an error.
_MAX_CONNECTIONS: Final = 2**20

# Checked in order, against the error's class name and text. GIM_ errors come from our scripts.
_ERRORS: Final[tuple[tuple[tuple[str, ...], type[StorageError], str], ...]] = (
    (
        ("GIM_EVICTS",),
        UnusableStore,
        "may evict the store's keys; set its maxmemory-policy to noeviction",
    ),
    (("GIM_OLD",), UnusableStore, "is too old; upgrade it to Redis 7.0 or later"),
    (
        ("GIM_FOREIGN", "WRONGTYPE", "ID specified in XADD"),
        UnusableStore,
        "holds damaged or another program's data under the prefix {prefix!r}; "
        "use another prefix, and restore a backup there if it was a store",
    ),
    (
        ("GIM_STAGING",),
        StoreUnavailable,
        "lost part of the restore to a failover or to another restore; run it again",
    ),
    (
        ("GIM_REPLICA", "ReadOnlyError", "READONLY", "MASTERDOWN"),
        StoreUnavailable,
        "is a replica; connect to the primary, or wait for the failover to end",
    ),
    (
        ("AuthenticationError", "AuthenticationWrong", "WRONGPASS", "NOAUTH"),
        UnusableStore,
        "refused the login; check the user name and password",
    ),
    (
        ("GIM_DENIED", "NoPermissionError", "The user executing the script", "ACL failure"),
        UnusableStore,
        "denies this user a command or key ({error}); grant the ACL in docs/store.md",
    ),
    (
        ("OutOfMemoryError", "OOM command"),
        StoreFull,
        "has reached maxmemory; raise it or delete entries",
    ),
    (("MISCONF",), StoreFull, "cannot write to its disk; free some space there and try again"),
    (
        ("NOREPLICAS",),
        StoreUnavailable,
        "has fewer replicas than its min-replicas-to-write; bring one back",
    ),
    (
        ("CERTIFICATE_VERIFY_FAILED",),
        UnusableStore,
        "has a certificate that is not trusted ({error}); check the host name and ssl_ca_certs",
    ),
    (("DB index",), UnusableStore, "has no database of that number; check the URL"),
    (
        ("MasterNotFoundError",),
        StoreUnavailable,
        "has no primary that a Sentinel will name; check the name, the Sentinels and their login",
    ),
)
_OTHER: Final = "is not available ({error}); check that it is running and reachable"

# Errors that are Redis's own answer, though redis-py files the last two under connection errors.
_REFUSALS: Final = (redis.ResponseError, redis.AuthenticationError, redis.BusyLoadingError)


class ReplyLost(StoreUnavailable):
    """A command was sent and may have run."""


class ScriptMissing(StoreUnavailable):
    """Redis has forgotten the script, as it does on a restart."""


class Connection:
    """One connection, so that a series of commands is known to reach one server."""

    def __init__(self, raw: Any, settings: Settings) -> None:
        self._raw = raw
        self._settings = settings

    def call(self, *command: str | bytes | int, blocks_for: float = 0) -> Any:
        """Send a command and return its reply, allowing it `blocks_for` seconds more than usual."""
        try:
            self._raw.send_command(*command)
            if blocks_for:
                self._raw.can_read(timeout=blocks_for)
            return self._raw.read_response()
        except exceptions.NoScriptError:
            raise ScriptMissing from None
        except (redis.RedisError, OSError) as error:
            explained = _explain(error, self._settings)
            if isinstance(error, _REFUSALS):
                raise explained from None
            raise ReplyLost(*explained.args) from None


class Link:
    """The pool of connections to the primary."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.closed = False
        self._sentinels: list[Any] = []
        self._client = self._make_client()
        self._pool = self._client.connection_pool

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        """Lend a live connection. If this raises on entry, no command was sent."""
        if self.closed:
            raise closed_error()
        try:
            raw = self._pool.get_connection()
        except (redis.RedisError, OSError) as error:
            raise _explain(error, self._settings) from None
        try:
            yield Connection(raw, self._settings)
        except (StoreUnavailable, OutcomeUnknown):
            # The primary may have been replaced: make every connection look it up again.
            raw.disconnect()
            self._drop_idle()
            raise
        except BaseException as error:
            if not isinstance(error, StorageError):
                raw.disconnect()  # An interrupt may have left a reply unread.
            raise
        finally:
            if self.closed:
                raw.disconnect()
            self._pool.release(raw)

    def close(self) -> None:
        self.closed = True
        self._drop_idle()
        for sentinel in self._sentinels:
            sentinel.close()

    def _drop_idle(self) -> None:
        self._pool.disconnect(inuse_connections=False)

    def _make_client(self) -> Any:
        settings = self._settings
        shared: dict[str, Any] = {
            "protocol": 2,
            "retry": Retry(NoBackoff(), 0),
            "socket_timeout": settings.timeout,
            "socket_connect_timeout": settings.timeout,
            "socket_keepalive": True,
            "max_connections": _MAX_CONNECTIONS,
        }
        if settings.tls:
            shared |= {
                "ssl": True,
                "ssl_check_hostname": True,
                "ssl_ca_certs": settings.ssl_ca_certs,
                "ssl_certfile": settings.ssl_certfile,
                "ssl_keyfile": settings.ssl_keyfile,
            }
        login: dict[str, Any] = {
            "db": settings.db,
            "username": settings.username,
            "password": settings.password,
        }
        if settings.primary_name is None:
            [(host, port)] = settings.addresses
            return redis.Redis(host, port, **shared, **login)
        sentinel_login = {
            "username": settings.sentinel_username,
            "password": settings.sentinel_password,
        }
        sentinel: Any = Sentinel(  # type: ignore[no-untyped-call, unused-ignore]
            settings.addresses, sentinel_kwargs=shared | sentinel_login, **shared, **login
        )
        self._sentinels = list(sentinel.sentinels)
        return sentinel.master_for(settings.primary_name)


def _explain(error: Exception, settings: Settings) -> StorageError:
    text = " ".join(str(error).partition(" script: ")[0].split()).rstrip(".")
    code, _, detail = text.partition(" ")
    if code == "GIM_NEWER":
        what = f"The store {settings.prefix!r} on {settings.server}"
        return newer_format_error(what, detail, FORMAT)
    if code == "GIM_NOT_EMPTY":
        return not_empty_error()
    described = f"{type(error).__name__} {text}"
    kind, message = next(
        (row[1:] for row in _ERRORS if any(sign in described for sign in row[0])),
        (StoreUnavailable, _OTHER),
    )
    shown = detail if code.startswith("GIM_") else text
    if settings.password:  # A server that does not know a command echoes its arguments.
        shown = shown.replace(settings.password, "***")
    return kind(f"{settings.server} {message.format(error=shown, prefix=settings.prefix)}.")
