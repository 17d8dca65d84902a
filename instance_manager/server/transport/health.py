"""gRPC's standard health service."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Final

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from instance_manager.common.errors import NotFound
from instance_manager.controller.commands.auth import Caller
from instance_manager.server.auth.authorizer import MAX_OPEN_CALLS, counted

_LOOK_SECONDS: Final = 0.25


class Health:
    """Answers gRPC health checks from a table of tests, one for each service name."""

    def __init__(self, checks: Mapping[str, Callable[[], bool]]) -> None:
        self._checks, self._watches = checks, Counter[str]()

    async def Check(self, request: HealthCheckRequest, _: Caller) -> HealthCheckResponse:
        if request.service not in self._checks:
            raise NotFound("there is no such service; leave the name empty, or ask for `store`")
        return self._status(request.service)

    async def Watch(
        self, request: HealthCheckRequest, _: Caller
    ) -> AsyncGenerator[HealthCheckResponse]:
        sent = None
        # Anyone can open these, so they must not use up anything that `Check` needs.
        with counted(self._watches, "", MAX_OPEN_CALLS, "watches"):
            while True:
                if (status := self._status(request.service)) != sent:
                    yield (sent := status)
                await asyncio.sleep(_LOOK_SECONDS)

    def _status(self, service: str) -> HealthCheckResponse:
        if not (check := self._checks.get(service)):
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if check() else "NOT_SERVING")
