"""The gateway's paths: who is calling, what they ask for, and how the request ends."""

import asyncio
import json
import re
from collections.abc import Sequence
from typing import Final
from urllib.parse import unquote

from aiohttp import web
from prometheus_client import generate_latest

from instance_manager.gateway import discovery
from instance_manager.gateway.balancing import Service
from instance_manager.gateway.bodies import RequestBody
from instance_manager.gateway.connections import headers_too_large, response_to
from instance_manager.gateway.exchange import Exchange
from instance_manager.gateway.headers import secret_in
from instance_manager.gateway.limits import MAX_HEAD_BYTES, Limits, Shares
from instance_manager.gateway.metrics import Counts, Scrape
from instance_manager.gateway.models import model_in
from instance_manager.gateway.refusals import Refusal, unknown_token
from instance_manager.gateway.table import KnownRoutes, hash_of, is_named, may_call
from instance_manager.v1.gateway_service_pb2 import Caller, RoutesUpdate

_SERVICE_PATH: Final = re.compile(r"(/services/([^/?]+))/?(.*)", re.DOTALL)
_MODELS: Final = "/v1/models"
_METRICS_TYPE: Final = "text/plain; version=0.0.4; charset=utf-8"
# The status under which nginx, too, counts a caller who hung up before the reply.
_HUNG_UP: Final = 499


class _Relayed(web.StreamResponse):
    """Tells aiohttp that the reply has been written already, and whether to keep the connection."""

    @property
    def keep_alive(self) -> bool:
        return self._keep_alive is not False

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


class Router:
    """Answers each request, or hands it to the service that it names."""

    def __init__(self, table: KnownRoutes, limits: Limits) -> None:
        self.is_stopping = False
        self.exchanges: set[Exchange] = set()
        self.unrouted = Counts()
        self._table = table
        self._limits = limits
        self._requests = Shares("open requests", limits.connections)
        self._waiting = Shares("waiting requests", limits.waiting)
        self._memory = Shares("bytes of requests in memory", limits.buffer_bytes)

    def apply(self, update: RoutesUpdate) -> None:
        """Change the table, and end the open requests that it no longer allows."""
        self._table.apply(update)
        for exchange in self.exchanges:
            if exchange.caller:
                exchange.caller = self._table.callers.get(exchange.caller.token_hash)
            if exchange.service and not may_call(exchange.caller, exchange.service.route):
                exchange.interrupt(_hidden(exchange.caller, "not_found", "this service"))

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        exchange = Exchange(request, self._limits, self._waiting)
        exchange.keep_alive &= not self.is_stopping
        self.exchanges.add(exchange)
        failure: Refusal | None = None
        response: web.StreamResponse | None = None
        try:
            response = await self._route(exchange)
        except Refusal as refusal:
            failure = refusal
        except asyncio.CancelledError:
            if not (failure := exchange.interruption):
                self._count(exchange, exchange.status or _HUNG_UP, None)
                raise
        except Exception:
            if exchange.status:  # aiohttp does not know, and would add an error to the reply.
                exchange.connection.break_off()
            raise
        finally:
            self.exchanges.remove(exchange)
        if failure and exchange.status:
            exchange.connection.break_off()
        elif failure:
            response = response_to(failure)
        self._count(exchange, exchange.status if response is None else response.status, failure)
        response = _Relayed() if response is None else response
        keep_alive = exchange.keep_alive and request.content.is_eof()
        if not keep_alive:
            response.force_close()
        exchange.connection.end_request(keep_alive)
        return response

    def _count(self, exchange: Exchange, status: int, failure: Refusal | None) -> None:
        counts = exchange.service.counts if exchange.service else self.unrouted
        counts.statuses[status] += 1
        if failure:
            counts.errors[failure.code] += 1

    async def _route(self, exchange: Exchange) -> web.Response | None:
        """Returns the gateway's own answer, or None once a replica's has been relayed."""
        request = exchange.request
        target = request.raw_path
        path = target.partition("?")[0]
        if len(target) + _size(request.raw_headers) > MAX_HEAD_BYTES:
            raise headers_too_large()
        if not self._table.is_loaded:
            raise Refusal("unavailable", "the gateway has not reached a server yet")
        if path == "/healthz":
            if self.is_stopping:
                raise Refusal("unavailable", "the gateway is stopping")
            return web.Response(text="ok\n")
        secret = secret_in(request.raw_headers)
        if secret and (caller := self._table.callers.get(hash_of(secret))):
            exchange.caller, exchange.secret, exchange.account = caller, secret, caller.name
        if request.method == "CONNECT":
            raise Refusal("bad_request", "the gateway opens no tunnels with CONNECT")
        if match := _SERVICE_PATH.fullmatch(target):
            prefix, name, rest = match.groups()
            exchange.service = self._table.named(unquote(name), exchange.caller)
            if exchange.service is None:
                raise _hidden(exchange.caller, "not_found", f"the service {unquote(name)!r}")
            await self._forward(exchange, f"/{rest}", prefix)
        elif path == "/metrics":
            return self._metrics(exchange.caller)
        elif path in discovery.FORMATS:
            return self._endpoints(path, exchange.caller)
        elif not path.startswith("/v1/"):
            raise Refusal("not_found", "use /services/NAME/PATH, or OpenAI's API under /v1/")
        elif not (exchange.caller or self._table.has_public_models):
            raise unknown_token()
        elif path == _MODELS or path.startswith(f"{_MODELS}/"):
            return self._models(exchange, unquote(path[len(_MODELS) + 1 :]))
        else:
            await self._forward(exchange, target, "")
        return None

    async def _forward(self, exchange: Exchange, target: str, prefix: str) -> None:
        body = exchange.body = RequestBody(
            exchange.request, self._limits, self._memory, exchange.account
        )
        self._requests.take(exchange.account)
        try:
            exchange.service = exchange.service or await self._by_model(exchange)
            await exchange.forward(exchange.service, target, prefix)
        finally:
            body.release()
            self._requests.give_back(exchange.account)

    async def _by_model(self, exchange: Exchange) -> Service:
        request = exchange.request
        if request.headers.get("Content-Encoding", "identity").lower() != "identity":
            raise Refusal(
                "unsupported_encoding",
                "the gateway cannot read `model` in a compressed body; use /services/NAME/v1/",
            )
        await exchange.body.hold()
        model = await model_in(exchange.body.held, request.headers.get("Content-Type", ""))
        # A WebSocket has no body, so OpenAI's realtime API names the model in the query.
        if not (model := model or request.query.get("model", "")):
            raise Refusal("bad_request", "name a `model` in the request's JSON or form")
        return self._serving(model, exchange.caller)

    def _serving(self, model: str, caller: Caller | None) -> Service:
        if service := self._table.serving(model, caller):
            return service
        raise _hidden(caller, "model_not_found", f"the model {model[:200]!r}")

    def _models(self, exchange: Exchange, model: str) -> web.Response:
        if exchange.request.method not in ("GET", "HEAD"):
            raise Refusal("method_not_allowed", "models can only be listed here")
        if model:
            found = _describe(model, self._serving(model, exchange.caller))
        else:
            listed = [
                _describe(name, service)
                for name, service in sorted(self._table.models.items())
                if may_call(exchange.caller, service.route)
            ]
            found = {"object": "list", "data": listed}
        return web.Response(body=json.dumps(found).encode(), content_type="application/json")

    def _endpoints(self, path: str, caller: Caller | None) -> web.Response:
        if caller is None:
            raise unknown_token()
        routes = {key: service.route for key, service in self._table.services.items()}
        body = json.dumps(discovery.FORMATS[path](routes, caller), sort_keys=True).encode()
        return web.Response(body=body, content_type="application/json")

    def _metrics(self, caller: Caller | None) -> web.Response:
        if caller is None:
            raise unknown_token()
        services = [each for each in self._table.services.values() if is_named(caller, each.route)]
        scrape = Scrape(services, self.unrouted if caller.admin else None)
        return web.Response(body=generate_latest(scrape), headers={"Content-Type": _METRICS_TYPE})


def _size(headers: Sequence[tuple[bytes, bytes]]) -> int:
    return sum([len(name) + len(value) for name, value in headers])


def _hidden(caller: Caller | None, code: str, what: str) -> Refusal:
    """The same answer for what does not exist and for what the caller may not use."""
    if caller is None:
        return unknown_token()
    return Refusal(code, f"{what} does not exist, or you may not use it")


def _describe(model: str, service: Service) -> dict[str, object]:
    created, owner = int(service.route.submitted_at), service.route.owner
    return {"id": model, "object": "model", "created": created, "owned_by": owner}
