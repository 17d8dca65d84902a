"""The web server's socket, its TLS, and its life."""

import contextlib
import functools
import logging
import socket
import ssl
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Any, Final

from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CollectorRegistry

from instance_manager.common.channels import is_loopback, split_address
from instance_manager.common.errors import GimError
from instance_manager.common.nodes import joined
from instance_manager.controller.cluster import Cluster
from instance_manager.server.auth.last_seen import LastSeenTokens
from instance_manager.server.auth.tls import Identity
from instance_manager.server.leader.election_loop import ElectionLoop
from instance_manager.server.threads import in_thread
from instance_manager.server.transport.addresses import reachable_hosts
from instance_manager.server.web.routes import metrics_application, page_application
from instance_manager.server.web.scrapes import Scrapes

log = logging.getLogger(__name__)
# aiohttp's report of a malformed request quotes it, and so perhaps a token.
log.addFilter(lambda r: not (r.exc_info and isinstance(r.exc_info[1], HttpProcessingError)))

_SHUTDOWN_SECONDS: Final = 1.0

_IdentityFor = Callable[[list[str]], Callable[[], Identity]]


class Site:
    """An HTTP server, for the web page with the metrics or for the metrics alone."""

    def __init__(self, address: str, data_dir: Path, flag: str) -> None:
        """Takes the port at once, so that a bad address is refused before anything is stored."""
        self._host, port = split_address(address)
        self._folder = data_dir
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        try:
            self._socket = socket.create_server((self._host, port), family=family)
        except OSError as error:
            cause = str(error.strerror).partition(" (while")[0]
            raise GimError(
                f"cannot listen on {address}: {cause}; choose another address with {flag}"
            ) from None

    def close(self) -> None:
        self._socket.close()

    @contextlib.asynccontextmanager
    async def serve(self, app: web.Application, identity_for: _IdentityFor) -> AsyncIterator[str]:
        """Yields its URL."""
        hosts, port = reachable_hosts(self._host), self._socket.getsockname()[1]
        tls = None if is_loopback(self._host) else self._tls(identity_for(hosts))
        runner = web.AppRunner(
            app,
            access_log=None,
            logger=log,
            shutdown_timeout=_SHUTDOWN_SECONDS,
            handler_cancellation=True,  # A caller who hangs up cancels the call, as in gRPC.
        )
        await runner.setup()
        try:
            await web.SockSite(runner, self._socket, ssl_context=tls).start()
            yield f"{'https' if tls else 'http'}://{joined(hosts[0], port)}/"
        finally:
            await runner.cleanup()

    def _tls(self, identity: Callable[[], Identity]) -> ssl.SSLContext:
        """Each connection gets the certificate that is current when it begins."""
        if ca := identity().ca:
            # Browsers and Prometheus cannot take it from a credentials file.
            (self._folder / "web-ca.pem").write_bytes(ca)
        context_of = functools.lru_cache(1)(self._context)

        def choose(connection: Any, *_: object) -> None:
            with contextlib.suppress(OSError):  # On a full disk, the first certificate serves.
                connection.context = context_of(identity())

        first = self._context(identity())
        first.sni_callback = choose
        return first

    def _context(self, identity: Identity) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # `ssl` takes a key only from a file. This one has mode 0600.
        with tempfile.NamedTemporaryFile(dir=self._folder) as file:
            file.write(identity.key + b"\n" + identity.certificate)
            file.flush()
            context.load_cert_chain(file.name)
        return context


@contextlib.asynccontextmanager
async def serve_sites(
    sites: Mapping[str, Site],
    election_loop: ElectionLoop,
    cluster: Cluster,
    registry: CollectorRegistry,
    identity_for: _IdentityFor,
) -> AsyncIterator[dict[str, str]]:
    """`sites`, and the URLs that are yielded, are by the flag that asked for them."""
    tokens, urls = LastSeenTokens(cluster.storage), {}
    scrapes = Scrapes(election_loop, registry, tokens)
    async with in_thread(tokens.follow), contextlib.AsyncExitStack() as stack:
        for flag, site in sites.items():
            if flag == "--web":
                app, path = page_application(scrapes, election_loop), ""
            else:
                app, path = metrics_application(scrapes), "metrics"
            urls[flag] = await stack.enter_async_context(site.serve(app, identity_for)) + path
        yield urls
