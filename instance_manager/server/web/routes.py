"""What is served at which path, and to whom."""

import asyncio
import functools
from collections.abc import Iterator, Mapping
from importlib import resources
from importlib.resources.abc import Traversable
from typing import Final

from aiohttp import web
from prometheus_client import CollectorRegistry, generate_latest

from gim_storage import StorageError
from instance_manager.common.errors import GimError, PermissionDenied, Unauthenticated
from instance_manager.controller.election import NotLeader
from instance_manager.server.auth.authorizer import TooManyCalls, unknown_token
from instance_manager.server.auth.roles import READERS
from instance_manager.server.leader.election_loop import STORE_IS_DOWN, ElectionLoop
from instance_manager.server.web.overview import Overview
from instance_manager.server.web.response_cache import Body, ResponseCache

_POLICY: Final = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{name} 'none'" for name in ("base-uri", "form-action", "frame-ancestors")),
    # The browser itself then refuses to read any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS: Final = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_FILE_TYPES: Final = {
    "html": "text/html; charset=utf-8",
    "css": "text/css; charset=utf-8",
    "js": "text/javascript; charset=utf-8",
    "svg": "image/svg+xml",
}
_METRICS_TYPE: Final = "text/plain; version=0.0.4; charset=utf-8"
# The first that an error is an instance of decides.
_STATUSES: Final[Mapping[type[Exception], int]] = {
    Unauthenticated: 401,
    PermissionDenied: 403,
    TooManyCalls: 429,
    Exception: 503,
}


def application(election_loop: ElectionLoop, registry: CollectorRegistry) -> web.Application:
    overview = ResponseCache(Overview(election_loop).compute)
    metrics = ResponseCache(lambda: asyncio.to_thread(lambda: Body.of(generate_latest(registry))))
    app = web.Application()
    app.on_response_prepare.append(_add_headers)
    app.router.add_get(
        "/overview", functools.partial(_guarded, election_loop, overview, "application/json")
    )
    app.router.add_get(
        "/metrics", functools.partial(_guarded, election_loop, metrics, _METRICS_TYPE)
    )
    for path, file in _files_under(resources.files(__package__).joinpath("static")):
        if kind := _FILE_TYPES.get(file.name.rpartition(".")[2]):
            answer = functools.partial(_open, Body.of(file.read_bytes()), kind)
            app.router.add_get(path.removesuffix("index.html"), answer)
    return app


def _files_under(folder: Traversable, prefix: str = "/") -> Iterator[tuple[str, Traversable]]:
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _files_under(entry, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name, entry


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


async def _open(body: Body, kind: str, request: web.Request) -> web.Response:
    return _answer(body, kind, request)


async def _guarded(
    election_loop: ElectionLoop, source: ResponseCache, kind: str, request: web.Request
) -> web.Response:
    authorization = request.headers.get("Authorization", "")
    try:
        # Unlike gRPC, HTTP lets bytes through that are not text.
        if not authorization.isascii():
            raise unknown_token()
        async with election_loop.authorizer.admit(authorization, READERS):
            return _answer(await source.get(), kind, request)
    except (GimError, StorageError) as error:
        return _refusal(error)


def _answer(body: Body, kind: str, request: web.Request) -> web.Response:
    headers = {"ETag": body.tag, "Vary": "Accept-Encoding"}
    if request.headers.get("If-None-Match") == body.tag:
        return web.Response(status=304, headers=headers)
    headers["Content-Type"] = kind
    if "gzip" in request.headers.get("Accept-Encoding", ""):
        return web.Response(body=body.gzipped, headers={**headers, "Content-Encoding": "gzip"})
    return web.Response(body=body.plain, headers=headers)


def _refusal(error: Exception) -> web.Response:
    status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    text = str(error) if isinstance(error, GimError | NotLeader) else STORE_IS_DOWN
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    return web.Response(status=status, text=f"{text}\n", headers=headers)
