"""The gateway's process: its socket and signals, and `gim up`'s hold on it as a child."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import resource
import signal
import socket
import ssl
import sys
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Final

from instance_manager.cli.logging_setup import start_logging
from instance_manager.common.channels import is_loopback, split_address
from instance_manager.common.errors import GimError, InvalidInput
from instance_manager.common.nodes import joined
from instance_manager.gateway.limits import Limits
from instance_manager.gateway.tls import tls_context

if TYPE_CHECKING:
    from instance_manager.gateway.daemon import GatewaySettings

log = logging.getLogger(__name__)

_RESTART_SECONDS: Final = 1.0
# The child's own limit on its shutdown is 30 s.
_KILL_SECONDS: Final = 35.0


@dataclass(frozen=True)
class Front:
    """The flags that say how callers reach a gateway."""

    listen: str
    certificate: Path | None
    key: Path | None
    proxies: Sequence[str] = ()
    # What `gim up` puts before the flags' names.
    flag_prefix: str = "--"

    def tls(self) -> ssl.SSLContext | None:
        """Raises InvalidInput unless tokens are safe on their way here."""
        flags = f"{self.flag_prefix}certificate and {self.flag_prefix}key"
        if self.certificate and self.key:
            return tls_context(self.certificate, self.key)
        if self.certificate or self.key:
            raise InvalidInput(f"give both {flags}")
        if not (self.proxies or is_loopback(split_address(self.listen)[0])):
            raise InvalidInput(
                f"a gateway needs TLS off loopback; give {flags}, or run "
                "`gim gateway --trusted-proxy IP` behind a proxy that ends TLS"
            )
        return None

    def bind(self) -> socket.socket:
        host, port = split_address(self.listen)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            return socket.create_server((host, port), family=family)
        except OSError as error:
            cause = str(error.strerror).partition(" (while")[0]
            raise GimError(f"the gateway cannot listen on {self.listen}: {cause}") from None

    def url(self, listener: socket.socket) -> str:
        host = split_address(self.listen)[0]
        host = socket.gethostname() if host in ("0.0.0.0", "::") else host
        scheme = "https" if self.certificate else "http"
        return f"{scheme}://{joined(host, listener.getsockname()[1])}"


def run(
    front: Front,
    url: str,
    limits: Limits,
    credentials: Path | None,
    inherited_socket: int | None,
    log_json: bool,
) -> None:
    from instance_manager.gateway.daemon import GatewaySettings

    try:
        proxies = [ipaddress.ip_network(proxy, strict=False) for proxy in front.proxies]
    except ValueError:
        raise InvalidInput(
            "--trusted-proxy takes an address, or a range like 10.0.0.0/24"
        ) from None
    if url and not url.startswith(("http://", "https://")):
        raise InvalidInput("--url must begin with http:// or https://")
    tls = front.tls()
    listener = front.bind() if inherited_socket is None else socket.socket(fileno=inherited_socket)
    settings = GatewaySettings(
        listener, url.rstrip("/") or front.url(listener), tls, proxies, limits
    )
    start_logging(log_json)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if most < 2 * limits.connections:
        log.warning("the limit of %d open files allows only about %d requests", most, most // 2)
    asyncio.run(_serve(settings, credentials, is_child=inherited_socket is not None))


async def _serve(settings: "GatewaySettings", credentials: Path | None, is_child: bool) -> None:
    from instance_manager.client.async_client import AsyncClient
    from instance_manager.gateway.daemon import run_gateway

    loop, stop, hurry = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

    def orphaned() -> None:
        loop.remove_reader(sys.stdin)
        stop.set()
        hurry.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, lambda: (hurry if stop.is_set() else stop).set())
    if is_child:
        # The parent writes nothing, so this pipe becomes readable only when the parent has gone.
        loop.add_reader(sys.stdin, orphaned)
    gc.freeze()
    gc.set_threshold(20_000)
    async with AsyncClient(credentials) as client:
        await run_gateway(client, settings, stop, hurry)


class ChildGateway:
    """`gim up`'s gateway, which is started again if it exits."""

    def __init__(self, front: Front, log_json: bool) -> None:
        """Takes the port at once, so that bad flags are refused before anything is stored."""
        front.tls()
        self._listener = front.bind()
        self._flags = [f"--listen={front.listen}", *["--log-json"] * log_json]
        if front.certificate:
            self._flags += [f"--certificate={front.certificate}", f"--key={front.key}"]
        self._child: asyncio.subprocess.Process | None = None

    @contextlib.asynccontextmanager
    async def running(self, credentials: Path) -> AsyncIterator[None]:
        await self._start(credentials)
        keeping = asyncio.create_task(self._keep_running(credentials))
        try:
            yield
        finally:
            keeping.cancel()
            self._listener.close()
            assert self._child is not None
            with contextlib.suppress(ProcessLookupError):
                self._child.terminate()
                try:
                    await asyncio.wait_for(self._child.wait(), _KILL_SECONDS)
                except TimeoutError:
                    self._child.kill()

    async def _start(self, credentials: Path) -> None:
        descriptor = self._listener.fileno()
        self._child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "instance_manager", "gateway", *self._flags),
            *(f"--credentials={credentials}", f"--inherited-socket={descriptor}"),
            stdin=asyncio.subprocess.PIPE,
            pass_fds=[descriptor],
            # Otherwise Ctrl-C would reach it twice, and the second signal cuts its requests off.
            start_new_session=True,
        )

    async def _keep_running(self, credentials: Path) -> None:
        while self._child:
            log.warning("the gateway exited with %d; starting it again", await self._child.wait())
            await asyncio.sleep(_RESTART_SECONDS)
            with contextlib.suppress(OSError):
                await self._start(credentials)
