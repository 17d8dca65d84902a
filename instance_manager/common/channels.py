"""Opening gRPC channels, and the settings that clients and servers must agree on."""

import asyncio
import contextlib
import functools
import ipaddress
import os
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Final

import grpc

from instance_manager.common.credentials import Credentials
from instance_manager.common.errors import GimError, InvalidInput

MAX_MESSAGE_BYTES: Final = 64 * 2**20
# After a WaitForTakeover has failed, as when the standby restarts.
ASK_STANDBY_AGAIN_SECONDS: Final = 3.0
_LOADED_IN: Final = os.getpid()
_FORK_TRIAL_SECONDS: Final = 3

_Options = tuple[tuple[str, int], ...]


def _shared_options(ping_after_ms: int, ping_timeout_ms: int) -> _Options:
    return (
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        # A frozen peer goes unnoticed for a minute or more unless all of these are set.
        ("grpc.keepalive_time_ms", ping_after_ms),
        ("grpc.keepalive_timeout_ms", ping_timeout_ms),
        ("grpc.http2.ping_timeout_ms", ping_timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),
    )


SERVER_OPTIONS: Final[_Options] = (
    *_shared_options(20_000, 10_000),
    # By default a second server binds the same port and silently takes half of the connections.
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # The defaults cancel calls when thousands of agents reconnect at once.
    ("grpc.server.max_pending_requests", 50_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
    ("grpc.server_max_unrequested_time_in_server", 60),
    # How much a stream may send ahead of its reader. Left to itself, gRPC lets that grow without
    # bound on a quick link, and files that wait for the disk then fill the server's memory.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 2 * 2**20),
    ("grpc.http2.max_frame_size", 2**20),
)
CHANNEL_OPTIONS: Final[_Options] = (
    # These are short enough that an agent gives up on a frozen leader and reconnects before the
    # new leader marks its node as not ready, even if WaitForTakeover does not tell it sooner.
    # Shorter ones would drop slow links, and servers refuse pings that come under 5 s apart.
    *_shared_options(10_000, 5_000),
    # A proxy meant for the internet must not be handed our tokens.
    ("grpc.enable_http_proxy", 0),
    # Despite its name, this is the time allowed for connecting.
    ("grpc.min_reconnect_backoff_ms", 10_000),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    ("grpc.use_local_subchannel_pool", 1),
)


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or len(port) > 100 or int(port) > 65_535:
        raise InvalidInput(f"{address!r} is not an address; write HOST:PORT, as in 127.0.0.1:7171")
    return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def open_channel(flavour: Any, credentials: Credentials, address: str) -> Any:
    """Open a channel with `flavour`, which is `grpc` or `grpc.aio`. Off loopback it uses TLS."""
    if os.getpid() != _LOADED_IN:
        _check_after_fork(flavour, os.getpid())
    if not credentials.ca and is_loopback(split_address(address)[0]):
        return flavour.insecure_channel(address, CHANNEL_OPTIONS)
    # Without a CA of the cluster's own, the system's authorities must vouch for the server.
    security = grpc.ssl_channel_credentials(credentials.ca.encode() or None)
    return flavour.secure_channel(address, security, CHANNEL_OPTIONS)


@functools.cache
def _check_after_fork(flavour: Any, pid: int) -> None:
    """Raise an error if gRPC's threads did not survive the fork, as then no deadline would hold.

    The trial is a call that cannot connect, so that only its deadline can end it.
    """
    ended = threading.Event()

    async def trial() -> None:
        channel = flavour.insecure_channel("unix:/dev/null", CHANNEL_OPTIONS)
        with contextlib.suppress(grpc.RpcError):
            # Without grpc.aio, the call raises before there is anything to await.
            await channel.unary_unary("/")(b"", timeout=0.01, wait_for_ready=True)
        ended.set()

    threading.Thread(target=asyncio.run, args=(trial(),), daemon=True).start()
    if not ended.wait(_FORK_TRIAL_SECONDS):
        raise GimError(
            "gRPC does not work in this forked process, since its parent was using it; start the "
            "process with multiprocessing's spawn method, or close all clients before the fork"
        )


async def write_all(call: Any, next_message: Callable[[], Awaitable[Any]]) -> None:
    """Write messages to a `grpc.aio` call until there is none, and wait for its one reply."""
    try:
        # If the call has ended, awaiting it gives the cause.
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            while message := await next_message():
                await call.write(message)
            await call.done_writing()
        await call
    finally:
        call.cancel()


def call_metadata(credentials: Credentials) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {credentials.token}"),)
