"""What is served at which path, and to whom."""

import functools
from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable
from typing import Final

from aiohttp import web

from instance_manager.server.auth.roles import READERS
from instance_manager.server.lanes import Traffic
from instance_manager.server.leader.election_loop import ElectionLoop
from instance_manager.server.web.bridge import MAX_BODY_BYTES, bridge
from instance_manager.server.web.lists.paced import PacedLists
from instance_manager.server.web.lists.workload_lists import ListQuery
from instance_manager.server.web.overview import Overview
from instance_manager.server.web.refusals import authorization_of, refusing
from instance_manager.server.web.response_cache import Body, ResponseCache
from instance_manager.server.web.scrapes import Scrapes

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
_JSON_TYPE: Final = "application/json"


def metrics_application(scrapes: Scrapes) -> web.Application:
    app = web.Application(middlewares=[refusing], client_max_size=MAX_BODY_BYTES)
    app.on_response_prepare.append(_add_headers)
    app.router.add_get("/metrics", functools.partial(_metrics, scrapes))
    return app


def page_application(scrapes: Scrapes, election_loop: ElectionLoop) -> web.Application:
    app, overview = metrics_application(scrapes), ResponseCache(Overview(election_loop).compute)
    app.router.add_get("/overview", functools.partial(_overview, election_loop, overview))
    app.router.add_get("/whoami", functools.partial(_whoami, election_loop))
    lists = PacedLists(election_loop)
    app.router.add_get("/workloads", functools.partial(_workloads, election_loop, lists))
    app.router.add_post("/rpc/{method}", functools.partial(bridge, election_loop))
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


async def _metrics(scrapes: Scrapes, request: web.Request) -> web.Response:
    return _answer(await scrapes.answer(authorization_of(request)), _METRICS_TYPE, request)


async def _overview(
    election_loop: ElectionLoop, overview: ResponseCache[Body], request: web.Request
) -> web.Response:
    async with election_loop.authorizer.admit(authorization_of(request), READERS):
        return _answer(await overview.get(), _JSON_TYPE, request)


async def _workloads(
    election_loop: ElectionLoop, lists: PacedLists, request: web.Request
) -> web.Response:
    query = ListQuery(*(request.query.get(name, "") for name in ListQuery._fields))
    async with election_loop.authorizer.admit(authorization_of(request), READERS, Traffic.LISTS):
        return _answer(await lists.get(query), _JSON_TYPE, request)


async def _whoami(election_loop: ElectionLoop, request: web.Request) -> web.Response:
    async with election_loop.authorizer.admit(authorization_of(request), READERS) as caller:
        role = "admin" if caller.is_admin else "viewer" if caller.is_viewer else "user"
        return web.json_response({"name": caller.name, "role": role})


def _answer(body: Body, kind: str, request: web.Request) -> web.Response:
    headers = {"ETag": body.tag, "Vary": "Accept-Encoding"}
    if request.headers.get("If-None-Match") == body.tag:
        return web.Response(status=304, headers=headers)
    headers["Content-Type"] = kind
    if "gzip" in request.headers.get("Accept-Encoding", ""):
        return web.Response(body=body.gzipped, headers={**headers, "Content-Encoding": "gzip"})
    return web.Response(body=body.plain, headers=headers)
