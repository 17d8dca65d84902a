"""Calls to whichever server answers, with its errors raised as ours."""

import contextlib
import logging
import random
import time
from collections.abc import Callable, Iterator
from typing import Any, Final, TypeVar

from instance_manager.common.channels import CHANNEL_OPTIONS, call_metadata, channel_security
from instance_manager.common.credentials import Credentials
from instance_manager.common.errors import GimError, Unavailable
from instance_manager.common.status import CODES, OWN_ERROR

# isort: split
import grpc

log = logging.getLogger(__name__)

T = TypeVar("T")

CALL_SECONDS: Final = 60.0
_REPEAT_SECONDS: Final = 30.0
_LONGEST_PAUSE_SECONDS: Final = 2.0
_ERRORS: Final = {code: kind for kind, code in CODES.items()}
# How gRPC words a call that never left this machine. No status code tells these apart.
_NEVER_SENT: Final = ("failed to connect", "errors resolving", "dns resolution failed")


class _NeverSent(Unavailable):
    pass


class _ReplyLost(Unavailable):
    pass


class Connection:
    def __init__(self, credentials: Credentials) -> None:
        self._addresses = credentials.addresses
        self._metadata = call_metadata(credentials)
        self._channels = [_channel(credentials, address) for address in self._addresses]
        self._current = 0

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def call(
        self,
        method: Callable[[grpc.Channel], Any],
        request: Any,
        timeout: float | None = CALL_SECONDS,
    ) -> Any:
        """One unary call. It goes to the next server only if it was never sent to this one."""
        return self._on_any_server(
            lambda channel: method(channel)(request, metadata=self._metadata, timeout=timeout)
        )

    def call_until_answered(self, method: Callable[[grpc.Channel], Any], request: Any) -> Any:
        """For a call that is safe to repeat: if its reply is lost, it is made again for a while."""
        try:
            return self.call(method, request)
        except _ReplyLost:
            deadline, patience = time.monotonic() + _REPEAT_SECONDS, Patience()
            while time.monotonic() < deadline:
                patience.wait()
                with contextlib.suppress(Unavailable):
                    return self.call(method, request)
            raise

    def stream(self, method: Callable[[grpc.Channel], Any], request: Any) -> Iterator[Any]:
        def start(channel: grpc.Channel) -> tuple[Any, Any]:
            replies = method(channel)(request, metadata=self._metadata)
            return replies, next(replies, None)

        replies, reply = self._on_any_server(start)
        try:
            while reply is not None:
                yield reply
                reply = next(replies, None)
        except grpc.RpcError as error:
            raise self._translated(error) from None
        finally:
            replies.cancel()

    def _on_any_server(self, attempt: Callable[[grpc.Channel], T]) -> T:
        for _ in self._channels:
            position = self._current
            try:
                return attempt(self._channels[position])
            except grpc.RpcError as error:
                translated = self._translated(error)
            if not isinstance(translated, _NeverSent):
                break
            self._current = (position + 1) % len(self._channels)
        raise translated

    def _translated(self, error: Any) -> GimError:
        code, details, where = error.code(), error.details() or "", " or ".join(self._addresses)
        if OWN_ERROR in map(tuple, error.trailing_metadata() or ()):
            return _ERRORS.get(code, GimError)(details)
        if code == grpc.StatusCode.UNAVAILABLE and details.lower().startswith(_NEVER_SENT):
            if "handshake" in details.lower() or "ssl" in details.lower():
                return _NeverSent(
                    f"TLS with {where} failed; copy the credentials file again from the server"
                )
            return _NeverSent(
                f"no server answers at {where}; start one with `gim up`, or point "
                "GIM_CREDENTIALS at a running one's credentials"
            )
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return GimError(f"the server at {where} does not know this call; upgrade it")
        if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
            return GimError(
                f"the call is too large ({details}); send fewer workloads at a time, or set "
                "`inherit_env: false`"
            )
        return _ReplyLost(
            f"the server at {where} did not answer ({code.name.lower().replace('_', ' ')}); "
            "a change may or may not have been stored, so look before you try again"
        )


class Patience:
    """Pauses between tries while a server is away. Work outlives it, so waiting is worthwhile."""

    def __init__(self) -> None:
        self._pause = 0.0

    def reset(self) -> None:
        self._pause = 0.0

    def wait(self) -> None:
        longer = min(max(self._pause * 2, 0.05), _LONGEST_PAUSE_SECONDS)
        if self._pause < longer == _LONGEST_PAUSE_SECONDS:
            log.warning("the server or the node is away; waiting for it to come back")
        self._pause = longer
        time.sleep(longer * random.uniform(0.5, 1))


def _channel(credentials: Credentials, address: str) -> grpc.Channel:
    if security := channel_security(credentials, address):
        return grpc.secure_channel(address, security, CHANNEL_OPTIONS)
    return grpc.insecure_channel(address, CHANNEL_OPTIONS)
