"""Connections to Redis. redis-py's own retries are off: they would apply a commit twice."""

import os
import threading
from contextlib import suppress
from typing import Any, Final, Self

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError
from redis.retry import Retry
from redis.sentinel import Sentinel

from gim_storage._errors import OutcomeUnknown, StorageError, StoreUnavailable, closed_error
from gim_storage._redis.errors import explain
from gim_storage._redis.settings import Settings

# redis-py counts every connection ever made against this cap.
_MAX_CONNECTIONS: Final = 2**62
_ASK_SENTINEL_SECONDS: Final = 0.25
# Errors that are Redis's own answer, though redis-py files the last two under connection errors.
_REFUSALS: Final = (redis.ResponseError, redis.AuthenticationError, redis.BusyLoadingError)


class ReplyLost(StoreUnavailable):
    """A command was sent and may have run."""


class ScriptMissing(Exception):
    """Redis has forgotten the script, as it does on a restart."""


class RedisConnection:
    """One connection borrowed from a `Link`, so that a series of commands reaches one server.

    Leaving its `with` block gives it back, or closes it if it can no longer be trusted.
    """

    def __init__(self, link: "Link", raw: Any) -> None:
        self._link = link
        self._raw = raw

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, StoreUnavailable | OutcomeUnknown):
            # The primary may have been replaced: make every connection look it up again.
            self._raw.disconnect()
            self._link.drop_idle()
        elif error is None or isinstance(error, StorageError):
            self._link.give_back(self._raw)
        else:
            self._raw.disconnect()  # An interrupt may have left a reply unread.

    def call(self, *command: str | bytes | int, blocks_for: float = 0) -> Any:
        """Send a command and return its reply, allowing it `blocks_for` seconds more than usual."""
        try:
            request = hiredis.pack_command(command)  # type: ignore[arg-type, unused-ignore]
            self._raw.send_packed_command([request])
            if blocks_for:
                self._raw.can_read(timeout=blocks_for)
            reply = self._raw.read_response()
        except NoScriptError:
            raise ScriptMissing from None
        except _REFUSALS as error:
            raise explain(error, self._link.settings) from None
        except (redis.RedisError, OSError) as error:
            raise ReplyLost(*explain(error, self._link.settings).args) from None
        if self._link.is_replaced(self._raw):
            raise ReplyLost(f"{self._link.settings.server} was replaced during a call; try again.")
        return reply


class Link:
    """A pool of connections to the primary. redis-py's own pool is too slow for every commit."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._closed = threading.Event()
        self._idle: list[Any] = []
        self._sentinels: list[Any] = []
        self._client = self._make_client()
        if self._sentinels:
            threading.Thread(target=self._follow_sentinel, name="sentinel", daemon=True).start()

    @property
    def closed(self) -> bool:
        return self._closed.is_set()

    def connection(self) -> RedisConnection:
        """Lend a live connection. If this raises, no command was sent."""
        if self.closed:
            raise closed_error()
        with suppress(IndexError):
            while not _is_usable(raw := self._idle.pop()) or self.is_replaced(raw):
                raw.disconnect()
            return RedisConnection(self, raw)
        raw = self._client.connection_pool.make_connection()
        try:
            raw.connect()
        except (redis.RedisError, OSError) as error:
            raw.disconnect()
            raise explain(error, self.settings) from None
        return RedisConnection(self, raw)

    def is_replaced(self, raw: Any) -> bool:
        """Whether Sentinel has named another primary since this connection was made."""
        if self.settings.primary_name is None:
            return False
        return bool((raw.host, raw.port) != self._client.connection_pool.master_address)

    def give_back(self, raw: Any) -> None:
        self._idle.append(raw)
        if self.closed:
            self.drop_idle()

    def drop_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().disconnect()

    def close(self) -> None:
        self._closed.set()
        self.drop_idle()

    def _follow_sentinel(self) -> None:
        """A replaced primary accepts commits for about ten seconds, and then loses them. This has a
        thread of its own so that a Sentinel that hangs holds up no call."""
        while not self._closed.wait(_ASK_SENTINEL_SECONDS):
            with suppress(redis.RedisError, OSError):
                self._client.connection_pool.get_master_address()
        for sentinel in self._sentinels:
            sentinel.close()

    def _make_client(self) -> Any:
        settings = self.settings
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
        if settings.socket_path:
            return redis.Redis(unix_socket_path=settings.socket_path, **shared, **login)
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


def _is_usable(raw: Any) -> bool:
    """An idle connection is no use after a fork, or once the server has hung up."""
    try:
        return raw.pid == os.getpid() and not raw.can_read()
    except (redis.RedisError, OSError):
        return False
